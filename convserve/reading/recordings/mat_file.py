"""The variables of a MATLAB file of version 5 to 7. SciPy's reader can crash on a damaged file, and so end a server."""

import math
import struct
import zlib
from collections.abc import Iterator

import numpy as np

from convserve.errors import InputError, LimitError
from convserve.items import Array
from convserve.limits import MIB
from convserve.reading.options import ReadOptions

HEADER_BYTES, MATRIX, COMPRESSED, UTF8 = 128, 14, 15, 16
STORED_TYPES = {1: "i1", 2: "u1", 3: "<i2", 4: "<u2", 5: "<i4", 6: "<u4", 7: "<f4", 9: "<f8", 12: "<i8", 13: "<u8"}
STORED_TYPES |= {17: "<u2", 18: "<u4"}  # These are UTF-16 and UTF-32.
STRUCT, TEXT = 2, 4
NUMBER_CLASSES = {6: "f8", 7: "f4", 8: "i1", 9: "u1", 10: "i2", 11: "u2", 12: "i4", 13: "u4", 14: "i8", 15: "u8"}
COMPLEX_FLAG = 8
DEEPEST = 8


def variables_of(content: bytes, options: ReadOptions) -> dict[str, Array]:
    """Return the real numbers and the text, without their axes of one. A struct's field is called STRUCT_FIELD."""
    if content[124:HEADER_BYTES] != b"\0\1IM":
        raise InputError("This .mat file is of version 7.3, or big-endian. Save it with save(..., '-v7').")
    # A small request is read on the event loop, so it may not unpack into a large one.
    room = min(options.limits.max_body_bytes, MIB + 50 * len(content)) if options.is_request else 1 << 40
    variables: dict[str, Array] = {}
    values = 0
    try:
        for kind, data in _elements(memoryview(content)[HEADER_BYTES:]):
            if kind == COMPRESSED:
                unpacked = zlib.decompressobj().decompress(data, room + 1)
                if (room := room - len(unpacked)) < 0:
                    raise LimitError("The .mat file unpacks to more than a request may hold. Send it uncompressed.")
                [(kind, data)] = _elements(memoryview(unpacked))
            for name, stored, own_type in _arrays(data, "", 0) if kind == MATRIX else ():
                values += stored.size
                options.limits.check("max_values", values, "values")
                with np.errstate(all="ignore"):
                    variables[name] = stored.astype(own_type, copy=False).squeeze()
    except LimitError:
        raise
    except (ValueError, LookupError, OverflowError, TypeError, struct.error, zlib.error) as error:
        raise InputError(f"The .mat file is damaged or cut short ({str(error)[:200]}).") from None
    return variables


def _arrays(matrix: memoryview, name: str, depth: int) -> Iterator[tuple[str, Array, str]]:
    """Yield each array as it is stored, with its own type: MATLAB keeps whole numbers in the smallest that fits."""
    parts = list(_elements(matrix))
    if not parts:
        return
    kind, flags = parts[0][1][0], parts[0][1][1]
    if kind not in (STRUCT, TEXT, *NUMBER_CLASSES) or flags & COMPLEX_FLAG or depth > DEEPEST:
        return
    sides, name = np.frombuffer(parts[1][1], "<u4").tolist(), name or str(parts[2][1], "ascii", "replace")
    if not name or len(sides) > 32:  # MATLAB keeps the insides of its objects in a variable with no name.
        return
    stored_type, data = parts[3]
    if kind == STRUCT and math.prod(sides) == 1:
        (width,), names = struct.unpack("<I", data), bytes(parts[4][1])
        for index, (_, field) in enumerate(parts[5:]):
            field_name = names[index * width : (index + 1) * width].partition(b"\0")[0].decode(errors="replace")
            yield from _arrays(field, f"{name}_{field_name}", depth + 1)
    elif kind == TEXT:
        is_utf8 = stored_type == UTF8
        text = str(data, "utf-8") if is_utf8 else "".join(map(chr, np.frombuffer(data, STORED_TYPES[stored_type])))
        if len(sides) == 2 and 0 < len(text) == math.prod(sides):
            yield name, np.array([text[row :: sides[0]].rstrip() for row in range(sides[0])]), "U"
    elif kind != STRUCT:
        yield name, np.frombuffer(data, STORED_TYPES[stored_type]).reshape(sides, order="F"), NUMBER_CLASSES[kind]


def _elements(data: memoryview) -> Iterator[tuple[int, memoryview]]:
    while data:
        kind, size = struct.unpack_from("<II", data)
        start = 4 if kind >> 16 else 8  # A small element keeps its size and its data within the tag.
        kind, size = (kind & 0xFFFF, kind >> 16) if kind >> 16 else (kind, size)
        if not kind or start + size > (8 if start == 4 else len(data)):
            raise ValueError("an element runs past the end")
        yield kind, data[start : start + size]
        data = data[start + size + (0 if kind == COMPRESSED else -(start + size) % 8) :]
