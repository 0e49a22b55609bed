"""The simple method that a trained network must beat on recordings: log spectra and logistic regression.

    python -m benchmarks.signal_baseline FOLDER [the flags of convserve train, as a JSON object]

FOLDER holds train/ and test/. Only reading and windowing are convserve's own.
"""

import json
import sys
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from convserve.training.data.dataset import gather
from convserve.training.networks.spectral import mel_bank
from convserve.training.options import Options
from rich.console import Console
from torch.nn import functional

from convserve.preprocessing import preprocessor_for
from convserve.reading.options import ReadOptions
from convserve.reading.sources import read


def log_spectrum(signals: torch.Tensor) -> torch.Tensor:
    spectra: torch.Tensor = torch.fft.rfft(signals * torch.hann_window(signals.shape[2])).abs()
    return (spectra + 1e-6).log().flatten(1)


def log_mel(signals: torch.Tensor) -> torch.Tensor:
    """Return 32 bands at 16 times, less their mean, which is the clip's level."""
    frames = torch.stft(signals.mean(1), 256, 128, window=torch.hann_window(256), return_complex=True)
    powers = functional.adaptive_avg_pool1d(mel_bank(256, 32, 700 / 8000) @ frames.abs().square(), 16).flatten(1)
    return (powers / powers.mean(1, keepdim=True) + 1e-4).log()


def logistic_regression(x: torch.Tensor, y: torch.Tensor, unseen: torch.Tensor) -> torch.Tensor:
    """Return the classes of `unseen`. The features are standardised, and the weights have the usual unit prior."""
    std, mean = torch.std_mean(x, 0)
    x, unseen = ((features - mean) / (std + 1e-6) for features in (x, unseen))
    weight = torch.zeros(int(y.max()) + 1, x.shape[1], requires_grad=True)
    bias = torch.zeros(len(weight), requires_grad=True)
    optimiser = torch.optim.LBFGS([weight, bias], max_iter=200, line_search_fn="strong_wolfe")

    def measure() -> torch.Tensor:
        optimiser.zero_grad()
        loss = functional.cross_entropy(functional.linear(x, weight, bias), y) + weight.square().sum() / (2 * len(x))
        loss.backward()
        return loss

    optimiser.step(measure)
    return functional.linear(unseen, weight, bias).argmax(1)


def baseline(folder: Path, flags: dict[str, Any]) -> float:
    """Return the test accuracy, from the spectrum of each window or the log-mel spectrogram of each clip."""
    options = Options.checked(flags)
    data = gather(folder / "train", options, Console(quiet=True))
    reading = ReadOptions.for_model(data.contract, data.labels, flags=options.table, labelled=True)
    items = chain.from_iterable(preprocessor_for(data.contract).stream(read(folder / "test", reading)))
    tests = [item for item in items if not item.error]
    describe = log_spectrum if options.window else log_mel
    x, unseen = (describe(torch.from_numpy(np.array(values))) for values in (data.samples, [t.value for t in tests]))
    predicted = logistic_regression(x, torch.from_numpy(data.targets), unseen)
    return float(np.mean([data.labels[index] == item.label for index, item in zip(predicted, tests, strict=True)]))


if __name__ == "__main__":
    print(f"{100 * baseline(Path(sys.argv[1]), json.loads(sys.argv[2]) if sys.argv[2:] else {}):.2f}")
