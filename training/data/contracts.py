"""Working out the input contract from the training data."""

import math
from collections import Counter
from contextlib import suppress
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

from convserve.errors import InputError
from convserve.items import Array, Item, Signal
from convserve.preprocessing.pixels import unit_pixels, upright_and_opaque
from convserve.reading.images import ImageFile, decode
from convserve.reading.options import ReadOptions
from convserve.reading.sources import opened
from convserve.reading.tables.clock import time_step
from convserve.store.contract import PREPROCESSING, Columns, ImageContract, SignalContract, VariableLength, Windows

from ..options import SIGNAL_PRESETS, Options

JUDGED_IMAGES = 200
JUDGED_PIXELS = 100_000_000
DEFAULT_SIDE_CAP = 64
Value = ImageFile | Image.Image | Array | Signal


class Inferred(NamedTuple):
    """It holds the contract for a network from scratch, and the facts that another contract would need."""

    contract: ImageContract | SignalContract
    own_sides: tuple[float, float] | None = None  # the median height and width of images
    are_files: bool = False  # An image file can be brought to any size, and an array of pixels cannot.
    lengths: tuple[int, ...] = ()  # the shortest and the longest signal's


def infer_contract(items: list[Item], reading: ReadOptions, options: Options) -> Inferred:
    # A seeded shuffle spreads the values that are looked at over the classes, whatever their sizes.
    spread = (items[index] for index in np.random.default_rng(0).permutation(len(items)))
    judged: list[Value] = []
    pixels = 0
    for value in (item.value for item in opened(spread, reading) if not item.error):
        judged.append(value)
        pixels += value.pixels if isinstance(value, ImageFile) else 0
        if len(judged) == JUDGED_IMAGES or (pixels > JUDGED_PIXELS and len(judged) >= 8):
            break
    if not judged:
        first = next(opened(items, reading))
        raise InputError(f"No sample can be read. {first.id}: {first.error}")
    signals = [item.value for item in items if isinstance(item.value, Signal | np.ndarray)]
    columns = next((signal.columns for signal in signals if isinstance(signal, Signal) and signal.columns), None)
    if 2 * sum(_is_image(value, options) for value in judged) > len(judged):
        _refuse_options(options, "images", "window", "stride", "length", "fill")
        return _image_contract(judged, columns, options)
    _refuse_options(options, "signals", "size", "handwriting")
    return _signal_contract(signals, columns, options)


def _refuse_options(options: Options, kind: str, *names: str) -> None:
    for name in names:
        if getattr(options, name):
            raise InputError(f"--{name} does not apply to {kind}, which is what the data holds.")


def _is_image(value: Value, options: Options) -> bool:
    if isinstance(value, Signal):
        return value.is_row and options.sides is not None and math.prod(options.sides) == value.values.size
    if not isinstance(value, np.ndarray):
        return True
    if value.ndim == 1:
        return options.sides is not None and math.prod(options.sides) == value.size
    if options.arch in SIGNAL_PRESETS or options.window or options.length:
        return False
    if value.ndim > 2 or options.arch not in (None, "textbook", "linear") or options.size or options.handwriting:
        return True
    if min(value.shape) >= 8 and value.dtype == np.uint8:
        return True
    if min(value.shape) >= 16 and max(value.shape) <= 2 * min(value.shape):
        raise InputError(
            f"Arrays of shape {list(value.shape)} could be images or signals. Say which with --arch cnn2d or "
            "--arch cnn1d."
        )
    return False


def _image_contract(judged: list[Value], columns: Columns | None, options: Options) -> Inferred:
    if options.fit in ("resample", "loudest"):
        raise InputError(f"--fit {options.fit} is for signals. Images take pad, crop or stretch.")
    sizes, colour, borders = [], False, []
    for value in judged:
        with suppress(InputError):
            pixels, opaque = _pixels(value, options)
            sizes.append(pixels.shape[:2])
            colour |= pixels.shape[2] >= 3
            if opaque:
                borders.append(float(np.median(unit_pixels(np.concatenate([pixels[0], pixels[-1], pixels[:, 0]])))))
    if not sizes:
        _pixels(judged[0], options)
        raise InputError("No sample is an image.")
    height, width = map(float, np.median(sizes, axis=0))
    own_sides = height, width
    if are_files := isinstance(judged[0], ImageFile):
        scale = min(1, DEFAULT_SIDE_CAP / max(height, width))
        height, width = (28, 28) if options.handwriting else (height * scale, width * scale)
        if len(set(sizes)) > 1 and not options.handwriting and 2 * min(height, width) > max(height, width):
            height = width = max(height, width)  # stays the same as photos are added
    background: Literal["black", "white"] = "black" if borders and np.median(borders) < 0.5 else "white"
    contract = ImageContract(
        preprocessing=PREPROCESSING,
        shape=(
            3 if colour and not options.handwriting else 1,
            *(options.sides or (max(1, round(height)), max(1, round(width)))),
        ),
        fit=options.fit or "pad",
        background="white" if options.handwriting else background,
        handwriting=options.handwriting,
        columns=columns,
    )
    return Inferred(contract, own_sides, are_files)


