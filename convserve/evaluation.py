"""Accuracy on labelled data."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from convserve.errors import InputError
from convserve.inputs.raw import ColumnFlags
from convserve.inputs.tables.roles import some
from convserve.predictor import Predictor

NO_LABEL = "There is no label. Use a folder per class, or name the label column with --label."


@dataclass
class Evaluation:
    totals: Counter[str] = field(default_factory=Counter)
    correct: Counter[str] = field(default_factory=Counter)
    skipped: list[str] = field(default_factory=list)

    @property
    def samples(self) -> int:
        return self.totals.total()

    @property
    def accuracy(self) -> float:
        return self.correct.total() / self.samples

    @property
    def recall(self) -> dict[str, float]:
        return {label: self.correct[label] / total for label, total in sorted(self.totals.items())}

    def describe(self) -> str:
        lines = [f"accuracy: {self.accuracy:.2%} ({self.correct.total():,} of {self.samples:,})"]
        if self.skipped:
            lines += [f"Skipped {len(self.skipped):,}:", *(f"  {problem}" for problem in self.skipped[:20])]
        return "\n".join(lines)


def evaluate(predictor: Predictor, data: Path, flags: ColumnFlags | None = None) -> Evaluation:
    """A sample of a class that the model lacks counts as wrong. One that cannot be read is skipped."""
    result = Evaluation()
    for row, answer in predictor.stream(data, flags, labelled=True):
        if isinstance(answer, InputError) or not row.label:
            result.skipped.append(f"{row.id}: {answer if isinstance(answer, InputError) else NO_LABEL}")
        else:
            result.totals[row.label] += 1
            result.correct[row.label] += next(iter(answer)) == row.label
    if not result.samples:
        raise InputError(f"No sample of {data} can be scored. {' '.join(result.skipped[:1])}")
    if not set(result.totals) & set(predictor.labels):
        raise InputError(
            f"{data} has the labels {some(list(result.totals))}, and {predictor.bundle} has "
            f"{some(list(predictor.labels))}. Spell them alike, or name another column with --label."
        )
    return result
