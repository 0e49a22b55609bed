"""A sample per row, in cells that hold an image file, a list for all of a signal, or a list per channel."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from convserve.errors import InputError, some
from convserve.inputs.arrays import from_lists
from convserve.inputs.formats import IMAGES, sniff
from convserve.inputs.images import image_file
from convserve.inputs.raw import Reading, Record
from convserve.inputs.tables.cells import text
from convserve.inputs.tables.inference import LayoutError
from convserve.inputs.tables.objects import table_of_object
from convserve.inputs.tables.roles import GROUPED, assign_roles, guess_label
from convserve.inputs.tables.table import Table

JUDGED_ROWS = 200
TableReader = Callable[[Table, Reading, str, str | None], Iterator[Record]]


def is_packed(table: Table) -> bool:
    return bool(table.names) and any(_packed_columns(table))


def _packed_columns(table: Table) -> tuple[list[int], list[int]]:
    """Those of images and those of lists. Some cells may be empty or damaged, and a stray row may hold a list."""
    head = table.head.cells[:JUDGED_ROWS]
    if not {list, bytes, dict} & set(map(type, head.flat)):
        return [], []
    images = [column for column, cells in enumerate(head.T) if any(map(_is_image, cells))]
    counts = [sum(isinstance(cell, list) for cell in cells) for cells in head.T]
    most = max(*counts, len(head) / 3)
    return images, [column for column, count in enumerate(counts) if 2 * count > most]


def packed_records(
    table: Table, reading: Reading, source: str, label: str | None, table_records: TableReader
) -> Iterator[Record]:
    """`table_records` reads the small table that a list per channel makes."""
    assert table.names
    (images, lists), flags = _packed_columns(table), reading.flags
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
        rows = zip(roles.row_names(block), roles.carried(block), block.cells, strict=True)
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
