"""Networks whose only weights are the head's. They are solved in closed form, and cross-validated on the way."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from convserve.items import Array

from ..data.dataset import Dataset
from ..data.signal_augment import Sensor, change_speed, spread_by_class
from ..data.split import HELD_OUT, Split
from ..networks.network import Network
from ..networks.spectral import LogPower
from ..options import Options
from .calibration import best_temperature
from .discriminant import NEVER, Discriminant, Views
from .loop import VALUES_AT_ONCE

RIDGES = (10.0, 1.0, 0.1, 1e-2, 1e-3, 1e-4, 1e-5)
MOST_SAMPLES = 20_000  # More would cost memory, and change a linear head no further.
DOUBLINGS = 12  # A discriminant can be thousands of times too sure.


class Fit(NamedTuple):
    loss: float
    temperature: float
    ridge: float
    is_wrong: Tensor  # for each view


@torch.no_grad()
def views_of(network: Network, data: Dataset, split: Split, indices: Array, augment: bool) -> Views:
    """Return the samples' features and, after them, those of a changed copy of each.

    A profile gets no copies: its values stand side by side and not in time, so a sensor's changes do not apply.
    """
    sensor = Sensor(data, indices) if augment and isinstance(network.body[0], LogPower) else None
    plain, changed = [], []
    at_once = max(1, VALUES_AT_ONCE // data.samples[0].size)
    for samples in torch.split(torch.from_numpy(data.samples[indices]), at_once):
        x = samples.to(network.head.weight.device)
        plain.append(network.features(x))
        if sensor:
            powers = network.body[0](network.normalise(sensor.vary(x)))
            changed.append(network.body[1:](change_speed(powers)))
    rows = np.tile(indices, 2 if sensor else 1)
    features = torch.cat(plain + changed).cpu().double()
    return Views(features, torch.from_numpy(data.targets[rows]), torch.from_numpy(split.folds[rows]))


def cross_validate(discriminant: Discriminant, views: Views) -> Fit:
    """Return the ridge whose answers, on folds that it never saw, have the lowest loss."""
    judged = views.folds != HELD_OUT
    targets, fits = views.targets[judged], []
    for ridge, logits in zip(RIDGES, discriminant.out_of_fold(RIDGES, HELD_OUT)[:, judged], strict=True):
        # Where a fold holds all of a class, its logit is no answer, and must not set the temperature.
        is_answered = (logits > NEVER / 2).all(1)
        loss, temperature = (
            best_temperature(logits[is_answered], targets[is_answered], DOUBLINGS) if is_answered.any() else (0, 1)
        )
        fits.append(Fit(loss, temperature, ridge, logits.argmax(1) != targets))
    return min(fits, key=lambda fit: fit.loss)


class Solver:
    def __init__(self, data: Dataset, split: Split, options: Options) -> None:
        self._data, self._split, self._options = data, split, options

    def learn(self, network: Network) -> None:
        views = self._views(network, self._split.training)
        discriminant = Discriminant(views, len(self._data.labels))
        self._fit = cross_validate(discriminant, views)
        self._set_head(network, discriminant)

    def finish_on_all(self, network: Network) -> None:
        views = self._views(network, np.arange(len(self._data.items)))
        self._set_head(network, Discriminant(views, len(self._data.labels)))

    def _views(self, network: Network, indices: Array) -> Views:
        per_class = max(2, MOST_SAMPLES // len(self._data.labels))
        indices = np.concatenate(spread_by_class(indices, self._data.targets, per_class))
        torch.manual_seed(self._options.seed)
        return views_of(network, self._data, self._split, indices, self._options.augment)

    @torch.no_grad()
    def _set_head(self, network: Network, discriminant: Discriminant) -> None:
        weight, bias = discriminant.linear(self._fit.ridge)
        # As in training by steps, a common class is favoured by the square root of its size.
        sizes = torch.from_numpy(np.bincount(self._data.targets))
        network.head.weight[:] = weight / self._fit.temperature
        network.head.bias[:] = bias / self._fit.temperature + (sizes / sizes.max()).log() / 2
