"""What a Python caller passes, as items. Only here is a string a path; in a request it never is."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from convserve.items import Item
from convserve.reading.formats import read_item
from convserve.reading.options import ReadOptions
from convserve.reading.sources import read


def read_python(value: Any, options: ReadOptions) -> Iterator[Item]:
    if isinstance(value, str | os.PathLike):
        yield from read(os.fspath(value), options)
    elif isinstance(value, list | tuple) and any(isinstance(part, str | os.PathLike) for part in value):
        for index, part in enumerate(value):
            for item in read_python(part, options):
                item.place = (index, *item.place)
                yield item
    else:
        yield from read_item(Item("", _plain(value)), options)


def _plain(value: Any) -> Any:
    """Convert to the types that a request can hold: bytes, images, arrays, lists and dicts."""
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
