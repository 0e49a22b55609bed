"""A plain PNG is one chunk of 8-bit pixels and nothing else.

It goes straight to Pillow's C decoder, since Pillow's Python chunk parser is 70% of a small image's time.
"""

import struct
import zlib
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from PIL import Image

from convserve.items import Array

HEADER = struct.Struct(">4s8x4sII5sI")  # This is the signature and IHDR.
CHUNK = struct.Struct(">i4s")  # This is a chunk's length and type.
MODES = {b"\x08\x00\x00\x00\x00": "L", b"\x08\x02\x00\x00\x00": "RGB"}
END = b"\x00\x00\x00\x00IEND\xaeB`\x82"
DATA = slice(HEADER.size + CHUNK.size, -4 - len(END))
AROUND_DATA = DATA.start - DATA.stop


class Form(NamedTuple):
    mode: str
    size: tuple[int, int]

    @classmethod
    def of_shape(cls, shape: tuple[int, ...]) -> "Form":
        return cls("L" if shape[0] == 1 else "RGB", (shape[2], shape[1]))


def form_of(content: bytes) -> Form | None:
    """Any other content has none."""
    return _form_in(content[: HEADER.size]) if _has_one_chunk(content) else None


@lru_cache(maxsize=64)
def _form_in(header: bytes) -> Form | None:
    signature, first, width, height, layout, crc = HEADER.unpack(header)
    is_sound = (signature, first) == (b"\x89PNG", b"IHDR") and zlib.crc32(header[12:-4]) == crc
    return Form(MODES[layout], (width, height)) if is_sound and layout in MODES and width and height else None


def decode(content: bytes, form: Form) -> Image.Image | None:
    """A damaged file gives None."""
    return _unfiltered(content[DATA], *form)


def decode_together(contents: Sequence[bytes], form: Form) -> Array | None:
    """Return [file, channel, height, width] for files of one form, or None if one is damaged.

    They are decoded as one tall image. Each gets a black row above it, as PNG's filters assume.
    """
    mode, (width, height) = form
    row = 1 + width * len(mode)
    parts = [_inflated(content[DATA], row * height) for content in contents]
    if not all(parts):
        return None
    tall = _unfiltered(zlib.compress(bytes(row).join([b"", *parts]), 0), mode, (width, (1 + height) * len(parts)))
    if tall is None:
        return None
    pixels = np.frombuffer(tall.tobytes(), np.uint8).reshape(len(parts), 1 + height, width, len(mode))
    return pixels[:, 1:].transpose(0, 3, 1, 2)


def _has_one_chunk(content: bytes) -> bool:
    return content.endswith(END) and content.startswith(CHUNK.pack(len(content) - AROUND_DATA, b"IDAT"), HEADER.size)


def _inflated(data: bytes, size: int) -> bytes:
    """The result is empty unless the stream is whole, and of that size."""
    stream = zlib.decompressobj()
    try:
        rows = stream.decompress(data, size + 1)
    except zlib.error:
        return b""
    return rows if stream.eof and len(rows) == size else b""


def _unfiltered(data: bytes, mode: str, size: tuple[int, int]) -> Image.Image | None:
    try:
        return Image.frombytes(mode, size, data, "zip", mode)
    except ValueError:
        return None
