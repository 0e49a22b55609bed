"""One open file to records, by what it holds. Nothing here decodes pixels or knows about training."""

import io
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np

from convserve.errors import InputError, damaged
from convserve.inputs import datasets
from convserve.inputs.arrays import from_lists, from_npy, one_sample
from convserve.inputs.datasets import Split
from convserve.inputs.formats import IMAGES, ONE_LIST, REFUSED, sniff
from convserve.inputs.images import image_file
from convserve.inputs.json_text import json_lines, parse_json
from convserve.inputs.payloads import Unpacker
from convserve.inputs.raw import Reading, Record, Stack, Unpacked
from convserve.inputs.stored_arrays import StoredArray
from convserve.inputs.tables.binary import read_parquet, read_xlsx
from convserve.inputs.tables.delimited import read_delimited, text_lines
from convserve.inputs.tables.objects import table_of_object, table_of_rows
from convserve.inputs.tables.records import table_records
from convserve.inputs.tables.table import Block, Table
from convserve.items import Array

JSON_LINES = re.compile(r"\.(jsonl|ndjson)(\.gz|\.bz2|\.xz)?$", re.I)
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff")
T = TypeVar("T")


def read_file(
    stream: io.BufferedReader, reading: Reading, source: str, label: str | None = None, split: Split = "test"
) -> Iterator[Record]:
    start = stream.peek(1024)
    kind = sniff(start)
    if kind in IMAGES or kind in REFUSED:
        yield Record(source, label, image_file(stream.read() if kind in IMAGES else start, reading.limits))
    elif kind == "Parquet":
        yield from table_records(read_parquet(stream), reading, source, label)
    elif kind == "zip":
        yield from _zipped(stream, reading, source, label, split)
    elif kind == "npy":
        yield from stored_array_records(StoredArray.of_npy(stream), reading, source, label)
    elif kind in ("JSON", "text") and JSON_LINES.search(source) and not ONE_LIST.match(start):
        with _up_to_damage(json_lines(stream, reading.limits)) as rows:
            yield from table_records(table_of_rows(rows, "line"), reading, source, label)
    elif kind == "JSON":
        yield from _json(parse_json(stream.read(), reading.limits), reading, source, label)
    else:
        with _up_to_damage(text_lines(stream)) as lines:
            yield from _text(lines, reading, source, label)


@contextmanager
def _up_to_damage(lines: Iterator[T]) -> Iterator[Iterator[T]]:
    """Where a compressed file breaks off, the lines end. The error comes after those before it have been used."""
    damage: list[Exception] = []

    def whole_lines() -> Iterator[T]:
        try:
            yield from lines
        except datasets.DAMAGE as error:
            damage.append(error)

    try:
        yield whole_lines()
    except InputError:
        if not damage:
            raise
    if damage:
        raise damage[0]


def zip_kind(archive: zipfile.ZipFile) -> str:
    members = archive.namelist()
    if "xl/workbook.xml" in members:
        return "xlsx"
    return "npz" if any(name.endswith(".npy") for name in members) else "zip"


def open_zipped(archive: zipfile.ZipFile, member: str | zipfile.ZipInfo) -> IO[bytes]:
    try:
        return archive.open(member)
    except RuntimeError:  # and its subclass NotImplementedError
        raise InputError("The file is encrypted, or compressed in an unusual way. Unpack the archive first.") from None


def stored_array_records(stored: StoredArray, reading: Reading, source: str, label: str | None) -> Iterator[Record]:
    """A scoring job reads a table or a batch a slice at a time. Anything else is read whole."""
    if reading.scoring and reading.contract and stored.can_slice:
        if len(stored.shape) == 2 and _names_columns(reading):
            blocks = (Block(part, range(start, start + len(part))) for start, part in stored.slices())
            return table_records(Table(None, next(blocks), blocks, row_word="row"), reading, source)
        if one_sample(np.broadcast_to(np.zeros((), stored.dtype), stored.shape), reading.contract) is None:
            return (
                Record(source, None, Stack(list(map(str, range(start, start + len(part)))), part))
                for start, part in stored.slices()
            )
    return _arrays(stored.whole(), None, reading, source, label)


