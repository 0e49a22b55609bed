"""TIFFs of the depths and number types that Pillow refuses or misreads.

Pillow's libtiff still undoes the compression. It is shown the same strips as 8-bit grey, and NumPy reads the bytes.
"""

import io
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import TiffImagePlugin as Tiff

from convserve.errors import InputError
from convserve.items import Array
from convserve.reading.images.levels import unit_levels

WHITE_IS_ZERO, BLACK_IS_ZERO, RGB = 0, 1, 2
UNSIGNED, SIGNED, FLOAT = 1, 2, 3
DIFFERENCES, FLOAT_DIFFERENCES = 2, 3
PREMULTIPLIED, STRAIGHT = 1, 2
JPEG_COMPRESSIONS = (6, 7)


@dataclass(frozen=True)
class Layout:
    """This describes the first page of a grey or RGB file."""

    tags: dict[int, Any]
    byte_order: str
    width: int
    height: int
    bits: int
    samples: int
    number_type: int
    photometric: int

    @classmethod
    def of(cls, content: bytes) -> "Layout | None":
        """Return None for any other kind, and for a damaged header, so that Pillow has the last word on those."""
        try:
            # Pillow knows a BigTIFF only by its little-endian signature.
            header = b"II+\0" + content[4:16] if b"+" in content[2:4] else content[:8]
            directory = Tiff.ImageFileDirectory_v2(header, prefix=content[:2])
            stream = io.BytesIO(content)
            stream.seek(directory.next)
            directory.load(stream)
            tags = dict(directory)
            [bits] = set(tags.get(Tiff.BITSPERSAMPLE, [1]))
            [number_type] = set(tags.get(Tiff.SAMPLEFORMAT, [UNSIGNED]))
            numbers = tags[Tiff.IMAGEWIDTH], tags[Tiff.IMAGELENGTH], bits, tags.get(Tiff.SAMPLESPERPIXEL, 1)
            photometric = tags[Tiff.PHOTOMETRIC_INTERPRETATION]
        except Exception:  # Pillow's parsers raise many types.
            return None
        if not all(type(number) is int and number > 0 for number in numbers):
            return None
        if photometric not in (WHITE_IS_ZERO, BLACK_IS_ZERO, RGB) or tags.get(Tiff.COMPRESSION) in JPEG_COMPRESSIONS:
            return None
        return cls(tags, "<" if content.startswith(b"II") else ">", *numbers, number_type, photometric)

    @property
    def colours(self) -> int:
        return 3 if self.photometric == RGB else 1

    @property
    def is_planar(self) -> bool:
        return self.samples > 1 and self.tags.get(Tiff.PLANAR_CONFIGURATION) == 2

    @property
    def alpha(self) -> int | None:
        kind = self.tags.get(Tiff.EXTRASAMPLES, [STRAIGHT])[0] if self.samples > self.colours else None
        return kind if kind in (PREMULTIPLIED, STRAIGHT) else None

    @property
    def suits_pillow(self) -> bool:
        if self.number_type != UNSIGNED:
            return False
        if self.bits == 16:
            return not self.is_planar and (self.photometric, self.samples) in ((BLACK_IS_ZERO, 1), (RGB, 3), (RGB, 4))
        return self.bits == 8 or (self.bits in (1, 2, 4) and self.samples == 1)

    @property
    def block(self) -> tuple[int, int]:
        """Return the width and height of a tile, which are the image's if it has strips."""
        return self.tags.get(Tiff.TILEWIDTH, self.width), self.tags.get(Tiff.TILELENGTH, self.height)

    @property
    def grid(self) -> tuple[int, int]:
        return -(-self.width // self.block[0]), -(-self.height // self.block[1])

    @property
    def stored_values(self) -> int:
        return self.grid[0] * self.block[0] * self.grid[1] * self.block[1] * self.samples


def levels(layout: Layout, content: bytes) -> Array:
    """Return [height, width, colours and any alpha], with 0 for black and 1 for white."""
    bits, kept = layout.bits, layout.colours + bool(layout.alpha)
    widths = {UNSIGNED: range(1, 33), SIGNED: (8, 16, 32), FLOAT: (16, 32, 64)}.get(layout.number_type, ())
    if bits not in widths:
        raise InputError(f"The TIFF image has {bits}-bit numbers of a type that is not read. Save it with 16 bits.")
    if layout.is_planar:
        values = np.concatenate([_plane(layout, content, plane) for plane in range(kept)], axis=2)
    else:
        values = _plane(layout, content, 0)[..., :kept]
    scaled = _scaled(values, bits, layout.number_type).reshape(layout.height, layout.width, kept)
    colours = scaled[..., : layout.colours]
    if layout.alpha == PREMULTIPLIED:
        np.divide(colours, np.maximum(scaled[..., -1:], colours), out=colours, where=colours > 0)
    if layout.photometric == WHITE_IS_ZERO:
        np.subtract(1, colours, out=colours)
    return scaled


def levels_of_opened(image: Tiff.TiffImageFile) -> Array:
    """Pillow gives a deep grey image's numbers as they are stored."""
    tags, values = image.tag_v2, np.asarray(image)
    number_type = tags.get(Tiff.SAMPLEFORMAT, [UNSIGNED])[0]
    if number_type == UNSIGNED:
        values = values.astype(np.uint32)  # Pillow has no such type.
    scaled = _scaled(values, tags[Tiff.BITSPERSAMPLE][0], number_type)
    return 1 - scaled if tags.get(Tiff.PHOTOMETRIC_INTERPRETATION) == WHITE_IS_ZERO else scaled


def _scaled(values: Array, bits: int, number_type: int) -> Array:
    low, high = float(values.min()), float(values.max())
    fills_its_type = bits < 32 or max(-low, high) > 65535
    if number_type != FLOAT and fills_its_type:
        scaled = values.astype(np.float32)
        scaled += 2 ** (bits - 1) * (number_type == SIGNED)
        scaled /= np.float32(2**bits - 1)
        return scaled
    # Floats, and small counts in 32 bits, have no white of their own. They follow the rule for pixel arrays.
    if (levels := unit_levels(values)) is not None:
        return levels
    raise InputError(
        f"The TIFF image's {bits}-bit pixels run from {low:g} to {high:g}, so it does not say what is white. "
        "Save it with 8 or 16 bits, or with numbers from 0 to 1."
    )


def _plane(layout: Layout, content: bytes, plane: int) -> Array:
    """Tiles are decoded as one column of strips, and then laid side by side."""
    (width, height), (across, down) = layout.block, layout.grid
    samples = 1 if layout.is_planar else layout.samples
    rows = _decompressed(layout, content, plane, -(-width * samples * layout.bits // 8), height * across * down)
    blocks = _numbers(rows, layout, width, samples).reshape(down, across, height, width, samples)
    whole = blocks.transpose(0, 2, 1, 3, 4).reshape(down * height, across * width, samples)
    return whole[: layout.height, : layout.width]


def _numbers(rows: Array, layout: Layout, width: int, samples: int) -> Array:
    """Turn rows of bytes into [row, column, sample]."""
    if layout.bits not in (8, 16, 32, 64):
        return _unpacked(rows, layout, width * samples).reshape(-1, width, samples)
    size, kind = layout.bits // 8, "uif"[layout.number_type - 1]
    is_compressed = layout.tags.get(Tiff.COMPRESSION, 1) != 1
    predictor = layout.tags.get(Tiff.PREDICTOR) if is_compressed else None
    if predictor == FLOAT_DIFFERENCES:  # A row has all the high bytes first, and each byte is a difference.
        summed = rows.reshape(len(rows), -1, samples).cumsum(axis=1, dtype=np.uint8).reshape(len(rows), size, -1)
        return summed.transpose(0, 2, 1).copy().view(f">{kind}{size}").reshape(-1, width, samples)
    words = rows.view(f"{layout.byte_order}u{size}").reshape(-1, width, samples).astype(f"u{size}", copy=False)
    if predictor == DIFFERENCES:
        words = words.cumsum(axis=1, dtype=words.dtype)
    return words.view(f"{kind}{size}")


def _unpacked(rows: Array, layout: Layout, count: int) -> Array:
    """Packed numbers start from the high bit, except that whole bytes follow the file's order."""
    if layout.bits == 24 and layout.byte_order == "<":
        rows = rows.reshape(len(rows), count, 3)[..., ::-1].reshape(len(rows), -1)
    values = np.zeros((len(rows), count), np.uint32)
    bits = np.unpackbits(rows, axis=1, count=count * layout.bits)
    for place in range(layout.bits):
        values <<= 1
        values |= bits[:, place :: layout.bits]
    return values


def _decompressed(layout: Layout, content: bytes, plane: int, row_bytes: int, rows: int) -> Array:
    tags, is_tiled = layout.tags, Tiff.TILEWIDTH in layout.tags
    offsets = tags[Tiff.TILEOFFSETS if is_tiled else Tiff.STRIPOFFSETS]
    sizes = tags[Tiff.TILEBYTECOUNTS if is_tiled else Tiff.STRIPBYTECOUNTS]
    strip_rows = min(rows, tags.get(Tiff.TILELENGTH if is_tiled else Tiff.ROWSPERSTRIP, rows))
    count = -(-rows // strip_rows)
    strips = slice(plane * count, (plane + 1) * count)
    if len(offsets[strips]) < count:
        raise ValueError("strips are missing")
    as_grey = {
        Tiff.IMAGEWIDTH: [row_bytes],
        Tiff.IMAGELENGTH: [rows],
        Tiff.BITSPERSAMPLE: [8],
        Tiff.COMPRESSION: [tags.get(Tiff.COMPRESSION, 1)],
        Tiff.PHOTOMETRIC_INTERPRETATION: [BLACK_IS_ZERO],
        Tiff.FILLORDER: [tags.get(Tiff.FILLORDER, 1)],
        Tiff.STRIPOFFSETS: offsets[strips],
        Tiff.ROWSPERSTRIP: [strip_rows],
        Tiff.STRIPBYTECOUNTS: sizes[strips],
    }
    return np.asarray(Tiff.TiffImageFile(io.BytesIO(_with_directory(content, as_grey))))


def _with_directory(content: bytes, tags: dict[int, Any]) -> bytes:
    """Append a directory of 32-bit numbers, and make it the first. The pixels stay where they are."""
    entries, lists = b"", b""
    for tag, values in tags.items():
        entries += struct.pack("<HHII", tag, 4, len(values), len(content) + len(lists) if values[1:] else values[0])
        lists += struct.pack(f"<{len(values)}I", *values)
    header = b"II*\0" + struct.pack("<I", len(content) + len(lists))
    return b"".join([header, memoryview(content)[8:], lists, struct.pack("<H", len(tags)), entries, bytes(4)])
