"""The rows of a table as items."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice

import numpy as np

from convserve.errors import InputError, LayoutError, some
from convserve.items import Array, Batch, File, Item, Signal
from convserve.reading.json_values import read_value
from convserve.reading.options import ReadOptions, TableFlags
from convserve.reading.tables.binding import bind_layout
from convserve.reading.tables.cells import is_missing, spelling, text
from convserve.reading.tables.inference import infer_layout
from convserve.reading.tables.layout import Layout, assign_roles, grouped, guess_label, with_columns_of
from convserve.reading.tables.names import key
from convserve.reading.tables.parts import Divisible, Part
from convserve.reading.tables.recordings import read_recordings
from convserve.reading.tables.table import Block, Places, Table

JUDGED_ROWS = 200
ENCODED_NAMES = ("data", "body", "image", "b64")  # In JSON, text under these keys is a file in base64.
SMALLEST_FILE = 32  # A cell with fewer bytes is an id or a hash.


RowReader = Callable[[Table, Item, ReadOptions], Iterator[Item]]
"""It holds what was decided from a table's head, and reads each row without regard to the others."""


def read_table(table: Table, item: Item, options: ReadOptions) -> Iterator[Item]:
    needs_label = options.labelled and item.label is None
    files, lists = _packed_columns(table)
    if files or lists:
        return _whole_or_in_parts(_packed_reader(table, files, lists, item, options), table, item, options)
    choose = bind_layout if options.contract or options.columns else infer_layout
    layout = choose(table, options, needs_label, item.id)
    if not needs_label:
        layout.label = None
    if layout.rows != "samples":
        return read_recordings(table, layout, item, options)
    return _whole_or_in_parts(partial(_sample_rows, layout), table, item, options)


def _whole_or_in_parts(reader: RowReader, table: Table, item: Item, options: ReadOptions) -> Iterator[Item]:
    if not isinstance(table.rest, Divisible) or not (first := next(parts := iter(table.rest.parts), None)):
        return reader(table, item, options)
    outline = replace(table, head=Block(np.empty((0, table.width), object), ()), rest=())
    read = partial(_rows_of_part, reader, outline, replace(item, value=None), replace(options, share_out=None))
    return (replace(item, value=part._replace(read=partial(read, part))) for part in chain([first], parts))


def _rows_of_part(
    reader: RowReader, outline: Table, item: Item, options: ReadOptions, part: Part, file: File
) -> Iterator[Item]:
    blocks = part.read(file)
    if head := next(blocks, None):
        table = replace(outline, head=head, rest=blocks)
        table.width = outline.head.width
        yield from reader(table, item, options)


