"""Requests that are each one sample in the same plain form, read as one block. Any doubt gives None."""

from collections.abc import Sequence

from convserve.items import Array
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
    is_a_row = contract.kind == "signal" and contents[0][:1] in IN_NUMBERS
    return read_plain_rows(contents, options) if is_a_row else None
