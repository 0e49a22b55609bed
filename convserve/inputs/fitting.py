"""The one place where a raw sample becomes a tensor: for training, both servers, the CLI and Python."""

import math

import numpy as np
from PIL import Image

from convserve.errors import InputError
from convserve.inputs.alike import fit_alike
from convserve.inputs.arrays import arrange, check_numeric, wrong_shape
from convserve.inputs.images import decode, fit_image, unit_pixels
from convserve.inputs.raw import Fitted, ImageFile, Raw, Series, Unpacked
from convserve.inputs.signals import fit_signal, fit_windows, window_count
from convserve.items import Array, Sample
from convserve.store.contract import ImageContract, SignalContract

BYTES_PER_PIXEL = 10  # a decoded image and its working copies


class ShortStretchError(InputError):
    """Sound data, but too little of it for one window."""


def fit(raw: Raw, contract: ImageContract | SignalContract) -> Sample | list[Sample | InputError]:
    """One sample, or the windows of a long log."""
    if isinstance(raw, (ImageFile, Image.Image)):
        if contract.kind == "signal":
            raise InputError(
                f"Got an image, but the model takes a signal: {contract.describe()}. Send JSON, CSV or .npy."
            )
        return fit_image(decode(raw, contract) if isinstance(raw, ImageFile) else raw, contract)
    if contract.kind == "image":
        pixels = (raw.values[0] if raw.is_row else raw.values.T) if isinstance(raw, Series) else raw
        return _fit_pixels(_arranged(pixels, contract), contract)
    if not isinstance(raw, Series):
        raw = Series(_arranged(raw, contract))
    elif contract.windows and len(raw.values) == contract.shape[0] and raw.values.shape[1] < contract.shape[1]:
        raise ShortStretchError(
            f"This stretch has {raw.values.shape[1]} steps, and a window needs at least {contract.shape[1]}. "
            "A stretch ends with its file or id, and in labelled data at a new label or a gap in time."
        )
    elif len(raw.values) != contract.shape[0] or not contract.takes_length(raw.values.shape[1]):
        raise wrong_shape(raw.values.shape, contract)
    if contract.windows and raw.values.shape[1] > contract.shape[1]:
        return fit_windows(raw, contract)
    return fit_signal(raw, contract)


def fit_request(unpacked: Unpacked, contract: ImageContract | SignalContract) -> Fitted:
    """A bad sample fails its request. A bad window fails only itself, unless no window is left."""
    if not isinstance(unpacked, list):
        fitted = fit(unpacked, contract)
        if not isinstance(fitted, list):
            return fitted
        if isinstance(fitted[0], InputError) and not samples_in(list(fitted)):
            raise fitted[0]
        return list(fitted)
    results: list[Fitted] = []
    for index, (item, sample) in enumerate(zip(unpacked, fit_alike(unpacked, contract), strict=True)):
        try:
            results.append(fit_request(item, contract) if sample is None else sample)
        except InputError as error:
            raise error.at(f"Sample {index}") from None
    return results


def samples_in(fitted: Fitted) -> list[Sample]:
    if isinstance(fitted, list):
        return [sample for item in fitted for sample in samples_in(item)]
    return [] if isinstance(fitted, InputError) else [fitted]


def errors_in(fitted: Fitted) -> list[InputError]:
    if isinstance(fitted, list):
        return [error for item in fitted for error in errors_in(item)]
    return [fitted] if isinstance(fitted, InputError) else []


def count_samples(unpacked: Unpacked, contract: ImageContract | SignalContract) -> int:
    if isinstance(unpacked, list):
        return sum(count_samples(item, contract) for item in unpacked)
    if contract.kind == "signal" and contract.windows:
        values = unpacked.values if isinstance(unpacked, Series) else unpacked
        if isinstance(values, np.ndarray):
            return max(1, window_count(values.size // contract.shape[0], contract))
    return 1


def working_bytes(unpacked: Unpacked, contract: ImageContract | SignalContract) -> int:
    """Roughly the memory that fitting takes, which is also a fair measure of its time."""
    if isinstance(unpacked, list):
        return sum(working_bytes(item, contract) for item in unpacked)
    tensors = 4 * math.prod(contract.shape) * count_samples(unpacked, contract)
    return tensors + (unpacked.pixels * BYTES_PER_PIXEL if isinstance(unpacked, ImageFile) else 0)


def _arranged(array: Array, contract: ImageContract | SignalContract) -> Array:
    check_numeric(array)
    arranged = array if array.shape == contract.shape else arrange(array, contract)
    if arranged is None:
        raise wrong_shape(array.shape, contract)
    return arranged


def _fit_pixels(array: Array, contract: ImageContract) -> Sample:
    pixels = unit_pixels(array)
    if len(pixels) == contract.shape[0] and not (contract.handwriting or contract.resize):
        return pixels
    rounded = np.rint(pixels * 255).astype(np.uint8)
    return fit_image(Image.fromarray(rounded[0] if len(rounded) == 1 else rounded.transpose(1, 2, 0)), contract)
