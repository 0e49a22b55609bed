"""Parquet and xlsx files, which need the `tables` extra."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import accumulate, groupby
from typing import IO, Any

import numpy as np

from convserve.errors import InputError, missing_extra
from convserve.items import Array, File, Item
from convserve.reading.options import ReadOptions
from convserve.reading.tables.cells import is_number
from convserve.reading.tables.header import table_with_header
from convserve.reading.tables.parts import LEAST_PARTS, Divisible, Part
from convserve.reading.tables.table import BLOCK_CELLS, Block, ParsedBlock, Table

PAGE_BUFFER = 64 * 1024  # for each column
BLOCK_BYTES = 8 << 20
PART_BYTES = 8 << 20  # before compression
FOOTER_MARGIN = 64 * 1024  # PyArrow reads this much of a file's end to find the footer.
COLUMN_MARGIN = 100  # It reads this far past a column that an old writer measured wrongly.
NUMERIC_TYPES = ("int8", "int16", "int32", "int64", "uint", "float", "double")


def read_parquet(stream: IO[bytes], item: Item, options: ReadOptions) -> list[Item]:
    with _reporting_damage():
        parquet = _parquet(stream)
        names, rows_at_a_time = parquet.schema_arrow.names, _rows_at_a_time(parquet.metadata)
    table = Table.of_blocks(names, _blocks(parquet, rows_at_a_time))
    table.row_word = "row"
    if options.share_out and type(item.value) is File and item.value.path:
        table.rest = Divisible(table.rest, _parts(parquet.metadata, item.value.size or 0, rows_at_a_time))
    return [replace(item, value=table)]


def _parquet(stream: IO[bytes]) -> Any:
    import pyarrow.parquet

    return pyarrow.parquet.ParquetFile(stream, buffer_size=PAGE_BUFFER, pre_buffer=False)


@contextmanager
def _reporting_damage() -> Iterator[None]:
    try:
        import pyarrow
    except ImportError:
        raise missing_extra("Reading Parquet", "tables") from None
    try:
        yield
    except (pyarrow.ArrowException, OSError) as error:
        if getattr(error, "errno", None):  # The disk failed, and not the file.
            raise
        raise InputError(f"The Parquet file is damaged ({error}).") from None


def _blocks(parquet: Any, rows_at_a_time: int, groups: list[int] | None = None, done: int = 0) -> Iterator[Block]:
    with _reporting_damage():
        for batch in parquet.iter_batches(rows_at_a_time, groups, use_threads=False):
            yield _block(batch, range(done + 1, done + len(batch) + 1))
            done += len(batch)


def _parts(metadata: Any, size: int, rows_at_a_time: int) -> Iterator[Part]:
    """A part is a row group, or several small ones."""
    groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
    bytes_above = [0, *accumulate(group.total_byte_size for group in groups)]
    rows_above = [0, *accumulate(group.num_rows for group in groups)]
    runs = [list(run) for _, run in groupby(range(len(groups)), lambda at: bytes_above[at] // PART_BYTES)]
    footer = range(max(0, size - metadata.serialized_size - FOOTER_MARGIN), size)
    for run in runs if len(runs) >= LEAST_PARTS else ():
        columns = [groups[at].column(index) for at in run for index in range(metadata.num_columns)]
        starts = [min(column.dictionary_page_offset or size, column.data_page_offset) for column in columns]
        end = max(start + column.total_compressed_size for start, column in zip(starts, columns, strict=True))
        read = partial(_blocks_of_part, rows_at_a_time, run, rows_above[run[0]])
        yield Part((range(min(starts), end + COLUMN_MARGIN), footer), read)


def _blocks_of_part(rows_at_a_time: int, groups: list[int], done: int, file: File) -> Iterator[Block]:
    with file.open() as stream, _reporting_damage():
        yield from _blocks(_parquet(stream), rows_at_a_time, groups, done)


def _rows_at_a_time(metadata: Any) -> int:
    """A cell may hold a list or an image, so rows are weighed by their values and their bytes."""
    if not metadata.num_rows:
        return 1
    group = max(map(metadata.row_group, range(metadata.num_row_groups)), key=lambda group: group.num_rows)
    values = sum(group.column(index).num_values for index in range(group.num_columns))
    return max(1, int(group.num_rows * min(BLOCK_CELLS / max(1, values), BLOCK_BYTES / max(1, group.total_byte_size))))


def _block(batch: Any, lines: range) -> ParsedBlock:
    numeric = [at for at, kind in enumerate(batch.schema.types) if str(kind).startswith(NUMERIC_TYPES)]
    values = np.empty((len(numeric), len(batch)))
    for row, at in enumerate(numeric):
        values[row] = batch.column(at).to_numpy(zero_copy_only=False)  # a null becomes NaN

    def spell(at: int) -> Array:
        return np.fromiter(_python_values(batch.column(at)), object, len(batch))

    return ParsedBlock(lines, batch.num_columns, numeric, values.T, spell)


def _python_values(column: Any) -> Any:
    if str(column.type).startswith(("timestamp[ns", "duration[ns")):  # datetime has no nanoseconds
        moments = column.to_numpy(zero_copy_only=False)
        return moments.astype(f"{moments.dtype.kind}8[us]").tolist()
    try:
        return column.to_pylist()
    except (ValueError, OverflowError):  # such as a date beyond Python's
        return map(_python_value, column)


def _python_value(cell: Any) -> Any:
    with suppress(ValueError, OverflowError):
        return cell.as_py()
    return None


def read_xlsx(stream: IO[bytes], item: Item, options: ReadOptions) -> list[Item]:
    """Read the one sheet that holds a table of numbers. Cover sheets and notes are passed over."""
    try:
        from python_calamine import CalamineError, CalamineWorkbook
    except ImportError:
        raise missing_extra("Reading xlsx", "tables") from None
    try:
        stream.seek(0)
        with CalamineWorkbook.from_filelike(stream) as book:
            sheets = {name: book.get_sheet_by_name(name, load_merged_cells=False) for name in book.sheet_names}
    except CalamineError as error:
        raise InputError(f"The workbook is damaged ({error}).") from None
    rows = {name: sheet.to_python() for name, sheet in sheets.items()}
    sizes = {name: sum(is_number(cell) for row in found[:200] for cell in row) for name, found in rows.items()}
    tables = [name for name, size in sizes.items() if 10 * size > max(sizes.values())]
    if len(tables) != 1:
        found = f"numbers on several sheets ({', '.join(tables)})" if tables else "no numbers"
        raise InputError(f"The workbook has {found}. Save the sheet that you mean as a file of its own.")
    first_row = (sheets[tables[0]].start or (0, 0))[0] + 1
    table = table_with_header(enumerate(rows[tables[0]], first_row), options)
    table.row_word = "row"
    return [replace(item, value=table)]
