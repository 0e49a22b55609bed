"""Which network suits some signals, judged by a linear head on what each would see before any training."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.swa_utils import update_bn

from convserve.items import Array
from convserve.store.contract import SignalContract

from ..data.dataset import Dataset
from ..data.signal_augment import spread_by_class
from ..data.split import Split, spread
from ..networks.layers import build
from ..networks.presets import LOWEST_MEL_RATE, SHORTEST_FOR_SPECTRA, SOLVED, design
from ..options import Options
from .discriminant import Discriminant, Views
from .signals import fit_first_layers, nature_of
from .solving import cross_validate, views_of

PROBED_SAMPLES, PROBED_VALUES, PROBED_AT_ONCE = 500, 4_000_000, 200_000
LEAST_PER_CLASS = 10  # however many values that takes
LEAST_LENGTH = 256  # Shorter signals gain nothing from a spectrum.
LEAST_CYCLES = 16
STEADY_LEVEL = 0.4  # of the loudest quarter, which the quietest reaches
LARGEST_PROFILE = 4096
OWN_SHARE = 0.05  # of the variance; below it, the samples are nearly all one shape
FEW_ERRORS = 0.01
SEES = {
    "cnn1d": "the waveform",
    "spectrogram": "a log-mel spectrogram",
    "spectrum": "the log spectrum",
    "profile": "each point in its place",
}


class Pick(NamedTuple):
    arch: str
    accuracies: dict[str, float]

    def describe(self) -> str:
        scores = ", ".join(f"{arch} {accuracy:.0%}" for arch, accuracy in self.accuracies.items())
        probed = f" Quick linear probes scored {scores}." if scores else ""
        return f"Chose {self.arch}, which works on {SEES[self.arch]}.{probed} To choose yourself, give --arch."


def choose_for_signals(data: Dataset, split: Split, options: Options) -> Pick:
    """Every fold is looked at, since there may be only two. No seed changes the pick."""
    contract = data.contract
    assert isinstance(contract, SignalContract)
    candidates = _candidates(contract, options)
    if len(candidates) == 1:
        return Pick(candidates[0], {})
    count = min(PROBED_SAMPLES, PROBED_VALUES // math.prod(contract.shape))
    per_class = max(LEAST_PER_CLASS, count // len(data.labels))
    indices = np.concatenate(spread_by_class(np.arange(len(data.items)), data.targets, per_class))
    errors = {arch: _errors(arch, data, split, indices, options.augment) for arch in candidates}
    x = torch.from_numpy(data.samples[indices])
    is_sound = (contract.rate or 0) >= LOWEST_MEL_RATE
    return Pick(_winner(errors, x, is_sound), {arch: 1 - wrong / len(x) for arch, wrong in errors.items()})


def choose_for_one_class(data: Dataset) -> Pick:
    """A window or a vibration begins at any phase, so only its spectrum can be compared with another's."""
    contract = data.contract
    assert isinstance(contract, SignalContract)
    x = torch.from_numpy(data.samples[spread(np.arange(len(data.items)), PROBED_SAMPLES)])
    has_any_phase = bool(contract.windows or contract.variable_length) or (_oscillates(x) and not _is_one_shape(x))
    return Pick("spectrum" if has_any_phase and contract.shape[1] >= SHORTEST_FOR_SPECTRA else "profile", {})


def _candidates(contract: SignalContract, options: Options) -> list[str]:
    candidates = ["cnn1d"]
    if options.layer_flags:
        return candidates
    if contract.shape[1] >= LEAST_LENGTH:
        candidates += ["spectrogram", "spectrum"]
    points_keep_their_place = not (contract.windows or contract.variable_length)
    if points_keep_their_place and math.prod(contract.shape) <= LARGEST_PROFILE:
        candidates.append("profile")
    return [arch for arch in candidates if not (arch in SOLVED and options.descent_flags)]


def _winner(errors: dict[str, int], x: Tensor, is_sound: bool) -> str:
    """Training improves a convolutional network far beyond its probe, and a solved one not at all.

    So the waveform gives way only to a probe that is clearly better, or as good on signals of the kind that it suits.
    """
    suits = {"spectrogram": _oscillates(x), "spectrum": _oscillates(x) and _is_steady(x), "profile": _is_one_shape(x)}
    winner = "spectrogram" if is_sound and "spectrogram" in errors else "cnn1d"
    for arch, wrong in errors.items():
        if arch == "spectrogram" and not suits[arch]:
            continue  # Its augmentation would drown the little that a smooth curve shows there.
        gain, chance = errors[winner] - wrong, 2 * math.sqrt(errors[winner] + wrong)
        is_as_good = (wrong <= FEW_ERRORS * len(x) and gain >= -chance) if arch in SOLVED else gain >= 0
        is_clearly_better = gain > chance and gain > wrong
        if is_clearly_better or (is_as_good and suits.get(arch)):
            winner = arch
    return winner


def _oscillates(x: Tensor) -> bool:
    crossings = (x > x.mean(2, keepdim=True)).diff().sum(2)
    return bool(crossings.amax(1).median() >= 2 * LEAST_CYCLES)


def _is_steady(x: Tensor) -> bool:
    """An average over time suits a hum, and not a word, though it may tell a few speakers' words apart."""
    levels = torch.stack([quarter.std(2).mean(1) for quarter in x.tensor_split(4, 2)])
    return bool((levels.amin(0) > STEADY_LEVEL * levels.amax(0)).float().mean() > 0.5)


def _is_one_shape(x: Tensor) -> bool:
    x = x - x.mean(2, keepdim=True)
    return bool(x.var(0).mean() < OWN_SHARE * x.var(2).mean())


@torch.no_grad()
def _errors(arch: str, data: Dataset, split: Split, indices: Array, augment: bool) -> int:
    """Count the samples that a head on the untrained network gets wrong, when it never saw their fold."""
    shape, samples = data.contract.shape, data.samples[indices]
    torch.manual_seed(0)
    network = build(design(Options(arch=arch), shape, len(data.labels), nature_of(data))[1], shape)
    fit_first_layers(network, samples)
    if arch in SOLVED:
        views = views_of(network, data, split, indices, augment)
    else:
        x, at_once = torch.from_numpy(samples), max(2, PROBED_AT_ONCE // math.prod(shape))
        if arch == "cnn1d":
            update_bn([x[:: math.ceil(len(x) / at_once)]], network)
        summarise = _responses if arch == "cnn1d" else _course
        features = torch.cat([summarise(network.body, batch) for batch in torch.split(network.normalise(x), at_once)])
        targets, folds = (torch.from_numpy(values[indices]) for values in (data.targets, split.folds))
        views = Views(features.double(), targets, folds)
    is_wrong = cross_validate(Discriminant(views, len(data.labels)), views).logits.argmax(1) != views.targets
    return int(is_wrong[: len(indices)].sum())


def _responses(body: nn.Sequential, x: Tensor) -> Tensor:
    """Return the mean and the peak of every random filter."""
    responses = []
    for layer in body:
        x = layer(x)
        if isinstance(layer, nn.ReLU):
            responses += [x.mean(2), x.amax(2)]
    return torch.cat(responses, 1)


def _course(body: nn.Sequential, x: Tensor) -> Tensor:
    """Return each band's level in each quarter of the time, and how much it varies."""
    powers = body[0](x)
    quarters = functional.adaptive_avg_pool2d(powers, (powers.shape[2], 4))
    return torch.cat([quarters.flatten(1), powers.std(3).flatten(1)], 1)
