"""Networks whose only weights are the head's. They are solved in closed form, and cross-validated on the way."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from convserve.items import Array

from ..data.dataset import Dataset
from ..data.signal_augment import Sensor, change_speed, spread_by_class
from ..data.split import Split
from ..networks.network import Network
from ..networks.spectral import LogPower
from ..options import Options
from .calibration import best_temperature
from .discriminant import NEVER, Discriminant, Views, class_bias
from .judgement import CROSS_VALIDATION, Judgement, Learned
from .loop import VALUES_AT_ONCE

RIDGES = (10.0, 1.0, 0.1, 1e-2, 1e-3, 1e-4, 1e-5)
MOST_SAMPLES = 20_000  # More would cost memory, and change a linear head no further.
DOUBLINGS = 12  # A discriminant can be thousands of times too sure.


class Fit(NamedTuple):
    loss: float
    temperature: float
    ridge: float
    logits: Tensor  # out of fold, for each view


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


def calibrated(logits: Tensor, targets: Tensor, doublings: int) -> tuple[float, float] | None:
    """Return the loss and the temperature. Where a fold holds all of a class, its rows are left out."""
    is_answered = (logits > NEVER / 2).all(1)
    return best_temperature(logits[is_answered], targets[is_answered], doublings) if is_answered.any() else None


def cross_validate(discriminant: Discriminant, views: Views) -> Fit:
    """Return the ridge whose answers, on folds that it never saw, have the lowest loss."""
    targets, fits = views.targets, []
    for ridge, logits in zip(RIDGES, discriminant.out_of_fold(RIDGES), strict=True):
        loss, temperature = calibrated(logits, targets, DOUBLINGS) or (0, 1)
        fits.append(Fit(loss, temperature, ridge, logits))
    return min(fits, key=lambda fit: fit.loss)


@torch.no_grad()
def solve(network: Network, data: Dataset, split: Split, options: Options) -> Learned:
    everything, per_class = np.arange(len(data.items)), max(2, MOST_SAMPLES // len(data.labels))
    indices = np.concatenate(spread_by_class(everything, data.targets, per_class))
    torch.manual_seed(options.seed)
    views = views_of(network, data, split, indices, options.augment)
    discriminant = Discriminant(views, len(data.labels))
    fit = cross_validate(discriminant, views)
    weight, bias = discriminant.linear(fit.ridge)
    network.head.weight[:] = weight / fit.temperature
    network.head.bias[:] = bias / fit.temperature + class_bias(data.targets)
    judged = np.flatnonzero(split.is_judged[indices])
    logits = fit.logits[torch.from_numpy(judged)] / fit.temperature + class_bias(data.targets)
    judgement = Judgement(indices[judged], logits, CROSS_VALIDATION, fit.temperature) if len(judged) else None
    return Learned(network, everything, judgement)
