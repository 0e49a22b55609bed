"""A CSV that gives the labels of the images beside it, as Kaggle's and Roboflow's data sets have."""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import islice

from convserve.errors import InputError, LayoutError, shorten, some
from convserve.items import Item
from convserve.reading import images
from convserve.reading.options import ReadOptions
from convserve.reading.tables.cells import is_number, text
from convserve.reading.tables.delimited import rows_of_text
from convserve.reading.tables.layout import GROUPED, LABEL, is_id, key, words

SUFFIXES = (".csv", ".tsv", ".txt")
JUDGED_ROWS = 50
Rows = list[list[str]]


def listed_images(
    table: Item, neighbours: Callable[[], Iterable[Item]], options: ReadOptions, needs_named_label: bool = False
) -> list[Item] | None:
    """Return an item for each row of the table, or None if it is no list of images.

    The neighbours' ids start from the same folder as the table's.
    """
    is_for_signals = options.windowed or (options.contract and options.contract.kind == "signal")
    if is_for_signals or not table.id.lower().endswith(SUFFIXES) or table.value.size is None:
        return None
    head = first_rows(table)
    if not (columns := _columns_of_names(head)):
        return None
    files = _Files(neighbours(), posixpath.dirname(table.id))
    found = {
        column: sum(files.named(row[column]) is not None for row in head if column < len(row)) for column in columns
    }
    column = max(found, key=found.__getitem__)
    if 2 * found[column] < len(head) - 1 or not found[column]:
        return None
    rows = _rows(table, None)
    header = _header(rows, column, files)
    if needs_named_label and not (options.flags.label or any(LABEL.fullmatch(words(name)) for name in header)):
        return None
    rows = rows[rows.index(header) + 1 :] if header else rows
    label_of = _labelling(header, rows, column, options, table.id)
    group = next((at for at, name in enumerate(header) if options.group and key(name) == key(options.group)), None)
    items = []
    for row in rows:
        row = [*row, *[""] * (len(rows[0]) + len(header))]  # A short row lacks its label, and is listed for that.
        file = files.named(row[column])
        item = (
            replace(file)
            if file
            else Item(f"{table.id}:{row[column]}", error=InputError("No one image has this name."))
        )
        item.label, item.group = label_of(row), None if group is None else GROUPED + row[group]
        items.append(item)
    return items


def first_rows(table: Item) -> Rows:
    return _rows(table, JUDGED_ROWS)


def _rows(table: Item, most: int | None) -> Rows:
    try:
        with table.value.open() as stream:
            filled = (row for row in rows_of_text(stream, table.id) if any(map(str.strip, row)))
            return [[cell.strip() for cell in row] for row in islice(filled, most)]
    except InputError:
        if most is None:
            raise
        return []  # It will be read as any other table, and named there.


def _columns_of_names(head: Rows) -> list[int]:
    """Names have an image's ending, or else stand in a narrow table, all different and none a fraction."""
    width = len(head[-1]) if head else 0
    cells = [[row[column] for row in head[1:] if column < len(row)] for column in range(min(width, 20))]
    with_endings = [
        at for at, names in enumerate(cells) if any(name.lower().endswith(images.SUFFIXES) for name in names)
    ]
    could_be_stems = [
        at
        for at, names in enumerate(cells[:2])
        if len(set(names)) == len(names) > 0 and not any(is_number(name) and "." in name for name in names)
    ]
    is_a_signal = sum(is_number(cell) and "." in cell for cell in (head[-1] if head else ())) > 2
    return with_endings or ([] if is_a_signal or width > 20 else could_be_stems)


class _Files:
    """It finds an image by its path from the table's folder, or else by a name or a stem that only it has."""

    def __init__(self, files: Iterable[Item], folder: str) -> None:
        self._folder = folder
        self._by_path: dict[str, Item] = {}
        self._by_name: dict[str, list[Item]] = defaultdict(list)
        for file in files:
            if file.id.lower().endswith(images.SUFFIXES):
                self._by_path[file.id] = file
                name = posixpath.basename(file.id).casefold()
                for spelling in (name, posixpath.splitext(name)[0]):
                    self._by_name[spelling].append(file)

    def named(self, cell: str) -> Item | None:
        path = cell.replace("\\", "/")
        if file := self._by_path.get(posixpath.normpath(posixpath.join(self._folder, path))):
            return file
        alike = self._by_name.get(posixpath.basename(path).casefold(), [])
        if len(alike) > 1:  # The path may start elsewhere, but its last folder tells them apart.
            alike = [file for file in alike if "/" in path and file.id.endswith("/".join(path.split("/")[-2:]))]
        return alike[0] if len(alike) == 1 else None


def _header(rows: Rows, column: int, files: _Files) -> list[str]:
    """It is the last full row above the first image's, unless that one names an image that is missing."""
    first = next(at for at, row in enumerate(rows) if column < len(row) and files.named(row[column]))
    full = [row for row in rows[:first] if sum(map(bool, row)) > 1]
    headers = [row for row in full if not row[min(column, len(row) - 1)].lower().endswith(images.SUFFIXES)]
    return max(headers, key=lambda row: sum(map(bool, row)), default=[])


def _labelling(
    header: list[str], rows: Rows, file_column: int, options: ReadOptions, name: str
) -> Callable[[list[str]], str]:
    width, flag = len(header or rows[0]), options.flags.label
    others = [at for at in range(width) if at != file_column and not (header and is_id(header[at]))]
    if flag:
        is_position = flag.removeprefix("-").isdecimal() and -width <= int(flag) < width
        chosen = [at for at in range(len(header)) if key(header[at]) == key(flag)] or [
            int(flag) % width if is_position else -1
        ]
    else:
        chosen = [at for at in others if header and LABEL.fullmatch(words(header[at]))] or others
    if len(chosen) == 1 and chosen[0] >= 0:
        return lambda row: text(row[chosen[0]])
    is_one_hot = header and all(row[at] in ("0", "1") for row in rows for at in others if at < len(row))
    if flag or not (is_one_hot and len(others) > 1):
        columns = some(header) if header else f"{width} columns"
        raise LayoutError(f"{name} lists images, and has {columns}. Name the label's column with --label.")

    def marked(row: list[str]) -> str:
        labels = [header[at] for at in others if row[at] == "1"]
        if len(labels) > 1:
            raise LayoutError(f"{name} gives {shorten(row[file_column])} several labels, and a model learns one each.")
        return "".join(labels)

    return marked
