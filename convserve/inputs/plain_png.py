"""PNGs that are one chunk of 8-bit pixels, with nothing else that could matter.

These go straight to Pillow's C decoder, since its Python chunk parser is 70% of a small image's time.
"""

import struct
import zlib

import numpy as np
from PIL import Image

from convserve.inputs.raw import ImageFile
from convserve.items import Array

START = struct.Struct(">12x4sII5sII4s")  # IHDR, then the length and type of the next chunk
MODES = {b"\x08\x00\x00\x00\x00": "L", b"\x08\x02\x00\x00\x00": "RGB"}
END = b"\x00\x00\x00\x00IEND\xaeB`\x82"
DATA = slice(START.size, -16)


def plain_form(content: bytes) -> tuple[str, tuple[int, int]] | None:
    """Its mode and size, if it is such a PNG."""
    if not content.endswith(END) or len(content) < START.size:
        return None
    first, width, height, layout, crc, length, second = START.unpack_from(content)
    plain = (
        (first, second) == (b"IHDR", b"IDAT")
        and layout in MODES
        and START.size + length + 16 == len(content)
        and zlib.crc32(content[12:29]) == crc
    )
    return (MODES[layout], (width, height)) if plain and width and height else None


def decode_plain(file: ImageFile) -> Image.Image | None:
    """None if it is damaged. The general decoder names the fault."""
    assert file.plain_png
    return _decoded(*file.plain_png, file.content[DATA])


def decode_together(files: list[ImageFile]) -> Array | None:
    """[file, channel, height, width] for files of one form, or None if one is damaged.

    They are decoded as one tall image. Each gets a black row above it, as PNG's filters assume.
    """
    assert files[0].plain_png
    mode, (width, height) = files[0].plain_png
    row = 1 + width * len(mode)
    parts = [_inflated(file.content[DATA], row * height) for file in files]
    if not all(parts):
        return None
    tall = _decoded(mode, (width, (1 + height) * len(files)), zlib.compress(bytes(row).join([b"", *parts]), 0))
    if tall is None:
        return None
    pixels = np.frombuffer(tall.tobytes(), np.uint8).reshape(len(files), 1 + height, width, len(mode))
    return pixels[:, 1:].transpose(0, 3, 1, 2)


def _inflated(data: bytes, size: int) -> bytes:
    """Empty unless the stream is whole, and of that size."""
    stream = zlib.decompressobj()
    try:
        rows = stream.decompress(data, size + 1)
    except zlib.error:
        return b""
    return rows if stream.eof and len(rows) == size else b""


def _decoded(mode: str, size: tuple[int, int], data: bytes) -> Image.Image | None:
    try:
        return Image.frombytes(mode, size, data, "zip", mode)
    except ValueError:
        return None
