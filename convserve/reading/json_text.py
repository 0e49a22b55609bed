"""JSON and JSON Lines to Python values, within the limits."""

import codecs
import json
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import orjson
import simdjson

from convserve.errors import InputError
from convserve.items import Array
from convserve.limits import Limits
from convserve.reading.arrays import from_lists

STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.S)
NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
SLICE = 128 * 1024
PLACE = "the large array"
KEYS = ("data", "instances", "inputs")
MOST_ROWS = 1000  # Each costs a Python object to check.
NOT_NUMBERS = (ValueError, TypeError, KeyError, AttributeError, RuntimeError)  # Simdjson raises any of these.
OPENING = re.compile(rb"[\[\s]+")


def parse_json(content: bytes, limits: Limits) -> Any:
    """JSON Lines come back as a list."""
    if _count_containers(content, limits) > limits.max_json_depth:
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


def _count_containers(content: bytes, limits: Limits) -> int:
    """This refuses content that would take too much memory to parse."""
    containers = content.count(b"[") + (content.count(b"{") if b"{" in content else 0)
    if len(content) > limits.max_values // 5:
        # A list or an object takes about the memory of five numbers, and a string that of three.
        limits.check("max_values", content.count(b",") + 4 * containers + content.count(b'"'), "values")
    return containers


def json_lines(lines: Iterable[bytes], limits: Limits) -> Iterator[tuple[int, Any]]:
    """Yield numbered values. A line that is not JSON gives an InputError in its place."""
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


def parse_request_json(content: bytes, limits: Limits) -> Any:
    """Parse as `parse_json` does, but a body that is mostly one array of numbers may have an ndarray in its place.

    A large array is parsed a slice at a time, which takes a fifth of the memory and lets other threads run.
    Anything unusual about it is left to `parse_json`, so results and messages are the same.
    """
    if _is_small(len(content), limits) and (signal := _small_signal(content)) is not None:
        return signal
    if len(content) > 4 * SLICE:
        _count_containers(content, limits)
        middle = len(content) // 2
        start = content.find(b"[", content.rfind(b'"', 0, middle) + 1, middle)
        after = content.find(b'"', middle)
        end = content.rfind(b"]", middle, len(content) if after < 0 else after) + 1
        if start >= 0 and (brace := content.find(b"}", middle, end)) >= 0:
            end = content.rfind(b"]", middle, brace) + 1
        if start >= 0 and end - start > 0.9 * len(content) and (array := _sliced(content, start, end)) is not None:
            with suppress(InputError):
                envelope = parse_json(b'%s"%s"%s' % (content[:start], PLACE.encode(), content[end:]), limits)
                if (placed := _with_array(envelope, array)) is not None:
                    return placed
    return parse_json(content, limits)


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.parser: Any = simdjson.Parser()


_THREAD = _PerThread()


def _is_small(size: int, limits: Limits) -> bool:
    """No limit can refuse a signal of this many bytes."""
    return size < SLICE and size < limits.max_values and size <= limits.max_body_bytes and limits.max_json_depth > 2


def parse_alike(contents: Sequence[bytes], limits: Limits) -> Array | None:
    """Stack bodies that are each a bare array of numbers of one shape. Anything else gives None."""
    if not _is_small(max(map(len, contents)), limits):
        return None
    parse = _THREAD.parser.parse
    try:
        # Each is parsed by itself, so that two broken bodies cannot join into sound ones.
        shapes, numbers = zip(*[_numbers(parse(content), content) for content in contents], strict=True)
    except NOT_NUMBERS:
        return None
    if shapes.count(shapes[0]) < len(shapes):
        return None
    return np.ndarray((len(shapes), *shapes[0]), np.float64, b"".join(numbers))


def _small_signal(content: bytes) -> Array | dict[str, Array] | None:
    """Parse one or two axes of numbers, bare or under a key."""
    if b"[" not in content:
        return None
    try:
        value = _THREAD.parser.parse(content)
        is_wrapped = type(value) is simdjson.Object
        if is_wrapped:
            if len(value) != 1 or (key := next(iter(value))) not in KEYS:
                return None
            value = value[key]
        shape, numbers = _numbers(value, content)
    except NOT_NUMBERS:
        return None
    array = np.ndarray(shape, np.float64, numbers)
    return {key: array} if is_wrapped else array


def _numbers(value: Any, content: bytes) -> tuple[tuple[int, ...], Any]:
    """Return the shape and the doubles of the only array in some content, without making a Python float of each."""
    numbers = value.as_buffer(of_type="d")  # It is flattened, and raises unless all are numbers.
    count = numbers.size // 8
    if content.find(b"[") == content.rfind(b"["):  # Searching is faster than counting.
        return (count,), numbers
    rows = len(value)
    if rows > MOST_ROWS or rows != content.count(b"[") - 1 or {len(row) * rows for row in value} != {count}:
        raise ValueError("The rows differ, or hold lists.")
    return (rows, count // rows), numbers


def _sliced(content: bytes, start: int, end: int) -> Array | None:
    opening = OPENING.match(content, start, start + 1000)
    inner = opening[0].count(b"[") - 1 if opening else 0
    if inner > 4:
        return None
    boundary = re.compile(rb"\]\s*+" * inner + b",")  # between two items of the outermost list
    parts, at = [], start + 1
    while at < end:
        found = boundary.search(content, at + SLICE, end - 1)
        stop = found.end() - 1 if found else end - 1
        if stop - at > 16 * SLICE:
            return None
        try:
            parts.append(_array_of(b"[%s]" % content[at:stop], axes=1 + inner))
        except (orjson.JSONDecodeError, InputError):
            return None
        if parts[-1].shape[1:] != parts[0].shape[1:] or not parts[-1].size:
            return None
        at = stop + 1
    return np.concatenate(parts)


def _array_of(content: bytes, axes: int) -> Array:
    signal = _small_signal(content) if axes <= 2 else None
    return signal if isinstance(signal, np.ndarray) else from_lists(orjson.loads(content))


def _with_array(envelope: Any, array: Array) -> Any:
    """Return None unless the array is the payload itself, and not a column of a table."""
    if envelope == PLACE:
        return array
    if isinstance(envelope, dict) and "columns" not in envelope:
        inputs = envelope.get("inputs")
        holder = inputs[0] if isinstance(inputs, list) and inputs and isinstance(inputs[0], dict) else envelope
        for key in KEYS:
            if holder.get(key) == PLACE:
                holder[key] = array
                return envelope
    return None
