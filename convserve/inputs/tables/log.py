"""A table with a row per time step."""

from collections.abc import Iterator

import numpy as np

from convserve.errors import InputError
from convserve.inputs.raw import Array, Series
from convserve.inputs.tables import names
from convserve.inputs.tables.cells import numbers, text, times
from convserve.inputs.tables.roles import Layout
from convserve.inputs.tables.table import Table

QUOTED_CELLS = 1000  # how many unreadable cells are kept for messages


class Log:
    """A whole table of time steps in compact form. Its recordings may be interleaved, so it is read at once."""

    def __init__(self, table: Table, layout: Layout) -> None:
        self._table, self._layout = table, layout
        self._unreadable: dict[tuple[int, int], object] = {}
        self._faults: dict[int, InputError] = {}
        values, lines, clock = [], [], []
        texts: dict[int, list[str]] = {c: [] for c in [layout.label, layout.group, *layout.ids] if c is not None}
        spellings: dict[str, str] = {}  # one string object per distinct value
        done = 0
        for block in table.blocks():
            cells = block.cells[:, layout.features]
            values.append(numbers(cells, table.decimal_comma))
            values[-1][list(block.faults)] = np.nan
            for row, channel in np.argwhere(np.isnan(values[-1]))[: QUOTED_CELLS - len(self._unreadable)]:
                self._unreadable[done + row, channel] = cells[row, channel]
                if row in block.faults:
                    self._faults[done + row] = block.faults[row]
            lines.append(np.asarray(block.lines))
            if layout.time is not None:
                clock.append(times(block.cells[:, layout.time], table.decimal_comma))
            for column, found in texts.items():
                spelled = [spellings.setdefault(word, word) for word in map(text, block.cells[:, column])]
                for row in sorted(block.faults):  # a broken line stays in its recording, and fails it there
                    spelled[row] = spelled[row - 1] if row else found[-1] if found else ""
                found += spelled
            done += len(block.lines)
        self.values, self.lines = np.concatenate(values), np.concatenate(lines)
        self.times = np.concatenate(clock) if clock else None
        self.texts = {column: np.array(found, object) for column, found in texts.items()}

    def recordings(self) -> Iterator[tuple[str, Array]]:
        """The rows of each id. A column that numbers the rows is an id, but does not make recordings."""
        groups = np.zeros(len(self.values), np.int64)
        used: list[int] = []
        ids = [c for c in {*self._layout.ids, self._layout.group} if c is not None and not self._is_counter(c)]
        for column, codes in sorted(((c, _codes(self.texts[c])) for c in ids), key=lambda pair: pair[1].max()):
            finer = _codes(groups * (codes.max() + 1) + codes)
            if 2 * (finer.max() + 1) <= len(finer):
                groups, used = finer, [*used, column]
        order = np.argsort(groups, kind="stable")
        cuts = np.diff(groups[order]) != 0
        if self.times is None and 4 * np.count_nonzero(np.diff(groups)) < len(groups):
            cuts |= np.diff(order) != 1  # an id that comes back later, with no clock to join it by, begins anew
        for rows in np.split(order, np.flatnonzero(cuts) + 1):
            yield "/".join(self.texts[column][rows[0]] for column in sorted(used)), rows

    def series(self, rows: Array) -> Series:
        clock = None if self.times is None else self.times[rows]
        return Series(self.values[rows].T, clock, lambda channel, step: self.locate(channel, rows[step]))

    def locate(self, channel: int, row: int) -> str:
        place = f"{self._table.row_word} {self.lines[row]}"
        if row in self._faults:
            return f"{place} ({self._faults[row]})"
        if channel < 0:
            return place
        return f"{place}, {self._table.cell(self._layout.features[channel], self._unreadable.get((row, channel)))}"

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
