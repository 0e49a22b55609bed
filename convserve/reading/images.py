"""Image files: their headers at once, and their pixels when a preprocessor asks.

A plain PNG, which is one chunk of 8-bit pixels and nothing else, goes straight to Pillow's C decoder, since its
Python chunk parser is 70% of a small image's time.
"""

import io
import struct
import warnings
import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import (
    BmpImagePlugin,
    GifImagePlugin,
    Image,
    JpegImagePlugin,
    PngImagePlugin,
    TiffImagePlugin,
    WebPImagePlugin,
)

from convserve.errors import InputError
from convserve.items import Array, Item
from convserve.reading.options import ReadOptions

Decoder = Callable[[io.BytesIO], Image.Image]
# Calling these directly, not Image.open, leaves no other decoder in reach and lets our pixel limit
# stand in for Pillow's.
DECODERS: dict[str, Decoder] = {
    "PNG": PngImagePlugin.PngImageFile,
    "JPEG": JpegImagePlugin.JpegImageFile,  # It reads the first picture of a phone's MPO.
    "BMP": BmpImagePlugin.BmpImageFile,
    "GIF": GifImagePlugin.GifImageFile,
    "WebP": WebPImagePlugin.WebPImageFile,
    "TIFF": TiffImagePlugin.TiffImageFile,
}
SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff")
PNG_START = struct.Struct(">12x4sII5sII4s")  # This is IHDR, then the length and type of the next chunk.
PNG_MODES = {b"\x08\x00\x00\x00\x00": "L", b"\x08\x02\x00\x00\x00": "RGB"}
PNG_END = b"\x00\x00\x00\x00IEND\xaeB`\x82"
PNG_DATA = slice(PNG_START.size, -16)

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # The limit max_pixels decides.


class ImageFile(NamedTuple):
    """An encoded image whose header has been checked, but whose pixels are not decoded yet."""

    format: str
    content: bytes
    pixels: int
    plain_png: tuple[str, tuple[int, int]] | None  # A plain PNG has its mode and size here.


def read_image(format: str, content: bytes, item: Item, options: ReadOptions) -> list[Item]:
    if format == "GIF" and len(content) > 10:  # Pillow fills a buffer of the declared size as it opens a GIF.
        width, height = struct.unpack_from("<HH", content, 6)
        options.limits.check("max_pixels", width * height, "pixels")
    plain = _plain_form(content)
    width, height = plain[1] if plain else _open(format, content).size
    if width * height > options.limits.max_pixels:
        options.limits.check("max_pixels", width * height, "pixels")
    item.value = ImageFile(format, content, width * height, plain)
    return [item]


def decode(file: ImageFile, least_side: int | None = None, mode: str = "RGB") -> Image.Image:
    """With a `least_side`, a large JPEG is decoded at the smallest fraction of its size that leaves that much."""
    if file.plain_png and (image := _decode_plain(*file.plain_png, file.content[PNG_DATA])):
        return image
    image = _open(file.format, file.content)
    if least_side and file.format == "JPEG" and min(image.size) >= 2 * least_side:
        image.draft("L" if mode == "L" else None, (least_side, least_side))  # It is square, as EXIF may yet turn it.
    return loaded(image)


def decode_together(files: list[ImageFile], mode: str, size: tuple[int, int]) -> Array | None:
    """Return [file, channel, height, width] for plain PNGs of one form, or None if one is damaged.

    They are decoded as one tall image. Each gets a black row above it, as PNG's filters assume.
    """
    width, height = size
    row = 1 + width * len(mode)
    parts = [_inflated(file.content[PNG_DATA], row * height) for file in files]
    if not all(parts):
        return None
    tall = _decode_plain(mode, (width, (1 + height) * len(files)), zlib.compress(bytes(row).join([b"", *parts]), 0))
    if tall is None:
        return None
    pixels = np.frombuffer(tall.tobytes(), np.uint8).reshape(len(files), 1 + height, width, len(mode))
    return pixels[:, 1:].transpose(0, 3, 1, 2)


def loaded(image: Image.Image) -> Image.Image:
    try:
        image.load()
    except Exception as error:
        raise InputError(f"The {image.format} image is damaged or cut short ({error}).") from None
    return image


def _open(format: str, content: bytes) -> Image.Image:
    try:
        return DECODERS[format](io.BytesIO(content))
    except Exception as error:  # Pillow's parsers raise many types
        hint = ""
        if content.startswith(b"\x89PNG\x1a"):
            hint = " Its line breaks are gone, as after curl -d: use curl -T or --data-binary."
        raise InputError(f"The {format} image is damaged ({error}).{hint}") from None


def _plain_form(content: bytes) -> tuple[str, tuple[int, int]] | None:
    if not content.endswith(PNG_END) or len(content) < PNG_START.size:
        return None
    first, width, height, layout, crc, length, second = PNG_START.unpack_from(content)
    plain = (
        (first, second) == (b"IHDR", b"IDAT")
        and layout in PNG_MODES
        and PNG_START.size + length + 16 == len(content)
        and zlib.crc32(content[12:29]) == crc
    )
    return (PNG_MODES[layout], (width, height)) if plain and width and height else None


def _inflated(data: bytes, size: int) -> bytes:
    """The result is empty unless the stream is whole, and of that size."""
    stream = zlib.decompressobj()
    try:
        rows = stream.decompress(data, size + 1)
    except zlib.error:
        return b""
    return rows if stream.eof and len(rows) == size else b""


def _decode_plain(mode: str, size: tuple[int, int], data: bytes) -> Image.Image | None:
    try:
        return Image.frombytes(mode, size, data, "zip", mode)
    except ValueError:
        return None
