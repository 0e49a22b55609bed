"""The formats of public data sets: MNIST's IDX, the UEA archive's .ts, and NumPy's .npz."""

import gzip
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np

from convserve.errors import InputError
from convserve.inputs.raw import Reading, Record, Series
from convserve.inputs.stored_arrays import StoredArray
from convserve.inputs.tables.cells import numbers, text
from convserve.items import Array

Split = Literal["train", "test"]
IDX_IMAGES = re.compile(r"(?i)(.*)images([-.])idx3-ubyte(\.gz)?")
IDX_LABELS = re.compile(r"(?i).*labels[-.]idx1-ubyte(\.gz)?")
DAMAGE = (zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, lzma.LZMAError, EOFError, NotImplementedError)
SPLIT_WORDS = {"train": ("train",), "test": ("t10k", "test")}
LABEL_KEY = re.compile(r"(?i)(.*_)?(y|labels?|targets?|class(es)?)(_.*)?")


def idx_images(folder: Path, split: Split) -> Path | None:
    files = sorted(file for file in folder.iterdir() if IDX_IMAGES.fullmatch(file.name) and file.is_file())
    wanted = [file for file in files if any(word in file.name.lower() for word in SPLIT_WORDS[split])]
    if files and not wanted:
        name = f"{SPLIT_WORDS[split][0]}-images-idx3-ubyte"
        raise InputError(f"There is no {name}. To use another split, give the path of its images file.")
    return wanted[0] if wanted else None


def read_idx(images: Path) -> Iterator[Record]:
    match = IDX_IMAGES.fullmatch(images.name)
    assert match
    name = f"{match[1]}labels{match[2]}idx1-ubyte"
    found = [file for file in images.parent.iterdir() if file.name.lower().removesuffix(".gz") == name.lower()]
    if not found:
        raise InputError(f"{name} is missing beside {images.name}.")
    return labelled_arrays(_idx_array(images), _idx_array(found[0]), images.name)


def _idx_array(path: Path) -> Array:
    try:
        with path.open("rb") as file:
            stream: Any = gzip.open(file) if file.peek(2).startswith(b"\x1f\x8b") else file  # noqa: SIM115
            array = StoredArray.of_idx(stream).whole()
            if stream.read(1):  # also makes gzip compare its checksum
                raise InputError("It holds more than its header says.")
            return array
    except (ValueError, *DAMAGE) as error:
        raise InputError(f"{path.name} is damaged or cut short ({error}).") from None


def labelled_arrays(samples: Array, labels: Array, source: str) -> Iterator[Record]:
    if labels.ndim == 2 and labels.shape[1] > 1 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(axis=1)  # one-hot
    if samples.ndim < 2 or labels.size != len(samples):
        raise InputError(
            f"Samples of shape {list(samples.shape)} do not match labels of shape {list(labels.shape)}. "
            "The first axis must count the samples."
        )
    spelled = labels.ravel().tolist()
    for index, (sample, label) in enumerate(zip(samples, spelled, strict=True)):
        name = label.decode(errors="replace") if isinstance(label, bytes) else label
        yield Record(f"{source}:{index}", text(name), sample)


def npz_members(members: list[str], reading: Reading, split: Split) -> tuple[str, str | None]:
    """Those of the samples and the labels. Of Keras's x_train, y_train, x_test and y_test, one split is read."""
    keys, flags = [name.removesuffix(".npy") for name in members if name.endswith(".npy")], reading.flags
    usable = [key for key in keys if any(word in key.lower() for word in SPLIT_WORDS[split])] or keys
    labels = [flags.label] if flags.label else list(filter(LABEL_KEY.fullmatch, usable))
    samples = list(flags.channels) or [key for key in usable if key not in labels]
    if len(samples) != 1 or len(labels) > 1 or not {*labels, *samples} <= set(keys):
        raise InputError(
            f"The archive holds the arrays {', '.join(keys)}. Name the samples with --channels and the labels "
            "with --label."
        )
    return f"{samples[0]}.npy", f"{labels[0]}.npy" if labels else None


def read_ts(lines: Iterable[str], source: str, label: str | None) -> Iterator[Record]:
    """A case per line: channels apart by ':', values by ',', and the label last."""
    settings: dict[str, list[str]] = {}
    for number, line in enumerate(map(str.strip, lines), 1):
        if not line or line[0] in "#%":
            continue
        if line[0] == "@":
            name, *values = line.split()
            settings[name.lower()] = values
            if name.lower() in ("@timestamps", "@targetlabel") and " ".join(values).lower() == "true":
                raise InputError(f".ts files with '{name} true' are not supported. Save the data as CSV.")
            continue
        has_label, *declared = settings.get("@classlabel") or ["false"]
        channels = line.split(":")
        own_label = channels.pop().strip() if has_label.lower() == "true" else None
        cells = [channel.split(",") for channel in channels]
        raw: Series | InputError
        if own_label is not None and declared and own_label.lower() not in map(str.lower, declared):
            raw, own_label = (
                InputError(f"Line {number} does not end in a label that @classLabel lists."),
                None,
            )
        elif len(set(map(len, cells))) != 1:
            raw = InputError(f"The channels on line {number} differ in length.")
        else:
            raw = Series(numbers(np.array(cells, object), decimal_comma=False))
        yield Record(f"{source}:{number}", label or own_label, raw)
