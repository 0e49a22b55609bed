"""A chunk of a job, which can travel to another process and be read there."""

import io
import os
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from convserve.errors import InputError, LayoutError, SourceError
from convserve.items import File, Item
from convserve.limits import MIB
from convserve.reading.options import ReadOptions
from convserve.reading.sources import Source, opened
from convserve.reading.tables.parts import Part, bytes_in
from convserve.scoring.listing import Group

LARGEST_WHOLE_FILE = 32 * MIB  # A worker that takes a whole file holds all its rows of output at once.


class RestOfFileError(InputError):
    """A part breaks off, and the file's later parts must not be used."""


class Chunk(NamedTuple):
    """It is some items, or a `group` of files, or a `part` of its one item's file."""

    items: list[Item]
    position: int  # This many bytes of the input have been read after it.
    group: Group | None = None
    part: Part | None = None

    def read(self, source: Source, options: ReadOptions) -> Iterator[Item]:
        files = self._files(source)
        yield from _rows_of(self.part, files[0]) if self.part else opened(files, options)
        for file in files:
            source.check_unchanged(file)

    def is_within_reach(self, source: Source) -> bool:
        """Say whether this machine sees the very files that were listed."""
        return all(is_within_reach(item.value, source) for item in self._files(source) if type(item.value) is File)

    def with_its_bytes(self, source: Source, options: ReadOptions) -> "Chunk":
        """A worker on another machine reads from an object store by itself, but may not see this disk."""
        items = []
        for item in self._files(source):
            if type(item.value) is not File or item.value.is_remote:
                items.append(item)
            else:
                items += _with_bytes(item, self.part, options)
                source.check_unchanged(item)
        return Chunk(items, self.position, part=self.part)

    def _files(self, source: Source) -> list[Item]:
        return self.group.files(source) if self.group else self.items


def is_within_reach(file: File, source: Source) -> bool:
    is_on_a_disk = file.path and not file.is_remote
    return not is_on_a_disk or (os.access(file.path, os.R_OK) and source.storage.is_unchanged(file))


def _rows_of(part: Part, file: Item) -> Iterator[Item]:
    try:
        yield from part.read(file.value)
    except LayoutError as error:
        raise error.at(file.id) from None
    except InputError as error:
        yield Item(file.id, error=RestOfFileError(f"The rest of the file is not scored: {error}"))
    except OSError as error:
        raise SourceError(f"Cannot read {file.id}: {error.strerror}.") from None


def _with_bytes(item: Item, part: Part | None, options: ReadOptions) -> list[Item]:
    file = item.value
    if part:
        opener: Any = partial(_Excerpts, {span.start: bytes_in(file, span) for span in part.ranges}, file.size)
        return [Item(item.id, File(opener, file.size))]
    if file.size <= LARGEST_WHOLE_FILE and os.access(file.path, os.R_OK):
        return [Item(item.id, File(partial(io.BytesIO, bytes_in(file, range(file.size))), file.size))]
    return list(opened([item], options))


class _Excerpts(io.RawIOBase):
    """A file of which only some pieces are at hand, each under its offset."""

    def __init__(self, pieces: dict[int, bytes], size: int) -> None:
        self._pieces, self._size, self._offset = pieces, size, 0

    def readinto(self, buffer: Any) -> int:
        rests = (memoryview(piece)[self._offset - at :] for at, piece in self._pieces.items() if at <= self._offset)
        found = max(rests, key=len, default=b"")[: len(buffer)]
        buffer[: len(found)] = found
        self._offset += len(found)
        return len(found)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._offset = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._offset, os.SEEK_END: self._size}[whence]
        return self._offset

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
