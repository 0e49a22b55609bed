"""A table with a row per time step, read in flat memory.

Its recordings may be interleaved, so all but its first segment is sorted into a temporary file before any is yielded.
"""

import math
import pickle
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice, pairwise
from tempfile import SpooledTemporaryFile
from typing import IO, NamedTuple

import numpy as np

from convserve.errors import InputError, LayoutError
from convserve.items import Array, Item, Signal
from convserve.limits import MIB
from convserve.reading.options import ReadOptions
from convserve.reading.recordings.pieces import PIECE_STEPS, joined, pieces
from convserve.reading.tables import clock
from convserve.reading.tables.cells import numbers, spelling, text
from convserve.reading.tables.layout import Layout, grouped
from convserve.reading.tables.names import COUNTER, key
from convserve.reading.tables.table import Block, EmptyRowError, Places, Table
from convserve.store.contract import SignalContract

SEGMENT_BLOCKS = 4


class Steps(NamedTuple):
    """Each array has a row per step."""

    values: Array
    lines: Array
    times: Array  # It has a column for each reading of the clock, and none without a time column.
    cells: Array  # These are the kept columns and the time column, as they were written.
    words: Array  # These are the label, the group and the ids.

    def take(self, rows: Array | slice) -> "Steps":
        return Steps(*(array[rows] for array in self))


@dataclass
class Recording:
    name: str
    parts: list[Steps | int] = field(default_factory=list)  # A number is an offset in the temporary file.
    length: int = 0


def read_recordings(table: Table, layout: Layout, item: Item, options: ReadOptions) -> Iterator[Item]:
    log = _Log(table, layout, options)
    if layout.rows == "channels":
        steps = _joined(list(log.segments()))
        place = (*item.place, 0) if "channels" in table.always_listed else item.place
        yield replace(
            item, value=Signal(steps.values, None, partial(log.places.in_rows, steps.lines), rate=log.rate), place=place
        )
        return
    # A server may have no disk to write to, and a request is small enough without one.
    with SpooledTemporaryFile(sys.maxsize if options.is_request else 8 * MIB) as spool:
        recordings = log.sort_into(spool)
        is_listed = len(recordings) > 1 or "steps" in table.always_listed
        for index, recording in enumerate(recordings):
            id = f"{item.id}:{recording.name}" if item.id and recording.name else item.id
            whole = replace(item, id=id, place=(*item.place, index) if is_listed else item.place)
            yield from _recording_items(log, recording, log.oldest_first(recording, spool), whole, options)


def _recording_items(
    log: "_Log", recording: Recording, parts: Iterator[Steps], item: Item, options: ReadOptions
) -> Iterator[Item]:
    head = [next(parts)]
    while sum(len(part.lines) for part in head) < PIECE_STEPS and (part := next(parts, None)):
        head.append(part)
    contract, step, parts = options.contract, log.time_step(_joined(head)), chain(head, parts)
    pace = contract.pace(log.rate, step) if isinstance(contract, SignalContract) else 1
    if isinstance(contract, SignalContract) and contract.windows and not options.labelled:
        for first_step, arrays in pieces(parts, contract, pace):
            yield log.item(item, Steps(*arrays), step, first_step)
    elif isinstance(contract, SignalContract) and _is_too_long(recording, contract, pace):
        start = log.item(item, head[0], step)
        error = InputError(
            f"The recording from {start.value.locate(-1, 0)} has the shape "
            f"{[len(start.value.values), recording.length]}, but the model takes {contract.describe()}. Look for a "
            "broken line in or after it, or name the column that tells recordings apart with --id."
        )
        yield replace(start, value=None, error=error)
    elif options.labelled:
        yield from _stretches(log, _joined(list(parts)), item, step, options.windowed)
    else:
        yield log.item(item, _joined(list(parts)), step)


def _is_too_long(recording: Recording, contract: SignalContract, pace: float) -> bool:
    """At another rate the length is only an estimate, and the preprocessor decides what is near the limit."""
    return recording.length / pace >= contract.lengths.stop * (1 if pace == 1 else 2)


def _stretches(log: "_Log", steps: Steps, item: Item, step: float | None, is_windowed: bool) -> Iterator[Item]:
    """Cut a recording wherever its label changes."""
    labels = log.labels(steps)
    cuts = [] if labels is None else (np.flatnonzero(labels[1:] != labels[:-1]) + 1).tolist()
    if cuts and not is_windowed:
        raise LayoutError(
            f"The label changes within a recording, at {log.places.in_steps(steps.lines, -1, cuts[0])}. Pass "
            "--window N for a long log, --id COLUMN to tell recordings apart, or --rows samples if "
            "each row is a whole sample."
        )
    times = log.times(steps)
    if is_windowed and times is not None and np.mean(np.diff(times, prepend=-np.inf) < 0) > 0.25:
        raise InputError("Time often goes back. Sort the rows oldest first, or name an id with --id.")
    for start, end in pairwise([0, *cuts, len(steps.lines)]):
        stretch = log.item(item, steps.take(slice(start, end)), step)
        if is_windowed:
            stretch.id = f"{item.id}:{steps.lines[start]}"
        yield stretch


