"""Parquet and xlsx files, which need the `tables` extra."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import IO, Any

import numpy as np

from convserve.errors import InputError, missing_extra
from convserve.items import Array, Item
from convserve.reading.options import ReadOptions
from convserve.reading.tables.cells import is_number
from convserve.reading.tables.header import table_with_header
from convserve.reading.tables.table import BLOCK_CELLS, Block, ParsedBlock, Table

PAGE_BUFFER = 64 * 1024  # for each column
BLOCK_BYTES = 8 << 20
NUMERIC_TYPES = ("int8", "int16", "int32", "int64", "uint", "float", "double")


def read_parquet(stream: IO[bytes], item: Item, _: ReadOptions) -> list[Item]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise missing_extra("Reading Parquet", "tables") from None

    names: list[str] = []

    def blocks() -> Iterator[Block]:
        done = 0
        try:
            with pyarrow.parquet.ParquetFile(stream, buffer_size=PAGE_BUFFER, pre_buffer=False) as file:
                names.extend(file.schema_arrow.names)
                for batch in file.iter_batches(_rows_at_a_time(file.metadata), use_threads=False):
                    yield _block(batch, range(done + 1, done + len(batch) + 1))
                    done += len(batch)
        except (pyarrow.ArrowException, OSError) as error:
            if getattr(error, "errno", None):  # The disk failed, and not the file.
                raise
            raise InputError(f"The Parquet file is damaged ({error}).") from None

    table = Table.of_blocks(names, blocks())
    table.row_word = "row"
    return [replace(item, value=table)]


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
