"""CSV, TSV and space-separated text."""

import csv
import io
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import BinaryIO

from convserve.errors import InputError, LimitError
from convserve.inputs.raw import Reading
from convserve.inputs.tables.cells import COMMA_DECIMAL, COMMA_THOUSANDS, is_number
from convserve.inputs.tables.header import HEAD_ROWS, table_with_header
from convserve.inputs.tables.table import MAX_COLUMNS, Table

SEPARATORS = "\t;|,"  # the comma is last because it may be a decimal mark beside any of the others
LONGEST_LINE = 32 * MAX_COLUMNS


def text_lines(stream: BinaryIO) -> Iterator[str]:
    with io.TextIOWrapper(stream, "utf-8-sig", newline="") as text:
        try:
            yield from text
        except UnicodeDecodeError:
            raise InputError(
                "The content is neither UTF-8 text nor a format that convserve reads. Save a table as "
                "'CSV UTF-8' and an image as PNG, JPEG, BMP, GIF, WebP or TIFF."
            ) from None


def read_delimited(lines: Iterator[str], reading: Reading) -> Table:
    head = list(islice(lines, HEAD_ROWS))
    separator = _separator([line.rstrip().removesuffix(";") for line in head if line.strip()])
    lines = chain(_uncommented(head, separator), lines)
    if separator == "," and head[-1].rstrip().endswith(";"):  # some loggers end each line so
        lines = (line.rstrip().removesuffix(";") + "\n" for line in lines)
    table = table_with_header(_split(lines, separator), reading)
    cells = [cell.strip() for cell in table.head.cells.flat[:20_000] if isinstance(cell, str) and "," in cell]
    table.decimal_comma = any(
        COMMA_DECIMAL.fullmatch(cell) and (separator == ";" or not COMMA_THOUSANDS.fullmatch(cell)) for cell in cells
    )
    return table


def _separator(lines: list[str]) -> str | None:
    """The first one that most lines hold, or None for runs of spaces."""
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


def _split(lines: Iterable[str], separator: str | None) -> Iterator[tuple[int, list[str]]]:
    bounded = (_bounded(line, separator) if len(line) > MAX_COLUMNS else line for line in lines)
    if separator is None:
        yield from enumerate(map(str.split, bounded), 1)
        return
    reader = csv.reader(bounded, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"Line {reader.line_num} is not valid CSV ({error}). Check its quotes.") from None


def _bounded(line: str, separator: str | None) -> str:
    if len(line) > LONGEST_LINE or len(line.split(separator, MAX_COLUMNS)) > MAX_COLUMNS:
        raise LimitError(f"A line has more than {MAX_COLUMNS:,} cells. Write a long log as a row per step.")
    return line
