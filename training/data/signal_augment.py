"""Random changes that a real sensor makes, sized by how much the samples of one class already differ.

So where the level or the direction is what tells the classes apart, it is left nearly alone.
"""

import math
import re
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from convserve.items import Array
from convserve.store.contract import SignalContract

from .dataset import Dataset

SIGNAL_WARP = 0.07
SPEED_CHANGE = 0.01  # the deviation of its logarithm
MOST_GAIN = 0.2  # the deviation of its logarithm
MOST_TURN = 0.2  # the deviation, in radians, about each axis
MOST_NOISE = 0.05  # of a sample's own deviation
ALIKE_SCALES = 4  # Channels whose deviations differ by more hardly measure one thing.
FARTHEST_ORIGIN = 100  # in deviations; beyond it, a length would be lost in rounding
JUDGED_PER_CLASS = 200


class Sensor:
    """It changes the gain, adds noise and turns the device."""

    def __init__(self, data: Dataset, indices: Array) -> None:
        assert isinstance(data.contract, SignalContract)
        classes = [data.samples[some] for some in spread_by_class(indices, data.targets, JUDGED_PER_CLASS)]
        self._is_recording = bool(data.contract.windows or data.contract.rate)
        self.gain = min(MOST_GAIN, float(np.median([_level_spread(samples) for samples in classes])))
        self.triples = [list(triple) for triple in triples_of(data)]
        turns = [_turn_spread(samples[:, triple]) for samples in classes for triple in self.triples]
        self.turn = min(MOST_TURN, float(np.median(turns))) if turns else 0.0

    def vary(self, signals: Tensor) -> Tensor:
        if self._is_recording:
            deviation, centre = torch.std_mean(signals, 2, keepdim=True)
            gain = (self.gain * torch.randn(len(signals), 1, 1)).exp().to(signals.device)
            noise = (MOST_NOISE * torch.rand(len(signals), 1, 1) * torch.randn(signals.shape)).to(signals.device)
            signals = centre + gain * (signals - centre + deviation * noise)
        if self.triples:
            angles = self.turn / math.sqrt(2) * torch.randn(len(signals), 3, 3)
            rotations = torch.matrix_exp(angles - angles.mT).to(signals.device)
            signals = signals.clone()
            for triple in self.triples:  # The sensors of one device turn together.
                signals[:, triple] = rotations @ signals[:, triple]
        return signals


def spread_by_class(indices: Array, targets: Array, most: int) -> list[Array]:
    """Take up to `most` of each class, at even distances, so that they come from all of its recordings."""
    classes = [indices[targets[indices] == target] for target in np.unique(targets[indices])]
    return [some[np.linspace(0, len(some) - 1, min(most, len(some))).astype(int)] for some in classes]


def _level_spread(samples: Array) -> float:
    return float(np.log(samples.std(axis=2, dtype=np.float64).mean(axis=1) + 1e-30).std())


def _turn_spread(triples: Array) -> float:
    """Return roughly the angle by which the samples' mean directions differ. On an accelerometer that is gravity's."""
    means = triples.mean(axis=2, dtype=np.float64)
    directions = means / (np.linalg.norm(means, axis=1, keepdims=True) + 1e-30)
    return math.sqrt(directions.var(axis=0).sum() / 2)


def triples_of(data: Dataset) -> tuple[tuple[int, int, int], ...]:
    """Find the channels that are a sensor's x, y and z: by their names or, without names, by their order."""
    channels, columns = data.contract.shape[0], data.contract.columns
    names = [name.lower() for name in (columns.features if columns else ()) if isinstance(name, str)]
    if len(names) == channels:
        spellings = [
            [name[: x.start()] + axis + name[x.end() :] for axis in "xyz"]
            for name in names
            for x in re.finditer("x", name)
        ]
        found = [(names.index(x), names.index(y), names.index(z)) for x, y, z in spellings if {y, z} <= set(names)]
    else:
        found = [(x, x + 1, x + 2) for x in range(0, channels, 3)] if channels in (3, 6, 9) else []
    judged = data.samples[np.arange(0, len(data.items), math.ceil(len(data.items) / 2000))]
    return tuple(triple for triple in found if _could_be_vectors(judged[:, triple]))


