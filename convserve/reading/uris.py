"""Object stores. PyArrow opens a URI, and fsspec lists and matches what is under it."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote, urlencode

from convserve.errors import InputError, SourceError, missing_extra
from convserve.items import File, Status
from convserve.limits import MIB
from convserve.store import s3

URI = re.compile(r"[a-z][a-z0-9+]+://")
S3_KEYS = re.compile(r"(?<=^s3://)[^:/@]+:[^@?]*@")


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
    # Many secret keys hold a slash, and people paste them as they are.
    escaped = S3_KEYS.sub(lambda keys: keys[0].replace("/", "%2F"), uri).replace(" ", "%20")
    try:
        filesystem, path = pyarrow.fs.FileSystem.from_uri(escaped)
    except (ValueError, OSError, NotImplementedError) as error:
        raise InputError(f"Cannot open {shown(uri)}: {str(error).replace(escaped, shown(uri))}") from None
    return ObjectStore(ArrowFSWrapper(filesystem, skip_instance_cache=True)), path.rstrip("/")


def upload(file: Path, uri: str) -> None:
    """Make a file appear whole or not at all.

    S3 does that by itself, if the upload is completed only once every part is there. PyArrow completes one that breaks
    off, and to rename an object takes the right to delete and fails above 5 GB.
    """
    storage, path = locate(uri)
    if not uri.startswith("s3://"):
        storage.upload(file, path)
        return
    address, _, query = uri.partition("?")
    options = urlencode([(name, value) for name, value in parse_qsl(query) if name in s3.OPTIONS])
    folder, _, name = address.rpartition("/")
    try:
        s3.S3(f"{folder}?{options}").upload(unquote(name), file)
    except s3.S3Error as error:
        raise SourceError(f"Cannot write {shown(uri)}: {error}") from None


class ObjectStore:
    """An entry is a `File`, or None for a folder."""

    def __init__(self, filesystem: Any) -> None:
        self._filesystem = filesystem

    def entries(self, folder: str) -> list[tuple[str, File | None]]:
        return [
            (info["name"].rpartition("/")[2], self._file(info)) for info in self._filesystem.ls(folder, detail=True)
        ]

    def statuses(self, folder: str) -> list[tuple[str, Status | None]]:
        return [(name, file and (file.size or 0, file.stamp, file.path)) for name, file in self.entries(folder)]

    def entry(self, path: str) -> File | None:
        return self._file(self._filesystem.info(path))

    def matches(self, pattern: str) -> list[tuple[str, File | None]]:
        return [(path, self._file(info)) for path, info in self._filesystem.glob(pattern, detail=True).items()]

    def identity(self, folder: str) -> str:
        return folder

    def file(self, size: int, stamp: object, path: str) -> File:
        opener: Any = partial(_Object, self._filesystem.fs, path)
        return File(opener, size, stamp, path, is_remote=True)

    def is_unchanged(self, file: File) -> bool:
        """A small object comes whole in one reply, so it is not worth a second request."""
        if (file.size or 0) <= MIB:
            return True
        try:
            now = self.entry(file.path)
        except FileNotFoundError:
            return False
        return now is not None and (now.size, now.stamp) == (file.size, file.stamp)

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
        # A listing may give milliseconds, where the object itself gives seconds.
        stamp = info["mtime"] and info["mtime"].replace(microsecond=0)
        return self.file(info["size"], stamp, info["name"])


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
