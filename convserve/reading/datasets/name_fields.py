"""The field of the files' paths that says who or what they came from, as in DIGIT_SPEAKER_TAKE.wav."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from convserve.reading.tables.names import SOURCES

SHORT_FOR = {"subj": "subject", "sub": "subject", "spk": "speaker"}
NAMED = re.compile(rf"(?<![a-z])({'|'.join([*SOURCES, *SHORT_FOR])})[-_ ]?(?:id)?[-_ ]?\d+", re.I)
INITIALLED = re.compile(r"[spuw]\d{1,4}", re.I)  # as for a subject, a person, a user or a writer
COUNTED = r"(?:take|trial|rep|repeat|number|no|sample|frame|seg|segment|part|chunk|aug|copy)[-_ ]?\d+"
UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
FIELD = re.compile(rf"{UUID}|\d{{4}}-\d\d-\d\d|{COUNTED}(?![^\W_])|[^\W_]+", re.I)
TIME_AFTER_DATE = re.compile(r"(\d{4}-\d\d-\d\d)(?:T|[-_ ]|[ _]at[ _])\d\d?[-_.:]\d\d(?:[-_.:]\d\d)?")
LEAST_SHARED = 2 / 3  # of the samples must have a value that occurs in several classes
LARGEST_GROUP = 0.7  # of the samples; a larger one is the rule with a few exceptions, and no grouping

Files = Mapping[tuple[str, str], int]
"""The number of samples for each path and label."""


class Field(NamedTuple):
    where: str
    noun: str  # It is empty unless the names say what the field is, as subject07 does.
    values: dict[str, str]  # by path


def fields_that_group(files: Files) -> list[Field]:
    """Return the fields that may tell sources apart, the likeliest first."""
    paths = sorted({path for path, _ in files})
    root = posixpath.dirname(posixpath.commonprefix(paths))
    below_root = {path: path.removeprefix(root).lstrip("/") for path in paths}
    named = [field for field in _named_fields(below_root) if _covers_most(field, files)]
    placed = [field for field in _placed_fields(below_root) if _varies_within_classes(field, files)]
    are_long_recordings = sum(files.values()) >= 2 * len(files)
    ranked = []
    for field in placed:
        values = set(field.values.values())
        is_initialled = all(map(INITIALLED.fullmatch, values))
        is_numbered = _is_numbered(values) and not is_initialled
        is_last = field is placed[-1] or field.values == placed[-1].values
        is_take = is_numbered and (is_last or all(re.fullmatch(COUNTED, value) for value in values))
        # Takes and serial numbers also repeat in every class, but say nothing of where a file came from.
        if (is_take and not are_long_recordings) or (is_numbered and not _recurs_within_classes(field, files)):
            continue
        if _is_shared(field, files):
            ranked.append(((is_take, not is_initialled, len(values) < 3, is_numbered), field))
    return named + [field for _, field in sorted(ranked, key=lambda pair: pair[0])]


def _named_fields(paths: dict[str, str]) -> Iterator[Field]:
    found: dict[str, dict[str, str]] = defaultdict(dict)
    for path, below_root in paths.items():
        for match in NAMED.finditer(below_root):
            word = match[1].casefold()
            found[SHORT_FOR.get(word, word)][path] = re.sub(r"[-_ ]", "", match[0].casefold())
    for noun in SOURCES:
        if noun in found:
            yield Field(f"the {noun} in the files' paths", noun, found[noun])


def _placed_fields(paths: dict[str, str]) -> Iterator[Field]:
    """Yield the folders and then the names' fields, from left to right.

    Where names differ in their number of fields, a class's name has several, so fields also count from the end.
    """
    folders = {path: below_root.split("/")[:-1] for path, below_root in paths.items()}
    stems = {path: posixpath.splitext(posixpath.basename(path))[0] for path in paths}
    names = {path: FIELD.findall(TIME_AFTER_DATE.sub(r"\1", stem).casefold()) for path, stem in stems.items()}
    for level in range(max(map(len, folders.values()))):
        yield Field(f"folder level {level + 1}", "", _at(folders, level))
    lengths = set(map(len, names.values()))
    for place in range(max(lengths)):
        yield Field(f"field {place + 1} of the file names", "", _at(names, place))
    for place in range(min(lengths) if len(lengths) > 1 else 0, 0, -1):
        yield Field(f"field {place} from the end of the file names", "", _at(names, -place))


def _at(parts: dict[str, list[str]], place: int) -> dict[str, str]:
    return {path: own[place] for path, own in parts.items() if place < len(own)}


def _cells(field: Field, files: Files) -> Counter[tuple[str, str]]:
    """Count the samples for each value and label."""
    cells: Counter[tuple[str, str]] = Counter()
    for (path, label), samples in files.items():
        if path in field.values:
            cells[field.values[path], label] += samples
    return cells


def _covers_most(field: Field, files: Files) -> bool:
    return _cells(field, files).total() >= LEAST_SHARED * sum(files.values())


def _varies_within_classes(field: Field, files: Files) -> bool:
    """It must do so in most, and in none may it be just a word of the class's name, as race is of inner_race."""
    cells = _cells(field, files)
    values = Counter(label for _, label in cells)
    if any(values[label] == 1 and value in FIELD.findall(label.casefold()) for value, label in cells):
        return False
    return 2 * sum(count > 1 for count in values.values()) > len({label for _, label in files})


def _is_numbered(values: set[str]) -> bool:
    """They are IMG001 and IMG002, or cat1 and dog1, but not hashes, which end in a digit by chance."""
    return all(re.fullmatch(r"\D*\d+", value) for value in values)


def _recurs_within_classes(field: Field, files: Files) -> bool:
    cells = _cells(field, files)
    return cells.total() >= 2 * len(cells)


def _is_shared(field: Field, files: Files) -> bool:
    sizes: Counter[str] = Counter()
    classes: Counter[str] = Counter()
    for (value, _), samples in _cells(field, files).items():
        sizes[value] += samples
        classes[value] += 1
    shared, total = sum(size for value, size in sizes.items() if classes[value] > 1), sum(files.values())
    return shared >= LEAST_SHARED * total and max(sizes.values()) <= LARGEST_GROUP * total
