"""An array in a .npy or IDX file, read whole or a slice at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from convserve.errors import InputError
from convserve.inputs.arrays import npy_header
from convserve.inputs.raw import Array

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
        return cls(stream, tuple(np.frombuffer(sides, ">u4").tolist()), np.dtype(np.uint8))

    @property
    def can_slice(self) -> bool:
        return len(self.shape) > 1 and all(self.shape) and not self.is_fortran

    def whole(self) -> Array:
        return self._next(self.shape)

    def slices(self) -> Iterator[tuple[int, Array]]:
        """Along the first axis, each with its first index."""
        count, *sample = self.shape
        step = max(1, SLICE_VALUES // math.prod(sample))
        for start in range(0, count, step):
            yield start, self._next((min(step, count - start), *sample))

    def _next(self, shape: tuple[int, ...]) -> Array:
        size, content = math.prod(shape) * self.dtype.itemsize, bytearray()
        while len(content) < size:  # in steps, so that a false header cannot claim the memory
            if not (more := self.stream.read(min(READ_BYTES, size - len(content)))):
                raise InputError(f"The file is damaged or cut short: its header promises the shape {list(self.shape)}.")
            content += more
        return np.frombuffer(content, self.dtype).reshape(shape, order="F" if self.is_fortran else "C")
