"""MATLAB's .mat files, through SciPy. Variables are told apart by their shapes, since their names vary by file."""

import io
import re
import struct
import warnings
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from convserve.errors import InputError, LayoutError, LimitError, missing_extra, some
from convserve.items import Array, Item, Signal
from convserve.limits import MIB
from convserve.reading.array_files import LABEL_KEY, with_labels
from convserve.reading.arrays import read_array
from convserve.reading.options import ReadOptions
from convserve.reading.tables.names import key, listed
from convserve.reading.tables.table import Block, Table

RATE_NAME = re.compile(r"(.*_)?(fs|sr|sfreq|srate|sampl(e|ing)_?(rate|freq(uency)?))(_?hz)?", re.I)
HEADER_BYTES, MATRIX, COMPRESSED = 128, 14, 15
ELEMENT_TYPES = {1, 2, 3, 4, 5, 6, 7, 9, 12, 13, 16, 17, 18}
PLAIN_CLASSES = {2, 4, *range(6, 16)}  # These are structs, text and the kinds of number.


def read_matlab(content: bytes, item: Item, options: ReadOptions) -> Iterable[Item]:
    variables = dict(_flat(_loaded(content, options)))
    rates = [float(value) for name, value in variables.items() if value.ndim == 0 and RATE_NAME.fullmatch(name)]
    rate = rates[0] if rates and 1e-9 < rates[0] < 1e9 else options.flags.rate
    arrays = {name: value for name, value in variables.items() if value.size > 1}
    numeric = {name: value for name, value in arrays.items() if value.dtype.kind != "U"}
    if not numeric:
        raise InputError("The .mat file holds no array of real numbers.")
    largest = max(value.size for value in numeric.values())
    wanted = listed(options.flags.channels) or list(map(str, options.columns.features if options.columns else ()))
    if any(value.ndim > 1 and value.size == largest for value in arrays.values()):
        items = _matrix(arrays, item, replace(options, flags=replace(options.flags, rate=rate)))
        return (_with_rate(found, rate) for found in items) if rates and options.contract is None else items
    vectors = {name: value for name, value in numeric.items() if 2 * value.size > largest and value.ndim == 1}
    if len(vectors) == 1 and len(wanted) <= 1 and not (options.flags.channels and options.contract is None):
        return [replace(item, value=Signal(next(iter(vectors.values()))[None], rate=rate))]
    names = _column_names(list(vectors), wanted)
    steps = min(map(len, vectors.values()))
    if steps < largest:
        raise InputError(f"The variables {some(list(vectors))} differ in length. Save those of one length.")
    block = Block(np.column_stack(list(vectors.values())).astype(np.float64), range(1, steps + 1))
    return [replace(item, value=Table(names, block, row_word="row", rate=rate))]


def _matrix(arrays: dict[str, Array], item: Item, options: ReadOptions) -> Iterable[Item]:
    """As in an .npz, --channels and --label name variables."""
    flags = options.flags
    labels = [name for name in arrays if name == flags.label or (not flags.label and LABEL_KEY.fullmatch(name))]
    matrices = [name for name, value in arrays.items() if value.ndim > 1 and name not in labels]
    if flags.channels in matrices:
        matrices, options = [flags.channels], replace(options, flags=replace(flags, channels=None))
    if len(matrices) != 1:
        raise LayoutError(f"The file holds {some(list(arrays))}. Name the samples with --channels.")
    if labels:
        return with_labels(arrays[matrices[0]], arrays[labels[0]], item, options)
    return read_array(arrays[matrices[0]], item, options)


def _with_rate(item: Item, rate: float | None) -> Item:
    """A bare array would lose the file's rate. With no model to ask, the shorter axis has the channels."""
    if isinstance(item.value, np.ndarray) and item.value.ndim <= 2:
        values = np.atleast_2d(item.value)
        item.value = Signal(values if len(values) <= values.shape[1] else values.T, rate=rate)
    return item


