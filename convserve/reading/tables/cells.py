"""Cells as numbers and labels. What cannot be read becomes NaN, and is refused later by position."""

import math
import re
import unicodedata
from contextlib import suppress

import numpy as np

from convserve.items import Array

MISSING = {"", "na", "n/a", "nan", "null", "none", "?", "-", "#n/a"}
COMMA_DECIMAL = re.compile(r"[-+]?(\d*|\d{1,3}(\.\d{3})+),\d+([eE][-+]?\d+)?")
COMMA_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
POINT_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+")
UCR_LABEL = re.compile(r"-?\d\.\d{6,}e[+-]\d\d")
UNDECODABLE = "\N{REPLACEMENT CHARACTER}"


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
