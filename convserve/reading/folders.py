"""Which files of a folder or an archive are data, which split they belong to, and which class their path names."""

import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from convserve.errors import InputError, LayoutError, some
from convserve.items import Item
from convserve.reading import images, label_lists, sensors
from convserve.reading.options import ReadOptions
from convserve.reading.tables.cells import is_number, number
from convserve.reading.tables.layout import LABEL, words

CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__"}
SIDECARS = (".aae", ".xmp")  # Photo programs keep their edits in these.
NOTES = re.compile(r"(readme|licen[cs]e)([._-].*)?\.(md|txt|rst|pdf|html)|readme|licen[cs]e")
SPLIT_NAME = re.compile(r"(?:^|_)(?:(train)(?:ing)?|(test)(?:ing)?|(val)(?:id(?:ation)?)?)(?:set|data|images?)?(?=_|$)")
EDGE_IMPULSE_LIST = "info.labels"  # Its exports begin each file's name with the label.
UNLABELLED_SUFFIXES = (".wav", ".flac", ".ogg", ".mp3", ".aif", ".aiff", ".mat", ".npy")
FOLD = re.compile(r"(fold|part|batch|split|set|shard|chunk)_?\d+")
SPLIT_WORDS = {"train": ("train",), "test": ("t10k", "test")}
IDX_IMAGES = re.compile(r"(?i)(.*)images([-.])idx3-ubyte(\.gz)?")
IDX_LABELS = re.compile(r"(?i).*labels[-.]idx1-ubyte(\.gz)?")

Entries = dict[str, list[Item]]
"""The files under each name in one folder. A subfolder's name ends in a slash."""


def is_clutter(name: str, is_folder: bool) -> bool:
    lower = name.lower()
    is_aside = not is_folder and (NOTES.fullmatch(lower) or lower.endswith(SIDECARS))
    return bool(is_aside) or name.startswith((".", "~$")) or lower in CLUTTER


def holds_clutter(path: str) -> bool:
    *folders, file = path.split("/")
    return is_clutter(file, False) or any(is_clutter(name, True) for name in folders if name not in (".", ".."))


def chosen_files(files: Iterable[Item], options: ReadOptions, label: str | None = None) -> Iterator[Item]:
    """Yield the files to read, in their order. Their ids are paths from the folder or archive that holds them."""
    if options.labelled and label is None:
        files = list(files)
        order = {file.id: index for index, file in enumerate(files)}  # Going back is slow in a compressed archive.
        chosen = sorted(_labelled(files, "", options), key=lambda file: order.get(file.id, -1))
        yield from sensors.in_sets(chosen, options, files)
        return
    if options.columns and options.columns.files:
        files = sensors.in_sets(list(files), options)
    with_test_images = None  # This is the last folder that had them. By name, they come before the other splits.
    for file in files:
        file.label = label
        if file.id.endswith(EDGE_IMPULSE_LIST):
            continue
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
    entries = _entries(files, folder)
    if idx_files := [entries[name][0] for name in entries if IDX_IMAGES.fullmatch(name)]:
        return [with_idx_labels(_idx_of_split(idx_files, folder, options), files)]
    names = _named_for_split(list(entries), options) or list(entries)
    subfolders = [name for name in names if name.endswith("/")]
    chosen = [file for name in names for file in entries[name]]
    is_from_edge_impulse = any(file.id.endswith(EDGE_IMPULSE_LIST) for file in chosen)
    chosen = [file for file in chosen if not file.id.endswith(EDGE_IMPULSE_LIST)]
    if _label_by_pattern(chosen, options.flags.label or (r"^([^.]+)\." if is_from_edge_impulse else None)):
        return chosen
    if listed := _listed(entries, files, options, beside_classes=len(subfolders) > 1):
        return listed
    is_a_wrapper = len(names) == 1 and subfolders and not _is_class(subfolders[0], entries, folder, options)
    if is_a_wrapper or _are_folds(subfolders, entries, folder, options):
        return [file for name in subfolders for file in _labelled(entries[name], folder + name, options)]
    are_classes = not options.flags.label and (len(subfolders) > 1 or subfolders == names)
    if not are_classes:
        return chosen if subfolders or options.flags.label else _with_a_class_each(chosen)
    labelled = [entries[name][0] for name in names if name.lower().endswith(images.SUFFIXES)]  # These will be listed.
    for name in subfolders:
        inside = _entries(entries[name], folder + name)
        splits = _named_for_split([part for part in inside if part.endswith("/")], options)
        for file in [file for part in splits for file in inside[part]] or entries[name]:
            file.label = unicodedata.normalize("NFC", name[:-1])
            labelled.append(file)
    return labelled


def _with_a_class_each(files: list[Item]) -> list[Item]:
    """walk.csv beside run.csv are classes, if they have no labels inside. walk_1.csv and walk_2.csv need a pattern."""
    stems = [posixpath.basename(file.id).partition(".")[0] for file in files]
    parts = Counter(part for stem in stems for part in set(re.findall(r"[^\W\d_]+", stem.casefold())))
    have_own_words = all(count in (1, len(stems)) for count in parts.values()) and list(parts.values()).count(1) >= len(
        stems
    )
    has_label_file = any(sensors.is_label_file(file.id) for file in files)
    if len(files) > 1 and have_own_words and not has_label_file and all(map(_lacks_labels, files)):
        for file, stem in zip(files, stems, strict=True):
            file.label = unicodedata.normalize("NFC", stem)
    return files


