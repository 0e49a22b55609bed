"""Labels that go by a file's name: by a pattern, by Edge Impulse's list, or as the whole name."""

import json
import posixpath
import re
import unicodedata
from collections import Counter
from contextlib import suppress

from convserve.errors import InputError
from convserve.items import Item
from convserve.reading.datasets import file_sets, label_lists
from convserve.reading.options import ReadOptions
from convserve.reading.tables.cells import is_number, number
from convserve.reading.tables.names import LABEL, has_role, words

EDGE_IMPULSE_LIST = "info.labels"


def label_by_pattern(files: list[Item], label: str | None) -> bool:
    """A --label with a group is a pattern for file names, or else for paths. A column's name matches neither."""
    try:
        pattern = re.compile(label or "")
    except re.error:
        return False
    if not pattern.groups:
        return False
    matches = [pattern.search(posixpath.basename(file.id)) or pattern.search(file.id) for file in files]
    if not any(matches):
        return False
    for file, match in zip(files, matches, strict=True):
        file.label = unicodedata.normalize("NFC", match[1] or "") if match else None
        file.error = None if match else InputError(f"--label {label} is not found in the file's name.")
    return True


def label_as_edge_impulse(files: list[Item], lists: list[Item]) -> None:
    """An export's list has the labels. A file that it leaves out has its label at the start of its name."""
    labels: dict[str, str | InputError] = {}
    for listing in lists:
        with listing.value.open() as stream, suppress(ValueError, LookupError, TypeError, AttributeError):
            for entry in json.load(stream)["files"]:
                path = posixpath.join(posixpath.dirname(listing.id), entry["path"])
                label = entry["label"].get("label")
                labels[path] = str(label) if label else InputError(f"{listing.id} gives it no one label.")
    for file in files:
        label = labels.get(file.id) or _stem(file)
        file.label, file.error = (label, None) if isinstance(label, str) else (None, label)


def label_by_whole_name(files: list[Item], options: ReadOptions) -> None:
    """walk.csv beside run.csv are classes, if they have no labels inside. walk_1.csv and walk_2.csv need a pattern."""
    stems = list(map(_stem, files))
    if options.labels:
        are_classes = bool(set(stems) & set(options.labels))
    else:
        are_classes = len(files) > 1 and _have_own_words(stems) and not all(map(file_sets.SENSOR.fullmatch, stems))
    has_label_file = any(file_sets.is_named_for_labels(file.id) for file in files)
    if are_classes and not has_label_file and all(map(_lacks_labels, files)):
        for file, stem in zip(files, stems, strict=True):
            file.label = stem


def _stem(file: Item) -> str:
    return unicodedata.normalize("NFC", posixpath.basename(file.id).partition(".")[0])


def _have_own_words(stems: list[str]) -> bool:
    """Each word is in one name or in all, so that none hints at a class of several files."""
    counts = Counter(word for stem in stems for word in set(re.findall(r"[^\W\d_]+", stem.casefold())))
    return set(counts.values()) <= {1, len(stems)} and list(counts.values()).count(1) >= len(stems)


def _lacks_labels(file: Item) -> bool:
    if not file.id.lower().endswith(label_lists.TABLE_SUFFIXES):
        return file.id.lower().endswith(label_lists.RECORDING_SUFFIXES)
    rows = label_lists.first_rows(file)
    last = [cell for cell in rows[-1] if cell] if rows else []
    if not last or any(LABEL.fullmatch(words(cell)) for row in rows for cell in row):
        return False
    if any(not is_number(cell) and not re.search(r"\d[-:/.]\d", cell) for cell in last):  # It is no number or date.
        return False
    header = next((row for row in rows if len(row) == len(rows[-1]) and not any(map(is_number, row))), None)
    if header is None:
        return not (_is_whole(last[0]) or _is_whole(last[-1]))
    return not _has_a_column_of_codes(header, rows[rows.index(header) + 1 :])


def _has_a_column_of_codes(header: list[str], rows: list[list[str]]) -> bool:
    """A few whole numbers that repeat, beside columns that are measured, may be classes under any name."""
    columns = [cells for name, *cells in zip(header, *rows, strict=False) if not has_role(name)]
    are_codes = [all(map(_is_whole, cells)) and 4 * len(set(cells)) <= len(cells) for cells in columns]
    return any(are_codes) and not all(all(map(_is_whole, cells)) for cells in columns)


def _is_whole(cell: str) -> bool:
    return number(cell, "," in cell).is_integer()
