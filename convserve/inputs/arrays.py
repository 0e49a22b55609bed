"""Nested lists and .npy files to arrays, and which axis of an array is which."""

import io
import math
from itertools import chain
from typing import IO, Any

import numpy as np

from convserve.errors import InputError, shorten
from convserve.items import Array
from convserve.store.contract import ImageContract, SignalContract

JSON_NUMBERS = {int, float}


class RaggedError(InputError):
    """Lists that should be equally long are not."""


def from_lists(nested: list[Any]) -> Array:
    """A null becomes NaN, to be refused later with its position."""
    shape, flat = [len(nested)], nested
    while (kinds := set(map(type, flat))) == {list}:
        width = len(flat[0])
        if len(set(map(len, flat))) > 1:
            index = next(i for i, row in enumerate(flat) if len(row) != width)
            raise RaggedError(
                f"The list at {_position(index, shape)} has {len(flat[index])} items, but the first has "
                f"{width}. Send lists of equal length."
            )
        shape.append(width)
        flat = list(chain.from_iterable(flat))
    if not kinds <= JSON_NUMBERS:
        for index, value in enumerate(flat):
            if isinstance(value, bool) or not (value is None or isinstance(value, int | float | np.number)):
                raise InputError(f"The item at {_position(index, shape)} is {shorten(value)}, not a number.")
    try:
        return np.fromiter(flat, np.float64, len(flat)).reshape(shape)
    except (OverflowError, ValueError) as error:
        raise InputError(f"The numbers do not make an array: {error}.") from None


def from_tensor(data: list[Any] | Array, shape: Any, datatype: str) -> Array:
    """An Open Inference Protocol tensor, whose data may be flat."""
    array = from_lists(data) if isinstance(data, list) else data
    try:
        if not isinstance(shape, list):
            raise TypeError
        array = array.reshape(shape)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{array.size:,} numbers do not fill the shape {shorten(shape)}.") from None
    if datatype in ("UINT8", "UINT16") and array.dtype.kind == "f":  # pixels of these types scale by bit depth
        if not ((array >= 0) & (array <= np.iinfo(datatype.lower()).max) & (array == np.rint(array))).all():
            raise InputError(f"The data does not fit its datatype, {datatype}.")
        return array.astype(datatype.lower())
    return array


def from_npy(content: bytes) -> Array:
    """The array shares the content's memory, so a header cannot claim more than was sent."""
    stream = io.BytesIO(content)
    shape, is_fortran, dtype = npy_header(stream)
    try:
        flat = np.frombuffer(content, dtype, math.prod(shape), stream.tell())
        return flat.reshape(shape, order="F" if is_fortran else "C")
    except (ValueError, OverflowError) as error:
        raise InputError(f"Cannot read the .npy data: {error}.") from None


def npy_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    try:
        major, _ = np.lib.format.read_magic(stream)
        read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        shape, is_fortran, dtype = read(stream)
        if dtype.hasobject:
            raise ValueError("it holds pickled Python objects; save an array of numbers")
        if min(shape, default=0) < 0 or dtype.itemsize == 0 or dtype.subdtype:
            raise ValueError("its header is damaged")
        np.broadcast_to(np.zeros((), np.uint8), shape)  # raises for a shape that no array can have
    except Exception as error:  # the header is a Python literal, whose parser raises many types
        raise InputError(f"Cannot read the .npy data: {str(error)[:200]}.") from None
    return shape, is_fortran, dtype


def one_sample(array: Array, contract: ImageContract | SignalContract) -> Array | None:
    """The array with its channels first, or None if it is a batch. Raises if it is neither."""
    check_numeric(array)
    if array.shape == contract.shape:
        return array
    if array.ndim == 3 and contract.kind == "image" and (1, *array.shape[1:]) == contract.shape:
        return None  # [3,H,W] for a grey model is three images, since it declares one channel
    arranged = arrange(array, contract)
    # For a colour model, [4,H,W] could be RGBA or four grey images.
    is_unclear = contract.kind == "image" and array.ndim == 3 and array.shape[1:] == contract.shape[1:]
    if arranged is None and (is_unclear or array.ndim < 2 or arrange(array[0], contract) is None):
        raise wrong_shape(array.shape, contract)
    return arranged


def check_numeric(array: Array) -> None:
    if array.dtype.kind not in "fiub":
        raise InputError(f"The array holds {array.dtype.name} values. Send real numbers.")
    if array.size == 0:
        raise InputError("The array is empty. Send at least one sample.")


def arrange(array: Array, contract: ImageContract | SignalContract) -> Array | None:
    """One sample with its channels first, or None. Axes are added or transposed, never guessed."""
    channels = contract.shape[0]
    if contract.kind == "signal":
        readings = [array[None]] if array.ndim == 1 else [array, array.T] if array.ndim == 2 else []
        for reading in readings:
            if len(reading) == channels and contract.takes_length(reading.shape[1]):
                return reading
        return None
    size = contract.shape[1:]
    if array.shape == size or (channels == 1 and array.shape == (math.prod(size),)):
        return array.reshape(1, *size)
    if array.shape[1:] == size and len(array) in (1, 3):
        return array
    if array.shape[:-1] == size and array.shape[-1] <= 4:
        return array.transpose(2, 0, 1)
    return None


def wrong_shape(shape: tuple[int, ...], contract: ImageContract | SignalContract) -> InputError:
    channels, *size = contract.shape
    if channels > 1 and shape[-1:] == (math.prod(contract.shape),):
        hint = "A flat list does not say which number belongs to which channel: nest it, a list per channel."
    elif isinstance(contract, SignalContract):
        hint = "Send [channels, steps] or [steps, channels], with a leading axis for a batch."
    elif size[0] != size[1] and size[::-1] in (list(shape[i : i + 2]) for i in range(len(shape))):
        hint = "Height and width seem to be swapped: send rows from top to bottom."
    else:
        hint = "Arrays are never resized: resize it yourself, or send an image file."
    return InputError(f"Got shape {list(shape)}, but the model takes {contract.describe()}. {hint}")


def _position(index: int, shape: list[int]) -> list[int]:
    return [int(axis) for axis in np.unravel_index(index, shape)]
