"""The rule for pixels whose type does not say what is white."""

import numpy as np

from convserve.items import Array


def unit_levels(values: Array) -> Array | None:
    """Scale numbers from 0 to 1, or whole numbers from 0 to 255, to 0-1. Any others give None."""
    low, high = float(values.min()), float(values.max())
    if low >= -0.001 and high <= 1.001:
        return values.astype(np.float32).clip(0, 1)
    if low >= 0 and high <= 255 and (values == np.rint(values)).all():
        return values.astype(np.float32) / np.float32(255)
    return None
