"""Dates and clock times as loggers, Java and spreadsheets spell them, which columns hold them, and their steps."""

import math
import re
import unicodedata
from collections.abc import Callable
from datetime import UTC, date, datetime, time, timedelta
from functools import lru_cache

import numpy as np

from convserve.errors import LimitError
from convserve.items import Array
from convserve.reading.tables.cells import is_missing, is_number, numbers, text
from convserve.reading.tables.table import Table

DAY = 86400
GAP = 3.0  # A pause of more than this many usual steps is a gap. Real loggers jitter by less.
EPOCH, LEAP_YEAR = datetime(1970, 1, 1, tzinfo=UTC), datetime(1972, 1, 1, tzinfo=UTC)
ELAPSED = re.compile(r"(?:(\d{1,5}) days?,? )?(?:(\d{1,5}):)?(\d{1,2}):(\d\d(?:[.,]\d+)?)")
CLOCK = re.compile(r":?(?<!\d)(\d{1,2}):(\d\d)(?::(\d\d(?:[.,:]\d+)?))?")
ONLY_A_CLOCK = re.compile(rf"{CLOCK.pattern}\s*([ap]\.?m\.?)?", re.I)
DATE = re.compile(r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}|\d[-/. ]*[a-z]{3,9}[-/., ]*\d|[a-z]{3,9}\.? +\d{1,2},? \d", re.I)
BRACKETS = re.compile(r"^\[|(\[[\w/+-]+)?\]$")  # Logs put them around a time, and Java around a zone's name.
# Loggers that name files by the time write it with any marks between its parts, or none.
YEAR_FIRST = re.compile(r"((?:19|20)\d\d)\D?([01]\d)\D?([0-3]\d)\D{0,2}([0-2]\d)\D?([0-5]\d)\D?([0-5]\d(?:\.\d+)?)秒?")
UNIX_TIME = 1e9  # It has been above this since 2001, in any unit.
JUDGED_CELLS = 20
MOST_HOURS_IN_A_REQUEST = 20_000
Readings = tuple[float, float]


class DateReader:
    """It reads one table's dates. The library takes as long for one as for a thousand numbers, so it has a limit."""

    def __init__(self, most_hours: float = math.inf) -> None:
        self._most_hours, self._hours = most_hours, 0
        self._hour = lru_cache(maxsize=1024)(self._new_hour)

    def seconds(self, cells: Array) -> Array:
        """Read dates and clock times as [cell, reading]: with the day before the month, and with the month first."""
        return np.array([_seconds(cell, self._hour) for cell in cells.tolist()], np.float64).reshape(-1, 2)

    def _new_hour(self, spelled: str) -> Readings:
        self._hours += 1
        if self._hours > self._most_hours:
            raise LimitError(
                f"The dates fall in more than {self._most_hours:,} different hours. Send fewer, or spell them as "
                "2026-01-31T12:00:00."
            )
        return _hour(spelled)


def holds_dates(table: Table, column: int) -> bool:
    """A column of clock times counts too."""
    cells = _first_cells(table, column)
    dated = [cell for cell in cells if isinstance(cell, date | time | timedelta) or _looks_dated(cell)]
    return 2 * sum(not all(map(math.isnan, _seconds(cell, _hour))) for cell in dated) > len(cells)


def holds_clock_times(table: Table, column: int) -> bool:
    """Such cells have no date, so they begin again at midnight."""
    cells = _first_cells(table, column)
    found = [
        isinstance(cell, time) or (isinstance(cell, str) and ONLY_A_CLOCK.fullmatch(cell.strip())) for cell in cells
    ]
    return 2 * sum(map(bool, found)) > len(cells)


def ticks_like_a_clock(table: Table, column: int) -> bool:
    """Its numbers move one way, in about even steps. Steps of exactly one are those of a counter."""
    values = numbers(table.head.cells[:1000, column], table.decimal_comma)
    with np.errstate(invalid="ignore"):
        steps = np.diff(values)
    moves = steps[np.isfinite(steps) & (steps != 0)]
    is_unix_time = values[0] > UNIX_TIME  # It may count whole seconds, so that many rows share each.
    if len(moves) < (2 if is_unix_time else max(7, len(steps) / 2)):
        return False
    usual = float(np.median(moves))
    is_counter = abs(usual) == 1 and not is_unix_time
    return bool(np.mean(np.abs(moves - usual) < abs(usual) / 2) > 0.9) and not is_counter


def is_plain_number(cell: object) -> bool:
    """20260131235900 is a date."""
    return is_number(cell) and not YEAR_FIRST.fullmatch(text(cell))


def with_dates(dates: Array, clocks: Array) -> list[str]:
    """Join a column of dates to one of clock times. A spreadsheet gives a date as its midnight."""
    days = (cell.date() if isinstance(cell, datetime) else cell for cell in dates.tolist())
    return [
        f"{day} {clock}" if day and clock is not None else "" for day, clock in zip(days, clocks.tolist(), strict=True)
    ]


