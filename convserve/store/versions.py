"""The store: NAME/VERSION/ folders, and NAME/default.json naming the version that serves."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import Field

from convserve.errors import BundleError, InputError, ModelNotFoundError, StoreWriteError, VersionNotFoundError
from convserve.store.bucket import Bucket
from convserve.store.contract import Stored, omitted_if
from convserve.store.manifest import MANIFEST, MODELS, Bundle, Manifest, parse_stored
from convserve.store.storage import NAME, Folder, Storage

DEFAULT = "default.json"
NUMBER = re.compile(r"\d+(\.\d+)*")
URI = re.compile(r"[A-Za-z][A-Za-z0-9+]+:/")  # One slash is enough, since a Path drops the other.


class Trial(Stored):
    """A version that runs beside the default until the next promotion. With no share, it is a shadow."""

    version: str
    share: Annotated[float, Field(ge=0, lt=1)]  # It answers this share of the requests that name no version.

    def describe(self) -> str:
        return f"{100 * self.share:g}%" if self.share else "shadow"


class Default(Stored):
    version: str | None
    pinned: bool = False
    trial: Trial | None = omitted_if(None)


class History(Stored):
    """It lies beside the model's folder, so that it outlasts the folder. Both lists are oldest first."""

    versions: tuple[str, ...] = ()
    defaults: tuple[str, ...] = ()

    def with_versions(self, *versions: str) -> "History":
        return History(versions=tuple(dict.fromkeys([*self.versions, *versions])), defaults=self.defaults)

    def with_default(self, version: str | None) -> "History":
        if version is None:
            return self
        others = [other for other in self.defaults if other != version]
        return History(versions=self.with_versions(version).versions, defaults=(*others, version))

    def next_number(self) -> str:
        majors = [version.partition(".")[0] for version in self.versions]
        return str(max(map(int, filter(str.isdecimal, majors)), default=0) + 1)


class Verdict(NamedTuple):
    objection: str | None = None  # It says why the version should not become the default.
    findings: tuple[str, ...] = ()  # These sentences say what was measured, and on what.


Judge = Callable[[Bundle, Bundle | None], Verdict]
"""It is given a new version, and the default if there is one with the same labels and input."""


@dataclass(frozen=True)
class Publication:
    bundle: Bundle
    held_back: str | None
    """Why the new version is not the default, if it is not."""
    place: str
    findings: tuple[str, ...] = ()

    def describe(self) -> str:
        outcome = "It is now the default."
        if self.held_back:
            outcome = f"It is not the default: {self.held_back}. To switch: convserve promote {self.bundle}"
        return "\n".join([*self.findings, f"Published {self.bundle} in {self.place}. {outcome}"])


def check_name(name: str) -> None:
    if not NAME.fullmatch(name):
        raise InputError(
            f"{name!r} cannot name a model. Use up to 100 letters, digits, '_', '-' and '.', "
            "starting with a letter or digit."
        )