def _lacks_labels(file: Item) -> bool:
    if not file.id.lower().endswith(label_lists.SUFFIXES):
        return file.id.lower().endswith(UNLABELLED_SUFFIXES)
    rows = label_lists.first_rows(file)
    last = [cell for cell in rows[-1] if cell] if rows else []
    if any(LABEL.fullmatch(words(cell)) for row in rows for cell in row):
        return False
    has_words = any(not is_number(cell) and not re.search(r"\d[-:/.]\d", cell) for cell in last)
    has_header = any(not any(map(is_number, row)) for row in rows)
    ends_are_measured = all(not number(cell, "," in cell).is_integer() for cell in last[:1] + last[-1:])
    return bool(last) and not has_words and (has_header or ends_are_measured)


def _entries(files: list[Item], folder: str) -> Entries:
    entries: Entries = defaultdict(list)
    for file in files:
        name, slash, _ = file.id.removeprefix(folder).partition("/")
        entries[name + slash].append(file)
    return entries


def _label_by_pattern(files: list[Item], label: str | None) -> bool:
    """A --label with a group is a pattern for file names, or else for paths. A column's name matches neither."""
    try:
        pattern = re.compile(label or "")
    except re.error:
        return False
    matches = [
        pattern.search(file.id.rpartition("/")[2]) or pattern.search(file.id) for file in files if pattern.groups
    ]
    if not any(matches):
        return False
    for file, match in zip(files, matches, strict=True):
        file.label = unicodedata.normalize("NFC", match[1] or "") if match else None
        file.error = None if match else InputError(f"--label {label} is not found in the file's name.")
    return True


def _listed(entries: Entries, files: list[Item], options: ReadOptions, beside_classes: bool) -> list[Item] | None:
    """Of Kaggle's train.csv, test.csv and sample_submission.csv, the one that is named for the split has the labels."""
    tables = [
        name for name in entries if name.lower().endswith(label_lists.SUFFIXES) and "submission" not in name.lower()
    ]
    if not tables or not any(file.id.lower().endswith(images.SUFFIXES) for file in files):
        return None
    wanted = [["train"]] if options.split == "train" else [["test"], ["val"]]
    for splits in [*wanted, []]:
        for name in (name for name in tables if _splits(name) == splits):
            if listed := label_lists.listed_images(entries[name][0], lambda: files, options, beside_classes):
                return listed
    return None


def _are_folds(subfolders: list[str], entries: Entries, folder: str, options: ReadOptions) -> bool:
    """Where every folder holds the same folders again, either level could be the classes."""
    inside = [set(_entries(entries[name], folder + name)) for name in subfolders]
    if len(subfolders) < 2 or not all(name.endswith("/") for names in inside for name in names):
        return False
    outer, inner = [name[:-1] for name in subfolders], sorted(name[:-1] for name in set.union(*inside))
    if set(outer) & set(options.labels):
        return False
    if set(inner) & set(options.labels) or all(FOLD.fullmatch(words(name)) for name in outer):
        return True
    are_the_same = len(inner) > 1 and all(names == inside[0] for names in inside)
    if not are_the_same or _are_numbered(inner) or any(map(_splits, inner)):
        return False
    raise LayoutError(
        f"The classes could be the folders {some(outer)}, or {some(inner)} within them. Say which with "
        f"--label '^{re.escape(folder)}([^/]+)/' for the outer ones, or --label '([^/]+)/[^/]+$' for the inner."
    )


def _are_numbered(names: list[str]) -> bool:
    """Names such as day1 and day2, or dates, tell when the samples were taken. Bare numbers could be classes."""
    stems = {re.sub(r"\d+", "", name) for name in names}
    return len(stems) == 1 and not re.fullmatch(r"|(class|label|c|n)[-_ ]?", stems.pop(), re.I)


def _is_class(name: str, entries: Entries, folder: str, options: ReadOptions) -> bool:
    """A lone folder is a split or a wrapper, as archives have, unless it is known as a class or is all images."""
    if len(entries) > 1:
        return False
    paths = [file.id.removeprefix(folder + name).lower() for file in entries[name]]
    return name[:-1] in options.labels or all("/" not in path and path.endswith(images.SUFFIXES) for path in paths)


def _splits(name: str) -> list[str]:
    return sorted({"".join(found) for found in SPLIT_NAME.findall(words(name))})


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
            for split in _splits(name):
                found[split].append(name)
        if "train" in found and (len(found) > 1 or len(candidates) == 1):
            chosen = found["train"] if options.split == "train" else found["test"] or found["val"]
            if len(chosen) > 1 and candidates is subfolders:
                raise InputError(f"Several folders are named as the {options.split} split. Give the path of one.")
            return chosen
    return []
