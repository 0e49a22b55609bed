"""Random changes that leave a sample's class alone."""

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch.nn import functional

from convserve.inputs.handwriting import normalise_handwriting
from convserve.inputs.raw import Array

LEAD_IN_SHARE = 0.4


def warp_images(images: torch.Tensor) -> torch.Tensor:
    """Turn, scale, shear and shift each image a little."""
    count = len(images)
    spread = torch.tensor([[0.15, 0.2, 0.12], [0.2, 0.15, 0.12]])
    matrices = torch.eye(2, 3) + spread * (2 * torch.rand(count, 2, 3) - 1)
    grid = functional.affine_grid(matrices.to(images.device), list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, padding_mode="border", align_corners=False)


def add_lead_ins(samples: Array, targets: Array, seed: int) -> tuple[Array, Array]:
    """Give some characters that are one upright stroke a second copy, begun with an upstroke.

    Much of the world starts such a character (a 1, an l) that way, and a data set from elsewhere has none.
    """
    random = np.random.default_rng(seed)
    chosen = np.flatnonzero(_is_upright_stroke(samples[:, 0]) & (random.random(len(samples)) < LEAD_IN_SHARE))
    copies = np.array([_with_lead_in(samples[index, 0], random) for index in chosen], np.float32)
    return np.concatenate([samples, copies.reshape(-1, *samples.shape[1:])]), np.append(targets, targets[chosen])


def _is_upright_stroke(images: Array) -> Array:
    y, x = np.indices(images.shape[1:], np.float32).reshape(2, -1)
    sums = images.reshape(len(images), -1) @ np.array([np.ones_like(x), x, y, x * x, x * y, y * y]).T
    mean_x, mean_y, xx, xy, yy = (sums[:, 1:] / sums[:, :1]).T
    across, slant, along = xx - mean_x**2, xy - mean_x * mean_y, yy - mean_y**2
    narrow: Array = across * along - slant**2 < 0.05 * along**2  # the width that is left once the slant is gone
    return narrow


def _with_lead_in(ink: Array, random: np.random.Generator) -> Array:
    height, width = ink.shape
    rows = np.flatnonzero(ink.max(axis=1) > 0.5)
    ends = [np.array([np.average(np.arange(width), weights=ink[row]), row]) for row in (rows[0], rows[-1])]
    zoom = 3
    top, bottom = ((end + np.array([width / 2, height / 4]) + 0.5) * zoom for end in ends)
    down, length = (bottom - top) / max(1, np.hypot(*(bottom - top))), np.hypot(*(bottom - top))
    bottom = top + length * _turned(down, random.uniform(-0.25, 0.05))
    angle, reach = random.uniform(0.4, 0.85), length * random.uniform(0.35, 1.1)
    middle = top + reach / 2 * _turned(down, angle - random.uniform(0, 0.15))
    start = top + reach * _turned(down, angle)
    page = Image.new("L", (2 * width * zoom, 3 * height * zoom // 2))
    line = [tuple(point) for point in (start, middle, top, bottom)]
    ImageDraw.Draw(page).line(line, fill=255, width=round(length * random.uniform(0.08, 0.15)), joint="curve")
    return normalise_handwriting(page, height, width)


def _turned(direction: Array, angle: float) -> Array:
    x, y = direction
    return np.array([x * np.cos(angle) - y * np.sin(angle), x * np.sin(angle) + y * np.cos(angle)])
