"""Object stores. PyArrow opens a URI, and fsspec lists and matches what is under it."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from convserve.errors import InputError, SourceError, missing_extra
from convserve.items import File

URI = re.compile(r"[a-z][a-z0-9+]+://")


def is_uri(place: str) -> bool:
    return bool(URI.match(place))


def shown(place: str) -> str:
    """Leave out the keys that a URI may hold."""
    return re.sub(r"(?<=://).*@|\?.*", "", place) if is_uri(place) else place


def locate(uri: str) -> tuple["ObjectStore", str]:
    """Return the store, and the path within it."""
    try:
        import pyarrow.fs
        from fsspec.implementations.arrow import ArrowFSWrapper
    except ImportError:
        raise missing_extra("Using a URI", "tables") from None
    try:
        filesystem, path = pyarrow.fs.FileSystem.from_uri(uri.replace(" ", "%20"))
    except (ValueError, OSError, NotImplementedError) as error:
        raise InputError(f"Cannot open {shown(uri)}: {str(error).replace(uri, shown(uri))}") from None
    return ObjectStore(ArrowFSWrapper(filesystem, skip_instance_cache=True)), path.rstrip("/")


class ObjectStore:
    """An entry is a `File`, or None for a folder."""

    def __init__(self, filesystem: Any) -> None:
        self._filesystem = filesystem

    def entries(self, folder: str) -> list[tuple[str, File | None]]:
        return [
            (info["name"].rpartition("/")[2], self._file(info)) for info in self._filesystem.ls(folder, detail=True)
        ]

    def entry(self, path: str) -> File | None:
        return self._file(self._filesystem.info(path))

    def matches(self, pattern: str) -> list[str]:
        return list(self._filesystem.glob(pattern))

    def identity(self, folder: str) -> str:
        return folder

    def upload(self, file: Path, path: str) -> None:
        """It goes under another name first, since a stream that breaks off is closed as if it were complete."""
        folder, _, name = path.rpartition("/")
        if self._filesystem.fs.type_name == "local":
            self._filesystem.makedirs(folder, exist_ok=True)
        self._filesystem.put_file(str(file), f"{folder}/.{name}.part")
        self._filesystem.mv(f"{folder}/.{name}.part", path)

    def _file(self, info: dict[str, Any]) -> File | None:
        if info["type"] == "directory":
            return None
        opener: Any = partial(_Object, self._filesystem.fs, info["name"])
        return File(opener, info["size"], info["mtime"], info["name"], is_remote=True)


class _Object(io.RawIOBase):
    """PyArrow reports an outage or an expired key as a bare OSError, which readers would take for damage."""

    def __init__(self, filesystem: Any, path: str) -> None:
        self._path = path
        with self._reaching():
            self._stream = filesystem.open_input_file(path)

    def readinto(self, buffer: Any) -> int:
        with self._reaching():
            return int(self._stream.readinto(buffer))

    def readall(self) -> bytes:
        with self._reaching():
            return bytes(self._stream.read())

    def seek(self, offset: int, whence: int = 0) -> int:
        return int(self._stream.seek(offset, whence))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SourceError(f"Cannot read {self._path}: {error}") from None