def _zipped(
    stream: io.BufferedReader, reading: Reading, source: str, label: str | None, split: Split
) -> Iterator[Record]:
    try:
        with zipfile.ZipFile(stream) as archive:
            if (kind := zip_kind(archive)) == "zip":
                raise InputError("This is a zip archive, not xlsx or .npz. Unpack it, or give it to convserve score.")
            if kind == "xlsx":
                yield from table_records(read_xlsx(stream, reading), reading, source, label)
                return
            samples, labels = datasets.npz_members(archive.namelist(), reading, split)
            inner = replace(reading, flags=replace(reading.flags, channels=()))  # they named an array, not columns
            with open_zipped(archive, samples) as member:
                stored = StoredArray.of_npy(member)
                if labels and not reading.scoring:
                    yield from _arrays(stored.whole(), from_npy(archive.read(labels)), inner, source, label)
                else:
                    inner.flags = replace(inner.flags, label=None) if labels else inner.flags
                    yield from stored_array_records(stored, inner, source, label)
                reading.columns = inner.columns
    except datasets.DAMAGE as error:
        raise damaged(error) from None


def _names_columns(reading: Reading) -> bool:
    flags = reading.flags
    return bool(flags.label or flags.time or flags.ids or flags.channels or flags.keep)


def _text(lines: Iterator[str], reading: Reading, source: str, label: str | None) -> Iterator[Record]:
    head = list(islice(lines, 200))
    if any(line.strip().lower() == "@data" for line in head):
        if any(line.lower().startswith("@attribute") for line in head):
            raise InputError("This is an ARFF file. Use the .ts or .tsv form of the data set.")
        return datasets.read_ts(chain(head, lines), source, label)
    return table_records(read_delimited(chain(head, lines), reading), reading, source, label)


def _arrays(array: Array, labels: Array | None, reading: Reading, source: str, label: str | None) -> Iterator[Record]:
    flag = reading.flags.label
    if labels is None and flag and flag.lower().endswith(".npy"):
        labels = from_npy(Path(flag).read_bytes())
    if labels is not None and label is None:
        return datasets.labelled_arrays(array, labels, source)
    if label is not None and reading.flags.rows == "samples" and array.ndim > 1:
        return _leaves(list(array), source, label)
    if array.ndim == 2 and array.size and (_names_columns(reading) or (reading.labelled and label is None)):
        return table_records(Table(None, Block(array, range(len(array))), row_word="row"), reading, source, label)
    if reading.labelled and label is None:
        raise InputError(
            "The array has no labels. Give them as --label LABELS.npy, save both in an .npz, or put the "
            "samples in a folder per class."
        )
    return _leaves(Unpacker(replace(reading, labelled=False))(array) if reading.contract else array, source, label)


def _json(value: Any, reading: Reading, source: str, label: str | None) -> Iterator[Record]:
    if reading.scoring and isinstance(value, list) and value:
        return _json_items(value, reading, source)
    needs_label = reading.labelled and label is None
    if needs_label and _is_one_recording(value):
        value = [value]
    if isinstance(value, dict) and "columns" not in value and (needs_label or not reading.contract):
        value = value.get("data", value.get("instances", value))
    if isinstance(value, list) and value and (needs_label or (isinstance(value[0], dict) and not reading.contract)):
        return table_records(table_of_rows(enumerate(value)), reading, source, label)
    if isinstance(value, dict) and (needs_label or not reading.contract):
        return table_records(table_of_object(value), reading, source, label)
    if reading.contract:
        return _leaves(Unpacker(replace(reading, labelled=False))(value), source, label)
    if not isinstance(value, list):
        raise InputError("The JSON holds neither a list nor an object.")
    return _leaves(from_lists(value), source, label)


def _json_items(items: list[Any], reading: Reading, source: str) -> Iterator[Record]:
    """As the lines of JSON Lines: objects keep their ids, and a bad item fails alone."""
    first = next((item for item in items[:100] if isinstance(item, dict)), None)
    if first and not any(isinstance(first.get(name), str | dict) for name in ("data", "body", "image", "b64")):
        return table_records(table_of_rows(enumerate(items)), reading, source)
    unpack = Unpacker(reading)
    try:
        return _leaves(unpack(items), source, None)
    except InputError:
        records: list[Record] = []
        for index, item in enumerate(items if any(isinstance(item, list | dict | str) for item in items[:100]) else ()):
            try:
                records += _leaves(unpack(item), f"{source}:{index}", None)
            except InputError as error:
                records.append(Record(f"{source}:{index}", None, error))
        if all(isinstance(record.content, InputError) for record in records):
            raise
        return iter(records)


def _is_one_recording(value: Any) -> bool:
    """A label beside lists of numbers."""
    items = list(value.values()) if isinstance(value, dict) else []
    has_signal = any(isinstance(item, list) and item and not isinstance(item[0], dict) for item in items)
    return has_signal and any(isinstance(item, str | int) for item in items)


def _leaves(unpacked: Unpacked, source: str, label: str | None) -> Iterator[Record]:
    if isinstance(unpacked, list):
        for index, item in enumerate(unpacked):
            yield from _leaves(item, f"{source}:{index}", label)
    else:
        yield Record(source, label, unpacked)
