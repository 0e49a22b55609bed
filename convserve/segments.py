"""Windows to stretches of one state. A job notes every window, and joins them once all are scored."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from itertools import groupby

import numpy as np
import orjson

from convserve.answers import Answers
from convserve.errors import InputError, escaped
from convserve.items import Array, Item, Span
from convserve.store.contract import SignalContract

FAILED = -1
REMAINDER = InputError("These last steps are too few for a window.")


@dataclass
class Run:
    """Windows in a row. `total` sums their probabilities, and last counts the unfamiliar ones: a state of its own."""

    first: Item
    last: Item
    total: Array
    count: int = 1

    @property
    def state(self) -> int:
        return FAILED if self.first.error else int(self.total.argmax())

    def followed_by(self, later: "Run") -> "Run":
        return Run(self.first, later.last, self.total + later.total, self.count + later.count)


def least_windows_of(contract: SignalContract) -> int:
    """One odd moment touches every window that overlaps it, so a state must outlast those."""
    length, stride = contract.window_at(1)
    return max(2, -(-length // stride))


def noted(items: list[Item], answers: Answers) -> bytes:
    """Write a line of JSON for each window."""
    unfamiliar = np.zeros(len(answers)) if answers.unfamiliar is None else answers.unfamiliar
    rows = iter(np.column_stack([answers.probabilities, unfamiliar]).tolist())
    lines: Iterator[list[object]] = (
        [escaped(item.id), item.span, item.kept, escaped(str(item.error or "")), [] if item.error else next(rows)]
        for item in items
    )
    return b"".join(orjson.dumps(line, default=list, option=orjson.OPT_APPEND_NEWLINE) for line in lines)


def segments(lines: Iterable[bytes], least_windows: int) -> Iterator[tuple[Item, Array | None]]:
    """Yield each stretch with the mean of its windows' rows. A state must last `least_windows` to begin one."""
    for _, windows in groupby(_numbered_by_recording(map(_window, lines)), lambda pair: pair[0]):
        runs = _merged(_smoothed(_merged(window for _, window in windows), least_windows))
        current = next(runs)
        begins = current.first.span
        for later in runs:
            assert begins and current.last.span and later.first.span
            ends, next_begins = _border(current.last.span, later.first.span)
            yield _stretch(current, begins, ends)
            current, begins = later, next_begins
        yield _stretch(current, begins, current.last.span)
        if current.last.span and current.last.span.remainder:
            yield replace(current.last, span=current.last.span.remainder, error=REMAINDER), None


def answers_of(labels: tuple[str, ...], means: list[Array]) -> Answers:
    rows = np.array(means).reshape(-1, len(labels) + 1)
    return Answers(labels, rows[:, :-1], rows.argmax(axis=1) == len(labels))


def _window(line: bytes) -> Run:
    id, span, kept, error, probabilities = orjson.loads(line)
    if span:
        *ends, core, remainder, follows_gap = span
        span = Span(*ends)._replace(
            core=core and Span(*core), remainder=remainder and Span(*remainder), follows_gap=follows_gap
        )
    item = Item(id, None, InputError(error) if error else None, span=span, kept=tuple(kept))
    return Run(item, item, np.array(probabilities))


def _numbered_by_recording(windows: Iterable[Run]) -> Iterator[tuple[int, Run]]:
    """No stretch spans a gap in time, so what follows one counts as another recording."""
    number, before = 0, Item("")
    for window in windows:
        item = window.first
        goes_on = item.id == before.id and item.span and before.span and item.span.start > before.span.start
        follows_gap = item.span and item.span.follows_gap
        number, before = number + bool(follows_gap or not goes_on), item
        yield number, window


def _merged(runs: Iterable[Run]) -> Iterator[Run]:
    for _, alike in groupby(runs, lambda run: run.state):
        yield reduce(Run.followed_by, alike)


def _smoothed(runs: Iterator[Run], least_windows: int) -> Iterator[Run]:
    """Short runs join the neighbour whose state they are nearer to, unless they add up to a stretch of their own."""
    before: Run | None = None
    short: Run | None = None
    for run in runs:
        if run.state != FAILED and run.count < least_windows:
            short = short.followed_by(run) if short else run
            if short.count < 2 * least_windows:
                continue
            run, short = short, None
        *done, before = _settled(before, short, run)
        short = None
        yield from done
    yield from _settled(before, short, None)


def _settled(before: Run | None, short: Run | None, after: Run | None) -> list[Run]:
    if short:
        to_before, to_after = (short.total[run.state] if run and run.state != FAILED else -1 for run in (before, after))
        if before and to_before >= max(0, to_after):
            before, short = before.followed_by(short), None
        elif after and to_after >= 0:
            after, short = short.followed_by(after), None
    return [run for run in (before, short, after) if run]


def _border(earlier: Span, later: Span) -> tuple[Span, Span]:
    """Where windows overlap, a state changes in the middle of the overlap."""
    if core := later.core:
        return Span(earlier.start, core.start + 1, "", core.start_time), Span(core.start + 1, later.end, core.end_time)
    return earlier._replace(end=min(earlier.end, later.start)), later


def _stretch(run: Run, begins: Span | None, ends: Span | None) -> tuple[Item, Array | None]:
    span = Span(begins.start, ends.end, begins.start_time, ends.end_time) if begins and ends else None
    return replace(run.first, span=span), None if run.first.error else run.total / run.count
