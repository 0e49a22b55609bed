"""How slowly a signal may be sampled before a trained model would answer otherwise."""

import numpy as np
import torch

from convserve.items import Array
from convserve.preprocessing.resampling import resampled

from ..networks.network import Network
from .loop import Inputs, logits_of

RESAMPLED = 200  # samples
SHARES = (3 / 4, 1 / 2, 1 / 3, 1 / 4, 1 / 8)  # A third lets 16 kHz reach a model of 48 kHz.
LEAST_AGREEMENT = 0.99
MOST_PROBABILITY_MOVED = 0.02  # on average


def lowest_rate_share(network: Network, samples: Array, device: torch.device) -> float | None:
    """Return the smallest share of the rate down to which the answers stay, or None if all of it is needed."""

    def answers(signals: Array) -> torch.Tensor:
        return logits_of(network, Inputs(signals, np.arange(len(signals)), device)).softmax(1)

    length, expected, lowest = samples.shape[2], answers(samples), None
    for share in SHARES:
        slower = [resampled(resampled(sample, max(2, round(share * length))), length) for sample in samples]
        got = answers(np.array(slower, np.float32))
        agreement = (got.argmax(1) == expected.argmax(1)).float().mean()
        if agreement < LEAST_AGREEMENT or (got - expected).abs().amax(1).mean() > MOST_PROBABILITY_MOVED:
            break
        lowest = share
    return lowest
