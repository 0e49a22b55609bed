"""Cells as numbers, times and labels. What cannot be read becomes NaN, and is refused later by position."""

import math
import re
import unicodedata
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta

import numpy as np

from convserve.items import Array

MISSING = {"", "na", "n/a", "nan", "null", "none", "?", "-", "#n/a"}
COMMA_DECIMAL = re.compile(r"[-+]?(\d*|\d{1,3}(\.\d{3})+),\d+([eE][-+]?\d+)?")
COMMA_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
POINT_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+")
UCR_LABEL = re.compile(r"-?\d\.\d{6,}e[+-]\d\d")
ELAPSED = re.compile(r"(\d{1,5}) days? (.+)")
LOCAL_DATE = re.compile(r"(\d{1,4})[./-](\d{1,2})[./-](\d{1,4})[ T,]*(.*)")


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
    """A cell that is passed through."""
    return cell if isinstance(cell, str) else text(cell)


def times(cells: Array, decimal_comma: bool) -> Array:
    """Numbers keep their unit. Dates and clock times become seconds."""
    if any(is_number(cell) for cell in cells[:20]):
        return numbers(cells, decimal_comma)
    day_first = np.array([_seconds(cell, day_first=True) for cell in cells])
    if not any(isinstance(cell, str) and "/" in cell for cell in cells[:20]):
        return day_first
    # Only the steps between rows matter, so 01/02 is whichever reading keeps the log in one piece.
    month_first = np.array([_seconds(cell, day_first=False) for cell in cells])
    return min(day_first, month_first, key=lambda t: (np.isnan(t).sum(), np.nansum(np.abs(np.diff(t)))))


def _seconds(cell: object, day_first: bool) -> float:
    try:
        moment = _parse_moment(cell.strip(), day_first) if isinstance(cell, str) else cell
        if isinstance(moment, timedelta):
            return moment.total_seconds()
        if isinstance(moment, time):
            moment = datetime.combine(date(1970, 1, 1), moment)
        elif isinstance(moment, date) and not isinstance(moment, datetime):
            moment = datetime.combine(moment, time())
        if isinstance(moment, datetime):
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        pass
    return math.nan


def _parse_moment(spelled: str, day_first: bool) -> datetime | time:
    with suppress(ValueError):
        return datetime.fromisoformat(spelled.removesuffix(" UTC"))
    if elapsed := ELAPSED.fullmatch(spelled):  # as pandas writes a timedelta
        return datetime.combine(date(1970, 1, 1) + timedelta(int(elapsed[1])), _parse_clock(elapsed[2]))
    if not (match := LOCAL_DATE.fullmatch(spelled)):
        return _parse_clock(spelled)
    a, b, c = map(int, match.groups()[:3])
    day = date(a, b, c) if a > 31 else date(c, b, a) if day_first else date(c, a, b)
    return datetime.combine(day, _parse_clock(match[4] or "00:00"))


def _parse_clock(spelled: str) -> time:
    clock, _, half = spelled.upper().partition(" ")
    clock = "0" + clock if clock[1:2] == ":" else clock
    parsed = time.fromisoformat("00:" + clock if clock.count(":") == 1 and "." in clock else clock)  # mm:ss.0
    return parsed.replace(hour=parsed.hour % 12 + 12 * (half == "PM")) if half in ("AM", "PM") else parsed
