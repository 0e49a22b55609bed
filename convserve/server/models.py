"""A stored bundle as the batcher runs it. This is where the server calls the predictor."""

import numpy as np

from convserve.answers import Answers, Ranking
from convserve.errors import InputError
from convserve.explanation import check_count
from convserve.items import Item
from convserve.limits import MAX_BATCH, MIB, MemoryBudget
from convserve.predictor import Predictor
from convserve.server.batcher import Payload
from convserve.server.telemetry import metrics

QUICK_BATCH_SECONDS = 0.0125
SMALL_COST = MIB
PARSED_PER_BYTE = 10  # memory that a byte of JSON or CSV takes once parsed
_memory = MemoryBudget()


class Query(Payload):
    """A payload for a bundle. A protocol says how it is read and how its result is written, and nothing between."""

    explains = False
    items: list[Item]

    def read(self, predictor: Predictor) -> list[Item]:
        raise NotImplementedError

    def write(self, items: list[Item], entries: list[Ranking], answers: Answers, start: int) -> object:
        """There is an entry for each good item. Their rows of `answers` begin at `start`."""
        raise NotImplementedError


class BundleModel:
    def __init__(self, predictor: Predictor) -> None:
        self.predictor, self.bundle = predictor, predictor.bundle
        self.key = self.bundle.name, self.bundle.version
        self._shape = predictor.contract.shape
        self.is_quick = predictor.warm_up() <= QUICK_BATCH_SECONDS
        self.headers = f"x-model-version: {self.bundle.version}\r\n".encode()

    def prepare(self, query: Query) -> bool:
        items = query.items = query.read(self.predictor)
        if len(items) == 1 and type(items[0].value) is np.ndarray and items[0].value.shape == self._shape:
            return True  # Most requests are one array of the model's shape, which needs no estimate.
        return self.predictor.cost(items) <= SMALL_COST and self.predictor.count(items) <= MAX_BATCH

    def run(self, queries: list[Query]) -> list[object]:
        if queries[0].is_large:
            return [self._run_large(queries[0])]
        requests = self.predictor.prepare([query.items for query in queries])
        samples, ends = [], []
        for items in requests:
            if not isinstance(items, InputError):
                for item in items:
                    if not item.error:
                        samples.append(item.value)
            ends.append(len(samples))
        answers = self.predictor.run(samples)
        rankings = answers.rankings()
        metrics.batches.append((self.key, answers.best_labels()))
        results: list[object] = []
        start = 0
        for query, items, end in zip(queries, requests, ends, strict=True):
            if isinstance(items, InputError):
                results.append(items)
            else:
                results.append(query.write(items, rankings[start:end], answers, start))
            start = end
        return results

    def _run_large(self, query: Query) -> object:
        with _memory.hold(PARSED_PER_BYTE * query.size):
            items = query.read(self.predictor)
        with _memory.hold(self.predictor.cost(items)):
            if query.explains:
                return self._explain(query, items)
            prepared, answers = self.predictor.answer(items)
            metrics.batches.append((self.key, answers.best_labels()))
            return query.write(prepared, answers.rankings(), answers, 0)

    def _explain(self, query: Query, items: list[Item]) -> object:
        check_count(self.predictor.count(items), self.predictor.contract.shape, self.predictor.limits)
        [prepared] = self.predictor.prepare([items])
        if isinstance(prepared, InputError):
            return prepared
        entries = self.predictor.explain_items(prepared)
        metrics.batches.append((self.key, [entry["label"] for entry in entries]))
        return query.write(prepared, entries, Answers.joined(self.predictor.labels, []), 0)
