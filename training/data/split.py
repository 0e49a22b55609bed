"""Which samples are held out to measure the model.

Related samples form a group, and a group is held out whole. A hash of its name or content decides, not a
random draw, so the split hardly moves when data is added, renamed or trained with another seed.
"""

import hashlib
import math
import re
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from convserve.errors import InputError
from convserve.items import Array, Item
from convserve.reading.tables.layout import GROUPED
from convserve.store.contract import SignalContract

from .copies import kinship
from .dataset import Dataset

LARGE = 30_000  # above this, a twentieth is enough to measure with
WINDOWS_PER_BLOCK = 4
LEAST_RECORDINGS = 3
FOLDS = 5
HELD_OUT = -1  # the fold of the validation samples


class Split(NamedTuple):
    training: Array
    validation: Array
    by: str
    folds: Array  # for each sample, to cross-validate with


def split(data: Dataset, group: str | None) -> Split:
    draws, by = _draws(data, group)
    share = 0.1 if len(draws) <= LARGE else 0.05
    held = np.isin(draws, list(_held_groups(draws, data.targets, share, 5 if by == "sample" else 2)))
    training = np.flatnonzero(~held & ~_overlapping(data, held))
    if len(np.unique(data.targets[training])) < len(data.labels):  # so little data that overlap takes a class
        return Split(np.arange(len(held)), np.zeros(0, int), by, _folds(draws, data.targets))
    return Split(training, np.flatnonzero(held), by, np.where(held, HELD_OUT, _folds(draws, data.targets)))


def _folds(draws: Array, targets: Array) -> Array:
    """Deal the groups out in turn, class by class."""
    groups, firsts, group_of = np.unique(draws, return_index=True, return_inverse=True)
    turns: Array = np.lexsort((groups, targets[firsts])).argsort()
    return turns[group_of] % FOLDS


def _draws(data: Dataset, group: str | None) -> tuple[Array, str]:
    """Return a number from 0 to 1 for each sample, the same for all of a group."""
    if group:
        names = _named_groups(data, group)
        if len(set(names)) < 2:
            raise InputError(f"--group {group} puts every sample in one group, which leaves none to hold out.")
        return np.array([_hash(name.encode()) for name in names]), "group"
    if not (isinstance(data.contract, SignalContract) and data.contract.windows):
        return np.array([_hash(key) for key in kinship(data)]), "sample"
    recordings = [{item.group for item in data.items if item.label == label} for label in data.labels]
    if min(map(len, recordings)) >= LEAST_RECORDINGS:
        keys: list[object] = [item.group for item in data.items]
        by = "recording"
    else:
        shortest_class = int(np.bincount(data.targets).min()) * data.contract.windows.stride
        block = max(data.contract.shape[1], min(WINDOWS_PER_BLOCK * data.contract.shape[1], shortest_class // 5))
        keys, by = [(item.id, _start(item) // block) for item in data.items], "block of time"
    firsts: dict[object, float] = {}
    for key, exact in zip(keys, data.fingerprints, strict=True):
        if key not in firsts:
            firsts[key] = _hash(exact)
    return np.array([firsts[key] for key in keys]), by


def _named_groups(data: Dataset, group: str) -> list[str]:
    names = []
    for item in data.items:
        if item.group and item.group.startswith(GROUPED):
            names.append(item.group)
            continue
        try:
            match = re.search(group, item.id.removeprefix(data.root))
        except re.error:
            match = None
        if not match:
            raise InputError(f"--group {group} is neither a column of {item.id} nor a pattern found in its path.")
        names.append(match[match.lastindex or 0])
    return names


def _start(window: Item) -> int:
    return window.span.start if window.span else 0


def _hash(key: bytes) -> float:
    return int.from_bytes(hashlib.blake2b(key, digest_size=6).digest()) / 2**48


def _held_groups(draws: Array, targets: Array, share: float, least_groups: int) -> set[float]:
    """Hold out the draws below the share, then correct where chance leaves a class with too few or too many."""
    classes = [np.unique(draws[targets == target]).tolist() for target in np.unique(targets)]
    held = {draw for groups in classes for draw in groups if draw < share}
    for groups in classes:
        if len(groups) >= least_groups:
            least = max(1, math.floor(0.8 * share * len(groups)))
            if len(held.intersection(groups)) < least:
                held.update(groups[:least])
    for groups in classes:
        most = math.ceil(1.2 * share * len(groups)) if len(groups) >= least_groups else 0
        held.difference_update(sorted(held.intersection(groups))[most:])
    return held


def _overlapping(data: Dataset, held: Array) -> Array:
    """Mark the windows that share a step with a held-out one."""
    touched = np.zeros(len(held), bool)
    if isinstance(data.contract, SignalContract) and data.contract.windows:
        length, stride = data.contract.shape[1], data.contract.windows.stride
        reach = (length - 1) // stride * stride
        starts: dict[str, set[int]] = defaultdict(set)
        for index in np.flatnonzero(held):
            start = _start(data.items[index])
            starts[data.items[index].id].update(range(start - reach, start + reach + 1, stride))
        touched[:] = [_start(item) in starts[item.id] for item in data.items]
    return touched
