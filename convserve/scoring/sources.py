"""The files that a job's input names: a file, a folder, a glob or an object store's URI."""

import glob
import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from stat import S_ISREG
from typing import IO, Any, NamedTuple

from convserve.errors import InputError
from convserve.inputs import datasets, folders
from convserve.scoring import uris

ENDS = 1 << 18  # bytes at either end of an output, one of which names its columns


class File(NamedTuple):
    name: str  # as it appears in the output
    path: str
    size: int
    stamp: object  # changes with the content
    filesystem: Any = None  # PyArrow's, for a URI

    def open(self) -> IO[bytes]:
        if self.stamp is None and not self.filesystem:
            raise InputError("This is a broken link, a pipe or a device, not a file.")
        stream: IO[bytes] = self.filesystem.open_input_file(self.path) if self.filesystem else open(self.path, "rb", 0)  # noqa: PTH123, SIM115
        return stream


class Survey(NamedTuple):
    bytes: int
    fingerprint: str


@dataclass(frozen=True)
class Source:
    given: str
    folder: str  # that a relative path starts from, since a Ray task has another
    output: str  # is no input, even if it lies among them

    def __str__(self) -> str:
        return uris.shown(self.given)

    @property
    def is_one_file(self) -> bool:
        if uris.is_uri(self.given):
            return uris.is_file(self.given)
        return self._path.exists() and not self._path.is_dir()

    def survey(self) -> Survey:
        digest, count, size = hashlib.sha256(), 0, 0
        for file in self.files():
            digest.update(f"{file.name}\0{file.size}\0{file.stamp}\0".encode(errors="surrogatepass"))
            count, size = count + 1, size + file.size
        if not count:
            raise InputError(f"There are no files in {self}.")
        return Survey(size, digest.hexdigest())

    def files(self) -> Iterator[File]:
        """In the order of their names."""
        for file in self._remote() if uris.is_uri(self.given) else self._local():
            if file.path == self.output:
                if not _is_earlier_output(file):
                    raise InputError(f"The output would replace the input {file.name}. Name another file.")
            elif not ("ubyte" in file.name and datasets.IDX_LABELS.fullmatch(file.name)):
                yield file

    @property
    def _path(self) -> Path:
        return Path(os.path.normpath(Path(self.folder, self.given)))

    def _local(self) -> Iterator[File]:
        path = self._path
        if path.is_dir():
            start, other_splits = len(str(path / "_")) - 1, _other_idx_splits(path)
            yield from (_on_disk(file[start:], file) for file in folders.walk(path) if file[start:] not in other_splits)
        elif path.is_file():
            yield _on_disk(path.name, str(path))
        elif path.exists():
            raise InputError(f"{self} is a pipe or a device, and a job must be able to read its input again.")
        elif not glob.has_magic(self.given):
            raise InputError(f"{self}: No such file or folder.")
        else:
            yield from self._matches()

    def _matches(self) -> Iterator[File]:
        inside = "\0"  # the last folder that matched, whose files may match too
        matches = glob.glob(self.given, root_dir=self.folder, recursive=True)  # noqa: PTH207
        for match in sorted(set(map(os.path.normpath, matches)), key=lambda match: match.split("/")):
            path = os.path.normpath(os.path.join(self.folder, match))  # noqa: PTH118
            is_folder = os.path.isdir(path)  # noqa: PTH112
            if match.startswith(inside) or folders.is_clutter(match.rpartition("/")[2], is_folder):
                continue
            if is_folder:
                inside = match + "/"
                yield from (_on_disk(match + file[len(path) :], file) for file in folders.walk(path))
            else:
                yield _on_disk(match, path)

    def _remote(self) -> Iterator[File]:
        filesystem, path = uris.open_uri(self.given)
        parts = path.rstrip("/").split("/")
        fixed = next((index for index, part in enumerate(parts) if glob.has_magic(part)), len(parts))
        root, pattern = "/".join(parts[:fixed]), parts[fixed:]
        for info in sorted(uris.listing(filesystem, root, self.given), key=lambda info: info.path.split("/")):
            name = info.path[len(root) + 1 :]
            if not name or (_fits(name.split("/"), pattern) and not folders.holds_clutter(name)):
                yield File(name or info.base_name, info.path, info.size, info.mtime_ns, filesystem)


def _fits(parts: list[str], pattern: list[str]) -> bool:
    """As in a shell: only ** crosses folders, and a folder that matches brings its files."""
    if not (parts and pattern):
        return not pattern
    if pattern[0] == "**":
        return _fits(parts, pattern[1:]) or _fits(parts[1:], pattern)
    return fnmatchcase(parts[0], pattern[0]) and _fits(parts[1:], pattern[1:])


def _on_disk(name: str, path: str) -> File:
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:  # such as a broken link, which becomes an error row when it is opened
        return File(name, path, 0, None)
    return File(
        name, path, status.st_size, (status.st_mtime_ns, status.st_ctime_ns) if S_ISREG(status.st_mode) else None
    )


def _other_idx_splits(folder: Path) -> set[str]:
    """Where there is a test split, it is the one that is read, as by evaluate."""
    names = set(filter(datasets.IDX_IMAGES.fullmatch, os.listdir(folder)))  # noqa: PTH208
    try:
        test = datasets.idx_images(folder, "test") if names else None
    except InputError:
        return set()
    return names - {test.name} if test else set()


def _is_earlier_output(file: File) -> bool:
    with file.open() as stream:
        start = stream.read(ENDS)
        stream.seek(max(0, file.size - ENDS))
        return not start or b"model_version" in start + stream.read()