def _pixels(value: Value, options: Options) -> tuple[Array, bool]:
    """[height, width, channels], and whether the image has a background of its own."""
    if isinstance(value, ImageFile | Image.Image):
        image = decode(value) if isinstance(value, ImageFile) else value
        is_grey = image.mode[0] in "1LIF" or (image.mode == "P" and _has_grey_palette(image))
        pixels = np.atleast_3d(np.asarray(upright_and_opaque(image, "L" if is_grey else "RGB", "white")))
        return pixels, not image.has_transparency_data
    array = value.values[0] if isinstance(value, Signal) else value
    if array.ndim == 1 and options.sides and math.prod(options.sides) == array.size:
        array = array.reshape(options.sides)
    if array.ndim == 3 and len(array) in (1, 3):
        array = array.transpose(1, 2, 0)
    if array.ndim not in (2, 3) or array.size == 0 or np.atleast_3d(array).shape[2] > 4:
        raise InputError(f"An array of shape {list(array.shape)} is not one image.")
    return np.atleast_3d(array), True


def _has_grey_palette(image: Image.Image) -> bool:
    return not np.ptp(np.reshape(image.getpalette("RGB") or [], (-1, 3)), axis=1).any()


def _signal_contract(values: list[Signal | Array], columns: Columns | None, options: Options) -> Inferred:
    if options.fit in ("crop", "stretch"):
        raise InputError(f"--fit {options.fit} is for images. Signals take resample, pad or loudest.")
    if options.stride and not options.window:
        raise InputError("--stride needs --window.")
    if options.window and (options.length or options.fit):
        raise InputError("--window cuts signals to one length, so it cannot go with --length or --fit.")
    signals = [value for value in values if isinstance(value, Signal)]
    is_sound = 2 * sum(signal.is_sound for signal in signals) > len(values)
    channels = _channel_count(values)
    if is_sound and channels == 2 and not columns:  # Both ears hear the same thing, and clients may send one.
        channels = 1
    steps = [
        (signal.time_step or time_step(signal.times)[0], len(signal.times))
        for signal in signals
        if signal.times is not None
    ]
    step = _longest_usual_step([(step, size) for step, size in steps if step])
    own_step = _longest_usual_step([(1 / signal.rate, signal.values.shape[1]) for signal in signals if signal.rate])
    contract = SignalContract(
        preprocessing=2,
        shape=(channels, options.window or 1),
        windows=Windows(stride=options.stride or options.window) if options.window else None,
        time_step=step and float(f"{step:.2g}"),
        rate=options.table.rate or (own_step and float(f"{1 / own_step:.7g}")),
        fill=options.fill,
        columns=columns,
    )
    lengths = [
        round(value.values.shape[1] / contract.pace(value.rate, value.time_step))
        if isinstance(value, Signal)
        else value.size // channels
        for value in values
    ]
    if not options.window:
        length, variable = _length(lengths, is_sound, options)
        contract = contract.model_copy(update={"shape": (channels, length), "variable_length": variable})
    return Inferred(contract, lengths=(min(lengths), max(lengths)))


def _longest_usual_step(steps: list[tuple[float, int]]) -> float | None:
    """Of clearly different rates, the model takes the lowest that a twentieth of the data has, as all can reach it."""
    if not steps:
        return None
    weighted = np.repeat([step for step, _ in steps], [min(size, 1000) for _, size in steps])
    usual, slow = np.quantile(weighted, [0.5, 0.95], method="nearest")
    if slow > 1.3 * usual:
        usual = np.quantile(weighted[np.abs(weighted / slow - 1) < 0.1], 0.5, method="nearest")
    return float(usual)


def _length(lengths: list[int], is_sound: bool, options: Options) -> tuple[int, VariableLength | None]:
    usual, count = Counter(lengths).most_common(1)[0]
    # A few odd lengths are damaged samples, which must not make the model accept any length.
    if not (is_sound or options.length or options.fit or len(lengths) - count > max(1, len(lengths) / 20)):
        return usual, None
    # Stretching a sound would change its pitch. Powers of two leave the contract the same as data is added.
    variable = VariableLength(
        fit=options.fit if options.fit in ("pad", "resample", "loudest") else "loudest" if is_sound else "resample",
        shortest=max(1, 2 ** math.floor(math.log2(max(1, min(lengths)))) // 2),
        longest=2 ** math.ceil(math.log2(max(1, *lengths))) * 2,
    )
    return options.length or 8 * math.ceil(np.quantile(lengths, 0.9) / 8), variable


def _channel_count(values: list[Signal | Array]) -> int:
    """Of an array's two axes, the channels are the one that varies least between samples, or the shorter."""
    votes: Counter[int] = Counter()
    for value in values:
        if isinstance(value, Signal):
            votes[value.values.shape[0]] += 1
        elif value.ndim in (1, 2) and value.size:
            votes.update({1} if value.ndim == 1 else set(value.shape))
    if not votes:
        raise InputError("No sample is a signal of shape [steps], [channels, steps] or [steps, channels].")
    return min(votes, key=lambda size: (-votes[size], size))
