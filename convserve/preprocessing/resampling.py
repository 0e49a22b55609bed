"""Signals at another rate, and with their short gaps bridged."""

import math

import numpy as np

from convserve.errors import missing_extra
from convserve.items import Array

FILTER_REACH = 64  # The filter looks about this many of the slower rate's steps to each side.


def resampled(values: Array, length: int) -> Array:
    """Bring [channels, steps] to `length` steps over the same time, without aliasing."""
    try:
        import soxr
    except ImportError:
        raise missing_extra("Resampling a signal", "recordings") from None
    steps = values.shape[1]
    # The ends are mirrored, or the filter would see a jump to zero there. The margin is whole steps at both rates.
    parts = math.gcd(steps, length)
    taken = min(parts, math.ceil(FILTER_REACH * parts / min(steps, length)))
    margin, new_margin = steps // parts * taken, length // parts * taken
    mean = values.mean(axis=1, keepdims=True, dtype=np.float64)
    padded = np.pad((values - mean).astype(np.float32), ((0, 0), (margin, margin)), mode="reflect")
    result: Array = soxr.resample(padded.T, steps, length).T[:, new_margin : new_margin + length] + mean
    return result.astype(np.float32)


def with_short_runs_filled(values: Array, longest: int) -> Array:
    """Draw a straight line through each run of up to `longest` missing values in [channels, steps]."""
    missing = np.isnan(values)
    if not missing.any():
        return values
    values, steps = values.astype(np.float64), np.arange(values.shape[1])
    for channel, lacks in zip(values, missing, strict=True):
        if lacks.any() and not lacks.all():
            runs = np.cumsum(~lacks)
            is_short = lacks & (np.bincount(runs, lacks)[runs] <= longest)
            channel[is_short] = np.interp(steps[is_short], steps[~lacks], channel[~lacks])
    return values


def with_steps_inserted(values: Array, before: Array, counts: Array) -> Array:
    """Insert `counts` steps on a straight line before each of the steps `before`."""
    places = np.arange(values.shape[1]) + np.cumsum(np.bincount(before, counts, values.shape[1]))
    return np.array([np.interp(np.arange(places[-1] + 1), places, channel) for channel in values])
