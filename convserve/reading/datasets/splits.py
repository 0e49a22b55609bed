"""Which split a file or a folder is named for. A folder's name ends in a slash."""

import re
from collections import defaultdict
from collections.abc import Iterable

from convserve.errors import InputError
from convserve.items import Item
from convserve.reading.options import Split
from convserve.reading.tables.names import words

SPLIT_NAME = re.compile(r"(?:^|_)(?:(train)(?:ing)?|(test)(?:ing)?|(val)(?:id(?:ation)?)?)(?:set|data|images?)?(?=_|$)")
SPLIT_WORDS = {"train": ("train",), "test": ("t10k", "test")}
IDX_IMAGES = re.compile(r"(?i)(.*)images([-.])idx3-ubyte(\.gz)?")
IDX_LABELS = re.compile(r"(?i).*labels[-.]idx1-ubyte(\.gz)?")


def splits_in(name: str) -> list[str]:
    return sorted({"".join(found) for found in SPLIT_NAME.findall(words(name))})


def named_for_split(names: list[str], split: Split) -> list[str]:
    """train/ beside test/ are splits, not classes. So are NAME_TRAIN.tsv and NAME_TEST.tsv."""
    subfolders = [name for name in names if name.endswith("/")]
    for candidates in (subfolders, names if len(subfolders) < 2 else []):
        found: dict[str, list[str]] = defaultdict(list)
        for name in candidates:
            for word in splits_in(name):
                found[word].append(name)
        if "train" in found and (len(found) > 1 or len(candidates) == 1):
            chosen = found["train"] if split == "train" else found["test"] or found["val"]
            if len(chosen) > 1 and candidates is subfolders:
                raise InputError(f"Several folders are named as the {split} split. Give the path of one.")
            return chosen
    return []


def is_idx_of_split(path: str, split: Split) -> bool:
    return any(word in path.rpartition("/")[2].lower() for word in SPLIT_WORDS[split])


def idx_of_split(files: list[Item], folder: str, split: Split) -> Item:
    for file in files:
        if is_idx_of_split(file.id, split):
            return file
    name = f"{folder}{SPLIT_WORDS[split][0]}-images-idx3-ubyte"
    raise InputError(f"There is no {name}. To use another split, give the path of its images file.")


def with_idx_labels(images: Item, neighbours: Iterable[Item]) -> Item:
    match = IDX_IMAGES.fullmatch(images.id)
    assert match
    name = f"{match[1]}labels{match[2]}idx1-ubyte"
    labels = [file for file in neighbours if file.id.lower().removesuffix(".gz") == name.lower()]
    if not labels:
        raise InputError(f"{name} is missing beside {images.id}.")
    images.value = images.value._replace(labels=labels[0].value)
    return images
