"""Faster routes for JSON that is mostly one array of numbers."""

import re
import threading
from contextlib import suppress
from typing import Any

import numpy as np
import orjson
import simdjson

from convserve.errors import InputError
from convserve.inputs.arrays import from_lists
from convserve.inputs.json_text import count_containers, parse_json
from convserve.items import Array
from convserve.limits import Limits

SLICE = 128 * 1024
PLACE = "the large array"
KEYS = ("data", "instances", "inputs")
OPENING = re.compile(rb"[\[\s]+")


def parse_request_json(content: bytes, limits: Limits) -> Any:
    """As `parse_json`, but a body that is mostly one array of numbers may have an ndarray in its place.

    A large array is parsed a slice at a time, which takes a fifth of the memory and lets other threads run.
    Anything unusual about it is left to `parse_json`, so results and messages are the same.
    """
    if (
        len(content) < min(SLICE, limits.max_values)
        and limits.max_json_depth > 2
        and (signal := _small_signal(content)) is not None
    ):
        return signal
    if len(content) > 4 * SLICE:
        count_containers(content, limits)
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


def _small_signal(content: bytes) -> Array | dict[str, Array] | None:
    """One or two axes of numbers, bare or under a key, without making a Python float of each."""
    lists = 1 if content.rfind(b"[") == 0 else content.count(b"[")  # searching is faster than counting
    if not 0 < lists <= 1000:
        return None
    try:
        value = _THREAD.parser.parse(content)
        is_wrapped = type(value) is simdjson.Object
        if is_wrapped:
            if len(value) != 1 or (key := next(iter(value))) not in KEYS:
                return None
            value = value[key]
        array = np.frombuffer(value.as_buffer(of_type="d"))  # flattened; raises unless all are numbers
        if lists > 1:
            if len(value) != lists - 1 or {len(row) * len(value) for row in value} != {len(array)}:
                return None
            array = array.reshape(len(value), -1)
    except (ValueError, TypeError, KeyError, AttributeError, RuntimeError):
        return None
    return {key: array} if is_wrapped else array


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
            parts.append(from_lists(orjson.loads(b"[%s]" % content[at:stop])))
        except (orjson.JSONDecodeError, InputError):
            return None
        if parts[-1].shape[1:] != parts[0].shape[1:] or not parts[-1].size:
            return None
        at = stop + 1
    return np.concatenate(parts)


def _with_array(envelope: Any, array: Array) -> Any:
    """None unless the array is the payload itself, and not a column of a table."""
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
