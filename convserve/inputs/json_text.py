"""JSON and JSON Lines to Python values, within the limits."""

import codecs
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import orjson

from convserve.errors import InputError
from convserve.limits import Limits

STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.S)
NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


def parse_json(content: bytes, limits: Limits) -> Any:
    """JSON Lines come back as a list."""
    if count_containers(content, limits) > limits.max_json_depth:
        limits.check("max_json_depth", _depth(content), "levels of nesting")
    try:
        return orjson.loads(content)
    except orjson.JSONDecodeError:
        pass
    try:
        # Python clients write NaN and Infinity. Parsing them lets the refusal give their position.
        return json.loads(content.removeprefix(codecs.BOM_UTF8).decode())
    except (ValueError, RecursionError) as error:
        if isinstance(error, json.JSONDecodeError) and error.msg == "Extra data" and error.lineno > 1:
            return _all_lines(content, limits)
        raise InputError(f"The JSON is not valid: {error}.") from None


def count_containers(content: bytes, limits: Limits) -> int:
    """Refuses content that would take too much memory to parse."""
    containers = content.count(b"[") + (content.count(b"{") if b"{" in content else 0)
    if len(content) > limits.max_values // 5:
        # A list or an object takes about the memory of five numbers, and a string that of three.
        limits.check("max_values", content.count(b",") + 4 * containers + content.count(b'"'), "values")
    return containers


def json_lines(lines: Iterable[bytes], limits: Limits) -> Iterator[tuple[int, Any]]:
    """Numbered values. A line that is not JSON gives an InputError in its place."""
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                yield number, parse_json(line, limits)
            except InputError as error:
                yield number, error.at(f"Line {number}")


def _all_lines(content: bytes, limits: Limits) -> list[Any]:
    limits.check("max_values", content.count(b"\n"), "lines")
    values = []
    for _, value in json_lines(content.splitlines(), limits):
        if isinstance(value, InputError):
            raise value
        values.append(value)
    return values


def _depth(content: bytes) -> int:
    brackets = np.frombuffer(STRING.sub(b"", content).translate(None, NOT_BRACKETS), np.uint8)
    opens = (brackets == ord("[")) | (brackets == ord("{"))
    return int(np.cumsum(opens.view(np.int8) * 2 - 1, dtype=np.int32).max(initial=0))
