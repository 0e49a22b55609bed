"""Which samples are related: those of one subject, speaker or device, of one recording, or of one block of time."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from convserve.errors import InputError, some
from convserve.items import Item
from convserve.reading.datasets.name_fields import fields_that_group
from convserve.reading.tables.layout import column_and_cell
from convserve.reading.tables.names import SUBJECT

NO_SOURCES = "none"  # As --group, it passes over subject columns and file names.
WINDOWS_PER_BLOCK = 4
FILE = re.compile(r".*\.[a-z]\w{0,7}(?=:|$)", re.I)  # A row's or a recording's own name follows its file's.


class Origin(NamedTuple):
    """This is all that tells a sample's group. Many windows share one."""

    id: str
    group: str | None
    label: str
    block: int

    @classmethod
    def of(cls, item: Item, block_steps: int | None = None) -> "Origin":
        start, end = (item.span.start, item.span.end) if item.span else (0, 1)
        block = start // (block_steps or WINDOWS_PER_BLOCK * max(1, end - start))
        return cls(item.id, item.group, item.label or "", block)

    @property
    def path(self) -> str:
        """An archive counts as a folder."""
        file = FILE.match(self.id)
        return (file[0] if file else self.id).replace(":", "/")


class Grouping(NamedTuple):
    kind: Literal["group", "recording", "block of time", "sample"]
    names: dict[Origin, str]
    noun: str = "group"  # It is what one group is, such as a speaker.
    where: str = ""  # It says how the groups were told apart, and names none of them.

    @property
    def plural(self) -> str:
        noun = self.noun if self.kind == "group" else self.kind
        return {"person": "people", "block of time": "blocks of time"}.get(noun, f"{noun}s")

    def describe(self) -> str:
        names = sorted(set(self.names.values()))
        return f"{len(names):,} {self.plural}" + (f" by {self.where} ({some(names)})" if self.where else "")


def find_groups(samples: Mapping[Origin, int], flag: str | None = None, root: str = "") -> Grouping:
    """Return the coarsest grouping that leaves each class something to learn from when a group is left out.

    `samples` counts those of each origin, `flag` is --group, and `root` the folder that its pattern does not see.
    """
    if flag and flag != NO_SOURCES:
        return _as_flagged(samples, flag, root)
    classes = len({origin.label for origin in samples})
    for grouping in () if flag else _by_source(samples):
        if 2 * _classes_in_several_groups(grouping) > classes:
            return grouping
    recordings = Grouping("recording", {origin: _recording(origin) for origin in samples})
    is_cut_up = sum(samples.values()) > len({(name, origin.label) for origin, name in recordings.names.items()})
    if is_cut_up and _classes_in_several_groups(recordings) == classes:
        return recordings
    if any(origin.block for origin in samples):
        return Grouping("block of time", {origin: f"{origin.id}:{origin.block}" for origin in samples})
    return Grouping("sample", {})


def _by_source(samples: Mapping[Origin, int]) -> Iterator[Grouping]:
    if by_column := _by_column(samples):
        yield by_column
    files: Counter[tuple[str, str]] = Counter()
    for origin, count in samples.items():
        files[origin.path, origin.label] += count
    for field in fields_that_group(files):
        names = {origin: field.values.get(origin.path, origin.path) for origin in samples}
        yield Grouping("group", names, field.noun or "group", field.where)


def _by_column(samples: Mapping[Origin, int]) -> Grouping | None:
    cells = {origin: cell for origin in samples if (cell := column_and_cell(origin.group))}
    if not cells:
        return None
    column, _ = next(iter(cells.values()))
    source = SUBJECT.fullmatch(column)
    names = {origin: cells[origin][1] if origin in cells else origin.id for origin in samples}
    return Grouping("group", names, source[1] if source else "group", f"the column {column!r}")


def _as_flagged(samples: Mapping[Origin, int], flag: str, root: str) -> Grouping:
    names = {}
    for origin in samples:
        cell = column_and_cell(origin.group)
        names[origin] = cell[1] if cell else _match(flag, origin.id, root)
    if len(set(names.values())) < 2:
        raise InputError(f"--group {flag} puts every sample in one group, which leaves none to hold out.")
    by_column = _by_column(samples)
    return by_column._replace(names=names) if by_column else Grouping("group", names, where="the --group pattern")


def _match(pattern: str, id: str, root: str) -> str:
    try:
        match = re.search(pattern, id.removeprefix(root))
    except re.error:
        match = None
    if not match:
        raise InputError(f"--group {pattern} is neither a column of {id} nor a pattern found in its path.")
    return match[match.lastindex or 0]


def _recording(origin: Origin) -> str:
    """A subject column that could not make the groups leaves the recordings of each subject to make them."""
    return origin.id if not origin.group or column_and_cell(origin.group) else origin.group


def _classes_in_several_groups(grouping: Grouping) -> int:
    groups = Counter(label for label, _ in {(origin.label, name) for origin, name in grouping.names.items()})
    return sum(count > 1 for count in groups.values())