def past_midnight(times: Array) -> Array:
    """Let clock times run on where they fall back by most of a day."""
    running: Array = times + DAY * np.cumsum(np.diff(times, prepend=times[:1]) < -DAY / 2)
    return running


def gaps(times: Array, tick: float) -> Array:
    """Return the steps that come after a pause, or after the clock went back."""
    steps = np.diff(times)
    return np.flatnonzero((steps < 0) | (steps > GAP * tick)) + 1


def tick_of(times: Array) -> float:
    """Return the longest usual advance of the clock: its step, its resolution, or the pause between bursts."""
    steps = np.diff(times)
    advances = steps[steps > 0]
    place = int(0.9 * (len(advances) - 1))
    return float(np.partition(advances, place)[place]) if len(advances) else 0.0


def time_step(times: Array) -> tuple[float | None, bool]:
    """Return the mean time between steps, gaps left out, and whether the clock is fine enough to resample by."""
    with np.errstate(invalid="ignore"):
        tick, steps = tick_of(times), np.diff(times)
    steps = steps[(steps >= 0) & (steps <= GAP * tick)]
    if not steps.any() or not np.isfinite(steps.sum()):
        return None, False
    return float(steps.mean()), bool(tick - steps.min() <= 0.05 * steps.sum())


def _first_cells(table: Table, column: int) -> list[object]:
    return [cell for cell in table.head.cells[: 10 * JUDGED_CELLS, column] if not is_missing(cell)][:JUDGED_CELLS]


def _looks_dated(cell: object) -> bool:
    if not isinstance(cell, str) or len(cell) >= 80:
        return False
    return bool(CLOCK.search(cell) or DATE.search(cell) or YEAR_FIRST.fullmatch(cell.strip()))


def _seconds(cell: object, read_hour: Callable[[str], Readings]) -> Readings:
    if isinstance(cell, str | int | float):
        spelled = cell.strip() if isinstance(cell, str) else text(cell)
        if spelled[:14].isdecimal() and len(spelled) >= 14:  # The library would take one digit for a separator.
            return _spelled_seconds(spelled[:100], read_hour)
        try:
            cell = datetime.fromisoformat(spelled)
        except ValueError:
            return _spelled_seconds(spelled[:100], read_hour)
    if isinstance(cell, time):
        cell = datetime.combine(date(1970, 1, 1), cell)
    elif type(cell) is date:
        cell = datetime.combine(cell, time())
    if isinstance(cell, datetime):
        cell = cell.replace(tzinfo=cell.tzinfo or UTC) - EPOCH
    value = cell.total_seconds() if isinstance(cell, timedelta) else math.nan
    return value, value


def _spelled_seconds(spelled: str, read_hour: Callable[[str], Readings]) -> Readings:
    """The library is slow, so it reads each hour once, and the minutes and seconds are added to that."""
    if spelled.endswith("]"):
        spelled = BRACKETS.sub("", spelled)
    if parts := YEAR_FIRST.fullmatch(spelled):
        spelled = "{}-{}-{} {}:{}:{}".format(*parts.groups())
    if elapsed := ELAPSED.fullmatch(spelled):
        days, hours, minutes, rest = (float((part or "0").replace(",", ".")) for part in elapsed.groups())
        is_hours_and_minutes = not elapsed[2] and elapsed[4].isdecimal()
        value = DAY * days + 3600 * hours + (60 * minutes + rest) * (60 if is_hours_and_minutes else 1)
        return value, value
    within_hour = 0.0
    if clock := CLOCK.search(spelled):
        within_hour = 60 * int(clock[2]) + float((clock[3] or "0").replace(",", ".").replace(":", "."))
        spelled = f"{spelled[: clock.start()]} {clock[1]}:00:00{spelled[clock.end() :]}"
    day_first, month_first = read_hour(spelled)
    return day_first + within_hour, month_first + within_hour


@lru_cache(maxsize=1024)
def _hour(spelled: str) -> Readings:
    from dateutil import parser

    if not _looks_dated(spelled):  # The library would take a bare number for a day.
        return math.nan, math.nan
    spelled = unicodedata.normalize("NFKC", spelled).strip()
    spelled = re.sub(r"\b(?:GMT|UTC)(?=[-+])| \(.*\)$", "", spelled)  # JavaScript's GMT+0100 is not POSIX's.

    def reading(day_first: bool) -> float:
        try:
            # Only the steps between rows matter, so a zone's name need not be known.
            moment = parser.parse(spelled, default=LEAP_YEAR, dayfirst=day_first, tzinfos=lambda _, offset: offset or 0)
            return moment.timestamp()
        except (ValueError, ArithmeticError):
            return math.nan

    starts_with_year = spelled[:4].isdecimal()
    return reading(not starts_with_year), reading(not starts_with_year and "." in spelled[:3])
