"""Files and folders to records. Nothing here decodes pixels or knows about training."""

import io
import os
import re
import unicodedata
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from convserve.errors import InputError
from convserve.inputs import datasets
from convserve.inputs.arrays import from_lists, from_npy
from convserve.inputs.datasets import Split
from convserve.inputs.formats import IMAGES, REFUSED, sniff
from convserve.inputs.images import check_image
from convserve.inputs.json_text import json_lines, parse_json
from convserve.inputs.payloads import Unpacker
from convserve.inputs.raw import Array, ImageFile, Reading, Record, Unpacked
from convserve.inputs.tables.binary import read_parquet, read_xlsx
from convserve.inputs.tables.delimited import read_delimited, text_lines
from convserve.inputs.tables.inference import LayoutError
from convserve.inputs.tables.objects import table_of_object, table_of_rows
from convserve.inputs.tables.records import table_records
from convserve.inputs.tables.table import Block, Table

CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__"}
NOTES = ("readme", "license", "licence")
SPLIT_NAMES = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLIT_NAMES |= dict.fromkeys(["val", "valid", "validation"], "validation")
ONE_LIST = re.compile(rb"\s*\[\s*[\[{]")
IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff"}


def read(path: Path, reading: Reading, split: Split = "test") -> Iterator[Record]:
    """A file of a folder that cannot be read becomes a record that fails. A lone file raises."""
    try:
        if not path.exists():
            raise InputError("No such file or folder.")
        yield from (_folder(path, reading, split) if path.is_dir() else _file(path, reading, split, str(path), None))
    except InputError as error:
        raise error.at(str(path)) from None


def _folder(folder: Path, reading: Reading, split: Split) -> Iterator[Record]:
    if images := datasets.idx_images(folder, split):
        yield from datasets.read_idx(images)
        return
    entries = _entries(folder)
    if not entries:
        raise InputError("The folder is empty.")
    if reading.labelled and (chosen := _named_for_split(entries, split)):
        if len(chosen) == 1:
            yield from read(chosen[0], reading, split)
            return
        entries = chosen
    subfolders = [entry for entry in entries if entry.is_dir()]
    # One folder beside files is no set of classes.
    by_class = reading.labelled and not reading.flags.label and (len(subfolders) > 1 or subfolders == entries)
    for entry in subfolders if by_class else entries:
        for file in _walk(entry, frozenset()):
            label = unicodedata.normalize("NFC", entry.name) if by_class else None
            try:
                yield from _file(file, reading, split, str(file), label)
            except LayoutError as error:
                raise error.at(str(file.relative_to(folder))) from None
            except InputError as error:
                yield Record.of(str(file), label, error)


def _named_for_split(entries: list[Path], split: Split) -> list[Path]:
    """train/ beside test/ are splits, not classes. So are NAME_TRAIN.tsv and NAME_TEST.tsv."""
    folders = [entry for entry in entries if entry.is_dir()]
    for candidates in (folders, entries if len(folders) < 2 else []):
        found: dict[str, list[Path]] = {}
        for entry in candidates:
            for word in set(re.split(r"[-_ .]", entry.stem.lower())) & SPLIT_NAMES.keys():
                found.setdefault(SPLIT_NAMES[word], []).append(entry)
        if "train" in found and (len(found) > 1 or len(candidates) == 1):
            chosen = found["train"] if split == "train" else found.get("test") or found.get("validation", [])
            if len(chosen) > 1 and candidates is folders:
                raise InputError(f"Several folders are named as the {split} split. Give the path of one.")
            return chosen
    return []


def _entries(folder: Path) -> list[Path]:
    names = sorted(name for name in os.listdir(folder) if not name.startswith((".", "~$")))  # noqa: PTH208
    return [
        folder / name
        for name in names
        if name.lower() not in CLUTTER and not (name.lower().startswith(NOTES) and _is_note(folder / name))
    ]


def _is_note(path: Path) -> bool:
    return path.stem.lower() in NOTES and path.suffix.lower() in ("", ".md", ".txt") and path.is_file()


def _walk(path: Path, above: frozenset[Path]) -> Iterator[Path]:
    if not path.is_dir():
        yield path
    elif (real := path.resolve()) not in above:  # a link may lead back up
        for entry in _entries(path):
            yield from _walk(entry, above | {real})


