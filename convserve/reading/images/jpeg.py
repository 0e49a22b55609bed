"""JPEGs that lack their end marker, as some cameras send them."""

import re
from collections.abc import Callable

from PIL import Image

END = b"\xff\xd9"
FILLERS = (b"\x00" * 16, b"\xa5" * 16)  # The decoder reads a few bytes ahead.
PROGRESSIVE_FRAME = re.compile(rb"\xff\xc2\0[\x0b\x11\x14]\x08")
SCAN = re.compile(rb"\xff\xda\0(?:\x08\x01.{2}|\x0a\x02.{4}|\x0c\x03.{6}|\x0e\x04.{8})(.)(.)(.)", re.S)


def if_whole(content: bytes, is_progressive: bool, load: Callable[[bytes], Image.Image]) -> Image.Image | None:
    """Return the image only if it is whole, which it is if no pixel depends on what follows the last byte."""
    if content.endswith(END) or (is_progressive and not _has_every_scan(content)):
        return None
    # Given the marker, the decoder would paint missing rows grey. A progressive file shows nothing without it.
    ending = END if is_progressive else b""
    try:
        first, second = (load(content.removesuffix(b"\xff") + filler + ending) for filler in FILLERS)
    except OSError:
        return None
    return first if first.tobytes() == second.tobytes() else None


def _has_every_scan(content: bytes) -> bool:
    """Each of a component's 64 coefficients needs a scan that brings its lowest bit."""
    frames = list(PROGRESSIVE_FRAME.finditer(content))  # A thumbnail's comes first.
    if not frames:
        return False
    components, finished = (frames[-1][0][3] - 8) // 3, 0
    for scan in SCAN.finditer(content, frames[-1].end()):
        first, last, bits = map(ord, scan.groups())
        if bits & 15 == 0:
            finished += scan[0][4] * (last - first + 1)
    return finished >= 64 * components
