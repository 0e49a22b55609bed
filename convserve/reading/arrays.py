"""Arrays as items: which axis counts the samples, which the channels, and what nested lists make."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from convserve.errors import InputError, shorten
from convserve.items import Array, Batch, Item, Signal
from convserve.reading.options import ReadOptions
from convserve.reading.tables.table import BLOCK_CELLS, Block, Table
from convserve.store.contract import ImageContract, SignalContract, VariableLength

JSON_NUMBERS = {int, float}


def read_array(array: Any, item: Item, options: ReadOptions) -> Iterable[Item]:
    """Read an array in memory, or a `StoredArray`, as a table, a batch or one sample."""
    if type(array) is np.ndarray and array.shape in options.plain_shapes and array.dtype.kind == "f":
        item.value = array[None] if options.plain_shapes[array.shape] else array
        return [item]
    contract, flags = options.contract, options.flags
    if options.is_request and contract and array.shape == (1, *contract.shape) and array.dtype.kind == "f":
        # As a plain array, a batch of one is prepared together with other requests' samples.
        return [Item(item.id, np.asarray(array)[0], place=(*item.place, 0))]
    needs_label = options.labelled and item.label is None
    names_columns = (flags.label and item.label is None) or flags.time or flags.id or flags.channels or options.keep
    if array.ndim == 2 and array.size and (names_columns or needs_label):
        blocks = (Block(rows, range(start, start + len(rows))) for start, rows in slices(array))
        return [replace(item, value=Table(None, next(blocks), blocks, row_word="row"))]
    if needs_label:
        raise InputError(
            "The array has no labels. Give them as --label LABELS.npy, save both in an .npz, or put the "
            "samples in a folder per class."
        )
    if item.label is not None and flags.rows == "samples" and array.ndim > 1:
        return each_row(array, item, [item.label] * len(array), options)
    if contract is None:
        item.value = np.asarray(array)
    elif flags.rate and contract.kind == "signal":
        if _is_batch(array.shape, array.dtype, _of_any_length(contract)):
            return each_row(array, item, [item.label] * len(array), options)
        item.value = _at_rate(np.asarray(array), contract, flags.rate)
    elif _is_batch(array.shape, array.dtype, contract):
        options.limits.check("max_samples", len(array), "samples")
        return (
            Item(
                item.id,
                Batch(rows, _numbers(start, rows), start),
                None,
                item.label,
                item.group,
                None,
                item.kept,
                item.place,
            )
            for start, rows in slices(array)
        )
    else:
        item.value = channels_first(np.asarray(array), contract)
    return [item]


def _of_any_length(contract: SignalContract) -> SignalContract:
    """At another rate the length differs too, so only the channels tell the axes apart."""
    return contract.model_copy(update={"variable_length": VariableLength(fit="pad", shortest=2, longest=2**62)})


def _at_rate(array: Array, contract: SignalContract, rate: float) -> Signal:
    return Signal(channels_first(array, _of_any_length(contract)), rate=rate)


def each_row(array: Any, item: Item, labels: Sequence[str | None], options: ReadOptions) -> Iterator[Item]:
    contract, rate = options.contract, options.flags.rate
    for start, rows in slices(array):
        for index, row in enumerate(rows, start):
            value = _at_rate(row, contract, rate) if rate and isinstance(contract, SignalContract) else row
            yield Item(item.id and f"{item.id}:{index}", value, None, labels[index], place=(*item.place, index))


def slices(array: Any) -> Iterator[tuple[int, Array]]:
    """Cut the first axis into pieces of bounded size, each with its first index."""
    start, step = 0, max(1, BLOCK_CELLS // max(1, math.prod(array.shape[1:])))
    while start < len(array):
        rows = array[start : start + step]
        yield start, rows
        start += len(rows)


def channels_first(array: Array, contract: ImageContract | SignalContract) -> Array:
    """Return one sample with its channels first. Axes are added or transposed, never guessed."""
    _check_numeric(array.shape, array.dtype)
    arranged = _arranged(array, contract)
    if arranged is None:
        raise wrong_shape(array.shape, contract)
    return arranged


def _numbers(start: int, rows: Array) -> list[str]:
    return list(map(str, range(start, start + len(rows))))


def _is_batch(shape: tuple[int, ...], dtype: np.dtype[Any], contract: ImageContract | SignalContract) -> bool:
    _check_numeric(shape, dtype)
    if shape == contract.shape:
        return False
    if contract.kind == "image" and len(shape) == 3 and shape[1:] == contract.shape[1:]:
        # [3,H,W] is three images to a grey model. To a colour model, [4,H,W] could be RGBA, so it is no batch.
        return contract.shape[0] == 1
    outline = np.broadcast_to(np.uint8(0), shape)
    return len(shape) > 1 and _arranged(outline, contract) is None and _arranged(outline[0], contract) is not None


def _check_numeric(shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    if dtype.kind not in "fiub":
        raise InputError(f"The array holds {dtype.name} values. Send real numbers.")
    if 0 in shape:
        raise InputError("The array is empty. Send at least one sample.")


def _arranged(array: Array, contract: ImageContract | SignalContract) -> Array | None:
    channels = contract.shape[0]
    if contract.kind == "signal":
        readings = [array[None]] if array.ndim == 1 else [array, array.T] if array.ndim == 2 else []
        for reading in readings:
            if len(reading) == channels and reading.shape[1] in contract.lengths:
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
        hint = _signal_hint(shape, contract)
    elif size[0] != size[1] and size[::-1] in (list(shape[i : i + 2]) for i in range(len(shape))):
        hint = "Height and width seem to be swapped: send rows from top to bottom."
    else:
        hint = "Arrays are never resized: resize it yourself, or send an image file."
    return InputError(f"Got shape {list(shape)}, but the model takes {contract.describe()}. {hint}")


def _signal_hint(shape: tuple[int, ...], contract: SignalContract) -> str:
    """Where the channels are right, the length is at fault and the layout is not."""
    channels, lengths = contract.shape[0], contract.lengths
    one_sample = shape[-2:] if len(shape) > 1 else (1, *shape)
    if len(shape) in (1, 2, 3) and channels in one_sample:
        steps = one_sample[1 - one_sample.index(channels)]
        if steps < lengths.start:
            return f"With {steps} steps, it is too short."
        if steps >= lengths.stop:
            return f"With {steps} steps, it is too long. Cut it, or train with --window for long logs."
    if len(shape) == 2 and any(size in lengths for size in shape) and channels > 1:
        return "The number of channels differs. Send [channels, steps] or [steps, channels]."
    return "Send [channels, steps] or [steps, channels], with a leading axis for a batch."


def from_lists(nested: list[Any]) -> Array:
    """A null becomes NaN, to be refused later with its position."""
    shape, flat = [len(nested)], nested
    while (kinds := set(map(type, flat))) == {list}:
        width = len(flat[0])
        if len(set(map(len, flat))) > 1:
            index = next(i for i, row in enumerate(flat) if len(row) != width)
            raise InputError(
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
    """Read an Open Inference Protocol tensor, whose data may be flat."""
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


def _position(index: int, shape: list[int]) -> list[int]:
    return [int(axis) for axis in np.unravel_index(index, shape)]
