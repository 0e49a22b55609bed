"""Which files of a folder or an archive are read, and which class each one's place in it names."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter

from convserve.errors import LayoutError, some
from convserve.items import Item
from convserve.reading import images
from convserve.reading.datasets import file_names, label_lists, splits
from convserve.reading.datasets.file_names import EDGE_IMPULSE_LIST
from convserve.reading.datasets.file_sets import in_sets
from convserve.reading.options import ReadOptions
from convserve.reading.tables.names import words

FOLD = re.compile(r"(fold|part|batch|split|set|shard|chunk)_?\d+")

Entries = dict[str, list[Item]]
"""The files under each name in one folder. A subfolder's name ends in a slash."""


def chosen_files(files: Iterable[Item], options: ReadOptions, label: str | None = None) -> Iterable[Item]:
    """Return the files to read, in their order. Their ids are paths from the folder or archive that holds them.

    `label` is that of the whole archive, if it has one.
    """
    if options.labelled and label is None:
        files = list(files)
        order = {file.id: index for index, file in enumerate(files)}  # Going back is slow in a compressed archive.
        chosen = sorted(_labelled(files, "", options), key=lambda file: order.get(file.id, -1))
        return in_sets(chosen, options, files)
    may_hold_sets = options.columns.files if options.columns else options.labelled and options.contract is None
    files = (_with_label(file, label) for file in samples_among(files, attrgetter("id")))
    return in_sets(list(files), options) if may_hold_sets else files


def _with_label(file: Item, label: str | None) -> Item:
    file.label = label
    return file


def samples_among[T](files: Iterable[T], id_of: Callable[[T], str]) -> Iterator[T]:
    """Leave out lists of labels, and the other splits beside IDX test images."""
    with_test_images = None  # This is the last folder that had them. By name, they come before the other splits.
    for file in files:
        if (id := id_of(file)).endswith(EDGE_IMPULSE_LIST):
            continue
        if "ubyte" in id:
            folder, is_test = id.rpartition("/")[0], splits.is_idx_of_split(id, "test")
            with_test_images = folder if is_test else with_test_images
            if splits.IDX_LABELS.fullmatch(id) or (folder == with_test_images and not is_test):
                continue
        yield file


def _labelled(files: list[Item], folder: str, options: ReadOptions) -> list[Item]:
    """Return the files of the wanted split. The first source of labels that fits gives them theirs."""
    entries = _entries(files, folder)
    if idx_files := [entries[name][0] for name in entries if splits.IDX_IMAGES.fullmatch(name)]:
        return [splits.with_idx_labels(splits.idx_of_split(idx_files, folder, options.split), files)]
    names = splits.named_for_split(list(entries), options.split) or list(entries)
    subfolders = [name for name in names if name.endswith("/")]
    in_split = [file for name in names for file in entries[name]]
    chosen = [file for file in in_split if not file.id.endswith(EDGE_IMPULSE_LIST)]
    if file_names.label_by_pattern(chosen, options.flags.label):
        return _of_split(chosen, folder, options)
    if len(chosen) < len(in_split) and not options.flags.label:
        file_names.label_as_edge_impulse(chosen, [file for file in files if file.id.endswith(EDGE_IMPULSE_LIST)])
        return _of_split(chosen, folder, options)
    if listed := label_lists.listed_in_folder(entries, names, options):
        return listed
    is_a_wrapper = len(names) == 1 and subfolders and not _is_class(subfolders[0], entries, folder, options)
    if is_a_wrapper or _are_folds(subfolders, entries, folder, options):
        return [file for name in subfolders for file in _labelled(entries[name], folder + name, options)]
    if options.flags.label:
        return chosen
    if len(subfolders) > 1 or subfolders == names:
        _check_holds_no_split(subfolders, folder, options)
        strays = [entries[name][0] for name in names if name.lower().endswith(images.SUFFIXES)]  # They will be listed.
        return strays + [file for name in subfolders for file in _of_class(name, entries[name], folder, options)]
    if not subfolders:
        file_names.label_by_whole_name(chosen, options)
    return chosen


def _check_holds_no_split(subfolders: list[str], folder: str, options: ReadOptions) -> None:
    """Beside two or more classes, a folder named test is more likely a split than a class."""
    for name in subfolders if len(subfolders) > 2 else []:
        is_only_a_split = splits.SPLIT_NAME.fullmatch(words(name)) and splits.splits_in(name) != ["train"]
        if is_only_a_split and name[:-1] not in options.labels:
            raise LayoutError(
                f"The folder {some([name[:-1]])} lies among the classes, but is named as a split. Move it away, or "
                f"if it is a class, give --label '^{re.escape(folder)}([^/]+)/'."
            )


def _of_split(files: list[Item], folder: str, options: ReadOptions) -> list[Item]:
    """Where labels do not come from folders, train/ and test/ may lie at any depth."""
    entries = _entries(files, folder)
    names = splits.named_for_split([name for name in entries if name.endswith("/")], options.split) or entries
    return [
        file
        for name in names
        for file in (_of_split(entries[name], folder + name, options) if name.endswith("/") else entries[name])
    ]


def _of_class(name: str, files: list[Item], folder: str, options: ReadOptions) -> list[Item]:
    """A class's folder may hold splits of its own."""
    inside = _entries(files, folder + name)
    parts = splits.named_for_split([part for part in inside if part.endswith("/")], options.split)
    files = [file for part in parts for file in inside[part]] or files
    for file in files:
        file.label = unicodedata.normalize("NFC", name[:-1])
    return files


def _entries(files: list[Item], folder: str) -> Entries:
    entries: Entries = defaultdict(list)
    for file in files:
        name, slash, _ = file.id.removeprefix(folder).partition("/")
        entries[name + slash].append(file)
    return entries


def _are_folds(subfolders: list[str], entries: Entries, folder: str, options: ReadOptions) -> bool:
    """Where every folder holds the same folders again, either level could be the classes."""
    inside = [set(_entries(entries[name], folder + name)) for name in subfolders]
    inside = [{name for name in names if not name.lower().endswith(label_lists.TABLE_SUFFIXES)} for names in inside]
    if len(subfolders) < 2 or not all(names and all(name.endswith("/") for name in names) for names in inside):
        return False
    outer, inner = [name[:-1] for name in subfolders], sorted(name[:-1] for name in set.union(*inside))
    if set(outer) & set(options.labels):
        return False
    if set(inner) & set(options.labels) or all(FOLD.fullmatch(words(name)) for name in outer):
        return True
    are_mostly_the_same = len(shared := set.intersection(*inside)) > 1 and 2 * len(shared) >= len(inner)
    if not are_mostly_the_same or _are_numbered(inner) or any(map(splits.splits_in, inner)):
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
