"""How well a model does on labelled data, in bounded memory."""

import hashlib
import heapq
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from convserve.errors import InputError, shorten, some
from convserve.items import Item, Sample
from convserve.predictor import Predictor
from convserve.preprocessing.signal import ShortStretchError
from convserve.reading.datasets.groups import Grouping, Origin, find_groups
from convserve.reading.options import TableFlags
from convserve.reports.interval import accuracy_interval
from convserve.store.manifest import FINGERPRINTS, NORMAL, UNUSUAL, Bundle

NO_LABEL = "There is no label. Use a folder per class, or give --label a column or a file name's pattern, as '^(.+?)_'."
CONFIDENCE_BINS = 15
KEPT_MISTAKES = 24
KEPT_PER_CLASS = 6
FINGERPRINT_BYTES = 8
MOST_GROUPS = 100_000  # The interval rests on the first so many, which makes it a little wider than it need be.


def fingerprint(sample: Sample) -> bytes:
    return hashlib.sha256(sample.tobytes()).digest()[:FINGERPRINT_BYTES]


def training_fingerprints(bundle: Bundle) -> set[bytes]:
    """An imported model has none."""
    known = bundle.read(FINGERPRINTS) if FINGERPRINTS in bundle.manifest.files else b""
    return {known[at : at + FINGERPRINT_BYTES] for at in range(0, len(known), FINGERPRINT_BYTES)}


class Mistake(NamedTuple):
    confidence: float
    order: int
    predicted: str
    item: Item


class Doubts(NamedTuple):
    """These are the training samples that deserve a look."""

    copies: list[list[Item]]  # Each list holds one sample several times.
    suspects: list[Mistake]  # Their labels are the likeliest to be wrong.

    @property
    def duplicates(self) -> list[list[Item]]:
        return [same for same in self.copies if len({item.label for item in same}) == 1]

    @property
    def contradictions(self) -> list[list[Item]]:
        return [same for same in self.copies if len({item.label for item in same}) > 1]

    def describe(self) -> list[str]:
        counts = {
            "Sets of samples that look the same but differ in label": len(self.contradictions),
            "Sets of duplicates": len(self.duplicates),
            "Labels that may be wrong": len(self.suspects),
        }
        return [f"{what}: {count:,}. The report lists them." for what, count in counts.items() if count]


