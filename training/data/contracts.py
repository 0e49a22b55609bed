"""Working out the input contract from the training data."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Literal

import numpy as np
from PIL import Image

from convserve.errors import InputError
from convserve.inputs.images import decode, unit_pixels, upright_and_opaque
from convserve.inputs.raw import ImageFile, Raw, Record, Series
from convserve.inputs.signals import time_step
from convserve.items import Array
from convserve.store.contract import Columns, ImageContract, SignalContract, VariableLength, Windows

from ..options import Options

SURVEYED_IMAGES = 200
SURVEYED_PIXELS = 100_000_000
DEFAULT_SIDE_CAP = 64


def infer_contract(
    records: Sequence[Record], columns: Columns | None, options: Options
) -> ImageContract | SignalContract:
    # A seeded shuffle spreads the survey over the classes, whatever their sizes.
    spread = [records[index] for index in np.random.default_rng(0).permutation(len(records))]
    survey: list[Raw] = []
    pixels = 0
    for raw in _readable(spread):
        survey.append(raw)
        pixels += raw.pixels if isinstance(raw, ImageFile) else 0
        if len(survey) == SURVEYED_IMAGES or (pixels > SURVEYED_PIXELS and len(survey) >= 8):
            break
    if not survey:
        try:
            records[0].read()
        except InputError as error:
            raise InputError(f"No sample can be read. {records[0].id}: {error}") from None
    if 2 * sum(_is_image(raw, options) for raw in survey) > len(survey):
        _refuse_options(options, "images", "window", "stride", "length")
        return _image_contract(survey, columns, options)
    _refuse_options(options, "signals", "size", "handwriting")
    return _signal_contract(
        [raw for raw in _readable(records) if isinstance(raw, Series | np.ndarray)], columns, options
    )


def _readable(records: Sequence[Record]) -> Iterator[Raw]:
    for record in records:
        with suppress(InputError):  # reported when the data set is gathered
            yield record.read()


def _refuse_options(options: Options, kind: str, *names: str) -> None:
    for name in names:
        if getattr(options, name):
            raise InputError(f"--{name} does not apply to {kind}, which is what the data holds.")


def _is_image(raw: Raw, options: Options) -> bool:
    if isinstance(raw, Series):
        return raw.is_row and options.sides is not None and math.prod(options.sides) == raw.values.size
    if not isinstance(raw, np.ndarray):
        return True
    if raw.ndim == 1:
        return options.sides is not None and math.prod(options.sides) == raw.size
    if options.arch == "cnn1d" or options.window or options.length:
        return False
    if raw.ndim > 2 or options.arch in ("lenet", "cnn2d") or options.size or options.handwriting:
        return True
    if min(raw.shape) >= 8 and raw.dtype == np.uint8:
        return True
    if min(raw.shape) >= 16 and max(raw.shape) <= 2 * min(raw.shape):
        raise InputError(
            f"Arrays of shape {list(raw.shape)} could be images or signals. Say which with --arch cnn2d or "
            "--arch cnn1d."
        )
    return False


def _image_contract(survey: list[Raw], columns: Columns | None, options: Options) -> ImageContract:
    if options.fit == "resample":
        raise InputError("--fit resample is for signals. Images take pad, crop or stretch.")
    sizes, colour, borders = [], False, []
    for raw in survey:
        with suppress(InputError):
            pixels, opaque = _pixels(raw, options)
            sizes.append(pixels.shape[:2])
            colour |= pixels.shape[2] >= 3
            if opaque:
                borders.append(float(np.median(unit_pixels(np.concatenate([pixels[0], pixels[-1], pixels[:, 0]])))))
    if not sizes:
        _pixels(survey[0], options)
        raise InputError("No sample is an image.")
    height, width = np.median(sizes, axis=0)
    if isinstance(survey[0], ImageFile):
        scale = min(1, DEFAULT_SIDE_CAP / max(height, width))
        height, width = (28, 28) if options.handwriting else (height * scale, width * scale)
        if len(set(sizes)) > 1 and not options.handwriting and 2 * min(height, width) > max(height, width):
            height = width = max(height, width)  # stays the same as photos are added
    background: Literal["black", "white"] = "black" if borders and np.median(borders) < 0.5 else "white"
    return ImageContract(
        preprocessing=2,
        shape=(
            3 if colour and not options.handwriting else 1,
            *(options.sides or (max(1, round(height)), max(1, round(width)))),
        ),
        fit=options.fit or "pad",
        background="white" if options.handwriting else background,
        handwriting=options.handwriting,
        columns=columns,
    )


def _pixels(raw: Raw, options: Options) -> tuple[Array, bool]:
    """[height, width, channels], and whether the image has a background of its own."""
    if isinstance(raw, ImageFile | Image.Image):
        image = decode(raw) if isinstance(raw, ImageFile) else raw
        is_grey = image.mode[0] in "1LIF" or (image.mode == "P" and _has_grey_palette(image))
        pixels = np.atleast_3d(np.asarray(upright_and_opaque(image, "L" if is_grey else "RGB", "white")))
        return pixels, not image.has_transparency_data
    array = raw.values[0] if isinstance(raw, Series) else raw
    if array.ndim == 1 and options.sides and math.prod(options.sides) == array.size:
        array = array.reshape(options.sides)
    if array.ndim == 3 and len(array) in (1, 3):
        array = array.transpose(1, 2, 0)
    if array.ndim not in (2, 3) or array.size == 0 or np.atleast_3d(array).shape[2] > 4:
        raise InputError(f"An array of shape {list(array.shape)} is not one image.")
    return np.atleast_3d(array), True


def _has_grey_palette(image: Image.Image) -> bool:
    return not np.ptp(np.reshape(image.getpalette("RGB") or [], (-1, 3)), axis=1).any()


def _signal_contract(raws: list[Series | Array], columns: Columns | None, options: Options) -> SignalContract:
    if options.fit in ("crop", "stretch"):
        raise InputError(f"--fit {options.fit} is for images. Signals take resample or pad.")
    if options.stride and not options.window:
        raise InputError("--stride needs --window.")
    if options.window and (options.length or options.fit):
        raise InputError("--window cuts signals to one length, so it cannot go with --length or --fit.")
    channels = _channel_count(raws)
    lengths = [(raw.values if isinstance(raw, Series) else raw).size // channels for raw in raws]
    usual, count = Counter(lengths).most_common(1)[0]
    variable = None
    # A few odd lengths are damaged samples, which must not make the model accept any length.
    if not options.window and (options.length or options.fit or len(lengths) - count > max(1, len(lengths) / 20)):
        usual = options.length or 8 * math.ceil(np.quantile(lengths, 0.9) / 8)
        # Powers of two leave the contract the same as data is added.
        variable = VariableLength(
            fit="pad" if options.fit == "pad" else "resample",
            shortest=max(1, 2 ** math.floor(math.log2(max(1, min(lengths)))) // 2),
            longest=2 ** math.ceil(math.log2(max(1, *lengths))) * 2,
        )
    timed = [
        (time_step(raw.times), len(raw.times)) for raw in raws if isinstance(raw, Series) and raw.times is not None
    ]
    steps = np.repeat([step for step, _ in timed if step], [min(size, 1000) for step, size in timed if step])
    return SignalContract(
        shape=(channels, options.window or usual),
        windows=Windows(stride=options.stride or options.window) if options.window else None,
        variable_length=variable,
        time_step=float(f"{np.median(steps):.2g}") if len(steps) else None,
        columns=columns,
    )


def _channel_count(raws: list[Series | Array]) -> int:
    """Of an array's two axes, the channels are the one that varies least between samples, or the shorter."""
    votes: Counter[int] = Counter()
    for raw in raws:
        if isinstance(raw, Series):
            votes[len(raw.values)] += 1
        elif raw.ndim in (1, 2) and raw.size:
            votes.update({1} if raw.ndim == 1 else set(raw.shape))
    if not votes:
        raise InputError("No sample is a signal of shape [steps], [channels, steps] or [steps, channels].")
    return min(votes, key=lambda size: (-votes[size], size))
