"""A job's input in chunks. The same input always gives the same chunks, whoever scores them."""

import io
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import IO, Any

import numpy as np

from convserve.items import Batch, File, Item, Signal
from convserve.reading.datasets.file_sets import in_sets
from convserve.reading.images import ImageFile
from convserve.reading.options import ReadOptions
from convserve.reading.tables.parts import Part
from convserve.scoring.listing import CHUNK_BYTES, CHUNK_ITEMS, Group, Listing
from convserve.scoring.work import LARGEST_WHOLE_FILE, Chunk

LEAST_WHOLE_FILES = 32  # One worker takes a whole file only if it is at most this fraction of the job.

ShareOut = Callable[[File, Iterable[Part]], Iterator[Any]]
"""It has workers read the parts of a file, and yields their results in order."""


@dataclass
class Chunker:
    listing: Listing
    options: ReadOptions
    skipped: int = 0
    """An earlier run has finished this many chunks."""
    position: int = 0

    def chunks(self, share_out: ShareOut | None) -> Iterator[Chunk]:
        """Without `share_out`, all but images is read here, and no chunk holds more than a few samples' worth."""
        return islice(self._all_chunks(share_out), self.skipped, None)

    def _all_chunks(self, share_out: ShareOut | None) -> Iterator[Chunk]:
        source = self.listing.source
        if self.options.columns and self.options.columns.files:
            files = in_sets([file for group in self.listing for file in group.files(source)], self.options)
            yield from self._of_items(source.read(self._counted_sets(files), self.options))
            return
        done = 0
        for group in self.listing:
            self.position, done = done, done + group.size
            if group.are_images or (share_out and self._suits_one_worker(group)):
                yield Chunk([], done, group)
            else:
                yield from self._of_files(group.files(source), done, share_out)

    def _suits_one_worker(self, group: Group) -> bool:
        largest = max(2 * CHUNK_BYTES, min(LARGEST_WHOLE_FILE, self.listing.size // LEAST_WHOLE_FILES))
        return self.listing.source.file is None and group.size <= largest

    def _of_files(self, files: list[Item], end: int, share_out: ShareOut | None) -> Iterator[Chunk]:
        source, start = self.listing.source, self.position
        if len(files) > 1 or files[0].value.size <= CHUNK_BYTES:
            yield from self._of_items(source.read(files, self.options))
            return
        [file] = files
        counted = Item(file.id, file.value._replace(open=partial(_Counted, file.value, self, end)))
        options = replace(self.options, share_out=share_out and partial(share_out, file.value))
        for chunk in self._of_items(source.read([counted], options)):
            yield Chunk([file], start + chunk.part.ranges[0].stop, part=chunk.part) if chunk.part else chunk

    def _of_items(self, items: Iterable[Item]) -> Iterator[Chunk]:
        group: list[Item] = []
        size = 0
        for item in items:
            if type(item.value) is Part:
                yield Chunk([], self.position, part=item.value)
                continue
            group.append(item)
            size += _size(item.value)
            if len(group) >= CHUNK_ITEMS or size >= CHUNK_BYTES:
                yield Chunk(group, self.position)
                group, size = [], 0
        if group:
            yield Chunk(group, self.position)

    def _counted_sets(self, sets: list[Item]) -> Iterator[Item]:
        for index, item in enumerate(sets):
            self.position = self.listing.size * index // len(sets)
            yield item


class _Counted(io.RawIOBase):
    """It moves the position within a large table or archive."""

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
