"""Where a store's files lie. The rules about versions are the same wherever that is."""

import fcntl
import os
import re
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from convserve.errors import BundleError, InputError, StoreWriteError
from convserve.store.manifest import Bundle

# This is TorchServe's rule for names. It admits no path separator and no leading dot.
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")


class Storage(ABC):
    """Paths are relative to the store. `str()` gives its address, fit for a message."""

    root: Path
    """This local folder holds the bundles, or copies of them."""

    @abstractmethod
    def is_present(self) -> bool:
        """Tell a store whose models were deleted from a lost mount, where nothing at all is left."""

    @abstractmethod
    def names(self) -> list[str]:
        """List the models, without reading any file, so that one file that hangs holds up only its own model."""

    @abstractmethod
    def versions(self, name: str) -> list[str]: ...

    @abstractmethod
    def read(self, path: str) -> bytes | None:
        """Return a small file's content, or None if there is no such file."""

    @abstractmethod
    def open(self, name: str, version: str) -> Bundle: ...

    @abstractmethod
    def refresh(self) -> None:
        """Let the next reads see what another process has just written."""

    @abstractmethod
    def check_writable(self) -> None: ...

    @abstractmethod
    def writing(self, name: str) -> AbstractContextManager[None]:
        """Enclose the calls of `update` and `add` for one model. A failure to write leaves as a StoreWriteError."""

    @abstractmethod
    def update(self, path: str, change: Callable[[bytes | None], bytes]) -> None:
        """Replace a small file, losing no other writer's change. `change` may be called more than once."""

    @abstractmethod
    def add(self, name: str, files: Mapping[str, bytes], claim_version: Callable[[], str]) -> str:
        """Make a version appear whole or not at all, and return what `claim_version` called it."""


class Folder(Storage):
    def __init__(self, root: Path) -> None:
        self.root = root
        if root.is_file():
            raise InputError(f"The store, {root}, is a file. It must be a folder.")

    def __str__(self) -> str:
        return str(self.root)

    def is_present(self) -> bool:
        return any(self.root.glob("[!.]*")) or any(self.root.glob(".*.history.json"))

    def names(self) -> list[str]:
        """One that cannot be read is listed too, so that opening it says why."""
        return [
            name
            for name in _subfolders(self.root)
            if not os.access(self.root / name, os.R_OK | os.X_OK) or self.versions(name)
        ]

    def versions(self, name: str) -> list[str]:
        return _subfolders(self.root / name)

    def read(self, path: str) -> bytes | None:
        try:
            return (self.root / path).read_bytes()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise BundleError(f"Cannot read {self.root / path}: {error.strerror}.") from None

    def open(self, name: str, version: str) -> Bundle:
        return Bundle.open(name, version, self.root / name / version)

    def refresh(self) -> None:
        """A folder is always read as it is."""

    def check_writable(self) -> None:
        with self._explaining_failure():
            self.root.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=self.root, prefix=".") as file:
                file.write(bytes(1 << 16))
                file.flush()
                os.fsync(file.fileno())

    @contextmanager
    def writing(self, name: str) -> Iterator[None]:
        with self._explaining_failure():
            (self.root / name).mkdir(parents=True, exist_ok=True)
            with (self.root / name / ".lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                yield

    def update(self, path: str, change: Callable[[bytes | None], bytes]) -> None:
        old = self.read(path)
        if (new := change(old)) != old:
            write_durably(self.root / path, new)

    def add(self, name: str, files: Mapping[str, bytes], claim_version: Callable[[], str]) -> str:
        staging = self.root / name / ".staging"
        shutil.rmtree(staging, ignore_errors=True)  # A writer that was killed leaves one.
        try:
            staging.mkdir()
            for file, content in files.items():
                write_durably(staging / file, content)
            version = claim_version()  # It comes last, so that a full disk uses up no number.
            staging.rename(self.root / name / version)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        return version

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreWriteError(f"Cannot write to the store, {self}: {error.strerror or error}.") from None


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
    try:
        with staged.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        staged.replace(path)
    except BaseException:
        with suppress(OSError):
            staged.unlink()
        raise
