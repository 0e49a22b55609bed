"""The one reading of JSON, for requests and files alike: which values are samples, batches, tables or files."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import IO, Any

import numpy as np
from PIL import Image

from convserve.errors import InputError, shorten
from convserve.items import Batch, Item
from convserve.reading import forms
from convserve.reading.arrays import from_lists, from_tensor, read_array
from convserve.reading.json_text import json_lines, parse_request_json
from convserve.reading.options import ReadOptions, unusable
from convserve.reading.tables.cells import is_number
from convserve.reading.tables.names import key
from convserve.reading.tables.objects import table_of_edge_impulse, table_of_object, table_of_rows
from convserve.reading.tables.table import Table, up_to_damage

BATCH_KEYS = ("instances", "inputs", "images")
WRAPPER_KEYS = (*BATCH_KEYS, *forms.FIELDS, "b64")
EDGE_IMPULSE_KEYS = {"interval_ms", "sensors", "values"}
JUDGED_ITEMS = 100


def read_json(content: bytes, item: Item, options: ReadOptions) -> Iterable[Item]:
    value = parse_request_json(content, options.limits)
    return read_array(value, item, options) if type(value) is np.ndarray else read_value(value, item, options)


def read_json_lines(stream: IO[bytes], item: Item, options: ReadOptions) -> Iterator[Item]:
    with up_to_damage(json_lines(stream, options.limits)) as rows:
        yield replace(item, value=table_of_rows(rows, "line"))


def read_value(value: Any, item: Item, options: ReadOptions) -> Iterable[Item]:
    """Text in a value is never opened as a path or a URL."""
    if isinstance(value, np.ndarray):
        return read_array(value, item, options)
    if isinstance(value, dict):
        return _object(value, item, options)
    if isinstance(value, list):
        return _list(value, item, options)
    if isinstance(value, str):
        value = _decoded(value, options)
    elif isinstance(value, Image.Image):
        options.limits.check("max_pixels", value.width * value.height, "pixels")
    elif type(value) is not bytes:
        raise unusable(shorten(value), options)
    item.value = value
    return [item]


def _decoded(text: str, options: ReadOptions) -> bytes:
    content = forms.from_base64(text.encode(errors="replace"))
    # Any path or word of letters decodes to something, but to less than the smallest image.
    if content and (content.isascii() or len(content) > 24):
        return content
    raise unusable(f"the text {shorten(text)}, which is no base64 file (paths and URLs are never opened)", options)


def _list(values: list[Any], item: Item, options: ReadOptions) -> Iterable[Item]:
    if not values:
        raise unusable("an empty list", options)
    first = next((value for value in values[:JUDGED_ITEMS] if isinstance(value, dict) and value), values[0])
    needs_label = options.labelled and item.label is None
    if isinstance(first, dict) and not needs_label:
        is_only_a_wrapper = _wrapper(first, options) and (len(first) == 1 or "shape" in first or "columns" in first)
        if is_only_a_wrapper:
            return _each(values, item, options)
    if isinstance(first, dict) or needs_label:
        table = table_of_rows(enumerate(values))
        table.always_listed = {"samples"}
        return [replace(item, value=table)]
    if isinstance(first, bytes | np.ndarray | Image.Image) or (isinstance(first, str) and len(first) > 24):
        return _each(values, item, options)
    try:
        array = from_lists(values)
    except InputError:
        # Samples may differ in length, and a bad one must not cost the others.
        if any(_is_sample(value, options) for value in values[:JUDGED_ITEMS]):
            return _each(values, item, options)
        raise
    return read_array(array, item, options)


def _is_sample(value: Any, options: ReadOptions) -> bool:
    try:
        return bool(options.contract and isinstance(value, list) and read_array(from_lists(value), Item(""), options))
    except InputError:
        return False


def _each(values: list[Any], item: Item, options: ReadOptions) -> Iterator[Item]:
    options.limits.check("max_samples", len(values), "samples")
    for index, value in enumerate(values):
        name = item.id and f"{item.id}:{index}"
        part = Item(name, None, None, item.label, item.group, None, item.kept, (*item.place, index))
        try:
            yield from read_value(value, part, options)
        except InputError as error:
            yield replace(part, value=None, error=error)


def _object(fields: dict[str, Any], item: Item, options: ReadOptions) -> Iterable[Item]:
    payload = fields.get("payload", fields)
    if isinstance(payload, dict) and payload.keys() >= EDGE_IMPULSE_KEYS:
        return [replace(item, value=table_of_edge_impulse(payload))]
    if options.labelled and item.label is None and _is_labelled_recording(fields):
        return _list([_without_arrays(fields)], item, options)
    wrapper = _wrapper(fields, options)
    if wrapper is None or "columns" in fields:
        fields = _without_arrays(fields)
        if not any(isinstance(value, list | dict) or is_number(value) for value in fields.values()):
            raise unusable(f'the object {shorten(fields)}, with nothing under "data" or "instances"', options)
        return [replace(item, value=table_of_object(fields))]
    value = fields[wrapper]
    if "shape" in fields and isinstance(value, list | np.ndarray) and fields.get("datatype") != "BYTES":
        return read_array(from_tensor(value, fields["shape"], str(fields.get("datatype"))), item, options)
    is_v2_request = isinstance(value, list) and len(value) == 1 and isinstance(value[0], dict) and "shape" in value[0]
    if is_v2_request:
        return _object(value[0], item, options)
    parts = read_value(value, item, options)
    return _as_batch(parts, item.place) if key(wrapper) in BATCH_KEYS else parts


def _as_batch(parts: Iterable[Item], place: tuple[int, ...]) -> Iterator[Item]:
    """Under a key such as "instances", even one sample is answered with a list."""
    for part in parts:
        if part.place == place and type(part.value) is Table:
            part.value.always_listed = {"samples", "steps", "channels"}
        elif part.place == place and type(part.value) is not Batch:
            part.place = (*place, 0)
        yield part


def _wrapper(fields: dict[str, Any], options: ReadOptions) -> str | None:
    """Find the key that holds the payload. One that holds a plain number, or that the model names, is a column."""
    found = [
        name
        for name, value in islice(fields.items(), 50)
        if key(name) in WRAPPER_KEYS and not isinstance(value, int | float)
    ]
    # TensorFlow Serving and Vertex AI put a file under any name, as {"b64": ...}.
    found = found or [name for name, value in islice(fields.items(), 50) if isinstance(value, dict) and "b64" in value]
    if found and options.columns:
        features = {key(str(feature)) for feature in options.columns.features}
        found = [name for name in found if key(name) not in features]
    if len(found) > 1:
        found = [name for name in found if key(name) not in ("file", "image")] or found  # Those may hold names.
    if len(found) > 1:
        raise InputError(f"The JSON has both {shorten(found[0])} and {shorten(found[1])}. Send one.")
    return found[0] if found else None


def _without_arrays(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value.tolist() if isinstance(value, np.ndarray) else value for name, value in fields.items()}


def _is_labelled_recording(fields: dict[str, Any]) -> bool:
    lists = [value for value in fields.values() if isinstance(value, list | np.ndarray) and len(value)]
    has_signal = any(not isinstance(values[0], dict) for values in lists)
    return has_signal and any(isinstance(value, str | int) for value in fields.values())
