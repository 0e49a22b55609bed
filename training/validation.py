"""The figures of a run, and the words that say what they hold for."""

from pydantic import JsonValue

from convserve.errors import some
from convserve.reading.datasets.groups import Grouping
from convserve.reports.evaluation import Evaluation

from .data.dataset import Dataset
from .data.split import Split, has_a_copy_in_another_fold
from .learning.judgement import SHORT_RUNS, Judgement

ONE_CLASS_HOLDS = (
    "It will call about 1% of new good samples unusual. To learn how many faults it finds, give --test or run "
    "evaluate, with good and faulty samples."
)


class Validation:
    def __init__(self, data: Dataset, split: Split, judgement: Judgement) -> None:
        self._judgement, self._grouping = judgement, split.grouping
        confidences, predicted = judgement.logits.softmax(1).max(1)
        self.indices, self.predicted = judgement.indices, predicted.numpy()
        self.holds_for = _holds_for(split.grouping)
        self.evaluation = Evaluation(grouping=split.grouping)
        for index, target, confidence in zip(self.indices.tolist(), self.predicted, confidences.tolist(), strict=True):
            self.evaluation.add(data.item(index), data.labels[target], confidence, int(split.groups[index]))
        self._left_out = [label for label in data.labels if label not in self.evaluation.totals]
        self._copied = int(has_a_copy_in_another_fold(data, split.folds).sum())

    @property
    def metrics(self) -> dict[str, float]:
        return {f"validation_{name}": value for name, value in self.evaluation.recorded_metrics.items()}

    @property
    def facts(self) -> dict[str, JsonValue]:
        """These go into the manifest, so they name no subject and no file."""
        facts: dict[str, JsonValue] = {
            "holds_for": self.holds_for,
            "validated_by": self._judgement.method,
            "validation_samples": len(self.indices),
        }
        return facts | ({"temperature": self._judgement.temperature} if self._judgement.temperature else {})

    def sentences(self) -> list[str]:
        sentences = [f"It comes from {self._judgement.method}, and holds for {self.holds_for}."]
        if self._grouping.kind != "group":
            sentences.append(
                "If the data comes from a few people, devices or objects, give --group to learn what a new one gets."
            )
        if self._judgement.method == SHORT_RUNS:
            sentences.append("The published model trained for longer, and on all the data.")
        if self._copied:
            sentences.append(f"It leaves out {self._copied:,} samples that also occur, identically, in another group.")
        if self._left_out:
            sentences.append(f"It leaves out the classes that have too little data to spare: {some(self._left_out)}.")
        if not self._judgement.temperature:
            sentences.append("The samples were too few to calibrate the probabilities on.")
        return sentences


def _holds_for(grouping: Grouping) -> str:
    if grouping.kind == "group" and grouping.noun == "group":
        return f"groups that the model has not met, as {grouping.where} tells them apart"
    if grouping.kind == "group":
        return f"{grouping.plural} that the model has not {'heard' if grouping.noun == 'speaker' else 'met'}"
    return {
        "recording": "new recordings from the same sources",
        "block of time": "other moments of the same recordings, and not for new ones",
        "sample": "new samples from the same sources",
    }[grouping.kind]
