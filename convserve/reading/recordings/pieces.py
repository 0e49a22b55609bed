"""A long recording in pieces of bounded size, which overlap so that each window lies whole in exactly one."""

from collections.abc import Iterable, Iterator

import numpy as np

from convserve.items import Array
from convserve.store.contract import SignalContract

PIECE_STEPS = 50_000  # This is enough to tell the usual step in time from a gap.
Arrays = tuple[Array, ...]
"""Each has a row per step."""


def pieces(parts: Iterable[Arrays], contract: SignalContract, pace: float) -> Iterator[tuple[int, Arrays]]:
    """Yield each piece with the step that it starts at. `pace` is the number of its steps in one of the model's."""
    length, stride = contract.window_at(pace)
    advance = (PIECE_STEPS // stride + 1) * stride
    held: list[Arrays] = []
    first = size = 0
    for part in parts:
        held.append(part)
        size += len(part[0])
        while size >= 2 * (advance + length):
            arrays = joined(held)
            yield first, tuple(array[: advance - stride + length] for array in arrays)
            held, first, size = [tuple(array[advance:] for array in arrays)], first + advance, size - advance
    yield first, joined(held)


def joined(parts: Iterable[Arrays]) -> Arrays:
    return tuple(arrays[0] if len(arrays) == 1 else np.concatenate(arrays) for arrays in zip(*parts, strict=True))
