"""Made-up pictures that are no characters, for a handwriting model to be unsure of.

Finding the ink turns a picture of anything into a bold, centred shape. No summary of real characters tells those apart
well enough, so the network must have met some.
"""

from contextlib import suppress
from functools import cache

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from convserve.errors import InputError
from convserve.preprocessing.handwriting import normalise_handwriting

COUNT, SIDE = 1000, 32


@cache
def blots(height: int, width: int) -> Tensor:
    """Return ragged, mottled shapes, as the handwriting preprocessor leaves them."""
    generator = torch.Generator().manual_seed(0)

    def chance() -> Tensor:
        return torch.rand(COUNT, 1, 1, 1, generator=generator)

    def clouds() -> Tensor:
        coarseness, total = 2.5 * chance() - 0.5, torch.zeros(COUNT, 1, SIDE, SIDE)
        for knots in (3, 5, 9, 17):
            noise = torch.randn(COUNT, 1, knots, knots, generator=generator)
            total += functional.interpolate(noise, (SIDE, SIDE), mode="bicubic") * knots**-coarseness
        deviation, mean = torch.std_mean(total, (1, 2, 3), keepdim=True)
        return (total - mean) / deviation

    from_centre, squareness = torch.linspace(-1, 1, SIDE).abs(), 2 + 4 * chance()
    down, across = (offsets / (0.3 + 0.7 * chance()) for offsets in (from_centre[:, None], from_centre))
    radius = (down**squareness + across**squareness) ** (1 / squareness)
    outline = torch.sigmoid(20 * (1 - radius + 0.4 * chance() * clouds()))
    texture = (0.3 + 0.7 * chance() + 0.5 * chance() * clouds()).clamp(0, 1)
    texture = torch.where(chance() < 0.3, 5 * texture - 2, texture).clamp(0, 1)
    samples = []
    for page in functional.pad(255 * outline * texture, (1, 1, 1, 1))[:, 0].byte().numpy():
        with suppress(InputError):  # Some pages come out blank.
            samples.append(normalise_handwriting(Image.fromarray(page), height, width))
    return torch.from_numpy(np.array(samples))