def _could_be_vectors(samples: Array) -> bool:
    means, deviations = samples.mean(axis=(0, 2), dtype=np.float64), samples.std(axis=(0, 2), dtype=np.float64)
    have_one_scale = deviations.max() < ALIKE_SCALES * deviations.min()
    return bool(have_one_scale and np.abs(means).max() < FARTHEST_ORIGIN * deviations.max())


def following_windows(data: Dataset, indices: Array) -> Tensor | None:
    """For each of these windows, return the place among them of the next one of its stretch, or else its own."""
    assert isinstance(data.contract, SignalContract)
    if not data.contract.windows or data.contract.windows.stride > data.contract.shape[1]:
        return None
    items, following = [data.items[index] for index in indices], torch.arange(len(indices))
    for place, (item, after) in enumerate(pairwise(items)):
        is_same_stretch = (item.id, item.group, item.label) == (after.id, after.group, after.label)
        if is_same_stretch and item.span and after.span:
            following[place] += after.span.start - item.span.start == data.contract.windows.stride
    return following


def slide(windows: Tensor, following: Tensor, reaches: Tensor) -> Tensor:
    """Cut each window anew, somewhere on the way to the following one, which starts its reach of steps later."""
    count, _, length = windows.shape
    joined = torch.cat([windows, following[..., length - int(reaches.max()) :]], 2)
    starts = (torch.rand(count) * reaches).long()
    return joined.unfold(2, length, 1)[torch.arange(count), :, starts]


def warp_signals(signals: Tensor) -> Tensor:
    """Speed half of the signals up and down a little along their length, and change their gain."""
    count, channels, length = signals.shape
    amount = SIGNAL_WARP * (torch.rand(count, 1, 1) < 0.5)
    drift = functional.interpolate(amount * torch.randn(count, 1, 4), length, mode="linear", align_corners=True)
    steps = (torch.arange(length) + drift * (length - 1) / 2).round().clamp(0, length - 1).long()
    warped = signals.gather(2, steps.to(signals.device).expand_as(signals))
    centre = warped.mean(2, keepdim=True)
    return centre + (warped - centre) * (1 + amount * torch.randn(count, channels, 1)).to(signals.device)


def change_speed(powers: Tensor) -> Tensor:
    """Stretch [sample, channel, frequency, time] along its frequencies, as when a machine slows under a load."""
    count, _, frequencies, _ = powers.shape
    speeds = (SPEED_CHANGE * torch.randn(count, 1, 1, 1)).exp()
    places = (torch.arange(frequencies)[:, None] * speeds).clamp(max=frequencies - 1).to(powers.device)
    below, above = (powers.take_along_dim(side.long(), 2) for side in (places.floor(), places.ceil()))
    return torch.lerp(below, above, places.frac())


def change_spectrograms(powers: Tensor) -> Tensor:
    """Change the timing, the pitch, the microphone, the background and the level, and hide a little.

    The powers are logarithms. Some samples change hardly at all, so that classes a small step apart stay apart.
    """
    count, _, bands, columns = powers.shape
    device = powers.device
    strength = 2 * torch.rand(count, 1, 1, 1, device=device)

    def either_way() -> Tensor:
        return 2 * torch.rand(count, 1, 1, 1, device=device) - 1

    def response() -> Tensor:
        knots = torch.randn(count, 1, 5, device=device)
        return functional.interpolate(knots, bands, mode="linear", align_corners=True)[..., None]

    def stripe(size: int) -> Tensor:
        distances = (torch.linspace(-1, 1, size, device=device) - either_way()).abs()
        return distances < 0.2 * strength * either_way().abs()

    none = torch.zeros_like(strength)
    timing = [(0.25 * either_way()).exp(), none, 0.2 * either_way()]
    pitch = [none, 1 + 0.05 * strength * either_way(), 0.1 * strength * either_way()]
    grid = functional.affine_grid(torch.cat(timing + pitch, 1).view(count, 2, 3), list(powers.shape), False)
    powers = functional.grid_sample(powers, grid, padding_mode="border", align_corners=False)
    powers = torch.logaddexp(powers + strength * response(), powers.amin((2, 3), keepdim=True))
    level = powers.exp().mean((2, 3), keepdim=True).log()
    background = level - 8 + 4 * either_way() + response() + 0.4 * torch.randn_like(powers)
    powers = torch.logaddexp(powers, background) + 0.7 * strength * torch.randn_like(strength)
    return torch.where(stripe(bands).mT | stripe(columns), powers.mean((2, 3), keepdim=True), powers)
