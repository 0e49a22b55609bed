"""Lines of a text table that hold no surprise, parsed together: their numbers are read as one JSON array.

Any doubt about any line leaves all of them to the ordinary reader.
"""

import csv
import re
from itertools import groupby

import numpy as np
import simdjson

from convserve.inputs.tables.header import SUMMARY
from convserve.inputs.tables.table import ParsedBlock
from convserve.items import Array

NUMBER = re.compile(r"\s*-?(0|[1-9]\d*)([.,]\d+)?([eE][-+]?\d+)?\s*")
UNDECODABLE = "\N{REPLACEMENT CHARACTER}"


def parsed_block(lines: list[str], first_line: int, separator: str, parser: simdjson.Parser) -> ParsedBlock | None:
    cells = lines[0].split(separator)
    width, span = len(cells), _longest_run_of_numbers(cells)
    if not span or SUMMARY.fullmatch(lines[-1].partition(separator)[0].strip(' "')):
        return None
    middles, others = lines, []
    if len(span) < width:
        fronts = [line.split(separator, span.start) for line in lines]
        backs = [front[-1].rsplit(separator, width - span.stop) for front in fronts]
        middles = [back[0] for back in backs]
        outside = [separator.join([*front[:-1], "0", *back[1:]]) for front, back in zip(fronts, backs, strict=True)]
        try:
            others = list(csv.reader(outside, delimiter=separator, skipinitialspace=True, strict=True))
        except csv.Error:
            return None
        is_whole = len(others) == len(lines) and set(map(len, others)) == {width - len(span) + 1}
        if not is_whole or UNDECODABLE in "".join(outside):
            return None
    decimal_comma = separator != "," and any("," in middle for middle in middles)
    if any("[" in middle or (decimal_comma and "." in middle) for middle in middles):
        return None
    rows = middles if separator == "," else [middle.replace(",", ".").replace(separator, ",") for middle in middles]
    values = _matrix(parser, rows, len(span))
    if values is None:
        return None

    def spelled(column: int) -> Array:
        if column in span:
            at = column - span.start
            return np.array([middle.split(separator, at + 1)[at].strip() for middle in middles], object)
        at = column if column < span.start else column - len(span) + 1
        return np.array([row[at] for row in others], object)

    return ParsedBlock(range(first_line, first_line + len(lines)), width, span, values, spelled, decimal_comma)


def _longest_run_of_numbers(cells: list[str]) -> range:
    runs = groupby(range(len(cells)), lambda column: bool(NUMBER.fullmatch(cells[column])))
    longest: list[int] = max((list(run) for are_numbers, run in runs if are_numbers), key=len, default=[])
    return range(longest[0], longest[-1] + 1) if longest else range(0)


def _matrix(parser: simdjson.Parser, lines: list[str], width: int) -> Array | None:
    try:
        rows = parser.parse(f"[[{'],['.join(lines)}]]")
        assert isinstance(rows, simdjson.Array)
        if len(rows) == len(lines) and set(map(len, rows)) == {width}:  # type: ignore[arg-type]
            return np.frombuffer(rows.as_buffer(of_type="d")).reshape(len(lines), width)
    except (ValueError, TypeError, RuntimeError):
        pass
    return None
