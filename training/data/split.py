"""Which samples are left out together to measure the model.

Related samples form a group, and a group lies in one fold. A hash of its name or content decides, not a
random draw, so the held-out fold hardly moves when data is added, renamed or trained with another seed.
"""

import hashlib
import math
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from convserve.items import Array
from convserve.reading.datasets.groups import WINDOWS_PER_BLOCK, Grouping, Origin, find_groups
from convserve.store.contract import SignalContract

from .copies import kinship
from .dataset import Dataset

LARGE = 30_000  # Above this many samples, a twentieth is enough to measure with, and too little to miss.
WANTED_GROUPS = 8  # The held-out share grows up to a fifth to hold this many, since an interval rests on their number.
ENOUGH_SAMPLES, ENOUGH_GROUPS = 100, 4
OTHER_FOLDS = 4
HELD_OUT = -1  # This fold measures a network that is trained only once.
ALWAYS_TRAINED = -2  # No network could know the class of these samples if they were left out.


class Split(NamedTuple):
    grouping: Grouping
    groups: Array  # a number for each sample, the same for related ones
    folds: Array  # for each sample
    is_judged: Array  # Such a sample gives a fair test of a network that never saw its fold.

    @property
    def training(self) -> Array:
        return self.outside(HELD_OUT)

    @property
    def validation(self) -> Array:
        return self.judged_in(HELD_OUT)

    def outside(self, fold: int) -> Array:
        return np.flatnonzero(self.folds != fold)

    def judged_in(self, fold: int) -> Array:
        return np.flatnonzero(self.is_judged & (self.folds == fold))

    @property
    def judged_folds(self) -> list[int]:
        return sorted(set(self.folds[self.is_judged].tolist()))

    @property
    def holds_out_enough(self) -> bool:
        """The held-out fold alone gives a useful interval, and a temperature."""
        return len(self.validation) >= ENOUGH_SAMPLES and len(np.unique(self.groups[self.validation])) >= ENOUGH_GROUPS

    @property
    def holds_out_nothing_of_note(self) -> bool:
        return HELD_OUT not in self.folds or (self.grouping.kind == "sample" and len(self.folds) > LARGE)


def split(data: Dataset, group: str | None) -> Split:
    """Kept inputs are never left out. They are the hardest cases, and nothing says which of them are related."""
    own = len(data.items) - data.kept
    per_sample = {name: getattr(data, name)[:own] for name in ("targets", "items", "fingerprints", "outlines")}
    grouping, groups, folds, is_judged = _split(replace(data, **per_sample), group)
    if data.kept:
        kept = set(data.fingerprints[own:])
        is_judged &= np.array([each not in kept for each in data.fingerprints[:own]])
    return Split(
        grouping,
        np.append(groups, groups.max() + 1 + np.arange(data.kept)),
        np.append(folds, np.full(data.kept, ALWAYS_TRAINED)),
        np.append(is_judged, np.zeros(data.kept, bool)),
    )


def _split(data: Dataset, group: str | None) -> Split:
    block_steps = _block_steps(data)
    origins = [Origin.of(item, block_steps) for item in data.items]
    grouping = find_groups(Counter(origins), group, data.root)
    draws = _draws(data, grouping, origins)
    groups = np.unique(draws, return_inverse=True)[1]
    share = 0.1 if len(draws) <= LARGE else 0.05
    if grouping.kind != "sample":
        share = float(np.clip(WANTED_GROUPS / (groups.max() + 1), share, 0.2))
    held = np.isin(draws, list(_held_groups(draws, data.targets, share, 5 if grouping.kind == "sample" else 2)))
    folds = np.full(len(draws), HELD_OUT)
    folds[~held] = _dealt(draws[~held], data.targets[~held])
    for target in np.unique(data.targets):
        if not np.ptp(folds[data.targets == target]):
            folds[data.targets == target] = ALWAYS_TRAINED
    is_known_elsewhere = _overlaps_another_fold(data, folds) | has_a_copy_in_another_fold(data, folds)
    return Split(grouping, groups, folds, (folds != ALWAYS_TRAINED) & ~is_known_elsewhere)


def has_a_copy_in_another_fold(data: Dataset, folds: Array) -> Array:
    """Groups go by their names, and one recording may have been saved under two."""
    folds_with = Counter(fingerprint for fingerprint, _ in set(zip(data.fingerprints, folds.tolist(), strict=True)))
    return np.array([folds_with[fingerprint] > 1 for fingerprint in data.fingerprints])


def spread(indices: Array, most: int) -> Array:
    return indices[:: math.ceil(len(indices) / most)]


def _block_steps(data: Dataset) -> int | None:
    """Blocks shrink so that the shortest class has several, but keep a window that overlaps no other block."""
    if not (isinstance(data.contract, SignalContract) and data.contract.windows):
        return None
    length, stride = data.contract.shape[1], data.contract.windows.stride
    shortest_class = int(np.unique(data.targets, return_counts=True)[1].min()) * stride
    return max(length if stride >= length else 2 * length, min(WINDOWS_PER_BLOCK * length, shortest_class // 5))


def _draws(data: Dataset, grouping: Grouping, origins: list[Origin]) -> Array:
    """Return a number from 0 to 1 for each sample, the same for all of a group."""
    if grouping.kind == "group":
        return np.array([_hash(grouping.names[origin].encode(errors="replace")) for origin in origins])
    keys = kinship(data)
    if grouping.kind != "sample":
        firsts: dict[str, bytes] = {}
        keys = [firsts.setdefault(grouping.names[origin], key) for origin, key in zip(origins, keys, strict=True)]
    return np.array([_hash(key) for key in keys])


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


def _dealt(draws: Array, targets: Array) -> Array:
    """Deal the groups out to the folds in turn, class by class."""
    groups, firsts, group_of = np.unique(draws, return_index=True, return_inverse=True)
    turns: Array = np.lexsort((groups, targets[firsts])).argsort()
    return turns[group_of] % OTHER_FOLDS


def _overlaps_another_fold(data: Dataset, folds: Array) -> Array:
    """Mark the windows that share a step with a window of another fold."""
    overlaps = np.zeros(len(folds), bool)
    spans = [(item.id, item.span.start, item.span.end) if item.span else (item.id, 0, 0) for item in data.items]
    if _block_steps(data):
        for index, (id, start, end) in enumerate(spans):
            for later in range(index + 1, len(spans)):  # A recording's windows come in order.
                if spans[later][0] != id or not start < spans[later][1] < end:
                    break
                if folds[later] != folds[index]:
                    overlaps[[index, later]] = True
    return overlaps