def _column_names(variables: list[str], wanted: list[str]) -> list[str]:
    """X097_DE_time and X098_DE_time are one channel: it is called DE if that is asked for, and else DE_time."""
    starts = {variable.partition("_")[0] for variable in variables}
    share_a_start = len(variables) > 1 and len(starts) == 1 and all("_" in variable for variable in variables)
    names = [variable.partition("_")[2] if share_a_start else variable for variable in variables]
    for name in wanted:
        holding = [at for at, variable in enumerate(variables) if f"_{key(name)}_" in f"_{key(variable)}_"]
        if len(holding) == 1:
            names[holding[0]] = name
    return names


def _flat(variables: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Array]]:
    for name, value in variables.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{name}_")
        elif isinstance(value, np.ndarray | int | float):
            array = np.asarray(value)
            if array.dtype.kind in "fiu" or (array.dtype.kind == "U" and LABEL_KEY.fullmatch(name)):
                yield prefix + name, array


def _loaded(content: bytes, options: ReadOptions) -> dict[str, Any]:
    try:
        from scipy.io import loadmat
    except ImportError:
        raise missing_extra("Reading .mat files", "recordings") from None
    if content[124:HEADER_BYTES] != b"\0\1IM":
        raise InputError("This .mat file is of version 7.3, or big-endian. Save it with save(..., '-v7').")
    # A small request is read on the event loop, so it may not unpack into a large one.
    room = min(options.limits.max_body_bytes, MIB + 50 * len(content)) if options.is_request else 1 << 40
    try:
        plain = [content[:HEADER_BYTES]]
        for kind, data in _elements(memoryview(content)[HEADER_BYTES:]):
            whole = zlib.decompressobj().decompress(data, room + 1) if kind == COMPRESSED else _tag(kind, data) + data
            if (room := room - len(whole)) < 0:
                raise LimitError("The .mat file unpacks to more than a request may hold. Send less, or uncompressed.")
            plain += [whole for inner, matrix in _elements(memoryview(whole)) if inner == MATRIX and _is_plain(matrix)]
        with warnings.catch_warnings(action="ignore"):
            variables: dict[str, Any] = loadmat(io.BytesIO(b"".join(plain)), simplify_cells=True)
        return variables
    except (LimitError, MemoryError):
        raise
    except Exception as error:  # SciPy's parser raises many types.
        raise InputError(f"The .mat file is damaged or cut short ({str(error)[:200]}).") from None


def _is_plain(matrix: memoryview, depth: int = 0) -> bool:
    """SciPy trusts a variable's types and sizes, and crashes on false ones. Cells and objects hold no signal."""
    parts = list(_elements(matrix))
    if not parts:
        return True
    flags = parts[0][1]
    if len(flags) != 8:
        raise ValueError("a variable's header is wrong")
    if flags[0] not in PLAIN_CLASSES:
        return False
    sides = np.frombuffer(parts[1][1], "<i4")
    size = abs(int(np.prod(sides, dtype=object)))
    is_complex, is_struct = bool(flags[1] & 8), flags[0] == 2
    if is_complex or depth > 8 or (is_struct and size != 1):
        return False
    own = parts[:5] if is_struct else parts
    has_its_parts = len(own) == (5 if is_struct else 4) and all(found in ELEMENT_TYPES for found, _ in own)
    if not has_its_parts or len(sides) < 2 or sides.min() < 0 or size > len(matrix):
        raise ValueError("a variable's header is wrong")
    return all(found == MATRIX and _is_plain(field, depth + 1) for found, field in parts[len(own) :])


def _elements(data: memoryview) -> Iterator[tuple[int, memoryview]]:
    while data:
        kind, size = struct.unpack_from("<II", data)
        start = 4 if kind >> 16 else 8  # A small element keeps its size and its data within the tag.
        kind, size = (kind & 0xFFFF, kind >> 16) if kind >> 16 else (kind, size)
        if start + size > (8 if start == 4 else len(data)):
            raise ValueError("an element runs past the end")
        yield kind, data[start : start + size]
        data = data[start + size + (0 if kind == COMPRESSED else -(start + size) % 8) :]


def _tag(kind: int, data: memoryview) -> bytes:
    return struct.pack("<II", kind, len(data))
