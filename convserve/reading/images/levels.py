"""The rule for pixels whose type does not say what is white."""

import numpy as np

from convserve.items import Array

BLACKEST, WHITEST = -0.001, 1.001  # Rounding may have carried a level this far.


def unit_levels(values: Array) -> Array | None:
    """Scale numbers from 0 to 1, or whole numbers from 0 to 255, to 0-1. Any others give None."""
    low, high = float(values.min()), float(values.max())
    if low >= BLACKEST and high <= WHITEST:
        return values.astype(np.float32).clip(0, 1)
    if low >= 0 and high <= 255 and (values == np.rint(values)).all():
        return values.astype(np.float32) / np.float32(255)
    return None


def unit_floats(images: Array) -> Array | None:
    """Scale each of some images of floats as `unit_levels` would, or return None unless one rule holds for all."""
    if images.dtype.kind != "f":
        return None
    is_unit = images.reshape(len(images), -1).max(axis=1).astype(np.float64) <= WHITEST
    return unit_levels(images) if is_unit.all() or not is_unit.any() else None
