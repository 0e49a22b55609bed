"""Requests that are each one sample in the same plain form, read as one block. Any doubt gives None."""

import math
from collections.abc import Sequence

from convserve.items import Array
from convserve.reading.images import plain_png
from convserve.reading.json_text import parse_alike
from convserve.reading.options import ReadOptions
from convserve.reading.tables.plain import IN_NUMBERS, read_plain_rows

MOST_PIXELS = 64 * 64  # Larger images must be weighed first, or a batch of them would hold up the server.


def read_alike(contents: Sequence[bytes], options: ReadOptions) -> Array | None:
    """Return values of the model's shape along a first axis."""
    contract = options.contract
    if contract is None or (contract.kind == "image" and contract.shape[1] * contract.shape[2] > MOST_PIXELS):
        return None
    if contents[0].startswith(b"["):
        values = parse_alike(contents, options.limits)
        if values is None or values.shape[1:] not in options.plain_shapes:
            return None
        return values.reshape(-1, *contract.shape)
    if contract.kind == "image":
        return _pngs(contents, plain_png.Form.of_shape(contract.shape), options)
    return read_plain_rows(contents, options) if contents[0][:1] in IN_NUMBERS else None


def _pngs(contents: Sequence[bytes], form: plain_png.Form, options: ReadOptions) -> Array | None:
    limits = options.limits
    is_allowed = math.prod(form.size) <= limits.max_pixels and max(map(len, contents)) <= limits.max_body_bytes
    return plain_png.decode_together(contents, form) if is_allowed and plain_png.all_have(form, contents) else None
