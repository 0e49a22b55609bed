"""Cells as numbers, times and labels. What cannot be read becomes NaN, and is refused later by position."""

import math
import re
import unicodedata
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from functools import lru_cache

import numpy as np

from convserve.items import Array

MISSING = {"", "na", "n/a", "nan", "null", "none", "?", "-", "#n/a"}
COMMA_DECIMAL = re.compile(r"[-+]?(\d*|\d{1,3}(\.\d{3})+),\d+([eE][-+]?\d+)?")
COMMA_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
POINT_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+")
UCR_LABEL = re.compile(r"-?\d\.\d{6,}e[+-]\d\d")
ELAPSED = re.compile(r"(?:(\d{1,5}) days? )?(?:(\d{1,5}):)?(\d{1,2}):(\d\d(?:[.,]\d+)?)")
MINUTES_AND_SECONDS = re.compile(r"(?<=\d):(\d\d)(?::(\d\d(?:[.,]\d+)?))?")
EPOCH, LEAP_YEAR = datetime(1970, 1, 1, tzinfo=UTC), datetime(1972, 1, 1, tzinfo=UTC)


def is_missing(cell: object) -> bool:
    if isinstance(cell, str):
        return cell.strip().lower() in MISSING
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def number(cell: object, decimal_comma: bool = True) -> float:
    """'1,234' is read only in a table known to use decimal commas, and '1.234' only in one that does not."""
    if isinstance(cell, str) and (decimal_comma or "," in cell or not cell.isascii()):
        cell = unicodedata.normalize("NFKC", cell).strip().replace("\N{MINUS SIGN}", "-")
        if "," not in cell:
            if decimal_comma and POINT_THOUSANDS.fullmatch(cell):
                return math.nan
        elif COMMA_DECIMAL.fullmatch(cell) and (decimal_comma or not COMMA_THOUSANDS.fullmatch(cell)):
            cell = cell.replace(".", "").replace(",", ".")
        elif COMMA_THOUSANDS.fullmatch(cell) and "." in cell:
            cell = cell.replace(",", "")
    try:
        return float(cell)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        return math.nan


def is_number(cell: object) -> bool:
    return not (math.isnan(number(cell, False)) and math.isnan(number(cell, True)))


def numbers(cells: Array, decimal_comma: bool) -> Array:
    if not decimal_comma:
        with suppress(TypeError, ValueError, OverflowError):
            return cells.astype(np.float64)
        if cells.ndim == 2 and len(cells) > 8:  # keep the fast conversion for the clean columns
            return np.array([numbers(column, False) for column in cells.T]).T
    parsed = [number(cell, decimal_comma) for cell in cells.ravel().tolist()]
    return np.array(parsed, np.float64).reshape(cells.shape)


def text(cell: object) -> str:
    """A label or an id keeps its spelling, except for the floats that UCR files and spreadsheets write."""
    if type(cell) is int or (type(cell) is str and cell.isdecimal()):
        return str(cell)
    if isinstance(cell, str):
        cell = unicodedata.normalize("NFC", cell.strip())  # an accent has two encodings
        if not UCR_LABEL.fullmatch(cell):
            return cell
        cell = float(cell)
    if isinstance(cell, float):
        return "" if math.isnan(cell) else str(int(cell)) if cell.is_integer() else str(cell)
    return "" if cell is None else str(cell)


def spelling(cell: object) -> str:
    """Return a cell as it is passed through to an output."""
    return cell if isinstance(cell, str) else text(cell)


def seconds(cells: Array) -> Array:
    """Read dates and clock times as [cell, reading]: with the day before the month, and with the month first."""
    return np.array([_seconds(cell) for cell in cells.tolist()], np.float64).reshape(-1, 2)


def _seconds(cell: object) -> tuple[float, float]:
    if isinstance(cell, str):
        spelled = cell.strip()
        try:
            cell = datetime.fromisoformat(spelled)
        except ValueError:
            return _spelled_seconds(spelled)
    if isinstance(cell, time):
        cell = datetime.combine(date(1970, 1, 1), cell)
    elif type(cell) is date:
        cell = datetime.combine(cell, time())
    if isinstance(cell, datetime):
        cell = cell.replace(tzinfo=cell.tzinfo or UTC) - EPOCH
    value = cell.total_seconds() if isinstance(cell, timedelta) else math.nan
    return value, value


def _spelled_seconds(spelled: str) -> tuple[float, float]:
    """The library is slow, so it reads each hour once, and the minutes and seconds are added to that."""
    if elapsed := ELAPSED.fullmatch(spelled):
        days, hours, minutes, rest = (float((part or "0").replace(",", ".")) for part in elapsed.groups())
        is_hours_and_minutes = not elapsed[2] and elapsed[4].isdecimal()
        value = 86400 * days + 3600 * hours + (60 * minutes + rest) * (60 if is_hours_and_minutes else 1)
        return value, value
    within_hour = 0.0
    if clock := MINUTES_AND_SECONDS.search(spelled):
        within_hour = 60 * int(clock[1]) + float((clock[2] or "0").replace(",", "."))
        spelled = f"{spelled[: clock.start()]}:00:00{spelled[clock.end() :]}"
    day_first, month_first = _hour(spelled[:100])
    return day_first + within_hour, month_first + within_hour


@lru_cache(maxsize=1024)
def _hour(spelled: str) -> tuple[float, float]:
    from dateutil import parser

    def reading(day_first: bool) -> float:
        try:
            # Only the steps between rows matter, so a zone's name need not be known.
            moment = parser.parse(spelled, default=LEAP_YEAR, dayfirst=day_first, tzinfos=lambda _, offset: offset or 0)
            return moment.timestamp()
        except (ValueError, OverflowError, ArithmeticError):
            return math.nan

    starts_with_year = spelled[:4].isdecimal()
    return reading(not starts_with_year), reading(not starts_with_year and "." in spelled[:3])
