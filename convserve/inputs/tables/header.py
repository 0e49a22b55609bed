"""Finding the header and the data among the rows of a text file or a sheet, as people save them."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

import numpy as np

from convserve.errors import InputError
from convserve.inputs.raw import Reading
from convserve.inputs.tables import names
from convserve.inputs.tables.cells import is_missing, is_number, number, text
from convserve.inputs.tables.table import ParsedBlock, Row, Table
from convserve.items import Array

HEAD_ROWS = 50
JUDGED_COLUMNS = 64
RULE = re.compile(r"[-=_*]{3,}")
SUMMARY = re.compile(r"(grand |sub)?totals?:?|sum:?", re.I)
FAILED = re.compile(r"nan|n/?a|null|none|\?|-?inf|err(or)?\b.*|fail\w*|invalid|timeout|overflow|#[A-Z/0]+[!?]?", re.I)
UNIT_ROWS = 2

Cells = Sequence[object]


def table_with_header(rows: Iterable[Row], reading: Reading) -> Table:
    filled = (row for row in rows if not (isinstance(row[1], list) and _is_decoration(row[1])))
    head = list(islice(filled, HEAD_ROWS))
    readable = [(line, cells) for line, cells in head if isinstance(cells, list)]
    header_at, data_at = _locate([_judged(cells) for _, cells in readable], _expected_names(reading))
    above = readable[data_at - 1][0] if data_at else 0
    body = chain((row for row in head if row[0] > above), filled)
    if header_at is None:
        return Table.of_rows(None, ((line, _trimmed(row) if isinstance(row, list) else row) for line, row in body))
    header = readable[header_at][1]
    return Table.of_rows([text(cell) for cell in _trimmed(header)], _under_header(body, header))


def _is_decoration(cells: Cells) -> bool:
    """An empty row, a rule or a comment."""
    for cell in cells:
        if not isinstance(cell, str):
            return False
        if cell := cell.strip():
            if cell[0] not in "#-=_*" or cell[1:2].isdigit():
                return False
            is_rule = bool(RULE.fullmatch(cell)) and not any(map(is_number, cells))
            return is_rule or (cell.startswith("# ") and len(_trimmed(cells)) == 1)
    return True


def _judged(cells: Cells) -> Cells:
    """The first columns and the last, where a label is most often."""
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


def _expected_names(reading: Reading) -> set[str]:
    flags = reading.flags
    named = [name for name in (flags.label, flags.time, *flags.ids, *flags.channels) if name]
    stored = reading.columns.features if reading.columns else ()
    wanted = [name for name in (*named, *stored) if isinstance(name, str) and not is_number(name)]
    return {names.key(name) for name in wanted}


def _locate(rows: list[Cells], expected: set[str]) -> tuple[int | None, int]:
    """The header's row, if any, and the first row of data. A row of numbers is never taken for a title."""
    number_at = [[is_number(cell) for cell in row] for row in rows]
    counts = Counter(column for row in number_at for column, found in enumerate(row) if found)
    numeric = {column for column, count in counts.items() if 2 * count > max(counts.values())}
    filled = [sum(cell != "" for cell in row) for row in rows]
    width = Counter(reversed(filled)).most_common(1)[0][0] if rows else 0

    def recognised(index: int) -> int:
        """Names that we look for. One that comes again further down is a value, such as a class."""
        keys = [(column, names.key(cell)) for column, cell in enumerate(rows[index]) if isinstance(cell, str)]
        return sum(
            (key in expected or bool(names.LABEL.fullmatch(key)))
            and not (any(number_at[index]) and _recurs(rows, index, column))
            for column, key in keys
        )

    def measured(index: int) -> list[str]:
        """What stands, if anything, in the columns that hold numbers elsewhere."""
        return [word for column, cell in enumerate(rows[index]) if column in numeric and (word := text(cell))]

    def has_failed(index: int) -> bool:
        """A row of data whose every value is missing. Taking it for a header or for units would lose it."""
        return bool(measured(index)) and all(map(FAILED.fullmatch, measured(index)))

    def holds_units(index: int) -> bool:
        is_as_wide = 2 * len(rows[index]) > width
        return is_as_wide and bool(measured(index)) and not (any(number_at[index]) or has_failed(index))

    header = None
    for index, row in enumerate(rows):
        full = 2 * filled[index] > width
        has_numbers = any(number_at[index][column] for column in numeric if column < len(row))
        has_words = not all(is_missing(cell) for cell in row) or set(row) <= {"", "-"}  # "-": no unit
        may_be_header = full and has_numbers and header is None and index + 1 < len(rows)
        if may_be_header and (
            recognised(index) or _counts_columns(row, rows[index + 1]) or _names_an_axis(rows, index)
        ):
            return index, index + 1
        if (full and has_numbers) or not has_words or has_failed(index):
            break
        if full and not any(number_at[index]):
            # Titles stand above the header and units below it.
            rank = recognised(index), filled[index], len(set(map(str, row))), index if width <= 2 else -index
            header = max(header, (rank, index)) if header else (rank, index)
    if header:
        below = range(header[1] + 1, min(len(rows), header[1] + 1 + UNIT_ROWS))
        return header[1], next((index for index in below if not holds_units(index)), below.stop)
    return None, next((index for index, row in enumerate(number_at) if any(row) or has_failed(index)), 0)


