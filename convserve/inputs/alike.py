"""Samples that have the model's size already need no decision of their own, so many are fitted at once.

The tensors are those of `fit`, to the bit. Whatever is in doubt is left to it, and so are all messages.
"""

from collections.abc import Sequence

import numpy as np

from convserve.inputs.images import unit_pixels
from convserve.inputs.plain_png import decode_together
from convserve.inputs.raw import ImageFile, Series
from convserve.inputs.signals import is_sound
from convserve.items import Array, Sample
from convserve.store.contract import ImageContract, SignalContract

LARGEST_IMAGE = 128 * 128  # above this, a call's fixed cost no longer matters


def fit_alike(raws: Sequence[object], contract: ImageContract | SignalContract) -> list[Sample | None]:
    """A sample for each raw one that could be fitted with the others, and None for the rest."""
    if len(raws) < 2:
        return [None] * len(raws)
    places, samples = _images(raws, contract) if contract.kind == "image" else _signals(raws, contract)
    if samples is not None and len(places) == len(raws):
        return list(samples)
    found = {} if samples is None else dict(zip(places, samples, strict=True))
    return [found.get(at) for at in range(len(raws))]


def fit_stack(stack: Array, contract: ImageContract | SignalContract) -> Array | None:
    """The samples along the first axis, or None if each must be fitted by itself."""
    shape = contract.shape
    if stack.shape[1:] != shape and (1, *stack.shape[1:]) != shape:
        return None
    stack = stack.reshape(-1, *shape)
    if contract.kind == "image":
        return unit_pixels(stack) if stack.dtype == np.uint8 and _takes_as_is(contract) else None
    is_fit = stack.dtype.kind in "fiu" and contract.takes_length(shape[1]) and is_sound(stack)
    return stack.astype(np.float32) if is_fit else None


def _signals(raws: Sequence[object], contract: SignalContract) -> tuple[list[int], Array | None]:
    values = [raw.values if type(raw) is Series and raw.times is None else raw for raw in raws]
    shape = contract.shape
    places = [at for at, array in enumerate(values) if type(array) is np.ndarray and array.shape == shape]
    return places, fit_stack(np.array([values[at] for at in places]), contract) if places else None


def _images(raws: Sequence[object], contract: ImageContract) -> tuple[list[int], Array | None]:
    channels, height, width = shape = contract.shape
    if not _takes_as_is(contract) or height * width > LARGEST_IMAGE:
        return [], None
    form = "L" if channels == 1 else "RGB", (width, height)
    if files := {at: raw for at, raw in enumerate(raws) if type(raw) is ImageFile and raw.plain_png == form}:
        pixels = decode_together(list(files.values()))
        return list(files), None if pixels is None else unit_pixels(pixels)
    places = [
        at for at, raw in enumerate(raws) if type(raw) is np.ndarray and (raw.shape, raw.dtype) == (shape, np.uint8)
    ]
    return places, fit_stack(np.array([raws[at] for at in places]), contract) if places else None


def _takes_as_is(contract: ImageContract) -> bool:
    return not (contract.handwriting or contract.resize)
