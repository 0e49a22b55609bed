"""Which columns are the label, the ids and the time: by flag, by the model's memory, or by name."""

from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from convserve.errors import InputError, shorten, some
from convserve.inputs.raw import Reading
from convserve.inputs.tables import names
from convserve.inputs.tables.cells import is_missing, is_number, number, spelling, text
from convserve.inputs.tables.table import Block, Table
from convserve.store.contract import Column, Columns, Rows

GROUPED = "group:"  # marks a group that comes from the --group column


@dataclass
class Layout:
    rows: Rows = "samples"
    features: list[int] = field(default_factory=list)
    label: int | None = None
    ids: list[int] = field(default_factory=list)
    time: int | None = None
    group: int | None = None
    kept: list[int] = field(default_factory=list)
    ids_are_flagged: bool = False
    open_ended: bool = False
    """Rows may differ in length: the features run to the end of each."""

    def roles(self) -> set[int | None]:
        return {self.label, self.time, self.group, *self.ids}

    def row_names(self, block: Block) -> list[str]:
        """Each row's ids, or else its line."""
        if not self.ids:
            return list(map(str, block.lines))
        ids = map("/".join, zip(*(map(text, block.column(column)) for column in self.ids), strict=True))
        return [id if id.strip("/") else str(line) for id, line in zip(ids, block.lines, strict=True)]

    def carried(self, block: Block) -> list[tuple[str, ...]]:
        columns = [map(spelling, block.column(column)) for column in self.kept]
        return list(zip(*columns, strict=True)) if columns else [()] * len(block.lines)

    def set_label(self, column: int) -> None:
        self.label = column
        self.features = [feature for feature in self.features if feature != column]


