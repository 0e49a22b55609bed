"""CSV, TSV and space-separated text, split into cells."""

import csv
import io
import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, groupby, islice
from typing import IO

import numpy as np
import simdjson

from convserve.errors import InputError, LimitError, shorten
from convserve.items import Array, Item
from convserve.reading.options import ReadOptions, unusable
from convserve.reading.tables.cells import COMMA_DECIMAL, COMMA_THOUSANDS, UNDECODABLE, is_number
from convserve.reading.tables.header import HEAD_ROWS, SUMMARY, table_with_header
from convserve.reading.tables.table import (
    BLOCK_CELLS,
    MAX_COLUMNS,
    NoRowsError,
    ParsedBlock,
    Row,
    Table,
    not_utf8,
    up_to_damage,
)

NUMBER = re.compile(r"\s*-?(0|[1-9]\d*)([.,]\d+)?([eE][-+]?\d+)?\s*")
SEPARATORS = "\t;|,"  # the comma is last because it may be a decimal mark beside any of the others
LONGEST_LINE = 32 * MAX_COLUMNS
MOST_LINES_IN_A_ROW = 200


def read_delimited(stream: IO[bytes], item: Item, options: ReadOptions) -> Iterator[Item]:
    body = stream.getvalue() if options.is_request and isinstance(stream, io.BytesIO) else b""
    if len(body) > options.limits.max_values // 2:
        options.limits.check("max_values", sum(map(body.count, b",;|\t\n")), "values")
    with up_to_damage(text_lines(stream)) as lines:
        try:
            table = _table(lines, options)
            if body and not (table.head.faults or any(map(is_number, table.head.cells.flat))):
                raise NoRowsError
        except NoRowsError:
            start = f"the text {shorten(body[:80].decode(errors='replace'))}," if body else "a table"
            raise unusable(f"{start} with no rows of numbers", options) from None
        yield replace(item, value=table)


def text_lines(stream: IO[bytes]) -> Iterator[str]:
    """A byte that is no UTF-8 becomes a replacement character, which matters only in a cell that is used."""
    with io.TextIOWrapper(stream, "utf-8-sig", "replace", newline="") as text:
        for line in islice(text, HEAD_ROWS):
            if line.strip("\0").count("\0") > 1:  # A logger that loses power leaves a run of these at the end.
                raise InputError(
                    "The content is neither UTF-8 text nor a format that convserve reads. Save a table as "
                    "'CSV UTF-8' and an image as PNG, JPEG, BMP, GIF, WebP or TIFF."
                )
            yield line
        yield from text


def rows_of_text(stream: IO[bytes], name: str) -> Iterator[list[str]]:
    """Split a table of words, in which no line may be lost."""
    lines, separator = _with_separator(text_lines(stream))
    for line, cells in _split(lines, separator):
        if isinstance(cells, InputError):
            raise cells.at(name)
        for row in cells.cells.tolist() if isinstance(cells, ParsedBlock) else [cells]:
            words = list(map(str, row))
            if UNDECODABLE in "".join(words):
                raise not_utf8(f"Line {line} of {name}")
            yield words


def _with_separator(lines: Iterator[str]) -> tuple[Iterator[str], str | None]:
    head = list(islice(lines, HEAD_ROWS))
    separator = _separator([line.rstrip().removesuffix(";") for line in head if line.strip()])
    lines = chain(_uncommented(head, separator), lines)
    if separator == "," and any(line.rstrip().endswith(";") for line in head[-2:]):  # Some loggers end each line so.
        lines = (line.rstrip().removesuffix(";") + "\n" for line in lines)
    return lines, separator


def _table(lines: Iterator[str], options: ReadOptions) -> Table:
    lines, separator = _with_separator(lines)
    table = table_with_header(_split(lines, separator), options)
    table.is_text = True
    cells = [cell.strip() for cell in table.head.cells.flat[:20_000] if isinstance(cell, str) and "," in cell]
    table.decimal_comma = any(
        COMMA_DECIMAL.fullmatch(cell) and (separator == ";" or not COMMA_THOUSANDS.fullmatch(cell)) for cell in cells
    )
    return table


def _separator(lines: list[str]) -> str | None:
    """Return the first one that most lines hold, or None for runs of spaces."""
    for separator in SEPARATORS:
        recent = lines[-10:]
        if 2 * sum(separator in line for line in recent) > len(recent):
            if separator == "," and _is_one_column_with_decimal_commas(lines):
                return ";"
            return separator
    last = lines[-1] if lines else ""
    if found := [separator for separator in SEPARATORS if separator in last]:
        return found[0]  # a title above a short table
    return None if len(last.split(maxsplit=1)) > 1 else ";"


def _uncommented(head: list[str], separator: str | None) -> list[str]:
    """Blank out leading comments, except a last one that names the columns, as numpy.savetxt writes."""
    count = next((index for index, line in enumerate(head) if not line.startswith("# ")), 0)
    if not count:
        return head
    names = head[count - 1][2:]
    fits = len(names.split(separator, MAX_COLUMNS)) == len(head[count].split(separator, MAX_COLUMNS))
    is_header = fits and is_number(head[count].split(separator, 1)[0] if head[count].strip() else "")
    return [*["\n"] * (count - 1), names if is_header else "\n", *head[count:]]


def _is_one_column_with_decimal_commas(lines: list[str]) -> bool:
    fractions = [line.strip() for line in lines[1:] if "," in line]
    return "," not in lines[0] and not lines[0].startswith("#") and all(map(COMMA_DECIMAL.fullmatch, fractions))


def _split(lines: Iterable[str], separator: str | None) -> Iterator[Row]:
    """The first block's lines are split one by one, since the table's layout is read from their cells."""
    source = (_bounded(line, separator) if len(line) > MAX_COLUMNS else line for line in lines)
    group: deque[str] = deque()
    parser = simdjson.Parser()
    number, cells_seen, width = 1, 0, 1
    while True:
        is_past_head = cells_seen > 1.1 * BLOCK_CELLS and number > 4 * HEAD_ROWS
        group.extend(islice(source, max(1, BLOCK_CELLS // width) if is_past_head else HEAD_ROWS))
        if not group:
            return
        if is_past_head and separator and (block := _parsed_block(list(group), number, separator, parser)):
            yield number, block
            number += len(group)
            group.clear()
        while group:
            cells, taken = _next_row(group, source, separator, width)
            number += taken
            if isinstance(cells, str):
                yield number - 1, InputError(f"Line {number - 1} {cells}")
            else:
                yield number - 1, cells
                cells_seen, width = cells_seen + len(cells), len(cells) or width


def _next_row(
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
    """Parse the numbers of many lines as one JSON array. Any doubt about any line leaves all to `_next_row`."""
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
            return np.array([middle.split(separator, at + 1)[at].strip() for middle in middles], object)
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
