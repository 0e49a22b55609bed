"""Which column of a table is what: by flag, by the model's memory, or by name."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from convserve.errors import InputError, shorten, some
from convserve.items import Item, Signal
from convserve.reading.options import ReadOptions
from convserve.reading.tables import clock
from convserve.reading.tables.cells import is_missing, is_number, number, text
from convserve.reading.tables.names import (
    LABEL,
    NO_CLOCK,
    NUMBERED,
    TIME,
    has_role,
    is_id,
    key,
    listed,
    subject_column,
    words,
)
from convserve.reading.tables.table import Table
from convserve.store.contract import Column, Columns, RowMeaning

ROWS_WITH_A_REPEAT = 50
GROUPED = "group:"  # This marks a group that comes from a column, and not from a recording's name.


def grouped(column: str, cell: str) -> str:
    return f"{GROUPED}{words(column)}={cell}"


def column_and_cell(group: str | None) -> tuple[str, str] | None:
    if not (group and group.startswith(GROUPED)):
        return None
    column, _, cell = group.removeprefix(GROUPED).partition("=")
    return column, cell


JUDGED_COLUMNS = 200


@dataclass
class Layout:
    rows: RowMeaning = "samples"
    features: list[int] = field(default_factory=list)
    label: int | None = None
    ids: list[int] = field(default_factory=list)
    time: int | None = None
    date: int | None = None  # It goes with a time column that holds only clock times.
    group: int | None = None
    group_name: str = ""
    kept: list[int] = field(default_factory=list)
    channels: int = 1  # Where a row is a sample, its features are this many channels, one after the other.
    ids_are_flagged: bool = False
    open_ended: bool = False
    """Rows may differ in length: the features run to the end of each."""
    columns: Columns | None = None
    """This is set if the layout was inferred, and a model must remember it."""

    def roles(self) -> set[int | None]:
        return {self.label, self.time, self.date, self.group, *self.ids}

    def text_columns(self) -> list[int]:
        return [column for column in (self.label, self.group, *self.ids, *self.kept) if column is not None]

    def set_label(self, column: int) -> None:
        self.label = column
        self.features = [feature for feature in self.features if feature != column]


def with_columns_of(item: Item, options: ReadOptions) -> ReadOptions:
    """Where there is no model yet, later tables bind to the columns of the first."""
    if options.columns or type(item.value) is not Signal or not item.value.columns:
        return options
    return replace(options, columns=item.value.columns)


class Finder:
    """It looks columns up by their exact name, then ignoring case and punctuation."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._exact: dict[str, list[int]] = {}
        self._loose: dict[str, list[int]] = {}
        for index, name in enumerate(table.names or ()):
            self._exact.setdefault(name, []).append(index)
            self._loose.setdefault(key(name), []).append(index)

    def named(self, name: Column | None) -> int | None:
        if not isinstance(name, str):
            return None
        found = self._exact.get(name) or self._loose.get(key(name), [])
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


def assign_roles(table: Table, options: ReadOptions, needs_label: bool) -> Layout:
    """The features are what --channels or the model names, or else every column that has no role."""
    finder, flags, stored = Finder(table), options.flags, options.columns
    layout = Layout(
        kept=[finder.flagged("--keep", column) for column in listed(options.keep)], ids_are_flagged=bool(flags.id)
    )
    if flags.channels:
        layout.features = [finder.flagged("--channels", column) for column in listed(flags.channels)]
    elif table.names and stored and stored.width is None:
        layout.features = _find_features(table, finder, stored)
    stored = stored or Columns(rows="samples", features=())
    is_pattern = flags.label and "(" in flags.label and not needs_label and finder.named(flags.label) is None
    layout.label = (
        finder.flagged("--label", flags.label) if flags.label and not is_pattern else finder.named(stored.label)
    )
    layout.time = finder.flagged("--time", flags.time) if flags.time else finder.named(stored.time)
    layout.ids = [finder.flagged("--id", column) for column in listed(flags.id)] or [
        index for index in map(finder.named, stored.ids) if index is not None
    ]
    if options.group:
        with suppress(InputError):  # it may be a pattern for file paths instead
            layout.group = finder.flagged("--group", options.group)
    if both := sorted(set(layout.features) & layout.roles()):
        raise InputError(f"A channel cannot have another role too: {table.column(both[0])}.")
    taken = {layout.label, layout.time, *layout.ids, *layout.features}
    untaken = [(index, name) for index, name in enumerate(table.names or ()) if index not in taken]
    free = {index: name for index, name in untaken if not (has_role(name) and _is_measurement(table, index, name))}
    _assign_by_name(layout, free, needs_label)
    _assign_clock_by_content(table, layout, options)
    if options.labelled and not options.group and table.names:
        layout.group = subject_column({column: table.names[column] for column in layout.ids})
    if layout.group is not None:
        layout.group_name = table.names[layout.group] if table.names else str(layout.group)
    if not layout.features:
        aside = layout.roles() | {index for index, name in free.items() if has_role(name)}
        layout.features = [index for index in range(table.width) if index not in aside]
        empty = {index for index in layout.features[:1000] if _is_empty(table, index)}
        layout.features = [index for index in layout.features if index not in empty]
    return layout


