"""A path to records: a file, a folder of files, or a folder per class."""

import re
import unicodedata
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from convserve.errors import InputError, unreadable
from convserve.inputs import datasets, folders
from convserve.inputs.datasets import Split
from convserve.inputs.files import IMAGE_SUFFIXES, read_file
from convserve.inputs.images import image_file
from convserve.inputs.raw import ImageFile, Reading, Record
from convserve.inputs.tables.inference import LayoutError

SPLIT_NAMES = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLIT_NAMES |= dict.fromkeys(["val", "valid", "validation"], "validation")


def read(path: Path, reading: Reading, split: Split = "test") -> Iterator[Record]:
    """A file of a folder that cannot be read becomes a record that fails. A lone file raises."""
    try:
        if not path.exists():
            raise InputError("No such file or folder.")
        yield from (_folder(path, reading, split) if path.is_dir() else _file(path, reading, split, None))
    except InputError as error:
        raise error.at(str(path)) from None


def _folder(folder: Path, reading: Reading, split: Split) -> Iterator[Record]:
    if images := datasets.idx_images(folder, split):
        yield from datasets.read_idx(images)
        return
    entries = [folder / entry.name for entry in folders.entries(folder)]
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
        for file in map(Path, folders.walk(entry)) if entry.is_dir() else [entry]:
            label = unicodedata.normalize("NFC", entry.name) if by_class else None
            try:
                yield from _file(file, reading, split, label)
            except LayoutError as error:
                raise error.at(str(file.relative_to(folder))) from None
            except InputError as error:
                yield Record(str(file), label, error)


def _named_for_split(entries: list[Path], split: Split) -> list[Path]:
    """train/ beside test/ are splits, not classes. So are NAME_TRAIN.tsv and NAME_TEST.tsv."""
    subfolders = [entry for entry in entries if entry.is_dir()]
    for candidates in (subfolders, entries if len(subfolders) < 2 else []):
        found: dict[str, list[Path]] = {}
        for entry in candidates:
            for word in set(re.split(r"[-_ .]", entry.stem.lower())) & SPLIT_NAMES.keys():
                found.setdefault(SPLIT_NAMES[word], []).append(entry)
        if "train" in found and (len(found) > 1 or len(candidates) == 1):
            chosen = found["train"] if split == "train" else found.get("test") or found.get("validation", [])
            if len(chosen) > 1 and candidates is subfolders:
                raise InputError(f"Several folders are named as the {split} split. Give the path of one.")
            return chosen
    return []


def _file(path: Path, reading: Reading, split: Split, label: str | None) -> Iterator[Record]:
    if path.suffix.lower() in IMAGE_SUFFIXES:
        yield Record(str(path), label, partial(_image, path, reading))
    elif datasets.IDX_IMAGES.fullmatch(path.name):
        yield from datasets.read_idx(path)
    else:
        try:
            with path.open("rb") as stream:
                yield from read_file(stream, reading, str(path), label, split)
        except OSError as error:
            raise unreadable(error) from None


def _image(path: Path, reading: Reading) -> ImageFile:
    try:
        return image_file(path.read_bytes(), reading.limits)
    except OSError as error:
        raise unreadable(error) from None
