"""How a model's author prepared its input: what its files say, overridden by flags."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Literal

import numpy as np

from convserve.errors import InputError
from convserve.store.contract import PREPROCESSING, ImageContract, ImageFit, Interpolation, SignalContract

Numbers = str | float | Sequence[float] | None
LARGEST_MEAN, LARGEST_STD = 2, 4  # Anything larger was meant for pixels from 0 to 255.


@dataclass(frozen=True)
class Preparation:
    """None means unknown. `mean` and `std` are for pixels from 0 to 1, in the model's own order of channels."""

    shape: tuple[int, ...] | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    bgr: bool | None = None
    resize: int | tuple[int, int] | None = None
    fit: ImageFit | None = None
    interpolation: Interpolation | None = None
    odd_margin: Literal["round", "floor"] | None = None
    handwriting: bool | None = None

    def over(self, stated: "Preparation") -> "Preparation":
        """Fill what is unknown here from `stated`. A flag changes only what it names."""
        if self.shape and stated.shape and len(self.shape) != len(stated.shape):
            return self
        if self.fit:
            stated = replace(stated, resize=None)
        elif self.shape and stated.shape and stated.resize:
            stated = replace(stated, resize=_in_proportion(stated.resize, stated.shape[1:], self.shape[1:]))
        return replace(stated, **{name: value for name, value in asdict(self).items() if value is not None})

    def contract(self) -> ImageContract | SignalContract:
        shape = list(self.shape or ())
        if len(shape) == 2 and min(shape) > 0:
            if self.resize or self.fit or self.handwriting or self.bgr or self.interpolation:
                raise InputError(f"The shape {shape} is a signal's. For an image, give C,H,W.")
            return SignalContract.model_validate({"shape": shape})
        if len(shape) != 3 or shape[0] not in (1, 3) or min(shape) < 1:
            raise InputError(f"--input-shape is {shape}. Give C,H,W with 1 or 3 channels, or C,L, and no batch axis.")
        if self.resize is not None and np.less(self.resize, shape[1:]).any():
            raise InputError(f"--resize {self.resize} is smaller than the input shape {shape}.")
        if self.handwriting and shape[0] != 1:
            raise InputError("--handwriting needs a model with one channel.")
        if self.bgr and shape[0] != 3:
            raise InputError("--bgr needs a model with three channels.")
        fields = {
            "shape": shape,
            "preprocessing": PREPROCESSING,
            "fit": "crop" if self.resize else self.fit or "stretch",
            "resize": self.resize,
            "interpolation": self.interpolation or "bilinear",
            "odd_margin": self.odd_margin or "round",
            "background": "white" if self.handwriting or shape[0] == 3 else "black",
            "handwriting": bool(self.handwriting),
        }
        return ImageContract.model_validate(fields)

    def normalisation(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Return the mean and the deviation of each channel."""
        channels, *sides = self.shape or ()
        mean, std = _per_channel("mean", self.mean or (0,), channels), _per_channel("std", self.std or (1,), channels)
        if min(std) <= 0:
            raise InputError("--std must be above 0.")
        if len(sides) == 2 and (max(map(abs, mean)) > LARGEST_MEAN or max(std) > LARGEST_STD):
            raise InputError(
                "--mean and --std are for pixels from 0 to 1, and these are for 0 to 255. Divide both by 255: "
                f"{as_flags(np.divide(mean, 255).tolist(), np.divide(std, 255).tolist())}"
            )
        return mean, std


def numbers(flag: str, given: Numbers) -> tuple[float, ...] | None:
    if given is None:
        return None
    with suppress(ValueError):
        values = np.array(given.replace("x", ",").split(",") if isinstance(given, str) else given, float).ravel()
        if np.isfinite(values).all():
            return tuple(values.tolist())
    raise InputError(f"--{flag} takes numbers separated by commas, not {given!r}.")


def as_flags(mean: Sequence[float], std: Sequence[float]) -> str:
    def listed(values: Sequence[float]) -> str:
        return ",".join(f"{value:.6g}" for value in (values if len(set(values)) > 1 else values[:1]))

    return f"--mean {listed(mean)} --std {listed(std)}"


def _per_channel(flag: str, values: tuple[float, ...], channels: int) -> tuple[float, ...]:
    if len(values) not in (1, channels):
        raise InputError(f"--{flag} has {len(values)} numbers for {channels} channels.")
    return values * (channels // len(values))


def _in_proportion(resize: int | tuple[int, int], old: tuple[int, ...], new: tuple[int, ...]) -> int | tuple[int, int]:
    """At another input size, the crop keeps the same share of the picture."""
    if isinstance(resize, int):
        return resize * max(new) // max(old)
    return resize[0] * new[0] // old[0], resize[1] * new[1] // old[1]
