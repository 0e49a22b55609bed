"""A CSV that gives the labels of the images or recordings beside it, as Kaggle's and Roboflow's data sets have."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import islice

from convserve.errors import InputError, LayoutError, shorten, some
from convserve.items import Item
from convserve.reading import images
from convserve.reading.datasets.splits import splits_in
from convserve.reading.options import ReadOptions
from convserve.reading.tables.cells import is_number, text
from convserve.reading.tables.delimited import rows_of_text
from convserve.reading.tables.layout import grouped
from convserve.reading.tables.names import LABEL, is_id, key, subject_column, words

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
RECORDING_SUFFIXES = (".wav", ".flac", ".ogg", ".mp3", ".aif", ".aiff", ".mat", ".npy")
MEDIA_SUFFIXES = (*images.SUFFIXES, *RECORDING_SUFFIXES)  # A list may name these without their ending.
LISTED_SUFFIXES = (*MEDIA_SUFFIXES, *TABLE_SUFFIXES)
LIST_NAME = re.compile(r"label|meta|annotation|class|index|manifest", re.I)
LIST_FOLDER = re.compile(r"(labels|meta|metadata|annotations)/", re.I)
JUDGED_ROWS, JUDGED_TABLES = 50, 10
WIDEST = 20
Rows = list[list[str]]


def listed_in_folder(entries: dict[str, list[Item]], in_split: list[str], options: ReadOptions) -> list[Item] | None:
    """Of Kaggle's train.csv, test.csv and sample_submission.csv, the one that is named for the split has the labels.

    `entries` has the files under each name in the folder, and `in_split` the names that belong to the wanted split.
    """
    tables = [
        file
        for name, files in entries.items()
        for file in (files if LIST_FOLDER.fullmatch(name) or not name.endswith("/") else ())
        if file.id.lower().endswith(TABLE_SUFFIXES) and "submission" not in posixpath.basename(file.id).lower()
    ]
    if len(tables) > JUDGED_TABLES:  # Most of them are samples.
        tables = [file for file in tables if LIST_NAME.search(posixpath.basename(file.id))][:JUDGED_TABLES]
    everywhere = [file for files in entries.values() for file in files] if tables else []
    of_split = [file for name in in_split for file in entries[name]] if tables else []
    beside_classes = sum(name.endswith("/") and not LIST_FOLDER.fullmatch(name) for name in in_split) > 1
    for splits in [["train"], []] if options.split == "train" else [["test"], ["val"], []]:
        for table in (table for table in tables if splits_in(posixpath.basename(table.id)) == splits):
            if listed := listed_files(table, lambda: everywhere, options, beside_classes, of_split):
                if splits:
                    return listed
                return None if _repeats_the_folders(listed) else _for_split(listed, of_split, options)
    return None


def _repeats_the_folders(listed: list[Item]) -> bool:
    """Then the folders decide, so that files which were added after the list are not lost."""
    return all(item.label in item.id.split("/")[:-1] for item in listed if not item.error)


def _for_split(listed: list[Item], files: list[Item], options: ReadOptions) -> list[Item]:
    """One list may cover train/ and test/. Training also gets the files that it leaves out, to name them as skipped."""
    in_split, in_list = {file.id for file in files}, {item.id for item in listed}
    if not in_split & in_list:
        return listed
    left_out = [file for file in files if file.id not in in_list and file.id.lower().endswith(MEDIA_SUFFIXES)]
    return [item for item in listed if item.id in in_split or item.error] + ([] if options.contract else left_out)


def listed_files(
    table: Item,
    neighbours: Callable[[], Iterable[Item]],
    options: ReadOptions,
    needs_named_label: bool = False,
    preferred: Sequence[Item] = (),
) -> list[Item] | None:
    """Return an item for each row of the table, or None if it is no list of files.

    The neighbours' ids start from the same folder as the table's. Of several with one name, a `preferred` one is meant.
    """
    if not table.id.lower().endswith(TABLE_SUFFIXES) or table.value.size is None:
        return None
    head = first_rows(table)
    is_for_signals = options.windowed or bool(options.contract and options.contract.kind == "signal")
    if not (columns := _columns_of_names(head, may_lack_endings=not is_for_signals or bool(preferred))):
        return None
    files = _Files(neighbours(), posixpath.dirname(table.id), preferred)
    found = {
        column: sum(files.named(row[column]) is not None for row in head if column < len(row)) for column in columns
    }
    column = max(found, key=found.__getitem__)
    if 2 * found[column] < len(head) - 1 or not found[column]:
        return None
    rows = all_rows(table)
    header = _header(rows, column, files)
    if needs_named_label and not (options.flags.label or any(LABEL.fullmatch(words(name)) for name in header)):
        return None
    rows = rows[rows.index(header) + 1 :] if header else rows
    label_of = _labelling(header, rows, column, options, table.id)
    group = next((at for at, name in enumerate(header) if options.group and key(name) == key(options.group)), None)
    if not options.group:
        group = subject_column({at: name for at, name in enumerate(header) if at != column})
    items = []
    for row in rows:
        row = [*row, *[""] * (len(rows[0]) + len(header))]  # A short row lacks its label, and is listed for that.
        file = files.named(row[column])
        missing = Item(f"{table.id}:{row[column]}", error=InputError("No one file has this name."))
        item = replace(file or missing)
        item.label, item.group = label_of(row), None if group is None else grouped(header[group], row[group])
        items.append(item)
    return items


def first_rows(table: Item) -> Rows:
    try:
        return _rows(table, JUDGED_ROWS)
    except InputError:
        return []  # It will be read as any other table, and named there.


def all_rows(table: Item) -> Rows:
    return _rows(table, None)


def _rows(table: Item, most: int | None) -> Rows:
    with table.value.open() as stream:
        filled = (row for row in rows_of_text(stream, table.id) if any(map(str.strip, row)))
        return [[cell.strip() for cell in row] for row in islice(filled, most)]


def _columns_of_names(head: Rows, may_lack_endings: bool) -> list[int]:
    """Names have a file's ending, or else stand first in a narrow table, all different and none a fraction.

    A table that holds a signal itself may well name the recording that it came from.
    """
    last = head[-1] if head else []
    cells = [[row[column] for row in head[1:] if column < len(row)] for column in range(min(len(last), WIDEST))]

    def ending_in(suffixes: tuple[str, ...]) -> list[int]:
        return [at for at, names in enumerate(cells) if any(name.lower().endswith(suffixes) for name in names)]

    if of_images := ending_in(images.SUFFIXES):
        return of_images
    if len(last) > WIDEST or sum(map(_is_fraction, last)) > 2:
        return []
    distinct = [at for at, names in enumerate(cells) if len(set(names)) == len(names) > 0]
    could_be_stems = [at for at in distinct if may_lack_endings and at < 2 and not any(map(_is_fraction, cells[at]))]
    return [at for at in ending_in(LISTED_SUFFIXES) if at in distinct] or could_be_stems


def _is_fraction(cell: str) -> bool:
    return is_number(cell) and "." in cell


class _Files:
    """It finds a file by its path from the table's folder, or else by a name or a stem that only it has."""

    def __init__(self, files: Iterable[Item], folder: str, preferred: Iterable[Item]) -> None:
        self._folder, self._preferred = folder, {file.id for file in preferred}
        self._by_path: dict[str, Item] = {}
        self._by_name: dict[str, list[Item]] = defaultdict(list)
        for file in files:
            if file.id.lower().endswith(LISTED_SUFFIXES):
                self._by_path[file.id] = file
                name = posixpath.basename(file.id).casefold()
                self._by_name[name].append(file)
                if name.endswith(MEDIA_SUFFIXES):
                    self._by_name[posixpath.splitext(name)[0]].append(file)

    def named(self, cell: str) -> Item | None:
        path = cell.replace("\\", "/")
        if file := self._by_path.get(posixpath.normpath(posixpath.join(self._folder, path))):
            return file
        alike = self._by_name.get(posixpath.basename(path).casefold(), [])
        if len(alike) > 1 and "/" in path:  # The path may start elsewhere, but its last folder tells them apart.
            alike = [file for file in alike if file.id.endswith("/".join(path.split("/")[-2:]))]
        if len(alike) > 1:
            alike = [file for file in alike if file.id in self._preferred]
        return alike[0] if len(alike) == 1 else None


def _header(rows: Rows, column: int, files: _Files) -> list[str]:
    """It is the last full row above the first file's, unless that one names a file that is missing."""
    first = next(at for at, row in enumerate(rows) if column < len(row) and files.named(row[column]))
    full = [row for row in rows[:first] if sum(map(bool, row)) > 1]
    headers = [row for row in full if not row[min(column, len(row) - 1)].lower().endswith(LISTED_SUFFIXES)]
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
        raise LayoutError(f"{name} lists files, and has {columns}. Name the label's column with --label.")

    def marked(row: list[str]) -> str:
        labels = [header[at] for at in others if row[at] == "1"]
        if len(labels) > 1:
            raise LayoutError(f"{name} gives {shorten(row[file_column])} several labels, and a model learns one each.")
        return "".join(labels)

    return marked
