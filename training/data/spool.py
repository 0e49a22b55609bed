"""Large pictures wait on disk, so that memory does not grow with their pixels."""

import io
import os
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from convserve.items import Array, File, Sample
from convserve.preprocessing.pixels import WHITE


class Spool:
    """The file has no name, so it goes when the run does, however that ends."""

    def __init__(self, folder: Path | None) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def keep(self, content: bytes) -> File:
        start, size = self._file.tell(), len(content)
        self._file.write(content)
        self._file.flush()
        return File(lambda: io.BytesIO(os.pread(self._file.fileno(), size, start)), size)


class SpooledSamples:
    """They are indexed like an array. A picture of 8 bits is kept in 8 bits."""

    def __init__(self, shape: tuple[int, ...], spool: Spool) -> None:
        self._shape, self._spool = shape, spool
        self._kept: list[tuple[File, bool]] = []

    def append(self, sample: Sample) -> None:
        rounded = np.rint(sample * WHITE).astype(np.uint8)
        is_8_bit = np.array_equal(rounded / WHITE, sample)
        self._kept.append((self._spool.keep((rounded if is_8_bit else sample).tobytes()), is_8_bit))

    def __len__(self) -> int:
        return len(self._kept)

    def __iter__(self) -> Iterator[Sample]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, indices: int | Array) -> Array:
        if isinstance(indices, np.ndarray):
            return np.array([self[index] for index in indices.tolist()], np.float32).reshape(-1, *self._shape)
        file, is_8_bit = self._kept[indices]
        values: Array = np.frombuffer(file.open().read(), np.uint8 if is_8_bit else np.float32).reshape(self._shape)
        return values / WHITE if is_8_bit else values
