"""A text file's lines, and what its first ones tell about the rest."""

import io
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import IO, NamedTuple

from convserve.errors import InputError
from convserve.reading.tables.cells import COMMA_DECIMAL, is_number
from convserve.reading.tables.header import HEAD_ROWS
from convserve.reading.tables.table import MAX_COLUMNS

SEPARATORS = "\t;|,"  # the comma is last because it may be a decimal mark beside any of the others


class Dialect(NamedTuple):
    separator: str | None  # It is None for runs of spaces.
    ends_in_semicolons: bool  # Some loggers end each line so.

    def cleaned(self, lines: Iterable[str]) -> Iterable[str]:
        return (line.rstrip().removesuffix(";") + "\n" for line in lines) if self.ends_in_semicolons else lines


def text_lines(stream: IO[bytes]) -> Iterator[str]:
    """A byte that is no UTF-8 becomes a replacement character, which matters only in a cell that is used."""
    with io.TextIOWrapper(stream, "utf-8-sig", "replace", newline="") as text:
        for line in islice(text, HEAD_ROWS):
            if line.strip("\0").count("\0") > 1:  # A logger that loses power leaves a run of these at the end.
                raise InputError(
                    "The content is neither UTF-8 text nor a format that convserve reads. Save a table as "
                    "'CSV UTF-8' and an image as PNG, JPEG, BMP, GIF, WebP, TIFF, HEIC or AVIF."
                )
            yield line
        yield from text


def with_dialect(lines: Iterator[str]) -> tuple[Iterable[str], Dialect]:
    head = list(islice(lines, HEAD_ROWS))
    separator = _separator([line.rstrip().removesuffix(";") for line in head if line.strip()])
    dialect = Dialect(separator, separator == "," and any(line.rstrip().endswith(";") for line in head[-2:]))
    return dialect.cleaned(chain(_uncommented(head, separator), lines)), dialect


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