def _is_empty(table: Table, column: int) -> bool:
    """A spacer column is passed over, but one with a name is a channel whose values are missing."""
    return not table.names and len(table.head.cells) > 3 and all(c == "" for c in table.head.cells[:, column])


def _find_features(table: Table, finder: Finder, stored: Columns) -> list[int]:
    found = [finder.named(name) for name in stored.features]
    if missing := [str(name) for name, index in zip(stored.features, found, strict=True) if index is None]:
        raise InputError(f"The model takes columns by name, and these are missing: {some(missing)}. {listing(table)}")
    return [index for index in found if index is not None]


def _assign_by_name(layout: Layout, free: dict[int, str], needs_label: bool) -> None:
    keys = {index: words(name) for index, name in free.items()}
    if layout.label is None:
        labels = [index for index, name in keys.items() if LABEL.fullmatch(name)]
        if needs_label and len(labels) > 1:
            raise InputError(f"{some([free[i] for i in labels])} could each be the label. Pick one with --label.")
        if needs_label and not labels and not {"x", "z"} & set(keys.values()):
            labels = [index for index, name in keys.items() if name == "y"]
        layout.label = labels[0] if labels else None
    if layout.time is None:
        clocks = [index for index, name in keys.items() if TIME.fullmatch(name)]
        layout.time = min(clocks, key=lambda index: keys[index] == "date", default=None)
    layout.ids = layout.ids or [index for index, name in free.items() if name and is_id(name)]


def _assign_clock_by_content(table: Table, layout: Layout, options: ReadOptions) -> None:
    """The checks on order and rate must hold whatever the time column is called."""
    taken = {layout.label, layout.time, layout.group, *layout.ids, *layout.features}
    spare = [column for column in range(min(table.width, JUDGED_COLUMNS)) if column not in taken]
    some_row = table.head.cells[len(table.head.cells) // 2]
    worded = [column for column in spare if column < len(some_row) and not clock.is_plain_number(some_row[column])]
    dated = [column for column in worded if clock.holds_dates(table, column)]
    if layout.time is not None and dated and not options.flags.time and not varies(table, layout.time):
        dated, layout.time = [layout.time, *dated], None  # It is the day, and another column has the clock.
    has_row_per_step = options.windowed or (options.columns and options.columns.rows == "steps")
    if layout.time is None and dated:
        layout.time = max(dated, key=lambda column: len(set(map(str, table.head.cells[:, column]))))
    elif layout.time is None and layout.features and has_row_per_step:
        spare = [column for column in spare if not (table.names and NO_CLOCK.search(key(table.names[column])))]
        layout.time = next((column for column in spare if clock.ticks_like_a_clock(table, column)), None)
    if layout.time is not None and dated and clock.holds_clock_times(table, layout.time):
        layout.date = next((c for c in dated if c != layout.time and not clock.holds_clock_times(table, c)), None)


def holds_text(table: Table, column: int) -> bool:
    cells = [cell for cell in table.head.cells[:200, column] if not is_missing(cell)]
    return 2 * sum(map(is_number, cells)) < len(cells)


def guess_label(table: Table, layout: Layout, options: ReadOptions, source: str) -> int:
    """Take the only column of words, or the one end of a headerless table that looks like classes."""
    cells = table.head.cells
    if table.names:
        candidates = [column for column in layout.features if holds_text(table, column)]
        if len(cells) >= ROWS_WITH_A_REPEAT:  # Text that never repeats is a date or a name.
            candidates = [column for column in candidates if len(set(map(text, cells[:, column]))) < len(cells)]
    else:
        ends = dict.fromkeys(layout.features[:1] + layout.features[-1:])
        candidates = [end for end in ends if _lacks_fractions(table, end)]
    tests = [
        lambda column: holds_labels(table, column, options.labels) and varies(table, column),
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


def split_into_channels(table: Table, layout: Layout) -> None:
    """Columns such as x_0, y_0, x_1, y_1 are channels of several steps each."""
    channels: dict[str, dict[int, int]] = {}
    for column in layout.features:
        if not (match := NUMBERED.fullmatch(table.names[column]) if table.names else None):
            return
        channels.setdefault(key(match[1]), {})[int(match[2])] = column
    steps = sorted(next(iter(channels.values())))
    have_the_same_steps = all(sorted(columns) == steps for columns in channels.values())
    if (
        len(channels) > 1
        and len(steps) >= 4
        and have_the_same_steps
        and len(channels) * len(steps) == len(layout.features)
    ):
        layout.features = [columns[step] for columns in channels.values() for step in steps]
        layout.channels = len(channels)