class Store:
    """A folder or an s3:// URI. With `outlast_outages`, a bucket that is away is read from its local copy."""

    def __init__(self, location: str | Path, *, outlast_outages: bool = False) -> None:
        self._storage: Storage
        if URI.match(str(location)):
            self._storage = Bucket.at(str(location), outlast_outages)
        else:
            self._storage = Folder(Path(location))
        self.root = self._storage.root

    def __str__(self) -> str:
        """Leave out the keys that a URI may hold."""
        return str(self._storage)

    def refresh(self) -> None:
        """A bucket's listing may be a second old. Call this to see what another process has just written."""
        self._storage.refresh()

    def is_present(self) -> bool:
        return self._storage.is_present()

    def names(self) -> list[str]:
        return self._storage.names()

    def versions(self, name: str) -> list[str]:
        """Oldest first."""
        return sorted(self._storage.versions(name) if NAME.fullmatch(name) else [], key=_age)

    def default(self, name: str) -> Default:
        return self._default_from(name, self._storage.read(f"{name}/{DEFAULT}"))

    def earlier_defaults(self, name: str) -> list[str]:
        """List the versions that have been the default and are still there, newest first."""
        if not (versions := self.versions(name)):
            return []
        current = self._readable_default(name)
        return [each for each in reversed(self._history(name).defaults) if each in versions and each != current]

    def find(self, reference: str) -> Bundle:
        name, _, version = reference.partition(":")
        return self.open(name, version or None)

    def open(self, name: str, version: str | None = None) -> Bundle:
        versions = self.versions(name)
        if not versions:
            held = ", ".join(self.names()) or "no models; train one, or name another store with --store"
            raise ModelNotFoundError(f"Model not found: {name}. The store has {held}.")
        version = version or self.default(name).version
        if version is None:
            raise VersionNotFoundError(
                f"{name} has no default version. Set one with: convserve promote {name}:{versions[-1]}"
            )
        if version not in versions:
            raise VersionNotFoundError.of(name, version, f". It has {', '.join(versions)}.")
        return self._storage.open(name, version)

    def check_writable(self) -> None:
        """Fail before the work whose result could not be published."""
        self._storage.check_writable()

    def promote(self, bundle: Bundle) -> None:
        """Make a version the default, pin it, and end any trial."""
        _check_intact(bundle)
        name, pinned = bundle.name, _json(Default(version=bundle.version, pinned=True))
        with self._storage.writing(name):
            self._record(name, lambda history: history)
            self._storage.update(f"{name}/{DEFAULT}", lambda _: pinned)
            self._record_new_default(name)

    def start_trial(self, bundle: Bundle, share: float) -> None:
        """Run a version beside the default, in place of any other that is on trial."""
        _check_intact(bundle)

        def with_trial(content: bytes | None) -> bytes:
            current = self._default_from(bundle.name, content)
            if current.version is None:
                raise InputError(f"{bundle.name} has no default to try {bundle} beside. Promote a version first.")
            if current.version == bundle.version:
                raise InputError(f"{bundle} is the default. Name the version to try beside it.")
            return _json(current.model_copy(update={"trial": Trial(version=bundle.version, share=share)}))

        with self._storage.writing(bundle.name):
            self._storage.update(f"{bundle.name}/{DEFAULT}", with_trial)

    def publish(
        self,
        name: str,
        manifest: Manifest,
        files: Mapping[str, bytes],
        *,
        promote: bool = True,
        version: str | None = None,
        judge: Judge = lambda new, default: Verdict(),
    ) -> Publication:
        check_name(name)
        with self._storage.writing(name):
            if version is not None and (not NAME.fullmatch(version) or version in self.versions(name)):
                raise InputError(f"{name} has a version {version!r} already, or cannot have one. Use another --name.")
            contents = {**files, MANIFEST: manifest.model_dump_json(indent=2).encode()}
            bundle = self._storage.open(name, self._storage.add(name, contents, lambda: self._claim(name, version)))
        verdict = self._advance_default(bundle, judge, promote)
        return Publication(bundle, verdict.objection, f"{self}/{name}/{bundle.version}", verdict.findings)

    def _claim(self, name: str, wanted: str | None) -> str:
        """Reserve a version that the model has never had: the one wanted, or else the next number."""

        def with_new_version(history: History) -> History:
            return history.with_versions(wanted if wanted and wanted not in history.versions else history.next_number())

        # Without a default.json, the new folder could become the default just by appearing.
        self._storage.update(f"{name}/{DEFAULT}", lambda content: _json(self._default_from(name, content)))
        return self._record(name, with_new_version).versions[-1]

    def _advance_default(self, new: Bundle, judge: Judge, promote: bool) -> Verdict:
        """Make a new version the default unless something objects. It is judged in any case, to inform the user.

        Judging may take minutes, and a rollback must not wait for it. So it holds no lock, and is repeated if the
        default has changed meanwhile.
        """
        while True:
            current = self.default(new.name)
            old = self._readable(new.name, current.version) if current.version else None
            verdict = judge(new, old if old and not difference(old, new) else None)
            objection = self._objection(current, old, new) if promote else "promotion was turned off"
            if objection or verdict.objection:
                return verdict._replace(objection=", and ".join(filter(None, [objection, verdict.objection])))
            if self._replace_default(new.name, current, Default(version=new.version)):
                return verdict

    def _replace_default(self, name: str, expected: Default, wanted: Default) -> bool:
        """Return whether it was done, which it is only if the default is still the expected one."""
        is_as_expected = False

        def replaced(content: bytes | None) -> bytes:
            nonlocal is_as_expected
            current = self._default_from(name, content)
            is_as_expected = current == expected
            return _json(wanted if is_as_expected else current)

        with self._storage.writing(name):
            self._storage.update(f"{name}/{DEFAULT}", replaced)
            self._record_new_default(name)
        return is_as_expected

    def _objection(self, current: Default, old: Bundle | None, new: Bundle) -> str | None:
        if new.manifest.precision != "float32":
            return f"it is {new.manifest.precision}"
        if current.version is None:
            return None
        if current.trial:
            return f"version {current.trial.version} is on trial"
        if current.pinned:
            return f"version {current.version} is pinned"
        order = self._history(new.name).with_versions(new.version).versions
        if current.version in order[order.index(new.version) + 1 :]:
            return f"version {current.version} is newer"
        if old is None:
            return f"version {current.version} cannot be read to compare with"
        return difference(old, new)

    def _default_from(self, name: str, content: bytes | None) -> Default:
        if content is not None:
            return parse_stored(Default, content, f"{self}/{name}/{DEFAULT}")
        # The file is lost, or the versions were copied in by hand.
        versions, history = self.versions(name), self._recorded_history(name) or History()
        for version in reversed(history.defaults):
            if version in versions:
                return Default(version=version)
        for version in reversed(versions):
            if NUMBER.fullmatch(version) and version not in history.versions:
                bundle = self._readable(name, version)
                if bundle is None or bundle.manifest.precision == "float32":  # Opening a damaged one says why.
                    return Default(version=version)
        return Default(version=None)

    def _readable_default(self, name: str) -> str | None:
        try:
            return self.default(name).version
        except BundleError:
            return None

    def _readable(self, name: str, version: str) -> Bundle | None:
        try:
            return self.open(name, version)
        except (BundleError, ModelNotFoundError):
            return None

    def _history(self, name: str) -> History:
        return self._recorded_history(name) or self._inferred_history(name)

    def _recorded_history(self, name: str) -> History | None:
        with suppress(BundleError):  # Serving does not depend on this file.
            if content := self._storage.read(_history_path(name)):
                return parse_stored(History, content, name)
        return None

    def _inferred_history(self, name: str) -> History:
        """Where none was kept, the earlier defaults are the older versions that could have taken over unasked."""
        versions, current = self.versions(name), self._readable_default(name)
        if current is None:
            return History(versions=tuple(versions))
        older = {
            version: bundle
            for version in versions
            if NUMBER.fullmatch(version) and _age(version) < _age(current)
            if (bundle := self._readable(name, version)) and bundle.manifest.precision == "float32"
        }
        reference = self._readable(name, current) or next(iter(older.values()), None)
        alike = [version for version, old in older.items() if reference and not difference(old, reference)]
        return History(versions=tuple(versions), defaults=tuple(alike))

    def _record(self, name: str, change: Callable[[History], History]) -> History:
        """Bring the history up to date with what the store holds, which may have been copied in, and change it."""
        path, history = _history_path(name), History()

        def changed(content: bytes | None) -> bytes:
            nonlocal history
            known = parse_stored(History, content, f"{self}/{path}") if content else self._inferred_history(name)
            history = change(known.with_versions(*self.versions(name)).with_default(self._readable_default(name)))
            return _json(history)

        self._storage.update(path, changed)
        return history

    def _record_new_default(self, name: str) -> None:
        with suppress(OSError, StoreWriteError):  # The default has changed, and the next writer will record that.
            self._record(name, lambda history: history)


def difference(old: Bundle, new: Bundle) -> str | None:
    """Say what would surprise a client of the old version."""
    if new.manifest.labels != old.manifest.labels:
        return f"its labels differ from version {old.version}'s"
    # Clients send the same payloads whichever version of the preprocessing reads them.
    changed = [field for field, value in new.manifest.input if getattr(old.manifest.input, field, None) != value]
    if changed := [field for field in changed if field not in ("preprocessing", "lowest_rate_share", "fill")]:
        return f"its input differs from version {old.version}'s ({', '.join(changed)})"
    return None


def _check_intact(bundle: Bundle) -> None:
    """A damaged version must not be given requests."""
    for file in bundle.manifest.files.keys() & set(MODELS):
        bundle.read(file)


def _age(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)]


def _history_path(name: str) -> str:
    return f".{name}.history.json"


def _json(stored: Stored) -> bytes:
    return stored.model_dump_json().encode()
