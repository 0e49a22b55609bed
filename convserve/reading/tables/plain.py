"""A request's CSV that is nothing but a signal: commas, numbers as JSON writes them, and perhaps a line of names.

What its columns mean is asked of the ordinary code once for each header, and remembered. Whatever could have another
reading, or could fail, is left to that code too, so the answers and the messages are the same.
"""

import io
import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from convserve.errors import InputError
from convserve.items import Array, Batch, Item
from convserve.reading.json_text import parse_request_json
from convserve.reading.options import ReadOptions
from convserve.reading.tables.binding import RISING_ROWS, bind_layout
from convserve.reading.tables.cells import is_number
from convserve.reading.tables.delimited import read_delimited
from convserve.reading.tables.names import has_role
from convserve.store.contract import SignalContract

IN_NUMBERS = b"0123456789+-.eE "
NAMES = re.compile(rb'(?:("?)[A-Za-z][\w ./()^%-]*+\1(?:, ?|\Z))+')
LONGEST_HEADER, MOST_HEADERS = 1 << 16, 64
LARGEST = 1e11  # A larger value may be a date in digits, or be refused, which needs its line and column.


def read_plain(content: bytes, item: Item, options: ReadOptions) -> list[Item] | None:
    contract = options.contract
    if item.id or type(contract) is not SignalContract or not options.plain_shapes:
        return None
    if len(content) > options.limits.max_values // 2:
        return None
    text, header = (content.replace(b"\r\n", b"\n") if b"\r" in content else content).removesuffix(b"\n"), b""
    if text[:1] not in IN_NUMBERS:
        header, _, text = text.partition(b"\n")
    values = _numbers(text, options)
    if values is None or (not header and _may_count(values)):
        return None
    rows, width = values.shape
    if (columns := _columns(header, width, rows == 1, options)) is None:
        return None
    values = values[:, columns]
    if width == contract.shape[0]:
        if rows not in contract.lengths:
            return None
        item.value = values.T
    else:
        first_line = 1 + bool(header)
        item.value = values if rows == 1 else Batch(values, list(map(str, range(first_line, first_line + rows))), 0)
    return [item]


def read_plain_rows(contents: Sequence[bytes], options: ReadOptions) -> Array | None:
    """Return [body, channel, step] if each body is one line that holds a whole signal, and otherwise None."""
    text = b"\n".join([content.removesuffix(b"\n") for content in contents])
    if len(text) > options.limits.max_values // 2 or (values := _numbers(text, options)) is None:
        return None
    rows, width = values.shape
    if rows != len(contents) or width == 1 or (1, width) not in options.plain_shapes:
        return None
    columns = _columns(b"", width, True, options)
    return None if columns is None else values[:, None, columns]


def _numbers(text: bytes, options: ReadOptions) -> Array | None:
    marks = text.translate(None, IN_NUMBERS) + b"\n"
    width = marks.find(b"\n") + 1
    rows = len(marks) // width
    if marks != (b"," * (width - 1) + b"\n") * rows:
        return None
    try:
        values = np.asarray(parse_request_json(b"[%s]" % text.replace(b"\n", b","), options.limits), np.float64)
    except (InputError, OverflowError):
        return None
    is_sound = len(values) == rows * width and np.abs(values).max() < LARGEST
    return values.reshape(rows, width) if is_sound else None


def _may_count(values: Array) -> bool:
    """Without names, the first row may number the columns, and the first column may number the rows."""
    if 1 in values.shape:
        return False
    first_column = values[:RISING_ROWS, 0].tolist()
    rises = len(first_column) == RISING_ROWS and first_column == sorted(set(first_column))
    return rises or values[0, :2].tolist() in ([0, 1], [1, 2])


def _columns(header: bytes, width: int, is_alone: bool, options: ReadOptions) -> Array | slice | None:
    known, key = options.known_headers, (header, width, is_alone)
    try:
        return known[key]
    except KeyError:
        if len(header) > LONGEST_HEADER or (header and not NAMES.fullmatch(header)):
            return None
    columns = None
    with suppress(InputError):
        columns = _bound(header, width, is_alone, options)
    if len(known) >= MOST_HEADERS:
        known.clear()
    known[key] = columns
    return columns


def _bound(header: bytes, width: int, is_alone: bool, options: ReadOptions) -> Array | slice | None:
    """Return the columns in the model's order, if a table of any numbers under this header would use them all."""
    contract = options.contract
    assert isinstance(contract, SignalContract)
    has_row_per_sample = contract.shape == (1, width) and not contract.variable_length
    if contract.shape[1] <= 2 or not (has_row_per_sample or width == contract.shape[0]):
        return None
    rows = (b"0.5," * (width - 1) + b"0.5\n") * (1 if is_alone else 2)
    table = next(read_delimited(io.BytesIO(header + b"\n" + rows if header else rows), Item(""), options)).value
    if bool(table.names) != bool(header) or table.head.faults or table.width != width:
        return None
    layout = bind_layout(table, options, False, "")
    is_by_name = options.columns and options.columns.width is None
    if any(is_number(name) or (has_role(name) and not is_by_name) for name in table.names or ()):
        return None  # What such a column is depends on the values in it.
    if layout.rows != ("samples" if has_row_per_sample else "steps") or sorted(layout.features) != list(range(width)):
        return None
    return slice(None) if layout.features == sorted(layout.features) else np.array(layout.features)
