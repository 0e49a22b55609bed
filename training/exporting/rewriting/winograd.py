"""Winograd's convolution: four outputs along an axis from kernel + 3 multiplications, not 4 x kernel."""

import numpy as np

from convserve.items import Array

from .steps import Filters

TILE = 4
POINTS = np.array([0, 1, -1, 2, -2, 0.5, -0.5])  # these keep float32's error near that of a plain convolution
KERNELS = (3, 5)


def suits(branches: list[Filters]) -> bool:
    height, width = branches[0].weights.shape[2:]
    is_dense = branches[0].stride == branches[0].dilation == (1, 1)
    return len(branches) == 1 and is_dense and height == width and width in KERNELS


def transforms(kernel: int) -> tuple[Array, Array, Array]:
    """Return A, B and C such that outputs = C @ ((A @ inputs) * (B @ weights))."""
    size = TILE + kernel - 1

    def evaluation(terms: int) -> Array:
        """This matrix evaluates a polynomial at the points, and at infinity."""
        return np.vstack([np.vander(POINTS[: size - 1], terms, increasing=True), np.eye(terms)[-1]])

    return np.linalg.inv(evaluation(size)).T, evaluation(kernel), evaluation(TILE).T
