"""An array in a .npy or IDX file, read whole or a slice at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from convserve.errors import InputError
from convserve.inputs.arrays import npy_header
from convserve.items import Array

SLICE_VALUES = 200_000
READ_BYTES = 1 << 24


@dataclass(frozen=True)
class StoredArray:
    stream: IO[bytes]  # at the first value
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_fortran: bool = False

    @classmethod
    def of_npy(cls, stream: IO[bytes]) -> "StoredArray":
        shape, is_fortran, dtype = npy_header(stream)
        return cls(stream, shape, dtype, is_fortran)

    @classmethod
    def of_idx(cls, stream: IO[bytes]) -> "StoredArray":
        magic = stream.read(4)
        if len(magic) < 4 or not magic.startswith(b"\0\0\x08") or len(sides := stream.read(4 * magic[3])) % 4:
            raise InputError("The file is damaged, or its values are not unsigned bytes.")
        if math.prod(shape := tuple(np.frombuffer(sides, ">u4").tolist())) >= 2**62 or len(shape) > 4:
            raise InputError("The file's header is damaged.")
        return cls(stream, shape, np.dtype(np.uint8))

    @property
    def can_slice(self) -> bool:
        return len(self.shape) > 1 and all(self.shape) and not self.is_fortran

    def whole(self) -> Array:
        values = self._read(math.prod(self.shape))
        if values.size < math.prod(self.shape):
            raise self._cut_short()
        return values.reshape(self.shape, order="F" if self.is_fortran else "C")

    def slices(self) -> Iterator[tuple[int, Array]]:
        """Along the first axis, each with its first index."""
        count, *sample = self.shape
        size = math.prod(sample)
        step = max(1, SLICE_VALUES // size)
        for start in range(0, count, step):
            wanted = min(step, count - start)
            values = self._read(wanted * size)
            if whole := values.size // size:
                yield start, values[: whole * size].reshape(whole, *sample)
            if whole < wanted:
                raise self._cut_short()

    def _read(self, count: int) -> Array:
        """Up to that many values, in steps, so that a false header cannot claim the memory."""
        size, content = count * self.dtype.itemsize, bytearray()
        while more := self.stream.read(min(READ_BYTES, size - len(content))):
            content += more
        return np.frombuffer(content, self.dtype, len(content) // self.dtype.itemsize)

    def _cut_short(self) -> InputError:
        return InputError(f"The file is damaged or cut short: its header promises the shape {list(self.shape)}.")