class _Log:
    """What is decided once for a whole table: how its clock is read, and which ids tell its recordings apart."""

    def __init__(self, table: Table, layout: Layout, options: ReadOptions) -> None:
        self.rate = table.rate or (options.flags.rate if layout.time is None else None)
        self._table, self._layout, self.places = table, layout, Places(table, layout.features)
        self._cell_columns = layout.kept + ([] if layout.time is None else [layout.time])
        self._word_columns = [column for column in (layout.label, layout.group, *layout.ids) if column is not None]
        first_times = () if layout.time is None else table.head.cells[:20, layout.time]
        self._has_dates = layout.time is not None and not any(map(clock.is_plain_number, first_times))
        self._lacks_days = self._has_dates and layout.date is None and clock.holds_clock_times(table, layout.time or 0)
        self._dates = clock.DateReader(clock.MOST_HOURS_IN_A_REQUEST if options.is_request else math.inf)
        self._unreadable_times, self._time_travelled = np.zeros((2, 1 + self._has_dates))

    def segments(self) -> Iterator[Steps]:
        blocks, words_above = (
            self._table.blocks(self._layout.text_columns()),
            np.full(len(self._word_columns), "", object),
        )
        while segment := list(islice(blocks, SEGMENT_BLOCKS)):
            parts = []
            for block in segment:
                parts.append(self._steps(block, words_above))
                words_above = parts[-1].words[-1] if len(parts[-1].lines) else words_above
            if len((steps := _joined(parts)).lines):
                yield steps

    def sort_into(self, spool: IO[bytes]) -> list[Recording]:
        """Return the recordings in the order of their first rows."""
        recordings: list[Recording] = []
        by_name: dict[str, Recording] = {}
        last: Steps | None = None
        for index, steps in enumerate(self.segments()):
            if last is None:
                ids, restarts = self._grouping(steps)
            else:
                self._weigh_readings(np.concatenate([last.times[-1:], steps.times[:1]]))
            self._weigh_readings(steps.times)
            for rows in _rows_by_recording(steps.words[:, ids], restarts):
                name = "/".join(steps.words[rows[0], ids])
                goes_on = last is not None and rows[0] == 0 and name == "/".join(last.words[-1, ids])
                if name not in by_name or (restarts and not goes_on):
                    by_name[name] = Recording(name)
                    recordings.append(by_name[name])
                by_name[name].length += len(rows)
                by_name[name].parts.append(spool.tell() if index else steps.take(rows))
                if index:
                    pickle.dump(steps.take(rows), spool)
            last = steps
        return recordings

    def times(self, steps: Steps) -> Array | None:
        """Only the steps between rows matter, so 01/02 is whichever date keeps the log in one piece."""
        if self._layout.time is None:
            return None
        times = steps.times[:, np.lexsort([self._time_travelled, self._unreadable_times])[0]]
        return clock.past_midnight(times) if self._lacks_days else times

    def time_step(self, steps: Steps) -> float | None:
        times = self.times(steps)
        step, is_exact = (None, False) if times is None else clock.time_step(times)
        return step if is_exact else None

    def oldest_first(self, recording: Recording, spool: IO[bytes]) -> Iterator[Steps]:
        """Dashboards and databases export the newest row first."""
        first = _loaded(recording.parts[0], spool)
        times = self.times(first)
        with np.errstate(invalid="ignore"):
            moves = np.zeros(0) if times is None else np.diff(times)
        falls, rises = np.count_nonzero(moves < 0), np.count_nonzero(moves > 0)
        if falls > 9 * rises and falls > 1:
            return (_loaded(part, spool).take(slice(None, None, -1)) for part in reversed(recording.parts))
        return (_loaded(part, spool) for part in recording.parts)

    def labels(self, steps: Steps) -> Array | None:
        return None if self._layout.label is None else steps.words[:, 0]

    def item(self, recording: Item, steps: Steps, step: float | None, first_step: int = 0) -> Item:
        layout, labels, kept = self._layout, self.labels(steps), steps.cells[:, : len(self._layout.kept)]
        signal = Signal(
            steps.values.T,
            self.times(steps),
            partial(self.places.in_steps, steps.lines),
            columns=layout.columns,
            first_step=first_step,
            time_cells=None if layout.time is None else steps.cells[:, -1],
            kept_cells=tuple(kept.T),
            rate=self.rate,
            time_step=step,
        )
        group = recording.group or recording.id
        if layout.group is not None:
            group = grouped(layout.group_name, steps.words[0, self._word_columns.index(layout.group)])
        label = recording.label if labels is None else labels[0]
        first_cells = tuple(map(spelling, kept[0])) or recording.kept
        return Item(recording.id, signal, None, label, group, None, first_cells, recording.place)

    def _steps(self, block: Block, words_above: Array) -> Steps:
        layout, height = self._layout, len(block.lines)
        values = block.numbers(layout.features, self._table.decimal_comma)
        cells, words = (
            np.empty((height, len(columns)), object) for columns in (self._cell_columns, self._word_columns)
        )
        for at, column in enumerate(self._cell_columns):
            cells[:, at] = block.column(column)
        if layout.date is not None:
            cells[:, -1] = clock.with_dates(block.column(layout.date), cells[:, -1])
        for at, column in enumerate(self._word_columns):
            words[:, at] = list(map(sys.intern, map(text, block.column(column))))
        for row in sorted(block.faults):  # A broken line stays in its recording, and fails it there.
            values[row], words[row] = np.nan, words[row - 1] if row else words_above
        self.places.note(block, values)
        if layout.time is None:
            times = np.empty((height, 0))
        elif self._has_dates:
            times = self._dates.seconds(cells[:, -1])
        else:
            times = block.numbers([layout.time], self._table.decimal_comma)
        steps = Steps(values, np.asarray(block.lines), times, cells, words)
        spacers = self._spacers(block, words)
        return steps.take(np.delete(np.arange(height), spacers)) if spacers else steps

    def _spacers(self, block: Block, words: Array) -> list[int]:
        """An empty row is no missing step where a clock would show that, or where it parts two recordings."""
        spacers: list[int] = []
        for row in sorted((row for row, fault in block.faults.items() if type(fault) is EmptyRowError), reverse=True):
            is_before_a_change = row + 1 < len(words) and (words[row] != words[row + 1]).any()
            if self._layout.time is not None or is_before_a_change or spacers[-1:] == [row + 1]:
                spacers.append(row)
        return spacers

    def _weigh_readings(self, times: Array) -> None:
        if self._has_dates:
            self._unreadable_times += np.isnan(times).sum(axis=0)
            self._time_travelled += np.nansum(np.abs(np.diff(times, axis=0)), axis=0)

    def _grouping(self, steps: Steps) -> tuple[list[int], bool]:
        """Choose the words that name a recording, and say whether an id that comes back later begins a new one."""
        layout, groups = self._layout, np.zeros(len(steps.lines), np.int64)
        used: list[int] = []
        columns = {column for column in (*layout.ids, layout.group) if column is not None}
        codes = {
            c: _codes(steps.words[:, self._word_columns.index(c)]) for c in columns if not self._is_counter(c, steps)
        }
        for column in sorted(codes, key=lambda column: codes[column].max()):
            finer = _codes(groups * (codes[column].max() + 1) + codes[column])
            has_several_steps_each = 2 * (finer.max() + 1) <= len(finer)
            if has_several_steps_each:
                groups, used = finer, [*used, column]
        come_in_runs = bool(4 * np.count_nonzero(np.diff(groups)) < len(groups))
        return [self._word_columns.index(column) for column in sorted(used)], layout.time is None and come_in_runs

    def _is_counter(self, column: int, steps: Steps) -> bool:
        """A column that numbers the rows is an id, but does not make recordings."""
        moves = np.diff(numbers(steps.words[:1000, self._word_columns.index(column)], decimal_comma=False))
        if self._layout.time is None and len(moves) >= 7 and (moves == -1).all():
            raise InputError(f"The rows seem to run newest first: {self._table.column(column)} counts down. Sort them.")
        if self._table.names and COUNTER.fullmatch(key(self._table.names[column])):
            return True
        # A packet number wraps around. So do the ids of interleaved recordings, but their rows share their times.
        rises = moves == 1
        share_times = self._layout.time is not None and 4 * len(np.unique(steps.times[:, 0])) < 3 * len(steps.times)
        return bool(4 * rises.sum() >= 3 * len(rises) and not share_times and not self._layout.ids_are_flagged)


def _rows_by_recording(ids: Array, restarts: bool) -> list[Array]:
    groups = np.zeros(len(ids), np.int64)
    for codes in map(_codes, ids.T):
        groups = _codes(groups * (codes.max() + 1) + codes)
    order = np.arange(len(groups)) if restarts else np.argsort(groups, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)


def _codes(values: Array) -> Array:
    """Equal values get equal numbers, in order of first appearance."""
    seen: dict[object, int] = {}
    return np.array([seen.setdefault(value, len(seen)) for value in values.tolist()])


def _loaded(part: Steps | int, spool: IO[bytes]) -> Steps:
    if isinstance(part, Steps):
        return part
    spool.seek(part)
    steps: Steps = pickle.load(spool)
    return steps


def _joined(parts: list[Steps]) -> Steps:
    return Steps(*joined(parts))