def _sample_rows(layout: Layout, table: Table, item: Item, options: ReadOptions) -> Iterator[Item]:
    """Each row is a sample, with a number in each cell."""
    blocks = table.blocks(layout.text_columns(), ragged=layout.open_ended)
    head = list(islice(blocks, 2 if len(table.head.lines) == 1 else 1))
    is_alone = sum(len(block.lines) for block in head) == 1 and "samples" not in table.always_listed
    shape, first = options.contract.shape if options.contract else (0,), 0
    for block in chain(head, blocks):
        features = layout.features + (list(range(table.width, block.width)) if layout.open_ended else [])
        values = block.numbers(features, table.decimal_comma)
        has_the_shape = shape[0] == 1 and math.prod(shape) == len(features) and not options.flags.rate
        is_alike = has_the_shape and layout.label is layout.group is None
        if is_alike and not (is_alone or block.faults) and np.isfinite(values).all():
            yield replace(item, value=Batch(values, _names(layout, block), first, _kept(layout, block)))
        else:
            gaps, plain_places = np.isnan(values).sum(axis=1), Places(table, features)
            for index, row in enumerate(_row_items(layout, block, item, first)):
                length = _unpadded_length(values, block, index, features) if layout.open_ended else len(features)
                places = plain_places
                if gaps[index] and not row.error:  # A row's message does not depend on the block that it is in.
                    places, only = Places(table, features), slice(index, index + 1)
                    places.note(Block(block.cells[only], block.lines[only]), values[only, :length])
                locate = partial(places.in_rows, block.lines[index : index + 1])
                locate = locate if layout.channels == 1 else partial(_in_channels, locate, length // layout.channels)
                if not row.error:
                    channels = values[index, :length].reshape(layout.channels, -1)
                    row.value = Signal(channels, None, locate, True, layout.columns, rate=options.flags.rate)
                row.place = item.place if is_alone else row.place
                yield row
        first += len(block.lines)


def _in_channels(locate: Callable[[int, int], str], steps: int, channel: int, step: int) -> str:
    return locate(min(channel, 0), channel * steps + step)


def _unpadded_length(values: Array, block: Block, row: int, features: list[int]) -> int:
    """UCR's files pad shorter series with NaN."""
    length = len(features)
    while length > 1 and math.isnan(values[row, length - 1]) and is_missing(block.cells[row, features[length - 1]]):
        length -= 1
    return length


def _packed_columns(table: Table) -> tuple[list[int], list[int]]:
    """Find the columns whose cells hold whole files, and those that hold lists. A stray row may hold a list too."""
    head = table.head.cells[:JUDGED_ROWS]
    if not table.names or (table.ordered and not {list, bytes, dict} & set(map(type, head.flat))):
        return [], []

    def holds_files(name: str, cells: Array) -> bool:
        if any(isinstance(cell, dict) and "b64" in cell for cell in cells):
            return True
        if not table.ordered and key(name) in ENCODED_NAMES:
            return any(
                isinstance(cell, dict) or (isinstance(cell, str) and len(cell) > SMALLEST_FILE) for cell in cells
            )
        return any(isinstance(content, bytes) and len(content) > SMALLEST_FILE for content in map(_content, cells))

    files = [column for column, name in enumerate(table.names) if holds_files(name, head[:, column])]
    counts = [sum(isinstance(cell, list) for cell in cells) for cells in head.T]
    most = max(*counts, len(head) / 3)
    return files, [column for column, count in enumerate(counts) if 2 * count > most]


def _packed_reader(table: Table, files: list[int], lists: list[int], item: Item, options: ReadOptions) -> RowReader:
    """Each row is a sample, in a cell that holds a file or all its numbers, or in a list for each channel."""
    names, needs_label = table.names or [], options.labelled and item.label is None
    if lists and options.contract and options.contract.kind == "signal":
        files = []
    is_one_cell = bool(files) or (len(lists) == 1 and not _binds_by_name(names[lists[0]], options))
    layout = assign_roles(table, replace(options, columns=None) if is_one_cell else options, needs_label)
    payload = [column for column in files if column in layout.features or not options.flags.channels] or lists
    if files and len(payload) > 1:
        raise InputError(f"{some([names[column] for column in payload])} each hold images. Pick one with --channels.")
    layout.ids = [column for column in layout.ids if column not in payload]
    if not needs_label:
        layout.label = None
    elif layout.label is None:
        layout.features = [column for column in range(table.width) if column not in [*lists, *files, *layout.ids]]
        layout.label = guess_label(table, layout, options, item.id)
    return partial(_packed_rows, layout, payload, is_one_cell)


def _packed_rows(
    layout: Layout, payload: list[int], is_one_cell: bool, table: Table, item: Item, options: ReadOptions
) -> Iterator[Item]:
    names = table.names or []
    flags = (
        TableFlags(rate=options.flags.rate)
        if is_one_cell
        else replace(options.flags, label=None, id=None, rows="steps")
    )
    options, first = replace(options, flags=flags, keep=None, group=None), 0
    for block in table.blocks():
        for row, cells in zip(_row_items(layout, block, item, first), block.cells, strict=True):
            for part in _unpacked(row, {names[column]: cells[column] for column in payload}, is_one_cell, options):
                options = with_columns_of(part, options)
                yield part
        first += len(block.lines)


def _binds_by_name(name: str, options: ReadOptions) -> bool:
    return bool(options.columns) and key(name) not in ENCODED_NAMES


def _unpacked(row: Item, cells: dict[str, object], is_one_cell: bool, options: ReadOptions) -> Iterator[Item]:
    try:
        if row.error:
            raise row.error
        if absent := [
            name for name, cell in cells.items() if cell is None or not (is_one_cell or isinstance(cell, list))
        ]:
            raise InputError(f"There is no list or file in column {some(absent)}.")
        for part in read_value(_content(*cells.values()) if is_one_cell else cells, row, options):
            yield from read_table(part.value, part, options) if type(part.value) is Table else [part]
    except LayoutError:
        raise
    except InputError as error:
        yield replace(row, value=None, error=error)


def _content(cell: object) -> object:
    """Hugging Face data sets keep an image's file under a key."""
    return cell["bytes"] if isinstance(cell, dict) and "bytes" in cell else cell


def _row_items(layout: Layout, block: Block, table_item: Item, first: int) -> Iterator[Item]:
    """Yield an item for each row, with all but its value."""
    labels, groups = (None if column is None else block.column(column) for column in (layout.label, layout.group))
    prefix, kept = table_item.id and f"{table_item.id}:", _kept(layout, block)
    for row, name in enumerate(_names(layout, block)):
        yield Item(
            prefix and prefix + name,
            error=block.faults.get(row),
            label=table_item.label if labels is None else text(labels[row]),
            group=None if groups is None else grouped(layout.group_name, text(groups[row])),
            kept=kept[row] if kept else (),
            place=(*table_item.place, first + row),
        )


def _names(layout: Layout, block: Block) -> list[str]:
    """A row is named by its ids, or else by its line."""
    if not layout.ids:
        return list(map(str, block.lines))
    ids = map("/".join, zip(*(map(text, block.column(column)) for column in layout.ids), strict=True))
    return [id if id.strip("/") else str(line) for id, line in zip(ids, block.lines, strict=True)]


def _kept(layout: Layout, block: Block) -> list[tuple[str, ...]]:
    return list(zip(*(map(spelling, block.column(column)) for column in layout.kept), strict=True))
