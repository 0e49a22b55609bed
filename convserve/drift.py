"""How a model's answers compare with those that its training led us to expect. The server and `score` share this.

deploy/monitoring/alerts.yml holds the same limits for Prometheus, and a test holds the two equal.
"""

import math
from collections.abc import Mapping
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from convserve.answers import Answers
from convserve.errors import shorten
from convserve.store.manifest import Manifest

CONFIDENCE_BUCKETS = (0.5, 0.8, 0.9, 0.99)
LEAST_SAMPLES = 200
MOST_CONFIDENCE_LOST = 0.1
MOST_UNFAMILIAR = 0.1
MOST_MIX_MOVED = 0.2
MIX_NOISE = 0.5  # Chance alone moves the mix by less than this times the root of the labels per sample.


class Tally(NamedTuple):
    """Sums over some answers. An answer's confidence is its highest probability."""

    by_label: tuple[int, ...] = ()
    by_confidence: tuple[int, ...] = ()  # up to each bucket's bound, and then above the last
    confidence: float = 0
    unfamiliar: int = 0

    @classmethod
    def of(cls, answers: Answers) -> "Tally":
        best = answers.probabilities.argmax(axis=1)
        confidences = answers.probabilities[np.arange(len(best)), best]
        buckets = np.searchsorted(CONFIDENCE_BUCKETS, confidences)
        return cls(
            tuple(np.bincount(best, minlength=len(answers.labels)).tolist()),
            tuple(np.bincount(buckets, minlength=len(CONFIDENCE_BUCKETS) + 1).tolist()),
            float(confidences.sum(dtype=np.float64)),
            0 if answers.unfamiliar is None else int(np.count_nonzero(answers.unfamiliar)),
        )

    def plus(self, other: "Tally") -> "Tally":
        return Tally(
            tuple(map(sum, zip_longest(self.by_label, other.by_label, fillvalue=0))),
            tuple(map(sum, zip_longest(self.by_confidence, other.by_confidence, fillvalue=0))),
            self.confidence + other.confidence,
            self.unfamiliar + other.unfamiliar,
        )


def training_mix(manifest: Manifest) -> dict[str, float]:
    """Return each label's share of the training data. Imported and older versions have no record of it."""
    counts = manifest.training.get("label_counts")
    if not isinstance(counts, Mapping):
        return {}
    sizes = np.array([counts.get(label, 0) for label in manifest.labels], float)
    return dict(zip(manifest.labels, (sizes / sizes.sum()).tolist(), strict=True))


def validation_confidence(manifest: Manifest) -> float | None:
    return manifest.metrics.get("validation_mean_confidence")


class Drift(NamedTuple):
    """A figure is None where the version lacks what it needs."""

    samples: int
    confidence: float
    validation_confidence: float | None
    unfamiliar: float | None
    mix: dict[str, float]
    training_mix: dict[str, float]

    @classmethod
    def of(cls, tally: Tally, manifest: Manifest) -> "Drift | None":
        if not (samples := sum(tally.by_label)):
            return None
        unfamiliar = tally.unfamiliar / samples if manifest.tells_unfamiliar else None
        mix = {label: count / samples for label, count in zip(manifest.labels, tally.by_label, strict=True)}
        confidences = tally.confidence / samples, validation_confidence(manifest)
        return cls(samples, *confidences, unfamiliar, mix, training_mix(manifest))

    @property
    def mix_moved(self) -> float | None:
        """This share of the answers would have to change for the mix to be training's."""
        if not self.training_mix:
            return None
        return sum(abs(self.mix[label] - share) for label, share in self.training_mix.items()) / 2

    @property
    def signs(self) -> list[str]:
        """Name the figures that are past their limits."""
        confidence_lost = (self.validation_confidence or 0) - self.confidence
        mix_noise = MIX_NOISE * math.sqrt(len(self.mix) / self.samples)
        is_past_its_limit = {
            "confidence": confidence_lost > MOST_CONFIDENCE_LOST,
            "unfamiliar share": (self.unfamiliar or 0) > MOST_UNFAMILIAR,
            "label mix": (self.mix_moved or 0) > MOST_MIX_MOVED + mix_noise,
        }
        return [sign for sign, is_past in is_past_its_limit.items() if is_past and self.samples >= LEAST_SAMPLES]

    def __str__(self) -> str:
        expected = f", against {self.validation_confidence:.1%} in validation" if self.validation_confidence else ""
        lines = [f"Mean confidence: {self.confidence:.1%}{expected}."]
        if self.unfamiliar is not None:
            lines.append(f"Unfamiliar: {self.unfamiliar:.1%}.")
        if self.mix_moved is not None:
            label = max(self.mix, key=lambda label: abs(self.mix[label] - self.training_mix[label]))
            lines.append(
                f"Label mix: {self.mix_moved:.1%} away from training's. {shorten(label)} moved most, from "
                f"{self.training_mix[label]:.1%} to {self.mix[label]:.1%}."
            )
        if self.signs:
            lines.append(f"This input has drifted from the training data, by its {' and its '.join(self.signs)}.")
        return "\n".join(lines)
