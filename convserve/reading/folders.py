"""Which files of a folder or an archive are data, which split they belong to, and which class their path names."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator

from convserve.errors import InputError
from convserve.items import Item
from convserve.reading import images
from convserve.reading.options import ReadOptions

CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__"}
SIDECARS = (".aae", ".xmp")  # Photo programs keep their edits in these.
NOTES = {name + suffix for name in ("readme", "license", "licence") for suffix in ("", ".md", ".txt")}
SPLIT_NAMES = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLIT_NAMES |= dict.fromkeys(["val", "valid", "validation"], "validation")
SPLIT_WORDS = {"train": ("train",), "test": ("t10k", "test")}
IDX_IMAGES = re.compile(r"(?i)(.*)images([-.])idx3-ubyte(\.gz)?")
IDX_LABELS = re.compile(r"(?i).*labels[-.]idx1-ubyte(\.gz)?")

Entries = dict[str, list[Item]]
"""The files under each name in one folder. A subfolder's name ends in a slash."""


def is_clutter(name: str, is_folder: bool) -> bool:
    lower = name.lower()
    is_aside = not is_folder and (lower in NOTES or lower.endswith(SIDECARS))
    return is_aside or name.startswith((".", "~$")) or lower in CLUTTER


def holds_clutter(path: str) -> bool:
    *folders, file = path.split("/")
    return is_clutter(file, False) or any(is_clutter(name, True) for name in folders if name not in (".", ".."))


def chosen_files(files: Iterable[Item], options: ReadOptions, label: str | None = None) -> Iterator[Item]:
    """Yield the files to read, in their order. Their ids are paths from the folder or archive that holds them."""
    if options.labelled and label is None:
        files = list(files)
        chosen = {id(file) for file in _labelled(files, "", options)}
        yield from (file for file in files if id(file) in chosen)
        return
    with_test_images = None  # This is the last folder that had them. By name, they come before the other splits.
    for file in files:
        file.label = label
        if "ubyte" in file.id:
            folder, is_test = file.id.rpartition("/")[0], _is_of_split(file.id, "test")
            with_test_images = folder if is_test else with_test_images
            if IDX_LABELS.fullmatch(file.id) or (folder == with_test_images and not is_test):
                continue
        yield file


def with_idx_labels(images: Item, neighbours: Iterable[Item]) -> Item:
    match = IDX_IMAGES.fullmatch(images.id)
    assert match
    name = f"{match[1]}labels{match[2]}idx1-ubyte"
    labels = [file for file in neighbours if file.id.lower().removesuffix(".gz") == name.lower()]
    if not labels:
        raise InputError(f"{name} is missing beside {images.id}.")
    images.value = images.value._replace(labels=labels[0].value)
    return images


def _labelled(files: list[Item], folder: str, options: ReadOptions) -> list[Item]:
    entries: Entries = defaultdict(list)
    for file in files:
        name, slash, _ = file.id.removeprefix(folder).partition("/")
        entries[name + slash].append(file)
    if idx_files := [entries[name][0] for name in entries if IDX_IMAGES.fullmatch(name)]:
        return [with_idx_labels(_idx_of_split(idx_files, folder, options), files)]
    names = _named_for_split(list(entries), options) or list(entries)
    subfolders = [name for name in names if name.endswith("/")]
    if len(names) == 1 and subfolders and not _is_class(subfolders[0], entries, folder, options):
        return _labelled(entries[subfolders[0]], folder + subfolders[0], options)
    are_classes = not options.flags.label and (len(subfolders) > 1 or subfolders == names)
    if not are_classes:
        return [file for name in names for file in entries[name]]
    for name in subfolders:
        for file in entries[name]:
            file.label = unicodedata.normalize("NFC", name[:-1])
    return [file for name in subfolders for file in entries[name]]


def _is_class(name: str, entries: Entries, folder: str, options: ReadOptions) -> bool:
    """A lone folder is a split or a wrapper, as archives have, unless it is known as a class or is all images."""
    if len(entries) > 1:
        return False
    paths = [file.id.removeprefix(folder + name).lower() for file in entries[name]]
    return name[:-1] in options.labels or all("/" not in path and path.endswith(images.SUFFIXES) for path in paths)


def _is_of_split(name: str, split: str) -> bool:
    return any(word in name.rpartition("/")[2].lower() for word in SPLIT_WORDS[split])


def _idx_of_split(files: list[Item], folder: str, options: ReadOptions) -> Item:
    for file in files:
        if _is_of_split(file.id, options.split):
            return file
    name = f"{folder}{SPLIT_WORDS[options.split][0]}-images-idx3-ubyte"
    raise InputError(f"There is no {name}. To use another split, give the path of its images file.")


def _named_for_split(names: list[str], options: ReadOptions) -> list[str]:
    """train/ beside test/ are splits, not classes. So are NAME_TRAIN.tsv and NAME_TEST.tsv."""
    subfolders = [name for name in names if name.endswith("/")]
    for candidates in (subfolders, names if len(subfolders) < 2 else []):
        found: dict[str, list[str]] = defaultdict(list)
        for name in candidates:
            for word in set(re.split(r"[-_ ./]", name.lower())) & SPLIT_NAMES.keys():
                found[SPLIT_NAMES[word]].append(name)
        if "train" in found and (len(found) > 1 or len(candidates) == 1):
            chosen = found["train"] if options.split == "train" else found["test"] or found["validation"]
            if len(chosen) > 1 and candidates is subfolders:
                raise InputError(f"Several folders are named as the {options.split} split. Give the path of one.")
            return chosen
    return []
