"""Images of more than 8 bits a channel. Pillow keeps that depth for grey alone."""

import io

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin, TiffImagePlugin

from convserve.errors import LimitError
from convserve.items import Array
from convserve.reading.images import tiff
from convserve.reading.images.profiles import with_orientation

MOST_VALUES = 48_000_000
MOST_BYTES = 170_000_000  # Pillow decodes no more than this from a TIFF.
DEEP_PNG_COLOURS = (b"\x10\x02", b"\x10\x04", b"\x10\x06")


def image_of_tiff(layout: tiff.Layout, content: bytes) -> Image.Image:
    levels = _tiff_levels(layout, content)
    rounded = np.rint(levels * 255).astype(np.uint8)
    image = Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else rounded)
    with_orientation(image, layout.tags.get(ExifTags.Base.Orientation))
    image.info["icc_profile"] = layout.tags.get(TiffImagePlugin.ICCPROFILE)
    return image


def colour_planes(content: bytes, layout: tiff.Layout | None, turn: int) -> list[Image.Image]:
    """Return each colour of a deep PNG or TIFF in mode F, from 0 to 1."""
    if layout:
        levels = _tiff_levels(layout, content)[..., : layout.colours]
        turn = layout.tags.get(ExifTags.Base.Orientation, 1)  # Pillow drops this tag as it loads.
    else:
        levels = _png_levels(content)
    return [with_orientation(Image.fromarray(plane), turn) for plane in levels.transpose(2, 0, 1)]


def _tiff_levels(layout: tiff.Layout, content: bytes) -> Array:
    _check_size(layout.stored_values, layout.bits)
    return tiff.levels(layout, content)


def _png_levels(content: bytes) -> Array:
    """Pillow keeps the high byte of each value. Told that the byte order is the other, it keeps the low one."""
    high, low = (PngImagePlugin.PngImageFile(io.BytesIO(content)) for _ in range(2))
    _check_size(high.width * high.height * 3, 16)
    stored_mode = str(low.tile[0].args)
    is_grey = stored_mode.startswith("LA")
    low.tile = [low.tile[0]._replace(args="RGBA" if is_grey else stored_mode.replace("16B", "16L"))]
    if is_grey:
        high_bytes, low_bytes = np.asarray(high)[..., :1], np.asarray(low)[..., 1:2]
    else:
        high_bytes, low_bytes = np.asarray(high)[..., :3], np.asarray(low)[..., :3]
    levels: Array = (high_bytes * np.float32(256) + low_bytes) / np.float32(65535)
    return levels


def _check_size(values: int, bits: int) -> None:
    most = min(MOST_VALUES, MOST_BYTES * 8 // bits)
    if values > most:
        raise LimitError(
            f"The image has {values:,} values of {bits} bits, and the limit at that depth is {most:,}. "
            "Save it smaller, or with 8 bits."
        )
