"""A job's items in chunks that can travel to another process. The same input always gives the same chunks."""

import hashlib
import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import IO, Any, NamedTuple

import numpy as np

from convserve.errors import InputError, SourceError
from convserve.items import Batch, File, Item, Signal
from convserve.limits import MIB
from convserve.reading.datasets.file_sets import in_sets
from convserve.reading.images import ImageFile
from convserve.reading.options import ReadOptions
from convserve.reading.sources import opened
from convserve.scoring.inputs import Inputs, state_of

CHUNK_ITEMS = 256
CHUNK_BYTES = MIB


class Chunk(NamedTuple):
    items: list[Item]
    position: int  # This many bytes of the input have been read.


@dataclass
class Chunker:
    inputs: Inputs
    fingerprint: str  # The inputs had this one when the job began.
    options: ReadOptions
    skipped: int = 0
    """An earlier run has finished this many chunks."""
    workers_see_this_disk: bool = True
    position: int = 0

    def __iter__(self) -> Iterator[Chunk]:
        for items in islice(self._groups(), self.skipped, None):
            yield Chunk(items if self.workers_see_this_disk else list(self._with_local_files(items)), self.position)

    def _groups(self) -> Iterator[list[Item]]:
        group: list[Item] = []
        size = 0
        for item in self._items():
            group.append(item)
            size += _size(item.value)
            if len(group) >= CHUNK_ITEMS or size >= CHUNK_BYTES:
                yield group
                group, size = [], 0
        if group:
            yield group

    def _items(self) -> Iterator[Item]:
        files: Iterable[Item] = self._counted_files()
        if self.options.columns and self.options.columns.files:
            files = in_sets(list(files), self.options)
        for item in self.inputs.source.read(files, self.options):
            if self.options.keep and not (item.error or (item.value.kept if type(item.value) is Batch else item.kept)):
                raise InputError(f"--keep names columns of a table, but {item.id} is not a row of one.")
            yield item

    def _counted_files(self) -> Iterator[Item]:
        """The position moves within a large table or archive too."""
        done, digest = 0, hashlib.sha256()
        for item in self.inputs.files(self.options):
            digest.update(state_of(item))
            done += item.value.size
            if item.value.size > CHUNK_BYTES and not self.inputs.source.is_left_unopened(item):
                item.value = item.value._replace(open=partial(_Counted, item.value, self, done))
            yield item
            self.position = done
        if digest.hexdigest() != self.fingerprint:
            raise SourceError(f"The files in {self.inputs.source.shown} changed while they were read.")

    def _with_local_files(self, items: list[Item]) -> Iterator[Item]:
        """A worker on another machine reads from an object store by itself, but not from this disk."""
        for item in items:
            is_remote = type(item.value) is File and item.value.is_remote
            yield from [item] if is_remote else opened([item], self.options)


class _Counted(io.RawIOBase):
    def __init__(self, file: File, chunker: Chunker, end: int) -> None:
        self._stream: IO[bytes] = io.BytesIO()  # It is closed even if the file does not open.
        self._stream, self._chunker, self._end = file.open(), chunker, end

    def readinto(self, buffer: Any) -> int:
        size: int = self._stream.readinto(buffer)  # type: ignore[attr-defined]
        self._chunker.position = min(self._end, self._chunker.position + size)
        return size

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._stream.seek(offset, whence)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        self._stream.close()
        super().close()


def _size(value: object) -> int:
    if type(value) is File:
        return value.size or 0
    if type(value) is ImageFile:
        return len(value.content)
    if isinstance(value, Batch | Signal):
        return int(value.values.nbytes)
    return value.nbytes if isinstance(value, np.ndarray) else 0
