"""A path, a pattern or a URI to its files, and those to items."""

import glob
import io
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path
from stat import S_ISREG
from typing import IO

from convserve.errors import InputError, SourceError
from convserve.items import File, Item, Status
from convserve.reading import images, uris
from convserve.reading.datasets import folders, label_lists, splits
from convserve.reading.datasets.clutter import is_clutter
from convserve.reading.datasets.file_sets import FileSet
from convserve.reading.formats import read_item
from convserve.reading.options import ReadOptions
from convserve.reading.read_ahead import read_ahead
from convserve.reading.tables.layout import with_columns_of

Entry = tuple[str, Status]  # These are a file's id, and what was found of it.
NOT_A_FILE: Status = 0, None, ""


def read(source: str | Path, options: ReadOptions) -> Iterator[Item]:
    """Yield every item of a source. A file that cannot be read gives an item with the error, or raises if alone."""
    return opened(read_lazily(source, options), options)


def read_lazily(source: str | Path, options: ReadOptions) -> Iterator[Item]:
    """Read as `read` does, but leave images as a `File`, for a caller that opens them later or elsewhere."""
    found = Source.named(source)
    return found.read(found.files(options), options, found.prefix)


def opened(items: Iterable[Item], options: ReadOptions) -> Iterator[Item]:
    for item in read_ahead(items):
        if type(item.value) is File:
            yield from read_item(item, options)
        else:
            yield item


class Disk:
    """The local file system. Through fsspec, listing a large folder would take twice as long."""

    def statuses(self, folder: str) -> list[tuple[str, Status | None]]:
        with os.scandir(folder) as entries:
            # The entry's own test is the faster, but raises for a loop of links.
            return [(e.name, None if (Path(e) if e.is_symlink() else e).is_dir() else _status(e.path)) for e in entries]

    def entry(self, path: str) -> File | None:
        if not os.path.lexists(path):
            raise FileNotFoundError(path)
        if Path(path).is_fifo() or Path(path).is_char_device():  # It is read only where the user names it.
            return File(partial(io.FileIO, path))
        return None if Path(path).is_dir() else self.file(*_status(path))

    def matches(self, pattern: str) -> list[tuple[str, File | None]]:
        paths = set(map(os.path.normpath, glob.glob(pattern, recursive=True)))  # noqa: PTH207
        return [(path, self.entry(path)) for path in paths]

    def identity(self, folder: str) -> str:
        return os.path.realpath(folder)

    def file(self, size: int, stamp: object, path: str) -> File:
        """Make anew a file that was listed."""
        return File(partial(io.FileIO, path) if path else _refuse_to_open, size, stamp, path)

    def is_unchanged(self, file: File) -> bool:
        try:
            status = os.stat(file.path)  # noqa: PTH116
        except OSError:
            return False
        return (status.st_size, _stamp(status)) == (file.size, file.stamp)