def _recurs(rows: list[Cells], index: int, column: int) -> bool:
    return any(column < len(row) and row[column] == rows[index][column] for row in rows[index + 1 :])


def _counts_columns(row: Cells, below: Cells) -> bool:
    """The header 0,1,2,... that pandas writes for unnamed columns."""
    counted = [text(cell) for cell in row if is_number(cell)]
    if len(counted) < 2 or counted not in ([str(n) for n in range(start, start + len(counted))] for start in (0, 1)):
        return False
    values = np.array([number(cell) for cell in below if is_number(cell)])
    if len(counted) >= 8:
        return not _is_monotonic(values)
    stands_apart = not np.array_equal(values, np.rint(values)) or np.abs(values).max(initial=0) > 100
    return counted[0] == "0" and bool(stands_apart)


def _names_an_axis(rows: list[Cells], index: int) -> bool:
    """Wavelengths or times in order, beside a word that is no class."""
    axis, below = (np.array([number(cell) for cell in row if is_number(cell)]) for row in rows[index : index + 2])
    words = [column for column, cell in enumerate(rows[index]) if not (is_number(cell) or is_missing(cell))]
    is_named = bool(words) and len(rows) > 8 and not any(_recurs(rows, index, column) for column in words)
    return is_named and len(axis) >= 8 and _is_monotonic(axis) and not _is_monotonic(below)


def _is_monotonic(values: Array) -> bool:
    return bool((values[1:] > values[:-1]).all() or (values[1:] < values[:-1]).all())


def _under_header(body: Iterable[Row], header: Cells) -> Iterator[Row]:
    width = len(_trimmed(header))
    waiting: Row | None = None  # held back, since only the last row can be a total
    for line, cells in _with_odd_blocks_split(body, header):
        if cells == header:  # files joined end to end
            continue
        if waiting:
            yield waiting
        if isinstance(cells, InputError | ParsedBlock) or len(cells) == width:
            waiting = line, cells
        elif len(cells) > width >= len(_trimmed(cells)):
            waiting = line, cells[:width]
        else:
            cause = " A decimal comma needs quotes, or ';' between the cells." if len(cells) > width else ""
            waiting = (
                line,
                InputError(f"Line {line} has {len(cells)} cells, but the header has {width}.{cause}"),
            )
    if waiting and not (isinstance(waiting[1], list) and SUMMARY.fullmatch(text(waiting[1][0]))):
        yield waiting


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
