"""Lines to rows of cells."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import groupby, islice

import numpy as np
import simdjson

from convserve.errors import InputError, LimitError
from convserve.items import Array
from convserve.reading.tables.cells import UNDECODABLE
from convserve.reading.tables.header import HEAD_ROWS, SUMMARY
from convserve.reading.tables.table import BLOCK_CELLS, MAX_COLUMNS, ParsedBlock, Row

NUMBER = re.compile(r"\s*-?(0|[1-9]\d*)([.,]\d+)?([eE][-+]?\d+)?\s*")
LONGEST_LINE = 32 * MAX_COLUMNS
MOST_LINES_IN_A_ROW = 200


def split(lines: Iterable[str], separator: str | None, number: int = 1, width: int = 1) -> Iterator[Row]:
    """The first block's lines are split one by one, since the table's layout is read from their cells.

    Lines from further down come with the `number` of their first, and the `width` of the row above it.
    """
    source = (_bounded(line, separator) if len(line) > MAX_COLUMNS else line for line in lines)
    group: deque[str] = deque()
    parser = simdjson.Parser()
    cells_seen, begins_past_head = 0, number > 1
    while True:
        is_past_head = begins_past_head or (cells_seen > 1.1 * BLOCK_CELLS and number > 4 * HEAD_ROWS)
        group.extend(islice(source, max(1, BLOCK_CELLS // width) if is_past_head else HEAD_ROWS))
        if not group:
            return
        if is_past_head and separator and (block := _parsed_block(list(group), number, separator, parser)):
            yield number, block
            number += len(group)
            group.clear()
        while group:
            cells, taken = next_row(group, source, separator, width)
            number += taken
            if isinstance(cells, str):
                yield number - 1, InputError(f"Line {number - 1} {cells}")
            else:
                yield number - 1, cells
                cells_seen, width = cells_seen + len(cells), len(cells) or width


def next_row(
    group: deque[str], source: Iterator[str], separator: str | None, width: int
) -> tuple[list[str] | str, int]:
    """Return the cells or the fault, and how many lines they took. A stray quote costs only its own line."""
    taken = [group.popleft().removeprefix("\ufeff")]  # files joined end to end each bring their mark
    if separator is None:
        return taken[0].split(), 1
    if '"' not in taken[0] and " " not in taken[0]:
        return (line.split(separator) if (line := taken[0].rstrip("\r\n")) else []), 1

    def lines() -> Iterator[str]:
        yield taken[0]
        while len(taken) < MOST_LINES_IN_A_ROW and (line := group.popleft() if group else next(source, "")):
            taken.append(line)
            yield line

    try:
        cells = next(csv.reader(lines(), delimiter=separator, skipinitialspace=True, strict=True))
        if len(taken) == 1 or not _swallows_rows(taken, separator, width):
            return cells, len(taken)
        cause = "a quote is not closed"
    except csv.Error as error:
        cause = str(error)
    group.extendleft(reversed(taken[1:]))
    return f"is not valid CSV ({cause}). Check its quotes.", 1


def _swallows_rows(lines: list[str], separator: str, width: int) -> bool:
    """Two stray quotes look like one cell of several lines, but those lines are whole rows."""
    return width > 1 and sum(line.count(separator) == width - 1 for line in lines) > 1


def _bounded(line: str, separator: str | None) -> str:
    if len(line) > LONGEST_LINE or len(line.split(separator, MAX_COLUMNS)) > MAX_COLUMNS:
        raise LimitError(f"A line has more than {MAX_COLUMNS:,} cells. Write a long log as a row per step.")
    return line


def _parsed_block(lines: list[str], first_line: int, separator: str, parser: simdjson.Parser) -> ParsedBlock | None:
    """Parse the numbers of many lines as one JSON array. Any doubt about any line leaves all to `next_row`."""
    cells = lines[0].split(separator)
    width, span = len(cells), _longest_run_of_numbers(cells)
    if not span or SUMMARY.fullmatch(lines[-1].partition(separator)[0].strip(' "')):
        return None
    middles, others = lines, []
    if len(span) < width:
        fronts = [line.split(separator, span.start) for line in lines]
        backs = [front[-1].rsplit(separator, width - span.stop) for front in fronts]
        middles = [back[0] for back in backs]
        outside = [separator.join([*front[:-1], "0", *back[1:]]) for front, back in zip(fronts, backs, strict=True)]
        try:
            others = list(csv.reader(outside, delimiter=separator, skipinitialspace=True, strict=True))
        except csv.Error:
            return None
        is_whole = len(others) == len(lines) and set(map(len, others)) == {width - len(span) + 1}
        if not is_whole or UNDECODABLE in "".join(outside):
            return None
    decimal_comma = separator != "," and any("," in middle for middle in middles)
    if any("[" in middle or (decimal_comma and "." in middle) for middle in middles):
        return None
    rows = middles if separator == "," else [middle.replace(",", ".").replace(separator, ",") for middle in middles]
    values = _matrix(parser, rows, len(span))
    if values is None:
        return None

    def spelled(column: int) -> Array:
        if column in span:
            at = column - span.start
            return np.array(
                [middle.split(separator, at + 1)[at].lstrip(" ").rstrip("\r\n") for middle in middles], object
            )
        at = column if column < span.start else column - len(span) + 1
        return np.array([row[at] for row in others], object)

    return ParsedBlock(range(first_line, first_line + len(lines)), width, span, values, spelled, decimal_comma)


def _longest_run_of_numbers(cells: list[str]) -> range:
    runs = groupby(range(len(cells)), lambda column: bool(NUMBER.fullmatch(cells[column])))
    longest: list[int] = max((list(run) for are_numbers, run in runs if are_numbers), key=len, default=[])
    return range(longest[0], longest[-1] + 1) if longest else range(0)


def _matrix(parser: simdjson.Parser, lines: list[str], width: int) -> Array | None:
    try:
        rows = parser.parse(f"[[{'],['.join(lines)}]]")
        assert isinstance(rows, simdjson.Array)
        if len(rows) == len(lines) and set(map(len, rows)) == {width}:  # type: ignore[arg-type]
            return np.frombuffer(rows.as_buffer(of_type="d")).reshape(len(lines), width)
    except (ValueError, TypeError, RuntimeError):
        pass
    return None
