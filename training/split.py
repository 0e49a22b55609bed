"""Which samples are held out to measure the model."""

import math

import numpy as np

from convserve.bundle.contract import SignalContract
from convserve.inputs.raw import Array

from .dataset import Dataset

SHARE = 0.1
MOST = 3000  # enough to know an accuracy of 99% to 0.2 points
LEAST_PER_CLASS = 5


def split(data: Dataset, seed: int) -> tuple[Array, Array]:
    """Training and validation indices, with each class in proportion."""
    random = np.random.default_rng(seed)
    share = min(SHARE, MOST / len(data.targets))
    windows = data.contract.windows if isinstance(data.contract, SignalContract) else None
    overlapping = math.ceil(data.contract.shape[1] / windows.stride) - 1 if windows else 0
    train, validation = [], []
    for target in range(len(data.labels)):
        members = np.flatnonzero(data.targets == target)
        if not windows:
            members = random.permutation(members)
        if len(members) < LEAST_PER_CLASS + overlapping:
            train.append(members)
            continue
        # Windows are held out from the end in time, and those that overlap them are dropped.
        held = max(1, round(share * (len(members) - overlapping)))
        train.append(members[: -held - overlapping])
        validation.append(members[-held:])
    return np.concatenate(train), np.concatenate(validation or [np.zeros(0, int)])
