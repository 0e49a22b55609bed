"""Random changes that leave an image's class alone."""

from collections.abc import Callable

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch.nn import functional

from convserve.items import Array
from convserve.preprocessing.handwriting import normalise_handwriting

from ..options import Options

LEAD_IN_SHARE = 0.4
SHIFTED_SHARE = 0.85  # of the steps; the last ones see the images as they will be served


def choose_augmentation(options: Options, is_pretrained: bool) -> Callable[[torch.Tensor, float], torch.Tensor]:
    """Return a function of a batch and of how far training has come, from 0 to 1."""
    if not options.augment:
        return lambda batch, done: batch
    if is_pretrained:
        return lambda batch, done: change_photos(batch)
    if not options.handwriting:
        return lambda batch, done: shift_images(batch) if done < SHIFTED_SHARE else batch
    return lambda batch, done: warp_images(batch)


def shift_images(images: torch.Tensor) -> torch.Tensor:
    """Shift by whole pixels, which blurs nothing."""
    count, _, height, width = images.shape
    reach = max(1, min(height, width) // 14)
    views = functional.pad(images, (reach,) * 4, mode="replicate").unfold(2, height, 1).unfold(3, width, 1)
    down, across = torch.randint(2 * reach + 1, (2, count))
    return views[torch.arange(count), :, down, across]


def warp_images(images: torch.Tensor) -> torch.Tensor:
    """Turn, scale, shear and shift each image a little."""
    count = len(images)
    spread = torch.tensor([[0.15, 0.2, 0.12], [0.2, 0.15, 0.12]])
    matrices = torch.eye(2, 3) + spread * (2 * torch.rand(count, 2, 3) - 1)
    grid = functional.affine_grid(matrices.to(images.device), list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, padding_mode="border", align_corners=False)


def change_photos(photos: torch.Tensor) -> torch.Tensor:
    """Change the viewpoint a little and the light a lot. Handedness and hue stay, as either may be the class."""
    count = len(photos)

    def either_way(*shape: int) -> torch.Tensor:
        return 2 * torch.rand(count, *shape) - 1

    # The camera steps back on average, so that what lies at an edge mostly stays in view.
    matrices = 1.05 * torch.eye(2, 3) + torch.tensor([[0.1, 0.12, 0.05], [0.12, 0.1, 0.05]]) * either_way(2, 3)
    grid = functional.affine_grid(matrices.to(photos.device), list(photos.shape), align_corners=False)
    photos = functional.grid_sample(photos, grid, padding_mode="reflection", align_corners=False)
    contrast, gamma = ((reach * either_way(1, 1, 1)).exp().to(photos.device) for reach in (0.4, 0.3))
    exposure = (0.6 * either_way(1, 1, 1) - 0.2).exp().to(photos.device)  # from 0.45 to 1.5
    mean = photos.mean((1, 2, 3), keepdim=True)
    return photos.sub_(mean).mul_(contrast).add_(mean).clamp_(0, 1).pow_(gamma).mul_(exposure).clamp_(max=1)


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
