"""A Transformers image processor as a preparation.

Each family reads its config in its own way. So the processor is run on test pictures, and the preparation that gives
the same pixels is chosen.
"""

from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
from PIL import Image

from convserve.errors import InputError
from convserve.items import Array, Item
from convserve.preprocessing import preprocessor_for

from ..preparation import Preparation

SCALES = ((1.49, 1.12), (1.12, 1.53), (1.34, 1.15))  # Pictures near the model's size keep their detail when scaled.
LARGEST_MEAN_ERROR = 0.5 / 255


def preparation_of(processor: Any, channels: int) -> Preparation:
    """If no resize gives the processor's pixels, the preparation has none."""

    def processed(pixels: Array) -> Array:
        return np.asarray(processor(_image(pixels), return_tensors="pt")["pixel_values"][0], np.float64)

    shape = processed(np.zeros((64, 64, channels), np.uint8)).shape
    if len(shape) != 3:
        raise InputError(f"The model's {type(processor).__name__} does not give it a picture, but patches.")

    def colour(*levels: int) -> Array:
        middle: Array = processed(np.full((64, 64, channels), levels, np.uint8))[:, shape[1] // 2, shape[2] // 2]
        return middle

    black, white = colour(0), colour(255)
    std, mean = 1 / (white - black), -black / (white - black)
    is_bgr = channels == 3 and bool((colour(255, 0, 0) - black).argmax() == 2)

    random = np.random.default_rng(0)
    sizes = [(int(max(shape) * down), int(max(shape) * across), channels) for down, across in SCALES]
    pictures = [random.integers(64, 192, size, np.uint8) for size in sizes]  # These levels are never clipped.
    tensors = [processed(picture) * std[:, None, None] + mean[:, None, None] for picture in pictures]
    tensors = [tensor[::-1] if is_bgr else tensor for tensor in tensors]
    colours = Preparation(shape, tuple(mean.round(7).tolist()), tuple(std.round(7).tolist()), is_bgr or None)

    def error(candidate: Preparation) -> float:
        preprocessor = preprocessor_for(candidate.contract())
        ours = [items[0].value for items in preprocessor.prepare([Item("", _image(picture)) for picture in pictures])]
        return max(map(_distance, ours, tensors))

    nearest = min(_candidates(processor, colours), key=error)
    return nearest if error(nearest) <= LARGEST_MEAN_ERROR else colours


def _candidates(processor: Any, colours: Preparation) -> list[Preparation]:
    """Of candidates that the pictures do not tell apart, the first is chosen, so Transformers' habits come first."""
    _, height, width = colours.shape or ()
    size = dict(getattr(processor, "size", None) or {})
    shares = (1, getattr(processor, "crop_pct", None) or 224 / 256)
    resizes: list[Any] = [(height, width)]
    for share in shares:
        if size.get("height"):
            resizes.append((int(size["height"] / share), int(size["width"] / share)))
        resizes.append(int((size.get("shortest_edge") or height) / share))
    resizes = [resize for resize in resizes if np.greater_equal(resize, (height, width)).all()]
    ways: Any = product(resizes, ("bilinear", "bicubic", "lanczos", "nearest"), ("floor", "round"))
    return [replace(colours, resize=resize, interpolation=way, odd_margin=margin) for resize, way, margin in ways]


def _distance(ours: Array, theirs: Array) -> float:
    return float(np.abs(ours - theirs).mean()) if ours.shape == theirs.shape else np.inf


def _image(pixels: Array) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
