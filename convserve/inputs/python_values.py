"""What a Python caller passes, to raw samples. Only here is a string a path; in a request it never is."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from convserve.errors import InputError
from convserve.inputs.formats import sniff
from convserve.inputs.payloads import Unpacker
from convserve.inputs.raw import Unpacked
from convserve.inputs.readers import read


def unpack_python(value: Any, unpack: Unpacker) -> Unpacked:
    if isinstance(value, str | os.PathLike):
        return _file(Path(value), unpack)
    if isinstance(value, list | tuple) and any(isinstance(item, str | os.PathLike) for item in value):
        return [unpack_python(item, unpack) for item in value]
    return unpack(_plain(value))


def _file(path: Path, unpack: Unpacker) -> Unpacked:
    """A file that could be a request's body answers as that request would."""
    if path.is_file():
        with path.open("rb") as file:
            if sniff(file.peek(1024)) in ("JSON", "npy"):
                return unpack(file.read())
    raws: list[Unpacked] = []
    for record in read(path, unpack.reading):
        try:
            raws.append(record.read())
        except InputError as error:
            raise error.at(record.id) from None
    return raws[0] if len(raws) == 1 and path.is_file() else raws


def _plain(value: Any) -> Any:
    """Bytes, images, arrays, lists and dicts: the types that a request can hold."""
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if isinstance(value, dict):
        return {str(name): _column(item) for name, item in value.items()}
    if hasattr(value, "columns"):  # a data frame, whose column names must not be lost
        if all(isinstance(name, str) for name in value.columns):
            return {"columns": list(value.columns), "data": value.to_numpy().tolist()}
        return value.to_numpy()
    if isinstance(value, list | tuple):
        return [item if isinstance(item, int | float | np.generic) else _plain(item) for item in value]
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        return np.where(value.mask, np.nan, value.data)
    if hasattr(value, "detach"):  # a torch tensor, which may track gradients or be on a GPU
        return value.detach().cpu().numpy()
    if hasattr(value, "__array__") and not isinstance(value, Image.Image):
        return np.asarray(value)
    return value


def _column(values: Any) -> Any:
    if isinstance(values, np.ndarray) and values.dtype.kind in "mM":  # nanoseconds would become bare integers
        values = values.astype(f"{values.dtype.kind}8[us]")
    return values.tolist() if hasattr(values, "tolist") else values
