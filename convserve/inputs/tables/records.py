"""The rows of a table as records: a sample per row, or recordings with a row per time step."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from convserve.errors import InputError
from convserve.inputs.arrays import from_lists
from convserve.inputs.raw import Array, Reading, Record, Series
from convserve.inputs.signals import gaps
from convserve.inputs.tables.binding import bind_layout
from convserve.inputs.tables.cells import is_missing, numbers, text
from convserve.inputs.tables.inference import LayoutError, infer_layout
from convserve.inputs.tables.log import Log
from convserve.inputs.tables.objects import table_of_object
from convserve.inputs.tables.roles import Layout, assign_roles, guess_label
from convserve.inputs.tables.table import Table

GROUPED = "group:"  # marks a group that comes from the --group column


def table_records(table: Table, reading: Reading, source: str, label: str | None = None) -> Iterator[Record]:
    """`label` is the class folder's, where the file is in one."""
    needs_label = reading.labelled and label is None
    if table.names and any(isinstance(cell, list) for cell in table.head.cells[:5].flat):
        return _packed(table, reading, source, label)
    choose = bind_layout if reading.contract or reading.columns else infer_layout
    layout = choose(table, reading, needs_label, source)
    if not needs_label:
        layout.label = None
    if layout.rows == "samples":
        return _samples(table, layout, source, label)
    return _recordings(table, layout, reading, source, label)


def _samples(table: Table, layout: Layout, source: str, label: str | None) -> Iterator[Record]:
    for block in table.blocks(ragged=layout.open_ended):
        features = layout.features
        if layout.open_ended:
            features = features + list(range(table.width, block.cells.shape[1]))
        cells = block.cells[:, features]
        values = numbers(cells, table.decimal_comma)
        incomplete = np.isnan(values[:, -1]).tolist()
        for row, line in enumerate(block.lines):
            length = len(features)
            while layout.open_ended and incomplete[row] and length > 1 and is_missing(cells[row, length - 1]):
                length -= 1  # UCR pads shorter series with NaN
            locate = partial(_locate_in_row, table, features, line, cells[row])
            raw = block.faults.get(row) or Series(values[row : row + 1, :length], None, locate, is_row=True)
            name = "/".join(text(block.cells[row, column]) for column in layout.ids) or line
            own_label = label if layout.label is None else text(block.cells[row, layout.label])
            group = None if layout.group is None else GROUPED + text(block.cells[row, layout.group])
            yield Record.of(f"{source}:{name}", own_label, raw, group)


def _recordings(table: Table, layout: Layout, reading: Reading, source: str, label: str | None) -> Iterator[Record]:
    log = Log(table, layout)
    if layout.rows == "channels":
        values = log.values
        yield Record.of(source, label, Series(values, None, lambda row, column: log.locate(column, row)))
        return
    for name, rows in log.recordings():
        id = f"{source}:{name}" if name else source
        group = id if layout.group is None else GROUPED + log.texts[layout.group][rows[0]]
        if layout.label is None and not (reading.labelled and reading.windowed):
            yield Record.of(id, label, log.series(rows), group)
            continue
        cuts = {0, len(rows)}
        if layout.label is not None:
            labels = log.texts[layout.label][rows]
            cuts.update(np.flatnonzero(labels[1:] != labels[:-1]) + 1)
        if len(cuts) > 2 and not reading.windowed:
            raise LayoutError(
                f"The label changes within a recording, at {log.locate(-1, rows[sorted(cuts)[1]])}. Pass "
                "--window N for a long log, --id COLUMN to tell recordings apart, or --rows samples if "
                "each row is a whole sample."
            )
        if reading.windowed and log.times is not None:
            if np.mean(np.diff(log.times[rows], prepend=-np.inf) < 0) > 0.25:
                raise InputError("Time runs backwards. Sort the rows oldest first, or name an id with --id.")
            cuts.update(gaps(log.times[rows]))
        for start, end in pairwise(sorted(cuts)):
            part = f"{id}:{log.lines[rows[start]]}" if reading.windowed else id
            yield Record.of(part, label if layout.label is None else labels[start], log.series(rows[start:end]), group)


def _packed(table: Table, reading: Reading, source: str, label: str | None) -> Iterator[Record]:
    """A sample per row, whose signal is in list cells: one column for all of it, or one per channel."""
    assert table.names
    lists = [c for c in range(table.width) if any(isinstance(cell, list) for cell in table.head.cells[:5, c])]
    needs_label = reading.labelled and label is None
    roles = assign_roles(table, reading, needs_label)
    if needs_label and roles.label is None:
        roles.features = [column for column in range(table.width) if column not in [*lists, *roles.ids]]
        roles.label = guess_label(table, roles, reading, source)
    inner = replace(reading.flags, label=None, ids=(), rows="steps")
    for block in table.blocks():
        for row, (line, cells) in enumerate(zip(block.lines, block.cells, strict=True)):
            id = f"{source}:{'/'.join(text(cells[column]) for column in roles.ids) or line}"
            own_label = text(cells[roles.label]) if needs_label else label
            group = None if roles.group is None else GROUPED + text(cells[roles.group])
            try:
                if row in block.faults:
                    raise block.faults[row]
                if absent := [column for column in lists if not isinstance(cells[column], list)]:
                    raise InputError(f"There is no list in {table.column(absent[0])}.")
                if len(lists) == 1 and not reading.columns:
                    yield Record.of(id, own_label, from_lists(cells[lists[0]]), group)
                    continue
                part = replace(reading, flags=inner)
                recording = table_of_object({table.names[column]: cells[column] for column in lists})
                yield from (found._replace(group=group) for found in table_records(recording, part, id, own_label))
                reading.columns = part.columns
            except LayoutError:
                raise
            except InputError as error:
                yield Record.of(id, own_label, error)


def _locate_in_row(table: Table, features: Sequence[int], line: int, cells: Array, _: int, step: int) -> str:
    return f"{table.row_word} {line}, {table.cell(features[step], cells[step])}"
