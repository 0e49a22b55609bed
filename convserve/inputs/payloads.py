"""A request's body, or a value from Python, to raw samples nested as the reply will be."""

import io
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
from PIL import Image

from convserve.errors import InputError, shorten
from convserve.inputs import forms
from convserve.inputs.arrays import RaggedError, from_lists, from_npy, from_tensor, one_sample
from convserve.inputs.fitting import count_samples
from convserve.inputs.formats import IMAGES, REFUSED, sniff
from convserve.inputs.images import check_image
from convserve.inputs.json_arrays import parse_request_json
from convserve.inputs.raw import Reading, Series, Unpacked
from convserve.inputs.tables.cells import is_number
from convserve.inputs.tables.delimited import read_delimited, text_lines
from convserve.inputs.tables.names import key
from convserve.inputs.tables.objects import table_of_object, table_of_rows
from convserve.inputs.tables.records import table_records
from convserve.inputs.tables.table import NoRowsError, Table
from convserve.items import Array
from convserve.store.contract import ImageContract, SignalContract

BATCH_KEYS = ("instances", "inputs", "images")
WRAPPER_KEYS = (*BATCH_KEYS, *forms.FIELDS, "b64")
ENCODING_DEPTH = 3  # a form holding JSON holding base64


class Unpacker:
    """Reads no pixels, and opens no path or URL."""

    def __init__(self, reading: Reading) -> None:
        assert reading.contract
        self.reading, self._limits = reading, reading.limits
        self._contract: ImageContract | SignalContract = reading.contract
        channels, *sides = reading.contract.shape
        is_fixed = not getattr(reading.contract, "variable_length", None)
        self._lone_channel = tuple(sides) if channels == 1 and is_fixed else None  # the commonest shape to come
        features = reading.columns.features if reading.columns else ()
        self._wrappers = [name for name in WRAPPER_KEYS if name not in {key(str(f)) for f in features}]

    def __call__(self, value: Any) -> Unpacked:
        unpacked = self._content(value, 0) if type(value) is bytes else self._value(value, 0)
        if self.reading.windowed or type(unpacked) is list:
            self._limits.check("max_samples", count_samples(unpacked, self._contract), "samples")
        return unpacked

    def _value(self, value: Any, depth: int) -> Unpacked:
        if isinstance(value, bytes):
            return self._content(value, depth)
        if isinstance(value, list):
            return self._list(value, depth)
        if isinstance(value, dict):
            return self._object(value, depth)
        if isinstance(value, np.ndarray):
            return self._array(value)
        if isinstance(value, Image.Image):
            self._limits.check("max_pixels", value.width * value.height, "pixels")
            return value
        if isinstance(value, str):
            content = forms.from_base64(value.encode(errors="replace"))
            if content and (sniff(content) != "text" or content.isascii()):
                return self._content(content, depth + 1)
            raise self._unusable(
                f"the text {shorten(value)}, which is no base64 file (paths and URLs are never opened)"
            )
        raise self._unusable(shorten(value))

    def _content(self, content: bytes, depth: int) -> Unpacked:
        self._limits.check("max_body_bytes", len(content), "bytes")
        kind = sniff(content)
        if kind in IMAGES:
            return check_image(content, self._limits)
        if kind == "npy":
            return self._array(from_npy(content))
        if depth > ENCODING_DEPTH:
            raise InputError("The payload is encoded in too many layers. Send the file itself.")
        if kind == "JSON":
            value = parse_request_json(content, self._limits)
            return self._array(value) if type(value) is np.ndarray else self._value(value, depth)
        if kind in ("multipart", "form"):
            parts = forms.multipart(content, self._limits) if kind == "multipart" else forms.urlencoded(content)
            files = forms.payloads(parts)
            return self._content(files[0], depth + 1) if len(files) == 1 else self._each(files, depth + 1)
        if kind != "text":
            remedy = REFUSED.get(kind, "Send an image, JSON, CSV or .npy, or give the file to convserve predict.")
            raise InputError(f"Got {kind} data, which is not read here. {remedy}")
        if (decoded := forms.from_base64(content)) and sniff(decoded) != "text":
            return self._content(decoded, depth + 1)
        return self._text(content)

    def _text(self, content: bytes) -> Unpacked:
        if not content or content.isspace():
            raise self._unusable("an empty body")
        if len(content) > self._limits.max_values // 2:
            self._limits.check("max_values", sum(map(content.count, b",;|\t\n")), "values")
        with suppress(NoRowsError):
            table = read_delimited(text_lines(io.BytesIO(content)), self.reading)
            if table.head.faults or any(map(is_number, table.head.cells.flat)):
                return self._table(table)
        raise self._unusable(f"the text {shorten(content[:80].decode(errors='replace'))}, with no rows of numbers")

    def _list(self, items: list[Any], depth: int) -> Unpacked:
        if not items:
            raise self._unusable("an empty list")
        first = items[0]
        if isinstance(first, dict):
            if self._wrapper(first) or any(isinstance(value, list) for value in first.values()):
                return self._each(items, depth)
            return self._table(table_of_rows(enumerate(items)), as_batch=True)
        if isinstance(first, bytes | np.ndarray | Image.Image) or (isinstance(first, str) and len(first) > 24):
            return self._each(items, depth)
        try:
            return self._array(from_lists(items))
        except RaggedError:
            contract = self._contract
            takes_any_length = isinstance(contract, SignalContract) and (contract.windows or contract.variable_length)
            is_batch = contract.shape[0] == 1 or (first and isinstance(first[0], list))
            if takes_any_length and is_batch:
                return self._each(items, depth)
            raise

    def _object(self, fields: dict[str, Any], depth: int) -> Unpacked:
        wrapper = self._wrapper(fields)
        if wrapper is None or "columns" in fields:
            # The model has a column with a wrapper's name.
            fields = {
                name: value.tolist() if isinstance(value, np.ndarray) else value for name, value in fields.items()
            }
            if not any(isinstance(value, list | dict) or is_number(value) for value in fields.values()):
                raise self._unusable(f'the object {shorten(fields)}, with nothing under "data" or "instances"')
            return self._table(table_of_object(fields))
        value = fields[wrapper]
        if "shape" in fields and isinstance(value, list | np.ndarray) and fields.get("datatype") != "BYTES":
            return self._array(from_tensor(value, fields["shape"], str(fields.get("datatype"))))
        if isinstance(value, list) and len(value) == 1 and isinstance(value[0], dict) and "shape" in value[0]:
            return self._object(value[0], depth)  # the one input tensor of a V2 request
        unpacked = self._value(value, depth)
        return [unpacked] if key(wrapper) in BATCH_KEYS and not isinstance(unpacked, list) else unpacked

    def _wrapper(self, fields: dict[str, Any]) -> str | None:
        """The key that holds the payload. One that holds a plain number is a column."""
        found = [
            name
            for name, value in islice(fields.items(), 50)
            if key(name) in self._wrappers and not isinstance(value, int | float)
        ]
        found = [name for name in found if key(name) not in ("file", "image")] or found  # those may be names
        if len(found) > 1:
            raise InputError(f"The JSON has both {shorten(found[0])} and {shorten(found[1])}. Send one.")
        return found[0] if found else None

    def _array(self, array: Array) -> Unpacked:
        if array.shape == self._lone_channel and array.dtype.kind == "f":
            return array[None]
        if (sample := one_sample(array, self._contract)) is not None:
            return sample
        self._limits.check("max_samples", len(array), "samples")
        return list(array[:, None] if array.shape[1:] == self._lone_channel else array)

    def _table(self, table: Table, as_batch: bool = False) -> Unpacked:
        raws: list[Unpacked] = []
        for record in table_records(table, self.reading, ""):
            raws.append(record.read())
            self._limits.check("max_samples", len(raws), "samples")
        rows_are_samples = isinstance(raws[0], Series) and raws[0].is_row
        return raws if len(raws) > 1 or (as_batch and rows_are_samples) else raws[0]

    def _each(self, items: list[Any], depth: int) -> Unpacked:
        self._limits.check("max_samples", len(items), "samples")
        unpacked, samples = [], 0
        for index, item in enumerate(items):
            try:
                unpacked.append(self._value(item, depth))
            except InputError as error:
                raise error.at(f"Sample {index}") from None
            samples += count_samples(unpacked[-1], self._contract)
            self._limits.check("max_samples", samples, "samples")
        return unpacked

    def _unusable(self, what: str) -> InputError:
        files = "PNG, JPEG, BMP, GIF, WebP, TIFF" if isinstance(self._contract, ImageContract) else "CSV"
        return InputError(f"Got {what}. The model takes {self._contract.describe()}. Send {files}, JSON or .npy.")
