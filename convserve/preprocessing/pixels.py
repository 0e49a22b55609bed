"""Pixels as a viewer shows them: upright, opaque and on one scale."""

import numpy as np
from PIL import Image, ImageOps

from convserve.errors import InputError
from convserve.items import Array, Sample
from convserve.reading.images import loaded
from convserve.reading.images.levels import unit_levels
from convserve.reading.images.profiles import orientation

UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
WHITE = np.float32(255)


def upright_and_opaque(image: Image.Image, mode: str, background: str) -> Image.Image:
    """Return the image in `mode`, or in mode F from 0 to 1 where grey has more than 8 bits of detail."""
    if image.width * image.height == 0:
        raise InputError("The image has no pixels.")
    turn = None
    if image.format or image.info:  # pixels built in memory have neither a file to load nor EXIF
        turn = UPRIGHT.get(orientation(loaded(image)))
    if image.mode[0] in "IF":
        image = _deep_grey(image, background)
    elif image.has_transparency_data:
        image = _composite(image, mode, background)
    if image.mode not in (mode, "F"):
        try:
            image = image.convert(mode)
        except ValueError:
            raise InputError(f"Colour mode {image.mode} is not supported. Save the image as RGB.") from None
    return image if turn is None else image.transpose(turn)


def unit_pixels(pixels: Array) -> Sample:
    """Scale the pixels of one image to 0-1."""
    if pixels.dtype.kind == "u" and pixels.itemsize <= 2:
        scaled: Sample = np.divide(pixels, np.float32(256**pixels.itemsize - 1), order="C")
        return scaled
    if (levels := unit_levels(pixels)) is not None:
        return levels
    if not np.isfinite(pixels).all():
        position = np.argwhere(~np.isfinite(pixels))[0].tolist()
        raise InputError(f"The pixel at {position} is NaN, null or infinite. Send a finite number there.")
    low, high = float(pixels.min()), float(pixels.max())
    raise InputError(
        f"The pixels run from {low:g} to {high:g}. Send numbers from 0 to 1, or whole numbers from 0 to 255. "
        "Do not subtract a mean or divide by a deviation: the model normalises by itself."
    )


def _deep_grey(image: Image.Image, background: str) -> Image.Image:
    stored = np.asarray(image)
    pixels = unit_pixels(stored)
    if (clear := image.info.get("transparency")) is not None:
        pixels[stored == clear] = background == "white"
    rounded = np.rint(pixels * WHITE).astype(np.uint8)
    # An 8-bit picture in a deeper container must be resized with the same rounding as the original.
    return Image.fromarray(rounded if np.array_equal(rounded / WHITE, pixels) else pixels)


def _composite(image: Image.Image, mode: str, background: str) -> Image.Image:
    if image.mode not in ("LA", "RGBA"):
        image = image.convert("LA" if image.mode == "La" else "RGBA")
    alpha = image.getchannel("A")
    colours = image.convert(mode)
    if alpha.getextrema() == (255, 255):
        return colours
    canvas = Image.new(mode, image.size, background)
    canvas.paste(colours, mask=alpha)
    darkest, lightest = np.reshape(canvas.getextrema(), (-1, 2)).T
    if (lightest - darkest).max() < 48 and alpha.getextrema()[0] == 0:
        # The ink has the background's colour, so the picture exists only in the alpha channel.
        return alpha if background == "black" else ImageOps.invert(alpha)
    return canvas