class Finder:
    """Looks columns up by their exact name, then ignoring case and punctuation."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._exact: dict[str, list[int]] = {}
        self._loose: dict[str, list[int]] = {}
        for index, name in enumerate(table.names or ()):
            self._exact.setdefault(name, []).append(index)
            self._loose.setdefault(names.key(name), []).append(index)

    def named(self, name: Column | None) -> int | None:
        if not isinstance(name, str):
            return None
        found = self._exact.get(name) or self._loose.get(names.key(name), [])
        if len(found) > 1:
            raise InputError(f"{len(found)} columns are called {shorten(name)}. Rename all but one.")
        return found[0] if found else None

    def flagged(self, flag: str, column: str) -> int:
        width = self._table.width
        if column in self._exact or not column.removeprefix("-").isdecimal():
            if (found := self.named(column)) is not None:
                return found
        elif -width <= int(column) < width:
            return int(column) % width
        raise InputError(f"{flag} {column} matches no column. {listing(self._table)}")


def listing(table: Table) -> str:
    if not table.names:
        return f"The table has no header, so its {table.width} columns go by position, from 0."
    return f"The table has {some(table.names)}."


def assign_roles(table: Table, reading: Reading, needs_label: bool) -> Layout:
    """The features are what --channels or the model names, or else every column that has no role."""
    finder, flags, stored = Finder(table), reading.flags, reading.columns
    layout = Layout(kept=[finder.flagged("--keep", column) for column in flags.keep], ids_are_flagged=bool(flags.ids))
    if flags.channels:
        layout.features = [finder.flagged("--channels", column) for column in flags.channels]
    elif table.names and stored and stored.width is None:
        layout.features = _find_features(table, finder, stored)
    stored = stored or Columns(rows="samples", features=())
    layout.label = finder.flagged("--label", flags.label) if flags.label else finder.named(stored.label)
    layout.time = finder.flagged("--time", flags.time) if flags.time else finder.named(stored.time)
    layout.ids = [finder.flagged("--id", column) for column in flags.ids] or [
        index for index in map(finder.named, stored.ids) if index is not None
    ]
    if flags.group:
        with suppress(InputError):  # it may be a pattern for file paths instead
            layout.group = finder.flagged("--group", flags.group)
    if both := sorted(set(layout.features) & layout.roles()):
        raise InputError(f"A channel cannot have another role too: {table.column(both[0])}.")
    taken = {layout.label, layout.time, *layout.ids, *layout.features}
    free = {index: name for index, name in enumerate(table.names or ()) if index not in taken}
    free = {
        index: name
        for index, name in free.items()
        if not (names.has_role(name) and _is_measurement(table, index, name))
    }
    _assign_by_name(layout, free, needs_label)
    if not layout.features:
        aside = layout.roles() | {index for index, name in free.items() if names.has_role(name)}
        layout.features = [index for index in range(table.width) if index not in aside]
        empty = {index for index in layout.features[:1000] if _is_empty(table, index)}
        layout.features = [index for index in layout.features if index not in empty]
    return layout


def _is_empty(table: Table, column: int) -> bool:
    """A spacer column. One with a name is a channel whose values are missing."""
    return not table.names and len(table.head.cells) > 3 and all(c == "" for c in table.head.cells[:, column])


def _find_features(table: Table, finder: Finder, stored: Columns) -> list[int]:
    found = [finder.named(name) for name in stored.features]
    if missing := [str(name) for name, index in zip(stored.features, found, strict=True) if index is None]:
        raise InputError(f"The model takes columns by name, and these are missing: {some(missing)}. {listing(table)}")
    return [index for index in found if index is not None]


def _assign_by_name(layout: Layout, free: dict[int, str], needs_label: bool) -> None:
    keys = {index: names.words(name) for index, name in free.items()}
    if layout.label is None:
        labels = [index for index, key in keys.items() if names.LABEL.fullmatch(key)]
        if needs_label and len(labels) > 1:
            raise InputError(f"{some([free[i] for i in labels])} could each be the label. Pick one with --label.")
        if needs_label and not labels and not {"x", "z"} & set(keys.values()):
            labels = [index for index, key in keys.items() if key == "y"]
        layout.label = labels[0] if labels else None
    if layout.time is None:
        clocks = [index for index, key in keys.items() if names.TIME.fullmatch(key)]
        layout.time = min(clocks, key=lambda index: keys[index] == "date", default=None)
    layout.ids = layout.ids or [index for index, name in free.items() if name and names.is_id(name)]


def holds_text(table: Table, column: int) -> bool:
    cells = [cell for cell in table.head.cells[:200, column] if not is_missing(cell)]
    return 2 * sum(map(is_number, cells)) < len(cells)


def guess_label(table: Table, layout: Layout, reading: Reading, source: str) -> int:
    """The only column of words, or the one end of a headerless table that looks like classes."""
    cells = table.head.cells
    if table.names:
        candidates = [column for column in layout.features if holds_text(table, column)]
    else:
        ends = dict.fromkeys(layout.features[:1] + layout.features[-1:])
        candidates = [end for end in ends if _lacks_fractions(table, end)]
    tests = [
        lambda column: holds_labels(table, column, reading.labels) and varies(table, column),
        lambda column: holds_text(table, column) and 2 * len(set(map(text, cells[:, column]))) <= len(cells),
        lambda column: column == 0 and source.rpartition(".")[0].upper().endswith(("_TRAIN", "_TEST")),  # UCR
    ]
    for test in [] if table.names else tests:
        candidates = list(filter(test, candidates)) or candidates
    if len(candidates) != 1:
        raise InputError(f"Cannot tell which column is the label. Name it with --label. {listing(table)}")
    return candidates[0]


def holds_labels(table: Table, column: int, labels: tuple[str, ...]) -> bool:
    return set(map(text, table.head.cells[:, column])) <= set(labels)


def varies(table: Table, column: int) -> bool:
    return len(set(map(text, table.head.cells[:, column]))) > 1


def _is_measurement(table: Table, column: int, name: str) -> bool:
    """T may be a temperature and Id a current: fractions that go up and down are no clock and no id."""
    if len(name) > 2 or holds_text(table, column) or _lacks_fractions(table, column):
        return False
    values = [number(cell, table.decimal_comma) for cell in table.head.cells[:200, column]]
    return 5 * sum(later < earlier for earlier, later in pairwise(values)) > len(values)


def _lacks_fractions(table: Table, column: int) -> bool:
    cells = table.head.cells[:, column]
    whole = [not is_missing(c) and (not is_number(c) or number(c, table.decimal_comma).is_integer()) for c in cells]
    return bool(np.mean(whole) > 0.8)
