"""A source to chunks of work that can travel to another process. The same input always gives the same chunks."""

import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import IO, Any, NamedTuple

import numpy as np

from convserve.errors import InputError
from convserve.inputs.files import IMAGE_SUFFIXES
from convserve.inputs.fitting import fit
from convserve.inputs.raw import ImageFile, Reading, Ready, Record, Series, Stack, Window
from convserve.limits import MIB, Limits
from convserve.scoring import archives
from convserve.scoring.sources import File, Source
from convserve.store.contract import ImageContract, SignalContract

CHUNK_RECORDS = 256
CHUNK_BYTES = MIB


class Chunk(NamedTuple):
    records: list[Record]
    position: int  # bytes of the input that have been read


@dataclass(slots=True)
class ImageToRead:
    file: File
    limits: Limits

    def __call__(self) -> ImageFile:
        return archives.read_image(self.file.open, self.file.size, self.limits)


class _Counted(io.RawIOBase):
    def __init__(self, stream: IO[bytes], count: Callable[[int], None]) -> None:
        self._stream, self._count = stream, count

    def readinto(self, buffer: Any) -> int:
        size: int = self._stream.readinto(buffer)  # type: ignore[attr-defined]
        self._count(size)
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


@dataclass
class Chunker:
    source: Source
    reading: Reading
    skipped: int = 0
    """Chunks that an earlier run has finished."""
    workers_see_files: bool = True
    position: int = 0

    def __iter__(self) -> Iterator[Chunk]:
        for records in islice(self._groups(), self.skipped, None):
            yield Chunk(records if self.workers_see_files else list(map(_with_its_file, records)), self.position)

    def _groups(self) -> Iterator[list[Record]]:
        group: list[Record] = []
        size = 0
        for record in self._records():
            group.append(record)
            size += _size(record)
            if len(group) >= CHUNK_RECORDS or size >= CHUNK_BYTES:
                yield group
                group, size = [], 0
        if group:
            yield group

    def _records(self) -> Iterator[Record]:
        is_alone, done = self.source.is_one_file, 0
        for file in self.source.files():
            done += file.size
            if file.name.lower().endswith(IMAGE_SUFFIXES) and not self.reading.flags.keep:
                yield Record(file.name, None, ImageToRead(file, self.reading.limits))
            else:
                found = archives.records_or_error(partial(self._open, file, done), self.reading, file.name)
                yield from chain.from_iterable(map(self._portable, self._alone(found, file) if is_alone else found))
            self.position = done

    def _open(self, file: File, end: int) -> _Counted:
        def count(size: int) -> None:
            self.position = min(end, self.position + size)

        return _Counted(file.open(), count)

    def _alone(self, records: Iterator[Record], file: File) -> Iterator[Record]:
        """The only input needs no name before its ids, and fails the job if none of it can be read."""
        head = list(islice(records, 2))
        if len(head) == 1 and head[0].id == file.name and isinstance(head[0].content, InputError):
            raise head[0].content.at(str(self.source))
        for record in chain(head, records):
            is_stack = isinstance(record.content, Stack)
            yield record._replace(
                id="" if is_stack and record.id == file.name else record.id.removeprefix(f"{file.name}:")
            )

    def _portable(self, record: Record) -> list[Record]:
        """A series is fitted here, since its messages need the table that it came from."""
        content, contract = record.content, self.reading.contract
        assert contract
        is_carrying = record.carried or isinstance(content, InputError) or getattr(content, "carried", None)
        if self.reading.flags.keep and not is_carrying:
            raise InputError(f"--keep names columns of a table, but {record.id} is not a row of one.")
        if isinstance(content, InputError):
            return [record._replace(content=InputError(str(content)))]  # without the frames that it holds
        return fitted_records(record, contract) if isinstance(content, Series) else [record]


def fitted_records(record: Record, contract: ImageContract | SignalContract) -> list[Record]:
    """A record for the sample, for each window, or for why there is none."""
    try:
        fitted = fit(record.read(), contract)
    except InputError as error:
        return [record._replace(content=error.with_traceback(None))]
    windows = contract.windows if contract.kind == "signal" else None
    records = []
    for index, sample in enumerate(fitted if isinstance(fitted, list) else [fitted]):
        window = Window(index * windows.stride, index * windows.stride + contract.shape[1]) if windows else None
        content = sample if isinstance(sample, InputError) else Ready(sample)
        records.append(Record(record.id, None, content, None, record.carried, window))
    return records


def _with_its_file(record: Record) -> Record:
    """A worker on another machine reads from an object store by itself, but not from this disk."""
    is_on_this_disk = isinstance(record.content, ImageToRead) and not record.content.file.filesystem
    return record.opened() if is_on_this_disk else record


def _size(record: Record) -> int:
    match record.content:
        case ImageToRead(file):
            return file.size
        case Stack():
            return CHUNK_BYTES
        case Ready(array) | (np.ndarray() as array):
            return array.nbytes
        case ImageFile(content) | partial(args=[bytes() as content, *_]):
            return len(content)
    return 0