def _file(path: Path, reading: Reading, split: Split, source: str, label: str | None) -> Iterator[Record]:
    if path.suffix.lower() in IMAGE_SUFFIXES:
        yield Record(source, label, partial(_image, path, reading))
        return
    if datasets.IDX_IMAGES.fullmatch(path.name):
        yield from datasets.read_idx(path)
        return
    try:
        with path.open("rb") as stream:
            start = stream.peek(1024)
            kind = sniff(start)
            if kind in IMAGES or kind in REFUSED:
                yield Record.of(source, label, _image_of(stream.read(), reading))
            elif kind == "Parquet":
                yield from table_records(read_parquet(path), reading, source, label)
            elif kind == "zip" and _is_workbook(path):
                yield from table_records(read_xlsx(path, reading), reading, source, label)
            elif kind in ("zip", "npy"):
                arrays = datasets.read_npz(path, reading, split) if kind == "zip" else (from_npy(stream.read()), None)
                yield from _arrays(*arrays, reading, source, label)
            elif kind == "JSON" and path.suffix.lower() in (".jsonl", ".ndjson") and not ONE_LIST.match(start):
                table = table_of_rows(json_lines(stream, reading.limits), "line")
                yield from table_records(table, reading, source, label)
            elif kind == "JSON":
                yield from _json(parse_json(stream.read(), reading.limits), reading, source, label)
            else:
                yield from _text(stream, reading, source, label)
    except OSError as error:
        raise InputError(f"Cannot read the file: {error.strerror or error}.") from None


def _image(path: Path, reading: Reading) -> ImageFile:
    try:
        return _image_of(path.read_bytes(), reading)
    except OSError as error:
        raise InputError(f"Cannot read the file: {error.strerror}.") from None


def _image_of(content: bytes, reading: Reading) -> ImageFile:
    kind = sniff(content)
    if kind in REFUSED:
        raise InputError(f"Got {kind} data, which is not read here. {REFUSED[kind]}")
    if kind not in IMAGES:
        raise InputError(f"The file is {'not an image' if content else 'empty'}. Images are {', '.join(IMAGES)}.")
    return check_image(content, reading.limits)


def _is_workbook(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.namelist()
    except zipfile.BadZipFile as error:
        raise InputError(f"The file is damaged or cut short ({error}).") from None
    if "xl/workbook.xml" not in members and not any(name.endswith(".npy") for name in members):
        raise InputError("This is a zip archive, not xlsx or .npz. Unpack it first.")
    return "xl/workbook.xml" in members


def _text(stream: io.BufferedReader, reading: Reading, source: str, label: str | None) -> Iterator[Record]:
    lines = text_lines(stream)
    head = list(islice(lines, 200))
    if any(line.strip().lower() == "@data" for line in head):
        if any(line.lower().startswith("@attribute") for line in head):
            raise InputError("This is an ARFF file. Use the .ts or .tsv form of the data set.")
        return datasets.read_ts(chain(head, lines), source, label)
    return table_records(read_delimited(chain(head, lines), reading), reading, source, label)


def _arrays(array: Array, labels: Array | None, reading: Reading, source: str, label: str | None) -> Iterator[Record]:
    flag = reading.flags.label
    if labels is None and flag and flag.lower().endswith(".npy"):
        labels = from_npy(Path(flag).read_bytes())
    if labels is not None and label is None:
        return datasets.labelled_arrays(array, labels, source)
    if label is not None and reading.flags.rows == "samples" and array.ndim > 1:
        return _leaves(list(array), source, label)
    flagged = flag or reading.flags.time or reading.flags.ids or reading.flags.channels
    if array.ndim == 2 and array.size and (flagged or (reading.labelled and label is None)):
        return table_records(Table(None, Block(array, range(len(array))), row_word="row"), reading, source, label)
    if reading.labelled and label is None:
        raise InputError(
            "The array has no labels. Give them as --label LABELS.npy, save both in an .npz, or put the "
            "samples in a folder per class."
        )
    return _leaves(Unpacker(replace(reading, labelled=False))(array) if reading.contract else array, source, label)


def _json(value: Any, reading: Reading, source: str, label: str | None) -> Iterator[Record]:
    needs_label = reading.labelled and label is None
    if needs_label and _is_one_recording(value):
        value = [value]
    if isinstance(value, dict) and "columns" not in value and (needs_label or not reading.contract):
        value = value.get("data", value.get("instances", value))
    if isinstance(value, list) and value and (needs_label or (isinstance(value[0], dict) and not reading.contract)):
        return table_records(table_of_rows(enumerate(value)), reading, source, label)
    if isinstance(value, dict) and (needs_label or not reading.contract):
        return table_records(table_of_object(value), reading, source, label)
    if reading.contract:
        return _leaves(Unpacker(replace(reading, labelled=False))(value), source, label)
    if not isinstance(value, list):
        raise InputError("The JSON holds neither a list nor an object.")
    return _leaves(from_lists(value), source, label)


def _is_one_recording(value: Any) -> bool:
    """A label beside lists of numbers."""
    items = list(value.values()) if isinstance(value, dict) else []
    has_signal = any(isinstance(item, list) and item and not isinstance(item[0], dict) for item in items)
    return has_signal and any(isinstance(item, str | int) for item in items)


def _leaves(unpacked: Unpacked, source: str, label: str | None) -> Iterator[Record]:
    if isinstance(unpacked, list):
        for index, item in enumerate(unpacked):
            yield from _leaves(item, f"{source}:{index}", label)
    else:
        yield Record.of(source, label, unpacked)
