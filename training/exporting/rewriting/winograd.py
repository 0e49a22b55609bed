"""Winograd's convolution: four outputs along an axis from kernel + 3 multiplications, not 4 x kernel."""

from typing import NamedTuple

import numpy as np

from convserve.items import Array

TILE = 4
POINTS = np.array([0, 1, -1, 2, -2, 0.5, -0.5])  # these keep float32's error near that of a plain convolution
KERNELS = (3, 5)


class Transforms(NamedTuple):
    """outputs = after @ ((kernel @ weights) * (before @ inputs))"""

    before: Array
    kernel: Array
    after: Array


def transforms(kernel: int) -> Transforms:
    size = TILE + kernel - 1

    def evaluation(terms: int) -> Array:
        """Of a polynomial at the points, and at infinity."""
        return np.vstack([np.vander(POINTS[: size - 1], terms, increasing=True), np.eye(terms)[-1]])

    return Transforms(np.linalg.inv(evaluation(size)).T, evaluation(kernel), evaluation(TILE).T)
