"""The few image operations that handwriting needs, in NumPy. SciPy or OpenCV would double the install."""

import numpy as np

from convserve.items import Array


def dilate(image: Array, reach: int, axis: int) -> Array:
    """The maximum within `reach` pixels along one axis, in a logarithmic number of passes."""
    result = image.swapaxes(0, axis).copy()
    covered = 0
    while covered < reach:
        shift = min(covered + 1, reach - covered)
        result[shift:] = np.maximum(result[shift:], result[:-shift])  # an overlapping out= is not vectorised
        result[:-shift] = np.maximum(result[:-shift], result[shift:])
        covered += shift
    return result.swapaxes(0, axis)


def closing(image: Array, reach: int) -> Array:
    """Fill in the dark features of a uint8 image that are narrower than twice `reach`."""
    lightened = dilate(dilate(image, reach, 0), reach, 1)
    return ~dilate(dilate(~lightened, reach, 0), reach, 1)


def thicken(image: Array, radius: int) -> Array:
    """Dilate by an octagon: squares and crosses in turn."""
    for step in range(radius):
        tall = dilate(image, 1, 0)
        image = np.maximum(tall, dilate(image, 1, 1)) if step % 2 else dilate(tall, 1, 1)
    return image


def pieces(mask: Array) -> tuple[Array, Array]:
    """The connected piece of each true pixel, in row order, and each piece's top, left, bottom and right."""
    stride = mask.shape[1] + 2
    framed = np.zeros((len(mask), stride), bool)
    framed[:, 1:-1] = mask
    flat = framed.ravel()
    starts, ends = np.flatnonzero(flat[1:] != flat[:-1]).reshape(-1, 2).T  # runs of true pixels
    first_above = np.searchsorted(ends, starts - stride).tolist()
    last_above = np.searchsorted(starts, ends - stride, side="right").tolist()

    parent = list(range(len(starts)))

    def root(run: int) -> int:
        while parent[run] != run:
            parent[run] = run = parent[parent[run]]
        return run

    for run, (first, last) in enumerate(zip(first_above, last_above, strict=True)):
        for above in range(first, last):
            parent[root(run)] = root(above)
    numbers: dict[int, int] = {}
    piece = np.array([numbers.setdefault(root(run), len(numbers)) for run in range(len(parent))])

    rows = starts // stride
    boxes = np.full((len(numbers), 4), mask.size)
    np.minimum.at(boxes, piece, np.array([rows, starts % stride, -rows - 1, -(ends % stride)]).T)
    return np.repeat(piece, ends - starts), np.abs(boxes)