@dataclass
class Evaluation:
    confusion: Counter[tuple[str, str]] = field(default_factory=Counter)  # (label, predicted)
    totals: Counter[str] = field(default_factory=Counter)
    unscored: Counter[str] = field(default_factory=Counter)  # These count as wrong. Some have no label.
    skipped: list[str] = field(default_factory=list)
    seen_in_training: int = 0
    mistakes: list[Mistake] = field(default_factory=list)  # a heap of the most confident
    examples: list[Item] = field(default_factory=list)
    grouping: Grouping = field(default_factory=lambda: Grouping("sample", {}))
    group_sizes: Counter[Any] = field(default_factory=Counter)
    _right_by_group: Counter[Any] = field(default_factory=Counter)
    _overconfidence: list[float] = field(default_factory=lambda: [0.0] * CONFIDENCE_BINS)

    def add(self, item: Item, predicted: str, confidence: float, group: Hashable) -> None:
        label = str(item.label)
        self._tally(group, label == predicted)
        self.totals[label] += 1
        self.confusion[label, predicted] += 1
        self._overconfidence[min(int(confidence * CONFIDENCE_BINS), CONFIDENCE_BINS - 1)] += confidence - (
            label == predicted
        )
        if self.totals[label] <= KEPT_PER_CLASS and len(self.examples) < 40 * KEPT_PER_CLASS:
            self.examples.append(item)
        if label != predicted:
            keep = heapq.heappush if len(self.mistakes) < KEPT_MISTAKES else heapq.heappushpop
            keep(self.mistakes, Mistake(confidence, self.samples, predicted, item))

    def add_unscored(self, item: Item, group: Hashable) -> None:
        self.unscored[item.label or ""] += 1
        self._tally(group, False)

    def _tally(self, group: Hashable, is_right: bool) -> None:
        if group in self.group_sizes or len(self.group_sizes) < MOST_GROUPS:
            self.group_sizes[group] += 1
            self._right_by_group[group] += is_right

    def join_origins(self) -> None:
        """Samples that were added by their origins are put in the groups that those make."""
        self.grouping = find_groups(self.group_sizes)
        for tally in (self.group_sizes, self._right_by_group):
            for origin in self.grouping.names:
                tally[self.grouping.names[origin]] += tally.pop(origin)

    @property
    def samples(self) -> int:
        return self.totals.total() + self.unscored.total()

    @property
    def sizes(self) -> Counter[str]:
        """Count the samples of each class, scored or not."""
        return self.totals + Counter({label: count for label, count in self.unscored.items() if label})

    @property
    def correct(self) -> int:
        return sum(self.confusion[label, label] for label in self.totals)

    @property
    def accuracy(self) -> float:
        return self.correct / self.samples

    @property
    def interval(self) -> tuple[float, float]:
        """The accuracy on all groups like these lies in it, with 95% confidence."""
        right = [self._right_by_group[group] for group in self.group_sizes]
        return accuracy_interval(self.accuracy, right, list(self.group_sizes.values()))

    @property
    def recall(self) -> dict[str, float]:
        return {label: self.confusion[label, label] / total for label, total in sorted(self.sizes.items())}

    @property
    def precision(self) -> dict[str, float]:
        predicted: Counter[str] = Counter()
        for (_, label), count in self.confusion.items():
            predicted[label] += count
        return {label: self.confusion[label, label] / count for label, count in sorted(predicted.items())}

    @property
    def metrics(self) -> dict[str, float]:
        return {
            "accuracy": self.accuracy,
            "balanced_accuracy": float(np.mean(list(self.recall.values()))),
            "worst_recall": min(self.recall.values()),
            "majority_baseline": max(self.sizes.values()) / self.samples,
            "calibration_error": sum(map(abs, self._overconfidence)) / self.totals.total(),
        }

    @property
    def recorded_metrics(self) -> dict[str, float]:
        """A program gets these, where a reader has the interval in words."""
        low, high = self.interval
        mean_confidence = (sum(self._overconfidence) + self.correct) / self.totals.total()
        return self.metrics | {"accuracy_low": low, "accuracy_high": high, "mean_confidence": mean_confidence}

    def describe_interval(self) -> str:
        low, high = self.interval
        words, groups = f"95% interval {low:.1%} to {high:.1%}", len(self.group_sizes)
        if self.grouping.kind == "sample":
            return words
        if groups == 1:
            return f"{words}, which is rough, since all these samples are of one group"
        each = [self._right_by_group[group] / size for group, size in self.group_sizes.items()]
        are_large = self.samples >= 10 * groups and min(each) < max(each)
        spread = f", which got from {min(each):.1%} to {max(each):.1%}" if are_large else ""
        return f"{words}, over {groups:,} {self.grouping.plural}{spread}"

    def describe(self) -> str:
        metrics, recall = self.metrics, self.recall
        lines = [
            f"accuracy: {self.accuracy:.2%} ({self.correct:,} of {self.samples:,})",
            f"  {self.describe_interval()}",
            f"  balanced accuracy {metrics['balanced_accuracy']:.2%}, worst recall {metrics['worst_recall']:.2%} "
            f"({shorten(min(recall, key=recall.__getitem__))}), majority baseline {metrics['majority_baseline']:.2%}, "
            f"calibration error {metrics['calibration_error']:.2%}",
        ]
        if self.seen_in_training:
            lines.append(
                f"  {self.seen_in_training:,} of these samples are training data, so the accuracy is higher than "
                "new data will give."
            )
        if self.skipped:
            wrong = f", of which {self.unscored.total():,} count as wrong" if self.unscored else ""
            lines += [f"Not scored: {len(self.skipped):,}{wrong}.", *(f"  {problem}" for problem in self.skipped[:20])]
        return "\n".join(lines)


def evaluate(
    predictor: Predictor,
    data: str | Path,
    flags: TableFlags | None = None,
    observe: Callable[[Item, str, bool], None] = lambda item, predicted, was_learned: None,
) -> Evaluation:
    """A sample of a class that the model lacks counts as wrong. So does one that cannot be scored."""
    result, bundle = Evaluation(), predictor.bundle
    trained_on = training_fingerprints(bundle)
    normal_name = bundle.manifest.training.get("normal_name")
    for item, answer in predictor.stream(data, flags, labelled=True):
        if normal_name and item.label:
            item.label = NORMAL if item.label in (NORMAL, normal_name) else UNUSUAL
        if answer and item.label:
            result.add(item, answer.label, answer.probability, Origin.of(item))
            was_learned = fingerprint(item.value) in trained_on
            result.seen_in_training += was_learned
            observe(item, answer.label, was_learned)
        else:
            result.skipped.append(f"{item.id}: {item.error or NO_LABEL}")
            if item.error and not isinstance(item.error, ShortStretchError):  # A remainder is no sample.
                result.add_unscored(item, Origin.of(item))
    if not result.totals:
        raise InputError(f"No sample of {data} can be scored. {' '.join(result.skipped[:1])}")
    if normal_name and NORMAL not in result.totals:
        raise InputError(
            f"{data} has no samples labelled {shorten(normal_name)} or {NORMAL!r}, which is how {bundle} knows the "
            "good ones. Label them so. Any other label counts as unusual."
        )
    if not set(result.totals) & set(predictor.labels):
        raise InputError(
            f"{data} has the labels {some(list(result.totals))}, and {bundle} has "
            f"{some(list(predictor.labels))}. Spell them alike, or name another column with --label."
        )
    result.join_origins()
    return result
