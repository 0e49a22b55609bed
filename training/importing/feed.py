"""From one of our samples to the tensor that an imported model takes."""

import math

import numpy as np
import torch
from torch import nn

from convserve.errors import InputError

from .preparation import Preparation, as_flags

FEWEST_LEVELS = 64  # A model that takes whole numbers sees little of a picture with fewer.


class Feed(nn.Module):
    """Order the channels, normalise, arrange the axes and convert. `onnx_graphs.fed_by` builds the same steps."""

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, preparation: Preparation, declared: tuple[int, ...], dtype: torch.dtype) -> None:
        """`declared` is the shape of a sample that the model asks for, if any. A free axis is 0."""
        super().__init__()
        self.shape, self.bgr, self.dtype = preparation.shape or (), bool(preparation.bgr), dtype
        per_channel = (-1,) + (1,) * (len(self.shape) - 1)
        for name, values in zip(("mean", "std"), preparation.normalisation(), strict=True):
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32).reshape(per_channel))
        self.axes, self.reshaped = _arrangement(self.shape, declared)
        if len(self.shape) == 3 and not dtype.is_floating_point:
            self._check_whole_numbers()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = ((x.flip(1) if self.bgr else x) - self.mean) / self.std
        if self.axes:
            x = x.permute(self.axes)
        if self.reshaped:
            x = x.reshape(-1, *self.reshaped)
        if not self.dtype.is_floating_point:
            x = (x + 0.5).floor().clamp(torch.iinfo(self.dtype).min, torch.iinfo(self.dtype).max)
        return x if self.dtype == torch.float32 else x.to(self.dtype)

    def pixel_range(self) -> tuple[float, float]:
        """What black and white become, on average over the channels."""
        return float((-self.mean / self.std).mean()), float(((1 - self.mean) / self.std).mean())

    def _check_whole_numbers(self) -> None:
        (black, white), limits = self.pixel_range(), torch.iinfo(self.dtype)
        if white - black < FEWEST_LEVELS or black < limits.min - 1 or white > limits.max + 1:
            lowest = -128 if self.dtype == torch.int8 else 0
            raise InputError(
                f"The model takes {str(self.dtype).removeprefix('torch.')}, and would get pixels from {black:.4g} to "
                f"{white:.4g}. For {lowest} to {lowest + 255}, pass {as_flags([-lowest / 255], [1 / 255])}"
            )


def _arrangement(shape: tuple[int, ...], declared: tuple[int, ...]) -> tuple[list[int], tuple[int, ...]]:
    """Return the new order of a batch's axes, and then the new shape of a sample. Each is empty if it is not needed."""

    def suits(sides: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
        return len(sides) == len(wanted) and all(want in (0, side) for want, side in zip(wanted, sides, strict=True))

    def squeezed(sides: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(side for side in sides if side != 1)

    channels_last = [0, *range(2, len(shape) + 1), 1]
    orders: list[tuple[list[int], tuple[int, ...]]] = [([], shape), (channels_last, (*shape[1:], shape[0]))]
    for axes, sides in orders:
        if not declared or suits(sides, declared):
            return axes, ()
    for axes, sides in orders:
        if suits(squeezed(sides), squeezed(declared)):
            remaining = iter(squeezed(sides))
            return axes, tuple(1 if want == 1 else next(remaining) for want in declared)
    if shape[0] == 1 and declared == (math.prod(shape),):
        return [], declared
    shown = np.where(declared, declared, -1).tolist()
    raise InputError(f"--input-shape is {list(shape)}, but the model takes samples of shape {shown}.")
