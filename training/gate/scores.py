"""Accuracies with their noise, and the two questions that are asked of them."""

import math
from collections import Counter
from collections.abc import Mapping
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from convserve.items import Array
from convserve.store.manifest import Manifest

CLEAR = NormalDist().inv_cdf(0.95)  # Chance gives a gap of this many standard errors once in twenty times.
INTERVAL = NormalDist().inv_cdf(0.975)  # A recorded interval reaches this many standard errors each way.
LEAST_GAIN = 0.1  # of the way from guessing to no mistakes
MOST_LOSS = 0.1  # A larger loss is never put down to noise, however few the samples.


class Skill(NamedTuple):
    """The mean of the classes' recalls. Every way of guessing scores the same on it, however rare a class is."""

    balanced_accuracy: float
    class_sizes: list[float]
    guessing: float

    @classmethod
    def measured(cls, labels: Array, is_right: Array, model_labels: tuple[str, ...]) -> "Skill | None":
        """Samples of one class cannot tell a model from one that always gives that answer."""
        sizes, right = Counter(labels.tolist()), Counter(labels[is_right].tolist())
        known = [label for label in model_labels if sizes[label]]
        if len(known) < 2:
            return None
        recalls = [right[label] / sizes[label] for label in known]
        return cls(float(np.mean(recalls)), [sizes[label] for label in known], 1 / len(known))

    @classmethod
    def recorded(cls, manifest: Manifest) -> "Skill | None":
        figure, balanced = Figure.recorded(manifest), manifest.metrics.get("validation_balanced_accuracy")
        if figure is None or balanced is None or manifest.metrics.get("validation_majority_baseline") == 1:
            return None
        counts = manifest.training.get("label_counts")
        shares = np.array(list(counts.values()) if isinstance(counts, Mapping) else [1] * len(manifest.labels), float)
        return cls(balanced, (figure.samples * shares / shares.sum()).clip(1).tolist(), 1 / len(shares))

    def clearly_beats_guessing(self) -> bool:
        return self.balanced_accuracy >= self._least_clear()

    def is_from_too_few(self) -> bool:
        """Tell whether even a model that made no mistake could have been guessing."""
        return self._least_clear() > 1

    def _least_clear(self) -> float:
        variance = self.guessing * (1 - self.guessing) * sum(1 / size for size in self.class_sizes)
        noise = math.sqrt(variance) / len(self.class_sizes)
        return self.guessing + max(CLEAR * noise, LEAST_GAIN * (1 - self.guessing))


class Figure(NamedTuple):
    accuracy: float
    samples: int
    standard_error: float

    @classmethod
    def of(cls, accuracy: float, samples: int) -> "Figure":
        smoothed = (accuracy * samples + 1) / (samples + 2)  # A perfect score on few samples is uncertain too.
        return cls(accuracy, samples, math.sqrt(smoothed * (1 - smoothed) / samples))

    @classmethod
    def recorded(cls, manifest: Manifest) -> "Figure | None":
        """It comes from training's validation, or from an import's --check."""
        metrics, samples = manifest.metrics, manifest.training.get("validation_samples")
        if "check_accuracy" in metrics:
            return cls.of(metrics["check_accuracy"], int(metrics["check_samples"]))
        if "validation_accuracy" not in metrics or not isinstance(samples, int) or not samples:
            return None
        if "validation_accuracy_low" not in metrics:
            return cls.of(metrics["validation_accuracy"], samples)
        width = metrics["validation_accuracy_high"] - metrics["validation_accuracy_low"]
        return cls(metrics["validation_accuracy"], samples, width / 2 / INTERVAL)


class Comparison(NamedTuple):
    new: float
    old: float
    standard_error: float  # of the difference

    @classmethod
    def of_figures(cls, new: Figure, old: Figure) -> "Comparison":
        return cls(new.accuracy, old.accuracy, math.hypot(new.standard_error, old.standard_error))

    @classmethod
    def on_same_samples(cls, new_is_right: Array, old_is_right: Array, groups: Array) -> "Comparison":
        """This is McNemar's test, with the samples of a group counted together, since they rise and fall together."""
        gains = np.bincount(groups, new_is_right.astype(float) - old_is_right)
        return cls(new_is_right.mean(), old_is_right.mean(), float(np.linalg.norm(gains)) / len(groups))

    def is_worse(self) -> bool:
        return self.old - self.new > min(CLEAR * self.standard_error, MOST_LOSS)
