"""The few image operations that handwriting needs, in NumPy. SciPy or OpenCV would double the install.

Windows slide over an image's flat memory, where NumPy takes one long vectorised loop and not one for each row.
"""

import numpy as np

from convserve.items import Array


def padded(image: Array, rows: int, columns: int, value: float = 0) -> Array:
    """This is `np.pad`, which takes longer to read its arguments than a small image takes to copy."""
    height, width = image.shape
    result = np.zeros((height + 2 * rows, width + 2 * columns), image.dtype)
    if value:
        result.fill(value)
    result[rows : rows + height, columns : columns + width] = image
    return result


def _slid(extreme: np.ufunc, flat: Array, reach: int, step: int) -> Array:
    """The extreme of each 2 * `reach` + 1 values that lie `step` apart, in a logarithmic number of passes."""
    covered, window = 1, 2 * reach + 1
    while covered < window:
        shift = min(covered, window - covered)
        flat = extreme(flat[shift * step :], flat[: -shift * step])
        covered += shift
    return flat


def _as_image(flat: Array, shape: tuple[int, ...], stride: int) -> Array:
    return np.ndarray(shape, flat.dtype, flat, strides=(stride * flat.itemsize, flat.itemsize))


def dilate(image: Array, down: int, across: int) -> Array:
    """The maximum within so many pixels each way, of an image with no negative value."""
    framed = padded(image, down, across)
    stride = framed.shape[1]
    return _as_image(_slid(np.maximum, _slid(np.maximum, framed.ravel(), down, stride), across, 1), image.shape, stride)


def closing(framed: Array, reach: int) -> Array:
    """Fill in the dark features that are narrower than twice `reach`. A frame of that width is used up."""
    (height, width), flat = framed.shape, framed.ravel()
    for extreme in (np.maximum, np.minimum):
        flat = _slid(extreme, _slid(extreme, flat, reach, width), reach, 1)
    return _as_image(flat, (height - 4 * reach, width - 4 * reach), width)


def thicken(image: Array, radius: int) -> Array:
    """Dilate an image with no negative value by an octagon: a square, and then crosses."""
    framed, crosses = padded(image, radius, radius), radius // 2
    stride = framed.shape[1]
    flat = _slid(np.maximum, _slid(np.maximum, framed.ravel(), radius - crosses, stride), radius - crosses, 1)
    for _ in range(crosses):
        tall = _slid(np.maximum, flat, 1, stride)
        flat = np.maximum(tall[1:-1], _slid(np.maximum, flat[stride:-stride], 1, 1))
    return _as_image(flat, image.shape, stride)


def pieces(mask: Array) -> tuple[Array, Array]:
    """The connected piece of each true pixel, in row order, and each piece's top, left, bottom and right."""
    stride, flat = mask.shape[1] + 2, padded(mask, 0, 1).ravel()
    edges = (flat[1:] != flat[:-1]).nonzero()[0]
    starts, ends = edges[::2], edges[1::2]  # These bound the runs of true pixels.
    piece = _joined(ends.searchsorted(starts - stride).tolist(), starts.searchsorted(ends - stride, "right").tolist())
    if piece is None:
        columns = (edges % stride).tolist()
        box = starts[0] // stride, min(columns), starts[-1] // stride + 1, max(columns)
        return np.zeros(np.count_nonzero(flat), int), np.array([box])
    rows = starts // stride
    boxes = np.full((piece.max() + 1, 4), mask.size)
    np.minimum.at(boxes, piece, np.array([rows, starts % stride, -rows - 1, -(ends % stride)]).T)
    return np.repeat(piece, ends - starts), np.abs(boxes)


def _joined(first_above: list[int], last_above: list[int]) -> Array | None:
    """Number the runs by their piece, given which runs each touches in the row above. None says that all are one."""
    branch_of: list[int] = []
    parent: list[int] = []

    def root(branch: int) -> int:
        while parent[branch] != branch:
            parent[branch] = branch = parent[parent[branch]]
        return branch

    for first, last in zip(first_above, last_above, strict=True):
        if first == last:
            branch_of.append(len(parent))
            parent.append(len(parent))
            continue
        branch_of.append(branch_of[first])
        if last > first + 1:
            for above in branch_of[first + 1 : last]:
                parent[root(above)] = root(branch_of[first])
    numbers: dict[int, int] = {}
    piece = [numbers.setdefault(root(branch), len(numbers)) for branch in range(len(parent))]
    return None if len(numbers) == 1 else np.array(piece)[branch_of]
