"""An engine's outputs as answers. They stay objects until a protocol writes them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from convserve.engines import LOGITS
from convserve.items import Array, Item
from convserve.store.manifest import Manifest

TOP_K = 5
type Ranking = dict[str, float]


def softmax(logits: Array) -> Array:
    exponentials: Array = np.exp(logits - np.maximum.reduce(logits, 1, keepdims=True))
    exponentials /= np.add.reduce(exponentials, 1, keepdims=True)
    return exponentials


def sigmoid(logits: Array) -> Array:
    probabilities: Array = np.exp(-np.logaddexp(0, -logits))  # This form cannot overflow.
    return probabilities


def probabilities_of(logits: Array, independent_labels: bool) -> Array:
    return sigmoid(logits) if independent_labels else softmax(logits)


class Answer(NamedTuple):
    label: str
    probability: float
    ranking: Ranking
    unfamiliar: bool | None = None  # It is None if the model cannot tell.

    def details(self) -> dict[str, Any]:
        return {"label": self.label, "probabilities": self.ranking, "unfamiliar": self.unfamiliar}


class Answers:
    """The answers to some samples, with a row of probabilities each in the order of the labels."""

    __slots__ = ("labels", "probabilities", "unfamiliar")

    def __init__(self, labels: Sequence[str], probabilities: Array, unfamiliar: Array | None = None) -> None:
        """`unfamiliar` marks the samples that are unlike the training data. It is None if the model cannot tell."""
        self.labels, self.probabilities, self.unfamiliar = labels, probabilities, unfamiliar

    @classmethod
    def of_outputs(cls, outputs: Mapping[str, Array], manifest: Manifest) -> "Answers":
        logits = outputs[LOGITS]
        unfamiliar = np.add.reduce(logits, 1) < 0 if manifest.tells_unfamiliar else None
        return cls(manifest.labels, probabilities_of(logits, manifest.independent_labels), unfamiliar)

    @classmethod
    def joined(cls, manifest: Manifest, parts: Sequence["Answers"]) -> "Answers":
        no_rows = np.empty((0, len(manifest.labels)), np.float32)
        probabilities = np.concatenate([no_rows, *(part.probabilities for part in parts)])
        marks = [np.empty(0, bool), *(part.unfamiliar for part in parts if part.unfamiliar is not None)]
        return cls(manifest.labels, probabilities, np.concatenate(marks) if manifest.tells_unfamiliar else None)

    def __len__(self) -> int:
        return len(self.probabilities)

    def __getitem__(self, rows: slice) -> "Answers":
        return Answers(
            self.labels, self.probabilities[rows], None if self.unfamiliar is None else self.unfamiliar[rows]
        )

    def __iter__(self) -> Iterator[Answer]:
        return self.each(TOP_K)

    def each(self, top_k: int) -> Iterator[Answer]:
        marks = [None] * len(self) if self.unfamiliar is None else self.unfamiliar.tolist()
        for ranking, unfamiliar in zip(self.rankings(top_k), marks, strict=True):
            label = next(iter(ranking))
            yield Answer(label, ranking[label], ranking, unfamiliar)

    def best(self, count: int) -> Array:
        """The indexes of each row's likeliest classes. Of equal ones, the earlier comes first."""
        return (-self.probabilities).argsort(axis=1, kind="stable")[:, :count]

    def best_labels(self) -> list[str]:
        labels = self.labels
        return [labels[index] for index in self.probabilities.argmax(axis=1).tolist()]

    def rankings(self, top_k: int = TOP_K) -> list[Ranking]:
        labels, rows = self.labels, zip(self.best(top_k).tolist(), self.probabilities.tolist(), strict=True)
        return [{labels[index]: row[index] for index in order} for order, row in rows]


def position(item: Item) -> dict[str, Any]:
    span = item.span
    if span is None:
        return {}
    times = {"start_time": span.start_time, "end_time": span.end_time} if span.start_time or span.end_time else {}
    return {"start": span.start, "end": span.end, **times}


def as_detailed_reply(items: Sequence[Item], answers: Iterator[Answer]) -> Any:
    """Reply as `as_reply` does, but with an object for each answer, in which a window also has its position."""

    def details(item: Item) -> dict[str, Any]:
        if item.error:
            return {"error": str(item.error), **position(item)}
        return next(answers).details() | position(item)

    return nested(items, map(details, items))


def as_reply(items: Sequence[Item], entries: Iterator[Any]) -> Any:
    """Put the next entry where each prepared item stood in its request, and an error where one failed."""
    if len(items) == 1 and not items[0].place:
        return next(entries)
    return nested(items, ({"error": str(item.error)} if item.error else next(entries) for item in items))


def nested(items: Sequence[Item], values: Iterable[Any]) -> Any:
    """Arrange a value for each item in lists, as the items' places say."""
    lists: dict[tuple[int, ...], list[Any]] = {(): []}

    def list_at(place: tuple[int, ...]) -> list[Any]:
        if place not in lists:
            lists[place] = []
            list_at(place[:-1]).append(lists[place])
        return lists[place]

    for item, value in zip(items, values, strict=True):
        list_at(item.place[:-1]).append(value)
    return lists[()] if items[0].place else lists[()][0]
