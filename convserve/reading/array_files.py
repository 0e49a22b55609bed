"""Arrays in NumPy's .npy and .npz and in MNIST's IDX, with the labels that lie beside them."""

import gzip
import io
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from convserve.errors import InputError
from convserve.items import Array, File, Item
from convserve.reading.arrays import each_row, read_array
from convserve.reading.datasets.splits import SPLIT_WORDS
from convserve.reading.options import ReadOptions
from convserve.reading.tables.cells import text
from convserve.reading.tables.names import listed

READ_BYTES = 1 << 24
LABEL_KEY = re.compile(r"(?i)(.*_)?(y|labels?|targets?|class(es)?)(_.*)?")


@dataclass(frozen=True)
class StoredArray:
    """An array that is still in its file. It is read once: whole, or in slices from first to last."""

    stream: IO[bytes]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, *_: object, **__: object) -> Array:
        return self._read(self.size, least=self.size).reshape(self.shape)

    def __getitem__(self, rows: slice) -> Array:
        """A file that breaks off gives its last whole rows, and raises at the next call."""
        row_size = math.prod(self.shape[1:])
        values = self._read((min(rows.stop, len(self)) - rows.start) * row_size, least=row_size)
        return values[: values.size // row_size * row_size].reshape(-1, *self.shape[1:])

    def _read(self, count: int, least: int) -> Array:
        content = bytearray()  # It grows in steps, so that a false header cannot claim the memory.
        while more := self.stream.read(min(READ_BYTES, count * self.dtype.itemsize - len(content))):
            content += more
        if len(content) < least * self.dtype.itemsize:
            raise InputError(f"The file is damaged or cut short: its header promises the shape {list(self.shape)}.")
        return np.frombuffer(content, self.dtype, len(content) // self.dtype.itemsize)


def read_npy(stream: IO[bytes], item: Item, options: ReadOptions) -> Iterable[Item]:
    array, labels_file = _npy(stream), options.flags.label or ""
    if not labels_file.lower().endswith(".npy"):
        return read_array(array, item, options)
    with Path(labels_file).open("rb") as labels:
        return with_labels(array, np.asarray(_npy(labels)), item, options)


def read_npz(members: dict[str, File], item: Item, options: ReadOptions) -> Iterator[Item]:
    """Of Keras's x_train, y_train, x_test and y_test, one split is read."""
    keys, flags = [name.removesuffix(".npy") for name in members if name.endswith(".npy")], options.flags
    usable = [key for key in keys if any(word in key.lower() for word in SPLIT_WORDS[options.split])] or keys
    labels = [flags.label] if flags.label else list(filter(LABEL_KEY.fullmatch, usable))
    samples = listed(flags.channels) or [key for key in usable if key not in labels]
    if len(samples) != 1 or len(labels) > 1 or not {*labels, *samples} <= set(keys):
        raise InputError(
            f"The archive holds the arrays {', '.join(keys)}. Name the samples with --channels and the labels "
            "with --label."
        )
    options = replace(options, flags=replace(flags, channels=None))  # That flag named an array, and no columns.
    with members[f"{samples[0]}.npy"].open() as stream:
        if not labels:
            yield from read_array(_npy(stream), item, options)
            return
        with members[f"{labels[0]}.npy"].open() as label_stream:
            yield from with_labels(_npy(stream), np.asarray(_npy(label_stream)), item, options)


def read_idx(stream: IO[bytes], item: Item, options: ReadOptions) -> Iterator[Item]:
    images, labels_file = _idx(stream), item.value.labels if type(item.value) is File else None
    if labels_file is None:
        yield from read_array(images, item, options)
    else:
        with labels_file.open() as file:
            content = file.read()
        labels = _idx(io.BytesIO(gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content))
        yield from with_labels(images, np.asarray(labels), item, options)
    if stream.read(1):  # This also makes gzip compare its checksum.
        raise InputError("The file is damaged: it holds more than its header says.")


def with_labels(samples: Any, labels: Array, item: Item, options: ReadOptions) -> Iterable[Item]:
    if item.label is not None or not options.labelled:
        return read_array(samples, item, replace(options, flags=replace(options.flags, label=None)))
    is_one_hot = labels.ndim == 2 and labels.shape[1] > 1 and np.isin(labels, (0, 1)).all()
    if is_one_hot and (labels.sum(axis=1) == 1).all():
        labels = labels.argmax(axis=1)
    if samples.ndim < 2 or labels.size != len(samples):
        raise InputError(
            f"Samples of shape {list(samples.shape)} do not match labels of shape {list(labels.shape)}. "
            "The first axis must count the samples."
        )
    spelled = [
        label.decode(errors="replace") if isinstance(label, bytes) else label for label in labels.ravel().tolist()
    ]
    return each_row(samples, item, list(map(text, spelled)), options)


def _npy(stream: IO[bytes]) -> StoredArray | Array:
    try:
        major, _ = np.lib.format.read_magic(stream)
        read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        shape, is_fortran, dtype = read(stream)
        if dtype.hasobject:
            raise ValueError("it holds pickled Python objects; save an array of numbers")
        if min(shape, default=0) < 0 or dtype.itemsize == 0 or dtype.subdtype:
            raise ValueError("its header is damaged")
        np.broadcast_to(np.zeros((), np.uint8), shape)  # This raises for a shape that no array can have.
    except Exception as error:  # the header is a Python literal, whose parser raises many types
        raise InputError(f"Cannot read the .npy data: {str(error)[:200]}.") from None
    if is_fortran:  # Its rows are spread over the whole file.
        return np.asarray(StoredArray(stream, shape[::-1], dtype)).T
    return StoredArray(stream, shape, dtype) if all(shape) else np.empty(shape, dtype)


def _idx(stream: IO[bytes]) -> StoredArray:
    magic = stream.read(4)
    if len(magic) < 4 or not magic.startswith(b"\0\0\x08") or len(sides := stream.read(4 * magic[3])) % 4:
        raise InputError("The file is damaged, or its values are not unsigned bytes.")
    shape = tuple(np.frombuffer(sides, ">u4").tolist())
    if not shape or not 0 < math.prod(shape) < 2**62:
        raise InputError("The file's header is damaged.")
    return StoredArray(stream, shape, np.dtype(np.uint8))
