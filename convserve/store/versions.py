"""The store on disk: NAME/VERSION/ folders, and NAME/default.json naming the version that serves."""

import fcntl
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from convserve.errors import BundleError, InputError, ModelNotFoundError, VersionNotFoundError
from convserve.store.contract import Stored
from convserve.store.manifest import MANIFEST, MODELS, Bundle, Manifest, read_stored

# TorchServe's rule for names. It admits no path separator and no leading dot.
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")
DEFAULT = "default.json"


class Default(Stored):
    version: str | None
    pinned: bool = False


@dataclass(frozen=True)
class Publication:
    bundle: Bundle
    held_back: str | None
    """Why the new version is not the default, if it is not."""

    def describe(self) -> str:
        published = f"Published {self.bundle} in {self.bundle.folder}."
        if self.held_back is None:
            return f"{published} It is now the default."
        return f"{published} It is not the default: {self.held_back}. To switch: convserve promote {self.bundle}"


def check_name(name: str) -> None:
    if not NAME.fullmatch(name):
        raise InputError(
            f"{name!r} cannot name a model. Use up to 100 letters, digits, '_', '-' and '.', "
            "starting with a letter or digit."
        )


class Store:
    def __init__(self, root: str | Path) -> None:
        self.root = Path(root)
        if self.root.is_file():
            raise InputError(f"The store, {root}, is a file. It must be a folder.")

    def names(self) -> list[str]:
        """One that cannot be read is listed too, so that opening it says why."""
        return [
            name
            for name in _subfolders(self.root)
            if not os.access(self.root / name, os.R_OK | os.X_OK) or self.versions(name)
        ]

    def versions(self, name: str) -> list[str]:
        """Oldest first."""
        found = _subfolders(self.root / name) if NAME.fullmatch(name) else []
        return sorted(found, key=lambda version: [int(part) for part in re.findall(r"\d+", version)])

    def default(self, name: str) -> Default:
        if (self.root / name / DEFAULT).exists():
            return read_stored(Default, self.root / name / DEFAULT)
        return Default(version=next(reversed(self.versions(name)), None))  # versions copied in by hand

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
            raise VersionNotFoundError(
                f"Model version: {version} does not exist for model: {name}. It has {', '.join(versions)}."
            )
        return Bundle.open(name, version, self.root / name / version)

    def promote(self, bundle: Bundle) -> None:
        for file in bundle.manifest.files.keys() & set(MODELS):
            bundle.read(file)  # a damaged version must not become the default
        with self._locked(bundle.name):
            self._write_default(bundle.name, Default(version=bundle.version, pinned=True))

    def publish(
        self,
        name: str,
        manifest: Manifest,
        files: Mapping[str, bytes],
        *,
        promote: bool = True,
        version: str | None = None,
    ) -> Publication:
        with self._locked(name) as folder:
            current = self.default(name)
            held_back = self._objection(name, current, manifest) if promote else "promotion was turned off"
            self._write_default(name, current)  # or the new folder would be the default just by appearing
            if version is None:
                majors = [existing.partition(".")[0] for existing in self.versions(name)]
                version = str(max(map(int, filter(str.isdecimal, majors)), default=0) + 1)
            elif not NAME.fullmatch(version) or (folder / version).exists():
                raise InputError(f"{name} has a version {version!r} already, or cannot have one. Use another --name.")
            staging = folder / ".staging"
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir()
            for file, content in {**files, MANIFEST: manifest.model_dump_json(indent=2).encode()}.items():
                write_durably(staging / file, content)
            staging.rename(folder / version)
            if held_back is None:
                self._write_default(name, Default(version=version))
        return Publication(Bundle(name, version, folder / version, manifest), held_back)

    def _objection(self, name: str, current: Default, new: Manifest) -> str | None:
        if new.precision != "float32":
            return f"it is {new.precision}"
        if current.version is None:
            return None
        if current.pinned:
            return f"version {current.version} is pinned"
        try:
            old = self.open(name, current.version).manifest
        except (BundleError, ModelNotFoundError):
            return f"version {current.version} cannot be read to compare with"
        if new.labels != old.labels:
            return f"its labels differ from version {current.version}'s"
        # Clients send the same payloads whichever version of the preprocessing reads them.
        changed = [field for field, value in new.input if getattr(old.input, field, None) != value]
        if changed := [field for field in changed if field != "preprocessing"]:
            return f"its input differs from version {current.version}'s ({', '.join(changed)})"
        return None

    def _write_default(self, name: str, default: Default) -> None:
        write_durably(self.root / name / DEFAULT, default.model_dump_json().encode())

    @contextmanager
    def _locked(self, name: str) -> Iterator[Path]:
        check_name(name)
        folder = self.root / name
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / ".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield folder


def _subfolders(folder: Path) -> list[str]:
    try:
        return sorted(entry.name for entry in folder.iterdir() if NAME.fullmatch(entry.name) and entry.is_dir())
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise BundleError(f"Cannot read {folder}: {error.strerror}.") from None


def write_durably(path: Path, content: bytes) -> None:
    """The file appears whole or not at all."""
    staged = path.with_name(f".{path.name}.part")
    with staged.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    staged.replace(path)
