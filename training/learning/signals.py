"""What training does for signals alone: fitting the fixed first layers, and drawing the batches."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from convserve.items import Array
from convserve.store.contract import SignalContract

from ..data.dataset import Dataset
from ..data.signal_augment import Sensor, change_spectrograms, following_windows, slide, triples_of, warp_signals
from ..networks.modules import Centre, Magnitudes
from ..networks.network import Network
from ..networks.presets import Nature
from ..networks.spectral import LogPower
from ..options import Options
from .loop import Inputs, Lesson, Trainer, logits_of

WAVEFORM_STEPS = 1500
FEWEST_MUON_STEPS, MUON_STEPS_PER_ROOT = 300, 35  # It learns a small set in fewer, by the root of the samples.
SPECTROGRAM_STEPS = 1500
JUDGED_FOR_PROFILE = 500


def nature_of(data: Dataset) -> Nature:
    return Nature(data.contract.rate, triples_of(data)) if isinstance(data.contract, SignalContract) else Nature()


def fit_first_layers(network: Network, samples: Array) -> None:
    mean, std = samples.mean(axis=(0, 2), dtype=np.float64), samples.std(axis=(0, 2), dtype=np.float64)
    std[std <= np.maximum(1e-7 * np.abs(mean), 1e-15)] = 1  # a constant channel
    if isinstance(first := network.body[0], Magnitudes):
        for triple in map(list, first.triples):  # A vector's length needs its true origin, and one scale.
            mean[triple], std[triple] = 0, std[triple].max()
    network.normalise.set(mean, std)
    for place, layer in enumerate(network.body):
        if isinstance(layer, Centre):
            judged = np.arange(0, len(samples), math.ceil(len(samples) / JUDGED_FOR_PROFILE))
            before = nn.Sequential(network.normalise, network.body[:place])
            layer.profile[:] = logits_of(before, Inputs(samples, judged, torch.device("cpu"))).mean(0)


def signal_trainer(network: Network, data: Dataset, indices: Array, options: Options, device: torch.device) -> Trainer:
    x, y = Inputs(data.samples, indices, device), torch.from_numpy(data.targets[indices]).to(device)
    if isinstance(network.body[0], LogPower):
        return Trainer(network, x, y, options, _on_spectrograms(network, x, options))
    return Trainer(network, x, y, options, _on_waveforms(network, x, data, indices, options))


def _on_spectrograms(network: Network, x: Inputs, options: Options) -> Lesson:
    """The front end learns nothing, so it runs once, and a step costs the same however long the signals are."""
    modules = list(network.for_training().children())
    powers = logits_of(nn.Sequential(*modules[:2]), x)

    def draw(batch: Tensor, done: float) -> Tensor:
        return change_spectrograms(powers[batch]) if options.augment else powers[batch]

    return Lesson(nn.Sequential(*modules[2:]), draw, SPECTROGRAM_STEPS, draws_pictures=True)


def _on_waveforms(network: Network, x: Inputs, data: Dataset, indices: Array, options: Options) -> Lesson:
    assert isinstance(data.contract, SignalContract)
    sensor, following = Sensor(data, indices), following_windows(data, indices)
    stride = data.contract.windows.stride if data.contract.windows else 0

    def draw(batch: Tensor, done: float) -> Tensor:
        signals = x[batch]
        if not options.augment:
            return signals
        if following is not None:
            signals = slide(signals, x[following[batch]], stride * (following[batch] != batch))
        return sensor.vary(warp_signals(signals))

    steps = round(WAVEFORM_STEPS * min(1, (512 / x.shape[-1]) ** 0.5))
    if options.optimizer == "muon":
        steps = min(steps, max(FEWEST_MUON_STEPS, round(MUON_STEPS_PER_ROOT * math.sqrt(len(x)))))
    return Lesson(network.for_training(), draw, steps, draws_pictures=False)
