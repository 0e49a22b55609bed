"""Whether a new version may become the default: it must clearly beat guessing, and be no worse than the current one.

Each question is put to the best evidence that can answer it: test data, then held-out samples, then recorded figures.
"""

from dataclasses import dataclass

import numpy as np

from convserve.errors import ConvserveError
from convserve.store.manifest import FINGERPRINTS, Bundle
from convserve.store.versions import Verdict

from .samples import HeldOut, LabelledData
from .scores import Comparison, Figure, Skill

__all__ = ["Gate", "HeldOut", "LabelledData"]

LEAST_COMPARED = 20  # Fewer samples say less than the recorded figures do.
REMEDY = "train takes labelled data with --test, and import with --check"


@dataclass(frozen=True)
class Gate:
    """It is the store's judge for `train`, `import` and `export`."""

    test: LabelledData | None = None
    held_out: HeldOut | None = None

    def __call__(self, new: Bundle, default: Bundle | None) -> Verdict:
        hearing = Hearing(new, default, self.test, self.held_out)
        return Verdict(hearing.objection(), tuple(hearing.findings))


class Hearing:
    """The judging of one version, which notes what it finds as it goes."""

    def __init__(self, new: Bundle, default: Bundle | None, test: LabelledData | None, held: HeldOut | None) -> None:
        self._new, self._default, self._test, self._held = new, default, test, held
        self.findings: list[str] = []

    def objection(self) -> str | None:
        skill = self._skill()
        if skill and not skill.clearly_beats_guessing():
            return "it does not clearly beat guessing"
        if not self._default:
            return None  # With nothing to lose, a version that could not be measured may serve.
        default = f"version {self._default.version}"
        was_checked = "check_accuracy" in self._new.manifest.metrics  # Import refuses a model that is at chance.
        comparisons = self._comparisons(self._default) if skill or was_checked else []
        if not comparisons:
            return f"nothing shows that it is as good as {default} ({REMEDY})"
        return f"it is worse than {default}" if any(each.is_worse() for each in comparisons) else None

    def _skill(self) -> Skill | None:
        held, labels = self._held, self._new.manifest.labels
        evidence = [
            (self._skill_on_test(), f"the samples of {self._test and self._test.flag}"),
            (held and Skill.measured(held.labels, held.is_right, labels), "held-out samples"),
            (Skill.recorded(self._new.manifest), "its recorded validation"),
        ]
        for skill, source in evidence:
            if skill and not skill.is_from_too_few():
                self.findings.append(
                    f"Against guessing, on {source}: balanced accuracy {skill.balanced_accuracy:.1%}, "
                    f"where guessing gives {skill.guessing:.1%}."
                )
                return skill
        if "check_accuracy" not in self._new.manifest.metrics:
            self.findings.append("It was not measured against guessing, for lack of unseen samples of two classes.")
        return None

    def _skill_on_test(self) -> Skill | None:
        try:
            outcomes = self._test.outcomes(self._new).values() if self._test else []
        except ConvserveError as error:
            self.findings.append(f"The test data cannot judge it: {error}")
            self._test = None
            return None
        unseen = [outcome for outcome in outcomes if not outcome.was_learned]
        labels, is_right = np.array([each.label for each in unseen]), np.array([each.is_right for each in unseen], bool)
        return Skill.measured(labels, is_right, self._new.manifest.labels)

    def _comparisons(self, old: Bundle) -> list[Comparison]:
        try:
            on_samples = self._on_test(old) or self._on_held_out(old)
        except ConvserveError as error:
            self.findings.append(f"Version {old.version} cannot be run to compare with: {error}")
            on_samples = []
        if on_samples and FINGERPRINTS not in old.manifest.files:
            self.findings.append(f"Version {old.version} does not record what it learned from, so it may know these.")
        return on_samples or self._by_figures(old)

    def _on_test(self, old: Bundle) -> list[Comparison]:
        """A sample that only one version can score counts as the other's mistake."""
        if not self._test:
            return []
        both = [self._test.outcomes(self._new), self._test.outcomes(old)]
        learned = {key for outcomes in both for key, outcome in outcomes.items() if outcome.was_learned}
        unseen = {key: outcome.label for key, outcome in (both[0] | both[1]).items() if key not in learned}
        if len(unseen) < LEAST_COMPARED or len(set(unseen.values())) < 2:
            self.findings.append(
                f"{self._test.flag} has {len(unseen):,} samples that neither version learned from, and a comparison "
                f"needs {LEAST_COMPARED}, of two classes or more."
            )
            return []
        ours, theirs = (np.array([key in each and each[key].is_right for key in unseen]) for each in both)
        comparison = Comparison.on_same_samples(ours, theirs, np.arange(len(unseen)))
        how = f"on {len(unseen):,} samples of {self._test.flag} that neither learned from"
        return self._noted(comparison, old, how)

    def _on_held_out(self, old: Bundle) -> list[Comparison]:
        """New data often adds only a few samples, so the old data must show that nothing was lost on it."""
        held, recorded = self._held, Figure.recorded(old.manifest)
        if not held or not _has_the_same_tensors(old, self._new):
            return []
        known, comparisons = held.known_to(old), []
        fresh = ~known
        if fresh.sum() >= (LEAST_COMPARED if recorded else 1):
            _, groups = np.unique(held.groups[held.indices][fresh], return_inverse=True)
            comparison = Comparison.on_same_samples(held.is_right[fresh], held.is_right_for(old, fresh), groups)
            how = f"on {fresh.sum():,} held-out samples that neither learned from"
            comparisons += self._noted(comparison, old, how)
        if recorded and known.sum() >= LEAST_COMPARED and fresh.any():
            ours = Figure.of(held.is_right[known].mean(), known.sum())
            how = f"by its recorded figure and {known.sum():,} held-out samples of its data"
            comparisons += self._noted(Comparison.of_figures(ours, recorded), old, how)
        return comparisons

    def _by_figures(self, old: Bundle) -> list[Comparison]:
        ours, theirs = Figure.recorded(self._new.manifest), Figure.recorded(old.manifest)
        if not (ours and theirs):
            return []
        comparisons = self._noted(Comparison.of_figures(ours, theirs), old, "by their recorded figures")
        splits = [bundle.manifest.training.get("split_by") for bundle in (self._new, old)]
        if splits[0] != splits[1]:
            self.findings.append("Those were measured in different ways, so test data would be a fairer judge.")
        return comparisons

    def _noted(self, comparison: Comparison, old: Bundle, how: str) -> list[Comparison]:
        is_noise = comparison.new < comparison.old and not comparison.is_worse()
        self.findings.append(
            f"Against version {old.version}, {how}: accuracy {comparison.new:.2%}, "
            f"where it has {comparison.old:.2%}.{' That is within the noise.' if is_noise else ''}"
        )
        return [comparison]


def _has_the_same_tensors(old: Bundle, new: Bundle) -> bool:
    """Otherwise the old version's fingerprints would not match the samples that it learned from."""
    return old.manifest.input.kind == "signal" or old.manifest.input.preprocessing == new.manifest.input.preprocessing
