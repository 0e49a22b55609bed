"""Samples that are the same, or nearly: they must not straddle a split, and their labels should agree."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING

import numpy as np

from convserve.items import Array

if TYPE_CHECKING:
    from .dataset import Dataset

OUTLINE_CELLS, THUMBNAIL_CELLS = 6, 12
MOST_WITH_ONE_OUTLINE = 8  # More pictures than this share an outline because the camera is fixed.
RESAVING_ERROR = 4 / 255  # Compressing or resizing a picture moves no cell of its thumbnail further.


def outline(sample: Array) -> bytes | None:
    """Record which cells of a coarse grid are lighter than the median. Signals and small images have no outline."""
    if sample.ndim < 3 or min(sample.shape[1:]) <= 32:
        return None
    cells = _cells(sample, OUTLINE_CELLS).mean(axis=0)
    return bytes(np.packbits(cells > np.median(cells)))


def kinship(data: "Dataset") -> list[bytes]:
    """Return a key for each sample, which its copies share, and for photos also re-saved ones and near shots."""
    pictures = defaultdict(set)
    for key, exact in zip(data.outlines, data.fingerprints, strict=True):
        pictures[key].add(exact)
    return [
        key if key and len(pictures[key]) <= MOST_WITH_ONE_OUTLINE else exact
        for key, exact in zip(data.outlines, data.fingerprints, strict=True)
    ]


def copies(data: "Dataset") -> list[list[int]]:
    """Return the indices of each set of samples that are one and the same, or one picture saved twice."""
    found = []
    for kin in _sharing(kinship(data)):
        if len({data.fingerprints[index] for index in kin}) == 1:
            found.append(kin)
            continue
        thumbnails = np.array([_cells(data.samples[index], THUMBNAIL_CELLS).ravel() for index in kin])
        first_alike = [int((np.abs(thumbnails - own).max(axis=1) <= RESAVING_ERROR).argmax()) for own in thumbnails]
        found += [[kin[position] for position in alike] for alike in _sharing(first_alike)]
    return found


def _sharing(keys: Iterable[Hashable]) -> list[list[int]]:
    positions = defaultdict(list)
    for position, key in enumerate(keys):
        positions[key].append(position)
    return [shared for shared in positions.values() if len(shared) > 1]


def _cells(image: Array, count: int) -> Array:
    height, width = image.shape[1] // count, image.shape[2] // count
    rows = image[:, : count * height, : count * width].reshape(-1, count, height, count * width).mean(axis=2)
    cells: Array = rows.reshape(-1, count, count, width).mean(axis=3)
    return cells
