"""The rows of a table as records: a sample per row, or recordings with a row per time step."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from convserve.bundle.contract import SignalContract
from convserve.errors import InputError
from convserve.inputs.arrays import from_lists
from convserve.inputs.formats import IMAGES, sniff
from convserve.inputs.images import image_file
from convserve.inputs.raw import Reading, Record, Series, Stack
from convserve.inputs.signals import gaps, is_sound
from convserve.inputs.tables.binding import bind_layout
from convserve.inputs.tables.cells import is_missing, spelling, text
from convserve.inputs.tables.inference import LayoutError, infer_layout
from convserve.inputs.tables.log import Log, Places
from convserve.inputs.tables.objects import table_of_object
from convserve.inputs.tables.roles import Layout, assign_roles, guess_label, some
from convserve.inputs.tables.spool import spooled_records
from convserve.inputs.tables.table import Block, Table

GROUPED = "group:"  # marks a group that comes from the --group column


def table_records(table: Table, reading: Reading, source: str, label: str | None = None) -> Iterator[Record]:
    """`label` is the class folder's, where the file is in one."""
    needs_label = reading.labelled and label is None
    if table.names and any(isinstance(cell, list) or _is_image(cell) for cell in table.head.cells[:5].flat):
        return _packed(table, reading, source, label)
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
        names, carried = _names(block, layout), _carried(block, layout)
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


def _names(block: Block, layout: Layout) -> list[str]:
    """Each row's ids, or else its line."""
    if not layout.ids:
        return list(map(str, block.lines))
    ids = map("/".join, zip(*(map(text, block.column(column)) for column in layout.ids), strict=True))
    return [id if id.strip("/") else str(line) for id, line in zip(ids, block.lines, strict=True)]


def _carried(block: Block, layout: Layout) -> list[tuple[str, ...]]:
    columns = [map(spelling, block.column(column)) for column in layout.kept]
    return list(zip(*columns, strict=True)) if columns else [()] * len(block.lines)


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


def _packed(table: Table, reading: Reading, source: str, label: str | None) -> Iterator[Record]:
    """A sample per row, in cells that hold an image file, a list for all of a signal, or a list per channel."""
    assert table.names
    head, flags = table.head.cells[:5], reading.flags
    images = [column for column in range(table.width) if any(map(_is_image, head[:, column]))]
    lists = [column for column in range(table.width) if any(isinstance(cell, list) for cell in head[:, column])]
    if reading.contract and reading.contract.kind == "signal" and lists:
        images = []
    needs_label = reading.labelled and label is None
    roles = assign_roles(table, replace(reading, contract=None, columns=None) if images else reading, needs_label)
    images = [column for column in images if column in roles.features or not flags.channels]
    if len(images) > 1:
        raise InputError(f"{some([table.names[c] for c in images])} each hold images. Pick one with --channels.")
    roles.ids = [column for column in roles.ids if column not in images]
    if needs_label and roles.label is None:
        roles.features = [column for column in range(table.width) if column not in [*lists, *images, *roles.ids]]
        roles.label = guess_label(table, roles, reading, source)
    inner = replace(flags, label=None, ids=(), rows="steps", keep=())
    for block in table.blocks():
        rows = zip(_names(block, roles), _carried(block, roles), block.cells, strict=True)
        for row, (name, carried, cells) in enumerate(rows):
            id, own_label = f"{source}:{name}", text(cells[roles.label]) if needs_label else label
            group = None if roles.group is None else GROUPED + text(cells[roles.group])
            try:
                if row in block.faults:
                    raise block.faults[row]
                if images:
                    content = partial(image_file, _image_in(cells[images[0]]), reading.limits)
                    yield Record(id, own_label, content, group, carried)
                elif absent := [column for column in lists if not isinstance(cells[column], list)]:
                    raise InputError(f"There is no list in {table.column(absent[0])}.")
                elif len(lists) == 1 and not reading.columns:
                    yield Record(id, own_label, from_lists(cells[lists[0]]), group, carried)
                else:
                    part = replace(reading, flags=inner, scoring=False)
                    recording = table_of_object({table.names[column]: cells[column] for column in lists})
                    for found in table_records(recording, part, id, own_label):
                        yield found._replace(group=group, carried=carried)
                    reading.columns = part.columns
            except LayoutError:
                raise
            except InputError as error:
                yield Record(id, own_label, error, None, carried)


def _is_image(cell: object) -> bool:
    return isinstance(cell, bytes | dict) and sniff(_image_in(cell)) in IMAGES


def _image_in(cell: object) -> bytes:
    """The cell's bytes, bare or as Hugging Face data sets store them, or none."""
    content = cell.get("bytes") if isinstance(cell, dict) else cell
    return content if isinstance(content, bytes) else b""


def _locate_in_row(table: Table, features: Sequence[int], block: Block, row: int, _: int, step: int) -> str:
    return f"{table.row_word} {block.lines[row]}, {table.cell(features[step], block.column(features[step])[row])}"
