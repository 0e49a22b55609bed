"""CSV, TSV and space-separated text, split into cells."""

import io
from collections.abc import Iterator
from dataclasses import replace
from typing import IO

from convserve.errors import InputError, shorten
from convserve.items import File, Item
from convserve.reading.options import ReadOptions, unusable
from convserve.reading.tables.cells import COMMA_DECIMAL, COMMA_THOUSANDS, UNDECODABLE, is_number
from convserve.reading.tables.delimited.cuts import parts_of
from convserve.reading.tables.delimited.dialect import text_lines, with_dialect
from convserve.reading.tables.delimited.splitting import split
from convserve.reading.tables.header import table_with_header
from convserve.reading.tables.parts import Divisible
from convserve.reading.tables.table import NoRowsError, ParsedBlock, Table, not_utf8, up_to_damage

__all__ = ["read_delimited", "rows_of_text", "text_lines"]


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
        if options.share_out and type(item.value) is File and item.value.path:
            table.rest = Divisible(table.rest, parts_of(item.value, table.names, options))
        yield replace(item, value=table)


def rows_of_text(stream: IO[bytes], name: str) -> Iterator[list[str]]:
    """Split a table of words, in which no line may be lost."""
    lines, dialect = with_dialect(text_lines(stream))
    for line, cells in split(lines, dialect.separator):
        if isinstance(cells, InputError):
            raise cells.at(name)
        for row in cells.cells.tolist() if isinstance(cells, ParsedBlock) else [cells]:
            words = list(map(str, row))
            if UNDECODABLE in "".join(words):
                raise not_utf8(f"Line {line} of {name}")
            yield words


def _table(lines: Iterator[str], options: ReadOptions) -> Table:
    cleaned, (separator, _) = with_dialect(lines)
    table = table_with_header(split(cleaned, separator), options)
    table.is_text = True
    cells = [cell.strip() for cell in table.head.cells.flat[:20_000] if isinstance(cell, str) and "," in cell]
    table.decimal_comma = any(
        COMMA_DECIMAL.fullmatch(cell) and (separator == ";" or not COMMA_THOUSANDS.fullmatch(cell)) for cell in cells
    )
    return table
