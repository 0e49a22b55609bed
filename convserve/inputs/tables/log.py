"""A table with a row per time step."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from convserve.errors import InputError
from convserve.inputs.raw import Series
from convserve.inputs.tables import names
from convserve.inputs.tables.cells import numbers, text, times
from convserve.inputs.tables.roles import Layout
from convserve.inputs.tables.table import Block, Table
from convserve.items import Array

QUOTED_CELLS = 1000  # how many unreadable cells are kept for messages


class Places:
    """Where in the table a value stood, and what stood there if it was no number."""

    def __init__(self, table: Table, layout: Layout) -> None:
        self._table, self._features = table, layout.features
        self._unreadable: dict[tuple[int, int], object] = {}
        self._faults: dict[int, InputError] = {}

    def note(self, block: Block, values: Array) -> None:
        for row, channel in np.argwhere(np.isnan(values))[: QUOTED_CELLS - len(self._unreadable)].tolist():
            self._unreadable[block.lines[row], channel] = block.cells[row, self._features[channel]]
            if row in block.faults:
                self._faults[block.lines[row]] = block.faults[row]

    def locate(self, lines: Array, channel: int, step: int) -> str:
        line = int(lines[step])
        place = f"{self._table.row_word} {line}"
        if line in self._faults:
            return f"{place} ({self._faults[line]})"
        if channel < 0:
            return place
        return f"{place}, {self._table.cell(self._features[channel], self._unreadable.get((line, channel)))}"


class Grouping(NamedTuple):
    columns: list[int]
    restarts: bool
    """An id that comes back later, with no clock to join it by, begins anew."""


class Log:
    """Time steps in compact form: a whole table, or the blocks that follow those of `before`."""

    def __init__(
        self, table: Table, layout: Layout, blocks: Iterable[Block], places: Places, before: "Log | None" = None
    ) -> None:
        self._table, self._layout, self._places = table, layout, places
        values, lines, clock = [], [], []
        texts: dict[int, list[str]] = {c: [] for c in [layout.label, layout.group, *layout.ids] if c is not None}
        spellings: dict[str, str] = {}  # one string object per distinct value
        for block in blocks:
            values.append(block.numbers(layout.features, table.decimal_comma))
            if block.faults:
                values[-1][list(block.faults)] = np.nan
            places.note(block, values[-1])
            lines.append(np.asarray(block.lines))
            if layout.time is not None:
                clock.append(times(block.column(layout.time), table.decimal_comma))
            for column, found in texts.items():
                spelled = [spellings.setdefault(word, word) for word in map(text, block.column(column))]
                above = found[-1] if found else before.texts[column][-1] if before else ""
                for row in sorted(block.faults):  # a broken line stays in its recording, and fails it there
                    spelled[row] = spelled[row - 1] if row else above
                found += spelled
        self.values, self.lines = np.concatenate(values), np.concatenate(lines)
        self.times = np.concatenate(clock) if clock else None
        self.texts: dict[int, Array] = {column: np.array(found, object) for column, found in texts.items()}

    def grouping(self) -> Grouping:
        """A column that numbers the rows is an id, but does not make recordings."""
        groups = np.zeros(len(self.values), np.int64)
        used: list[int] = []
        ids = [c for c in {*self._layout.ids, self._layout.group} if c is not None and not self._is_counter(c)]
        for column, codes in sorted(((c, _codes(self.texts[c])) for c in ids), key=lambda pair: pair[1].max()):
            finer = _codes(groups * (codes.max() + 1) + codes)
            if 2 * (finer.max() + 1) <= len(finer):
                groups, used = finer, [*used, column]
        in_runs = bool(4 * np.count_nonzero(np.diff(groups)) < len(groups))
        return Grouping(sorted(used), self.times is None and in_runs)

    def recordings(self, grouping: Grouping) -> Iterator[tuple[str, Array]]:
        """The name and the rows of each."""
        groups = np.zeros(len(self.values), np.int64)
        for codes in (_codes(self.texts[column]) for column in grouping.columns):
            groups = _codes(groups * (codes.max() + 1) + codes)
        order = np.arange(len(groups)) if grouping.restarts else np.argsort(groups, kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1):
            yield "/".join(self.texts[column][rows[0]] for column in grouping.columns), rows

    def series(self, rows: Array) -> Series:
        clock = None if self.times is None else self.times[rows]
        return Series(self.values[rows].T, clock, partial(self._places.locate, self.lines[rows]))

    def locate(self, channel: int, row: int) -> str:
        return self._places.locate(self.lines, channel, row)

    def _is_counter(self, column: int) -> bool:
        if self._table.names and names.COUNTER.fullmatch(names.key(self._table.names[column])):
            return True
        # A packet number that wraps around, unless rows share their times as interleaved recordings do.
        rises = np.diff(numbers(self.texts[column][:1000], decimal_comma=False)) == 1
        shared_times = self.times is not None and 4 * len(np.unique(self.times)) < 3 * len(self.times)
        return bool(4 * rises.sum() >= 3 * len(rises) and not shared_times and not self._layout.ids_are_flagged)


def _codes(values: Array) -> Array:
    """Equal values get equal numbers, in order of first appearance."""
    seen: dict[object, int] = {}
    return np.array([seen.setdefault(value, len(seen)) for value in values.tolist()])
