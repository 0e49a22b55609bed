"""A version on trial beside the default. Whichever of the two answers, the other is asked afterwards."""

from collections.abc import Iterator
from dataclasses import dataclass

from convserve.items import Item, Sample
from convserve.limits import MAX_BATCH, MIB
from convserve.predictor import Predictor
from convserve.server.models import BundleModel
from convserve.server.telemetry import metrics
from convserve.server.telemetry.logs import log
from convserve.server.watching import Answered, Sideline, with_samples

OUTCOMES = ("agreed", "disagreed", "failed", "skipped")
MOST_COST = 160 * MIB  # of preparing a batch again, which happens outside the requests' memory budget
_sideline = Sideline()


@dataclass(frozen=True)
class RunningTrial:
    model: BundleModel
    default: BundleModel
    share: float

    def start(self) -> None:
        self._watched.watchers += (self.watch,)
        for outcome in OUTCOMES:
            self._count(outcome, 0)
        log("trial", model=str(self.model.bundle), share=self.share)

    def stop(self) -> None:
        self._watched.watchers = tuple(watcher for watcher in self._watched.watchers if watcher != self.watch)

    def watch(self, batch: Answered) -> None:
        if not _sideline.offer(self._compare(batch), batch.bytes_held):
            self._count("skipped", len(batch.samples))

    @property
    def _watched(self) -> BundleModel:
        return self.model if self.share else self.default

    def _compare(self, batch: Answered) -> Iterator[None]:
        other, given = (self.default if self.share else self.model).predictor, batch.answers.best_labels()
        samples = _samples_for(other, batch)
        rows = list(samples)
        self._count("skipped", len(given) - len(rows))
        for start in range(0, max(1, len(rows)), MAX_BATCH):
            part = rows[start : start + MAX_BATCH]
            try:
                labels = other.run([samples[row] for row in part]).best_labels()
            except Exception:
                self._count("failed", len(rows) - start)
                raise
            agreed = sum(given[row] == label for row, label in zip(part, labels, strict=True))
            self._count("agreed", agreed)
            self._count("disagreed", len(part) - agreed)
            yield

    def _count(self, outcome: str, samples: int) -> None:
        metrics.events.append((("compared", self.model.key, None, outcome), samples))


def _samples_for(other: Predictor, batch: Answered) -> dict[int, Sample]:
    """Return, by row of the batch's answers, the samples that the other version makes of the same input."""
    if other.contract == batch.predictor.contract:
        return dict(enumerate(batch.samples))
    reads_alike = other.contract.columns == batch.predictor.contract.columns
    if not reads_alike or sum(map(other.cost, batch.read)) > MOST_COST:
        return {}
    theirs = {_position(request, item): item.value for request, item in with_samples(other.prepare(batch.read))}
    positions = [_position(request, item) for request, item in with_samples(batch.prepared)]
    return {row: theirs[position] for row, position in enumerate(positions) if position in theirs}


def _position(request: int, item: Item) -> object:
    return request, item.place, item.span and item.span[:2]
