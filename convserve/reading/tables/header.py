"""Finding the header and the data among the rows of a text file or a sheet, as people save them."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, dropwhile, takewhile

import numpy as np

from convserve.errors import InputError
from convserve.items import Array
from convserve.reading.options import ReadOptions
from convserve.reading.tables.cells import is_missing, is_number, number, text
from convserve.reading.tables.names import LABEL, key, listed
from convserve.reading.tables.table import EmptyRowError, ParsedBlock, Row, Table

HEAD_ROWS = 50
JUDGED_COLUMNS = 64
RULE = re.compile(r"[-=_*]{3,}")
SUMMARY = re.compile(r"(grand |sub)?totals?:?|sum:?", re.I)
FAILED = re.compile(r"nan|n/?a|null|none|\?|-?inf|err(or)?\b.*|fail\w*|invalid|timeout|overflow|#[A-Z/0]+[!?]?", re.I)
UNIT_ROWS = 2

Cells = Sequence[object]


def table_with_header(rows: Iterable[Row], options: ReadOptions) -> Table:
    rest = (row for row in rows if not (isinstance(row[1], list) and _is_decoration(row[1])))
    head: list[Row] = []
    filled: list[Row] = []
    while len(filled) < HEAD_ROWS and (row := next(rest, None)):
        head.append(row)
        filled += [] if _is_empty(row[1]) else [row]
    readable = [(line, cells) for line, cells in filled if isinstance(cells, list)]
    header_at, data_at = _Head([_judged(cells) for _, cells in readable], _expected_names(options)).locate()
    header = None if header_at is None else readable[header_at][1]
    data = [cells for _, cells in readable[data_at:]]
    above = readable[data_at - 1][0] if data_at else 0
    has_only_a_title = data_at and header is None
    body: Iterator[Row] = chain((row for row in head if row[0] > above), rest)
    if has_only_a_title:
        body = dropwhile(lambda row: _is_empty(row[1]), body)
    width = len(_trimmed(header or max(data, key=len, default=[])))
    # In one column, a spreadsheet writes an empty cell as a blank line. So does a file with every line doubled.
    is_double_spaced = len(head) >= 2 * len(filled) - 1
    least_cells = 0 if width == 1 and not is_double_spaced else width
    if header is None:
        body = _with_empty_rows_as_faults(body, least_cells, None)
        return Table.of_rows(None, ((line, _trimmed(row) if isinstance(row, list) else row) for line, row in body))
    body = _with_empty_rows_as_faults(_without_total(_with_odd_blocks_split(body, header), data), least_cells, header)
    return Table.of_rows([text(cell) for cell in _trimmed(header)], (_fitted_to(row, width) for row in body))


def _is_empty(cells: object) -> bool:
    return isinstance(cells, list) and all(isinstance(cell, str) and not cell.strip(" \t\0") for cell in cells)


def _is_decoration(cells: Cells) -> bool:
    """A rule and a comment hold no data."""
    for cell in cells:
        if not isinstance(cell, str):
            return False
        if cell := cell.strip():
            if cell[0] not in "#-=_*" or cell[1:2].isdigit():
                return False
            is_rule = bool(RULE.fullmatch(cell)) and not any(map(is_number, cells))
            return is_rule or (cell.startswith("# ") and len(_trimmed(cells)) == 1)
    return False


def _judged(cells: Cells) -> Cells:
    """Keep the first columns and the last, where a label is most often."""
    return (
        cells
        if len(cells) <= JUDGED_COLUMNS
        else [*cells[: JUDGED_COLUMNS - 1], *(cell for cell in cells[-1:] if not is_number(cell))]
    )


def _trimmed(cells: Cells) -> Cells:
    end = len(cells)
    while end and cells[end - 1] == "":
        end -= 1
    return cells[:end]


def _expected_names(options: ReadOptions) -> set[str]:
    flags, stored = options.flags, options.columns.features if options.columns else ()
    names = [flags.label, flags.time, *listed(flags.id), *listed(flags.channels), *stored]
    return {key(name) for name in names if name and isinstance(name, str) and not is_number(name)}


class _Head:
    """The first rows of a table, and the rules that tell titles, the header, units and data apart by a row's index."""

    def __init__(self, rows: list[Cells], expected: set[str]) -> None:
        self._rows, self._expected = rows, expected
        self._number_at = [[is_number(cell) for cell in row] for row in rows]
        counts = Counter(column for row in self._number_at for column, found in enumerate(row) if found)
        self._numeric_columns = {column for column, count in counts.items() if 2 * count > max(counts.values())}
        self._filled = [sum(cell != "" for cell in row) for row in rows]
        self._width = Counter(reversed(self._filled)).most_common(1)[0][0] if rows else 0

    def locate(self) -> tuple[int | None, int]:
        """Return the header's row, if any, and the first row of data."""
        indexes = range(len(self._rows))
        data = next(filter(self._begins_the_data, indexes), len(indexes))
        if candidates := list(filter(self._is_all_words, range(data))):
            header = max(candidates, key=self._likeness_to_a_header)
            below = indexes[header + 1 : header + 1 + UNIT_ROWS]
            return header, header + 1 + len(list(takewhile(self._describes_columns, below)))
        if data + 1 < len(indexes) and self._is_header_with_numbers(data):
            return data, data + 1 + self._is_an_even_axis(data + 1)
        return None, next((index for index in indexes if any(self._number_at[index]) or self._has_failed(index)), 0)

    def _is_full(self, index: int) -> bool:
        """A title fills few cells."""
        return 2 * self._filled[index] > self._width

    def _is_all_words(self, index: int) -> bool:
        return self._is_full(index) and not any(self._number_at[index])

    def _is_full_of_numbers(self, index: int) -> bool:
        in_place = (found for column, found in enumerate(self._number_at[index]) if column in self._numeric_columns)
        return self._is_full(index) and any(in_place)

    def _begins_the_data(self, index: int) -> bool:
        row = self._rows[index]
        is_all_missing = all(map(is_missing, row)) and not set(row) <= {"", "-"}  # A dash may say "no unit".
        return self._is_full_of_numbers(index) or is_all_missing or self._has_failed(index)

    def _likeness_to_a_header(self, index: int) -> tuple[int, ...]:
        """Of equals, the first wins, since units stand below. In a narrow table the last does, as titles look full."""
        different_cells = len(set(map(str, self._rows[index])))
        return self._known_names(index), self._filled[index], different_cells, index if self._width <= 2 else -index

    def _is_header_with_numbers(self, index: int) -> bool:
        has_a_sign = self._known_names(index) or self._counts_columns(index) or self._names_an_axis(index)
        has_a_sign = has_a_sign or self._is_an_even_axis(index)
        return self._is_full_of_numbers(index) and bool(has_a_sign)

    def _known_names(self, index: int) -> int:
        """Count the names that we look for. One that comes again further down is a value, such as a class."""
        words = {column: key(cell) for column, cell in enumerate(self._rows[index]) if isinstance(cell, str)}
        known = [column for column, word in words.items() if word in self._expected or LABEL.fullmatch(word)]
        has_numbers = any(self._number_at[index])
        return sum(not (has_numbers and self._recurs(index, column)) for column in known)

    def _measured(self, index: int) -> list[str]:
        """Return what stands in the columns that hold numbers elsewhere."""
        cells = (cell for column, cell in enumerate(self._rows[index]) if column in self._numeric_columns)
        return list(filter(None, map(text, cells)))

    def _has_failed(self, index: int) -> bool:
        """A row of data may have every value missing. Taking it for a header or for units would lose it."""
        measured = self._measured(index)
        return bool(measured) and all(map(FAILED.fullmatch, measured))

    def _holds_units(self, index: int) -> bool:
        is_as_wide = 2 * len(self._rows[index]) > self._width
        is_words = not (any(self._number_at[index]) or self._has_failed(index))
        return is_as_wide and is_words and bool(self._measured(index))

    def _describes_columns(self, index: int) -> bool:
        return self._holds_units(index) or self._is_an_even_axis(index)

    def _is_an_even_axis(self, index: int) -> bool:
        """Wavelengths or wavenumbers run in nearly even steps, as no row of data below them does."""
        if index + 2 >= len(self._rows) or any(self._recurs(index, column) for column in self._words(index)):
            return False
        own, *below = (np.diff(self._numbers(row)[-JUDGED_COLUMNS // 2 :]) for row in range(index, index + 3))
        return len(own) >= 8 and _are_even(own) and not any(map(_are_even, below)) and bool(self._words(index))

    def _words(self, index: int) -> list[int]:
        return [column for column, cell in enumerate(self._rows[index]) if not is_number(cell)]

    def _recurs(self, index: int, column: int) -> bool:
        return any(column < len(row) and row[column] == self._rows[index][column] for row in self._rows[index + 1 :])

    def _numbers(self, index: int) -> Array:
        return np.array([number(cell) for cell in self._rows[index] if is_number(cell)])

    def _counts_columns(self, index: int) -> bool:
        """Pandas writes the header 0,1,2,... for unnamed columns."""
        counted, below = [text(cell) for cell in self._rows[index] if is_number(cell)], self._numbers(index + 1)
        counts = [[str(n) for n in range(start, start + len(counted))] for start in (0, 1)]
        if len(counted) < 2 or counted not in counts:
            return False
        if len(counted) >= 8:
            return not _is_monotonic(below)
        stands_apart = not np.array_equal(below, np.rint(below)) or np.abs(below).max(initial=0) > 100
        return counted[0] == "0" and bool(stands_apart)

    def _names_an_axis(self, index: int) -> bool:
        """A header may be wavelengths or times in order, beside a word that is no class."""
        words = [column for column, cell in enumerate(self._rows[index]) if not (is_number(cell) or is_missing(cell))]
        if not words or len(self._rows) <= 8 or any(self._recurs(index, column) for column in words):
            return False
        axis = self._numbers(index)
        return len(axis) >= 8 and _is_monotonic(axis) and not _is_monotonic(self._numbers(index + 1))


def _are_even(steps: Array) -> bool:
    with np.errstate(invalid="ignore"):
        return bool(len(steps) and steps[0] and (np.abs(np.diff(steps)) < 0.05 * np.abs(steps[1:])).all())


def _is_monotonic(values: Array) -> bool:
    return bool((values[1:] > values[:-1]).all() or (values[1:] < values[:-1]).all())


def _with_empty_rows_as_faults(body: Iterable[Row], least_cells: int, header: Cells | None) -> Iterator[Row]:
    """A row whose cells are all empty is a sample or a step that is missing, unless no data follows it."""
    empty_lines: list[int] = []
    for line, cells in body:
        if isinstance(cells, list) and _is_empty(cells):
            empty_lines += [line] if len(cells) >= least_cells else []
        elif cells == header:  # These are files joined end to end.
            empty_lines = []
        else:
            if empty_lines:
                yield from ((empty, EmptyRowError(f"Line {empty} has only empty cells.")) for empty in empty_lines)
                empty_lines = []
            yield line, cells


def _without_total(body: Iterable[Row], first_rows: list[list[object]]) -> Iterator[Row]:
    """A last row called a total is one if it adds up or is no whole sample. Otherwise "sum" is a label or an id."""
    numeric = [column for column, cell in enumerate(first_rows[0] if first_rows else ()) if column and is_number(cell)]
    is_a_class = sum(_is_called_total(cells) for cells in first_rows) > 1
    checked, total, size = numeric[len(numeric) // 2] if numeric else 0, 0.0, 0.0
    held: list[Row] = []
    for row in body:
        if held and _is_empty(row[1]):
            held.append(row)
            continue
        if _is_called_total(row[1]):
            held, passed = [row], held
        else:
            held, passed = [], [*held, row]
        for _, cells in passed:
            value = _sum_in_column(cells, checked)
            total, size = total + value, size + value * value
        yield from passed
    if held and isinstance(cells := held[0][1], list):
        # Each cell may have been rounded when it was saved.
        adds_up = abs(_sum_in_column(cells, checked) - total) <= 1e-3 * abs(total) + 5e-3 * math.sqrt(size)
        is_incomplete = not all(column < len(cells) and is_number(cells[column]) for column in numeric)
        if not (adds_up or (is_incomplete and not is_a_class)):
            yield held[0]


def _is_called_total(cells: object) -> bool:
    return isinstance(cells, list) and bool(cells and isinstance(cells[0], str) and SUMMARY.fullmatch(cells[0].strip()))


def _sum_in_column(cells: object, column: int) -> float:
    value = math.nan
    if isinstance(cells, ParsedBlock) and column in cells.parsed:
        value = float(cells.values[:, cells.parsed.index(column)].sum())
    elif isinstance(cells, list) and column < len(cells):
        value = number(cells[column], decimal_comma="," in str(cells[column]))
    return value if math.isfinite(value) else 0.0


def _fitted_to(row: Row, width: int) -> Row:
    line, cells = row
    if isinstance(cells, InputError | ParsedBlock) or len(cells) == width:
        return row
    if len(_trimmed(cells)) <= width < len(cells):
        return line, cells[:width]
    cause = " A decimal comma needs quotes, or ';' between the cells." if len(cells) > width else ""
    if len(cells) == width + 1:
        cause += " If the first cell is the row's name, as R writes it, name that column in the header."
    return line, InputError(f"Line {line} has {len(cells)} cells, but the header has {width}.{cause}")


def _with_odd_blocks_split(body: Iterable[Row], header: Cells) -> Iterator[Row]:
    """A block is taken row by row if it differs from the header in width, or may repeat a header of numbers."""
    width = len(_trimmed(header))
    for row in body:
        if isinstance(block := row[1], ParsedBlock) and (
            block.width != width or (block.values == [number(header[at]) for at in block.parsed]).all(axis=1).any()
        ):
            yield from zip(block.lines, block.cells.tolist(), strict=True)
        else:
            yield row
