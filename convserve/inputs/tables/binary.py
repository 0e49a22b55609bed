"""Parquet and xlsx files, which need the `tables` extra."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from convserve.errors import InputError, missing_extra
from convserve.inputs.raw import Reading
from convserve.inputs.tables.cells import is_number
from convserve.inputs.tables.header import table_with_header
from convserve.inputs.tables.table import BLOCK_CELLS, Block, Table


def read_parquet(path: Path) -> Table:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise missing_extra("Reading Parquet", "tables") from None

    names: list[str] = []

    def blocks() -> Iterator[Block]:
        done = 0
        try:
            with pyarrow.parquet.ParquetFile(path) as file:
                names.extend(file.schema_arrow.names)
                for batch in file.iter_batches(max(1, BLOCK_CELLS // max(1, len(names)))):
                    cells = np.empty((len(batch), len(names)), object)
                    for index, column in enumerate(batch.columns):
                        cells[:, index] = np.fromiter(_python_values(column), object, len(batch))
                    yield Block(cells, range(done + 1, done + len(batch) + 1))
                    done += len(batch)
        except (pyarrow.ArrowException, OSError) as error:
            raise InputError(f"The Parquet file is damaged ({error}).") from None

    table = Table.of_blocks(names, blocks())
    table.row_word = "row"
    return table


def _python_values(column: Any) -> Any:
    if str(column.type).startswith(("timestamp[ns", "duration[ns")):  # datetime has no nanoseconds
        moments = column.to_numpy(zero_copy_only=False)
        return moments.astype(f"{moments.dtype.kind}8[us]").tolist()
    return column.to_pylist()


def read_xlsx(path: Path, reading: Reading) -> Table:
    """The one sheet that holds a table of numbers. Cover sheets and notes are passed over."""
    try:
        from python_calamine import CalamineError, CalamineWorkbook
    except ImportError:
        raise missing_extra("Reading xlsx", "tables") from None
    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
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
    table = table_with_header(enumerate(rows[tables[0]], first_row), reading)
    table.row_word = "row"
    return table
