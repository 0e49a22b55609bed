"""A table with a row per time step, scored in flat memory.

Recordings may be interleaved, so the table is first sorted into a temporary file, a segment at a time.
"""

import pickle
from collections.abc import Iterator
from functools import partial
from itertools import islice
from tempfile import SpooledTemporaryFile
from typing import NamedTuple

import numpy as np

from convserve.errors import InputError
from convserve.inputs.fitting import fit
from convserve.inputs.raw import Ready, Record, Series, Window
from convserve.inputs.signals import window_count
from convserve.inputs.tables.cells import spelling
from convserve.inputs.tables.log import Log, Places
from convserve.inputs.tables.roles import Layout
from convserve.inputs.tables.table import Table
from convserve.items import Array
from convserve.limits import MIB
from convserve.store.contract import SignalContract

SEGMENT_BLOCKS = 4
PIECE_STEPS = 50_000  # enough to tell the usual step in time from a gap


class Steps(NamedTuple):
    """Each has a row per step."""

    values: Array
    times: Array  # NaN without a time column
    lines: Array
    notes: Array  # the cells of the kept columns, then of the time column


def spooled_records(table: Table, layout: Layout, contract: SignalContract, source: str) -> Iterator[Record]:
    places = Places(table, layout)

    def series(steps: Steps) -> Series:
        times = None if layout.time is None else steps.times
        return Series(steps.values.T, times, partial(places.locate, steps.lines))

    def carried(steps: Steps, step: int) -> tuple[str, ...]:
        return tuple(map(spelling, steps.notes[step, : len(layout.kept)]))

    def windows(id: str, parts: Iterator[Steps]) -> Iterator[Record]:
        assert contract.windows
        length, stride = contract.shape[1], contract.windows.stride
        for first, steps in _pieces(parts, contract):
            try:
                fitted = fit(series(steps), contract)
            except InputError as error:
                fitted = [error]
            clock = [None] * len(steps.lines) if layout.time is None else steps.notes[:, -1]
            for index, window in enumerate(fitted if isinstance(fitted, list) else [fitted]):
                start, end = index * stride, min(index * stride + length, len(steps.lines))
                place = Window(first + start, first + end, spelling(clock[start]), spelling(clock[end - 1]))
                content = window if isinstance(window, InputError) else Ready(window)
                yield Record(id, None, content, None, carried(steps, start), place)

    with SpooledTemporaryFile(8 * MIB) as spool:
        recordings: list[tuple[str, list[tuple[int, int]]]] = []  # each part's offset and length
        for number, name, steps in _parts(table, layout, places):
            if number == len(recordings):
                recordings.append((name, []))
            recordings[number][1].append((spool.tell(), len(steps.lines)))
            pickle.dump(steps, spool)

        def load(offset: int) -> Steps:
            spool.seek(offset)
            steps: Steps = pickle.load(spool)
            return steps

        for name, index in recordings:
            id, length = f"{source}:{name}" if name else source, sum(count for _, count in index)
            parts = (load(offset) for offset, _ in index)
            if contract.windows:
                yield from windows(id, parts)
            elif contract.takes_length(length):
                steps = _joined(list(parts))
                yield Record(id, None, series(steps), None, carried(steps, 0))
            else:
                steps = next(parts)
                error = InputError(
                    f"The recording from {places.locate(steps.lines, -1, 0)} has {len(layout.features)} channels of "
                    f"{length:,} steps, but the model takes {contract.describe()}. Look for a broken line in or "
                    "after it, or name the column that tells recordings apart with --id."
                )
                yield Record(id, None, error, None, carried(steps, 0))


def _parts(table: Table, layout: Layout, places: Places) -> Iterator[tuple[int, str, Steps]]:
    """Each with the number of its recording, in order of first appearance, and that recording's name."""
    blocks, log, grouping = table.blocks(), None, None
    numbers: dict[str, int] = {}
    count, last = 0, None
    noted = layout.kept + ([] if layout.time is None else [layout.time])
    while segment := list(islice(blocks, SEGMENT_BLOCKS)):
        log = Log(table, layout, segment, places, before=log)
        grouping = grouping or log.grouping()
        times = np.full(len(log.lines), np.nan) if log.times is None else log.times
        notes = np.empty((len(log.lines), len(noted)), object)
        for at, column in enumerate(noted):
            notes[:, at] = np.concatenate([block.column(column) for block in segment])
        ending = None
        for name, rows in log.recordings(grouping):
            if name not in numbers or (grouping.restarts and not (rows[0] == 0 and name == last)):
                numbers[name], count = count, count + 1
            ending = name if rows[-1] == len(log.lines) - 1 else ending
            yield numbers[name], name, Steps(log.values[rows], times[rows], log.lines[rows], notes[rows])
        last = ending


def _pieces(parts: Iterator[Steps], contract: SignalContract) -> Iterator[tuple[int, Steps]]:
    """Stretches that hold each window once, with the step that each starts at."""
    assert contract.windows
    length, stride = contract.shape[1], contract.windows.stride
    held: list[Steps] = []
    first = size = 0
    for part in parts:
        held.append(part)
        size += len(part.lines)
        while size >= 2 * (PIECE_STEPS + length + stride):
            steps, count = _joined(held), window_count(PIECE_STEPS + length, contract)
            yield first, Steps(*(column[: (count - 1) * stride + length] for column in steps))
            held = [Steps(*(column[count * stride :] for column in steps))]
            first, size = first + count * stride, size - count * stride
    yield first, _joined(held)


def _joined(parts: list[Steps]) -> Steps:
    return parts[0] if len(parts) == 1 else Steps(*map(np.concatenate, zip(*parts, strict=True)))
