"""The labelled samples on which two versions can be compared."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from convserve.items import Array, Item
from convserve.limits import MAX_BATCH
from convserve.predictor import Predictor
from convserve.reading.options import TableFlags
from convserve.reports.evaluation import Evaluation, evaluate, training_fingerprints
from convserve.store.manifest import Bundle

from ..data.dataset import Dataset

SampleKey = tuple[str, int, int]
"""An id, a window's first step, and how often that pair has come up so far."""


class Outcome(NamedTuple):
    label: str
    is_right: bool
    was_learned: bool


class LabelledData:
    """The data of --test or --check. A version reads it by its own contract, and only once."""

    def __init__(self, flag: str, source: str | Path, flags: TableFlags | None) -> None:
        self.flag, self.source, self._flags = flag, source, flags
        self._results: dict[str, tuple[Evaluation, dict[SampleKey, Outcome]]] = {}

    def evaluation(self, bundle: Bundle) -> Evaluation:
        return self._result(bundle)[0]

    def outcomes(self, bundle: Bundle) -> dict[SampleKey, Outcome]:
        return self._result(bundle)[1]

    def _result(self, bundle: Bundle) -> tuple[Evaluation, dict[SampleKey, Outcome]]:
        model = bundle.manifest.model_dump_json(exclude={"metrics"})  # It is the same before and after publishing.
        if model not in self._results:
            self._results[model] = self._measure(bundle)
        return self._results[model]

    def _measure(self, bundle: Bundle) -> tuple[Evaluation, dict[SampleKey, Outcome]]:
        outcomes: dict[SampleKey, Outcome] = {}
        repeats: Counter[tuple[str, int]] = Counter()

        def note(item: Item, predicted: str, was_learned: bool) -> None:
            position = item.id, item.span.start if item.span else 0
            repeats[position] += 1
            outcomes[(*position, repeats[position])] = Outcome(str(item.label), predicted == item.label, was_learned)

        return evaluate(Predictor(bundle, device="cpu"), self.source, self._flags, note), outcomes


@dataclass(frozen=True)
class HeldOut:
    """Some of a run's samples, with what its network answered before it had learned from them."""

    data: Dataset
    indices: Array
    predicted: Array  # a class for each of the indices
    groups: Array  # Related samples, such as one speaker's, share a value. There is one for each of the data's samples.

    @property
    def labels(self) -> Array:
        labels: Array = np.array(self.data.labels)[self.data.targets[self.indices]]
        return labels

    @property
    def is_right(self) -> Array:
        is_right: Array = self.predicted == self.data.targets[self.indices]
        return is_right

    def known_to(self, bundle: Bundle) -> Array:
        """Mark those of whose group the version has learned any sample."""
        learned = training_fingerprints(bundle)
        was_learned = np.array([each in learned for each in self.data.fingerprints])
        return np.isin(self.groups[self.indices], self.groups[was_learned])

    def is_right_for(self, bundle: Bundle, chosen: Array) -> Array:
        """Run another version, which has the same labels and tensors, on the samples that `chosen` marks."""
        predictor, indices = Predictor(bundle, device="cpu"), self.indices[chosen]
        batches = (self.data.samples[indices[at : at + MAX_BATCH]] for at in range(0, len(indices), MAX_BATCH))
        predicted = np.concatenate([predictor.run(list(batch)).best(1)[:, 0] for batch in batches])
        is_right: Array = predicted == self.data.targets[indices]
        return is_right
