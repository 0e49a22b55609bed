"""The rows of a table as records: a sample per row, or recordings with a row per time step."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from convserve.errors import InputError
from convserve.inputs.raw import Reading, Record, Series, Stack
from convserve.inputs.signals import gaps, is_sound
from convserve.inputs.tables.binding import bind_layout
from convserve.inputs.tables.cells import is_missing, text
from convserve.inputs.tables.inference import LayoutError, infer_layout
from convserve.inputs.tables.log import Log, Places
from convserve.inputs.tables.packed import is_packed, packed_records
from convserve.inputs.tables.roles import GROUPED, Layout
from convserve.inputs.tables.spool import spooled_records
from convserve.inputs.tables.table import Block, Table
from convserve.store.contract import SignalContract


def table_records(table: Table, reading: Reading, source: str, label: str | None = None) -> Iterator[Record]:
    """`label` is the class folder's, where the file is in one."""
    needs_label = reading.labelled and label is None
    if is_packed(table):
        return packed_records(table, reading, source, label, table_records)
    choose = bind_layout if reading.contract or reading.columns else infer_layout
    layout = choose(table, reading, needs_label, source)
    if not needs_label:
        layout.label = None
    if layout.rows == "samples":
        return _samples(table, layout, reading, source, label)
    if reading.scoring and layout.rows == "steps" and isinstance(reading.contract, SignalContract):
        return spooled_records(table, layout, reading.contract, source)
    return _recordings(table, layout, reading, source, label)


def _samples(table: Table, layout: Layout, reading: Reading, source: str, label: str | None) -> Iterator[Record]:
    for block in table.blocks(ragged=layout.open_ended):
        features = layout.features + (list(range(table.width, block.width)) if layout.open_ended else [])
        values = block.numbers(features, table.decimal_comma)
        names, carried = layout.row_names(block), layout.carried(block)
        shape = reading.contract.shape if reading.contract and reading.scoring else (0,)
        if shape[0] == 1 and math.prod(shape) == len(features) and not block.faults and is_sound(values):
            is_signal = len(shape) == 2  # whether pixels are whole numbers must be judged unrounded
            yield Record(source, None, Stack(names, values.astype(np.float32) if is_signal else values, carried))
            continue
        labels, groups = (None if at is None else block.column(at) for at in (layout.label, layout.group))
        incomplete = np.isnan(values[:, -1]).tolist()
        for row, name in enumerate(names):
            length = len(features)
            while layout.open_ended and incomplete[row] and length > 1:
                if not is_missing(block.cells[row, features[length - 1]]):
                    break
                length -= 1  # UCR pads shorter series with NaN
            locate = partial(_locate_in_row, table, features, block, row)
            raw = block.faults.get(row) or Series(values[row : row + 1, :length], None, locate, is_row=True)
            group = None if groups is None else GROUPED + text(groups[row])
            yield Record(f"{source}:{name}", label if labels is None else text(labels[row]), raw, group, carried[row])


def _recordings(table: Table, layout: Layout, reading: Reading, source: str, label: str | None) -> Iterator[Record]:
    log = Log(table, layout, table.blocks(), Places(table, layout))
    if layout.rows == "channels":
        values = log.values
        yield Record(source, label, Series(values, None, lambda row, column: log.locate(column, row)))
        return
    for name, rows in log.recordings(log.grouping()):
        id = f"{source}:{name}" if name else source
        group = id if layout.group is None else GROUPED + log.texts[layout.group][rows[0]]
        if layout.label is None and not (reading.labelled and reading.windowed):
            yield Record(id, label, log.series(rows), group)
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
            yield Record(part, label if layout.label is None else labels[start], log.series(rows[start:end]), group)


def _locate_in_row(table: Table, features: Sequence[int], block: Block, row: int, _: int, step: int) -> str:
    return f"{table.row_word} {block.lines[row]}, {table.cell(features[step], block.column(features[step])[row])}"