@dataclass(frozen=True)
class Source:
    """It can travel to another process, which has another working directory."""

    shown: str
    path: str
    storage: Disk | uris.ObjectStore
    prefix: str  # With this before it, a file's id is the path as the user would write it.
    file: File | None = None  # It is set if the source is one file.
    pattern_root: str | None = None  # It is set for a pattern, whose matches are named from here.

    @classmethod
    def named(cls, source: str | Path) -> "Source":
        storage: Disk | uris.ObjectStore
        if uris.URI.match(str(source)):
            shown, (storage, path) = uris.shown(str(source)), uris.locate(str(source))
        else:
            shown, storage, path = str(source), Disk(), os.path.abspath(source)  # noqa: PTH100
        try:
            file = storage.entry(path)
        except FileNotFoundError:
            if not glob.has_magic(shown):
                raise InputError(f"{shown}: No such file or folder.") from None
            return cls(shown, path, storage, "", pattern_root=_pattern_root(shown, path))
        prefix = shown[: shown.rfind("/") + 1] if file else "" if shown == "." else f"{shown.rstrip('/')}/"
        return cls(shown, path, storage, prefix, file)

    def files(self, options: ReadOptions) -> Iterator[Item]:
        """Yield an item with a `File` for each, in the order of their names."""
        if self.file is None:
            for index, file in enumerate(
                folders.chosen_files(self._items(self._entries()), options, options.only_label)
            ):
                file.place = (index,)
                yield file
            return
        folder, _, name = self.path.rpartition("/")
        file = Item(name, self.file, label=options.only_label)
        if options.only_label or not options.labelled:
            yield file
        elif splits.IDX_IMAGES.fullmatch(name):
            beside = list(self._items((name, status) for name, status in self.storage.statuses(folder) if status))
            yield splits.with_idx_labels(file, beside)
        else:
            yield from label_lists.listed_files(file, lambda: self._items(self._walk(folder, "")), options) or [file]

    def unlabelled_entries(self) -> Iterable[Entry]:
        """List what `files` yields for a model that reads each file by itself."""
        if self.file:
            return [(self.path.rpartition("/")[2], (self.file.size or 0, self.file.stamp, self.file.path))]
        return folders.samples_among(self._entries(), itemgetter(0))

    def read(self, files: Iterable[Item], options: ReadOptions, prefix: str = "") -> Iterator[Item]:
        """Read some of `files`, and leave the images among them unopened."""
        is_empty = True
        for file in read_ahead(files, lambda file: not self.is_left_unopened(file)):
            file.id, is_empty = prefix.rstrip("/") if file.id == "." and prefix else prefix + file.id, False
            if self.is_left_unopened(file):
                yield file
                continue
            items = read_item(file, options)
            head = list(islice(items, 2))
            if self._is_alone(file) and len(head) == 1 and head[0].error and head[0].id == file.id:
                self.check_unchanged(file)
                raise head[0].error.at(self.shown)
            for item in chain(head, items):
                options = options if options.contract else with_columns_of(item, options)
                yield item
            self.check_unchanged(file)
        if is_empty:
            raise InputError(f"There are no files in {self.shown}.")

    def is_left_unopened(self, file: Item) -> bool:
        return not self._is_alone(file) and file.id.lower().endswith(images.SUFFIXES)

    def _is_alone(self, file: Item) -> bool:
        return self.file is not None and type(file.value) is File and file.value.path == self.file.path

    def check_unchanged(self, file: Item) -> None:
        """A log that is cut or overwritten while it is read just ends early, with no error of its own."""
        before = file.value
        if type(before) is FileSet:
            for member in before.members.values():
                self.check_unchanged(member)
        if type(before) is File and before.path and not self.storage.is_unchanged(before):
            raise SourceError(f"{file.id} changed while it was read. Run the command again on a file that is at rest.")

    def _items(self, entries: Iterable[Entry]) -> Iterator[Item]:
        return (Item(id, self.storage.file(*status)) for id, status in entries)

    def _entries(self) -> Iterator[Entry]:
        return self._walk(self.path, "") if self.pattern_root is None else self._matches(self.pattern_root)

    def _walk(self, folder: str, prefix: str, above: frozenset[str] = frozenset()) -> Iterator[Entry]:
        identity = self.storage.identity(folder)
        if identity in above:  # A link may lead back up.
            return
        for name, status in sorted(self.storage.statuses(folder), key=itemgetter(0)):
            if is_clutter(name, is_folder=status is None):
                continue
            if status is None:
                yield from self._walk(f"{folder}/{name}", f"{prefix}{name}/", above | {identity})
            else:
                yield prefix + name, status

    def _matches(self, root: str) -> Iterator[Entry]:
        inside = "\0"  # This is the last folder that matched, whose files may match too.
        for path, file in sorted(self.storage.matches(self.path), key=lambda match: match[0].split("/")):
            name = os.path.relpath(path, root) if root else path
            if path.startswith(inside) or is_clutter(path.rpartition("/")[2], is_folder=file is None):
                continue
            if file is None:
                inside = f"{path}/"
                yield from self._walk(path, f"{name}/")
            else:
                yield name, NOT_A_FILE if file.size is None else (file.size, file.stamp, file.path)


def _pattern_root(shown: str, path: str) -> str:
    """A match on a disk is named as the pattern is, and one in an object store from the pattern's fixed start."""
    if not uris.is_uri(shown):
        return "" if shown.startswith("/") else str(Path.cwd())
    parts = path.split("/")
    return "/".join(parts[: next(index for index, part in enumerate(parts) if glob.has_magic(part))])


def _status(path: str) -> Status:
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return NOT_A_FILE
    return (status.st_size, _stamp(status), path) if S_ISREG(status.st_mode) else NOT_A_FILE


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_mtime_ns, status.st_ctime_ns


def _refuse_to_open() -> IO[bytes]:
    raise InputError("This is a broken link, a pipe or a device, not a file.")
