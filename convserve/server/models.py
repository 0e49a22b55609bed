"""A stored bundle as the batcher runs it. This is where the server calls the predictor."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from convserve.answers import TOP_K, Answers
from convserve.errors import InputError, LimitError, UnavailableError
from convserve.explanation import check_count, one_of
from convserve.items import Item
from convserve.limits import MAX_BATCH, MIB, MemoryBudget
from convserve.predictor import Predictor
from convserve.preprocessing.preprocessor import refusal
from convserve.server.batcher import GONE, Model, Payload
from convserve.server.telemetry import metrics
from convserve.server.watching import Answered, Watcher

COST_PER_WEIGHT = MIB // MAX_BATCH  # Preparing this many bytes weighs as much as a sample.
PARSED_PER_BYTE = 10  # memory that a byte of JSON or CSV takes once parsed
WRITTEN_PER_BYTE = 5  # memory that a byte of a reply takes while it is made
ROWS_AT_ONCE = 256
DOUBLE_BATCH_SECONDS = 0.004  # A quicker model runs two forward passes in a turn, which halves the turn's fixed cost.
LARGEST_SHARE = 384 * MIB  # Of the budget's 512. Two such jobs never run together, and small ones run beside one.
WORTH_TRIMMING = 128 * MIB
_memory = MemoryBudget()
# Glibc keeps what was freed, and the next large request's peak would come on top of it.
_trim_heap = getattr(ctypes.CDLL(None), "malloc_trim", None)


class Query(Payload):
    """A payload for a bundle. A protocol says how it is read and how its result is written, and nothing between."""

    explains = False
    top_k = TOP_K
    is_plain = True  # Its entries are the usual rankings, which are made for a whole batch at once.
    is_traffic = True  # Metrics count its answers, and watchers see them.
    only_sample: int | None = None  # If it is set, this one of the input's samples or windows is explained alone.
    content = b""  # A plain query reads these bytes.
    items: list[Item]

    def read(self, predictor: Predictor) -> list[Item]:
        raise NotImplementedError

    def entries(self, answers: Answers) -> list[Any]:
        """Keep only what the result needs of some samples' answers."""
        return answers.rankings(self.top_k)

    def entry_bytes(self, classes: int, label_bytes: int) -> int:
        """Estimate what one sample takes in the result."""
        return min(classes, self.top_k) * (label_bytes + 26)

    def write(self, items: list[Item], entries: list[Any]) -> object:
        """The entries are those of the items that have no error, in order."""
        raise NotImplementedError

    def write_answer(self, answer: Any) -> object:
        """Write a plain query's result from a ranking, or from lists of them."""
        raise NotImplementedError


class BundleModel(Model):
    def __init__(self, predictor: Predictor, watchers: tuple[Watcher, ...] = ()) -> None:
        self.predictor, self.bundle, self.watchers = predictor, predictor.bundle, watchers
        self.key = self.bundle.name, self.bundle.version
        self._shape = predictor.contract.shape
        self.batch_seconds = predictor.warm_up()
        self.batch_size = MAX_BATCH * (2 if self.batch_seconds <= DOUBLE_BATCH_SECONDS else 1)
        self.headers = f"x-model-version: {self.bundle.version}\r\n".encode()
        self._label_bytes = len("".join(predictor.labels).encode()) // len(predictor.labels)
        metrics.note_loaded(self.bundle)

    def prepare(self, query: Query) -> int:
        items = query.items = query.read(self.predictor)
        if len(items) == 1 and type(items[0].value) is np.ndarray and items[0].value.shape == self._shape:
            return 1  # Most requests are one array of the model's shape, which needs no estimate.
        return max(self.predictor.count(items), self.predictor.cost(items) // COST_PER_WEIGHT)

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
        rankings = answers.rankings() if any(query.is_plain for query in queries) else []
        metrics.batches.append((self.key, answers))
        if self.watchers and samples:
            read, size = [query.items for query in queries], sum(query.size for query in queries)
            self._show(Answered(self.predictor, read, requests, samples, answers, size))
        results: list[object] = []
        start = 0
        for query, items, end in zip(queries, requests, ends, strict=True):
            if isinstance(items, InputError):
                results.append(items)
            else:
                entries = rankings[start:end] if query.is_plain else query.entries(answers[start:end])
                results.append(query.write(items, entries))
            start = end
        return results

    def run_alike(self, queries: list[Query]) -> list[object] | None:
        """Each step is taken once for all the queries, which get no items. Watchers need those."""
        bodies = [query.content for query in queries if query.is_plain]
        samples = self.predictor.alike(bodies) if len(bodies) == len(queries) and not self.watchers else None
        if samples is None:
            return None
        answers = self.predictor.run(samples)
        metrics.batches.append((self.key, answers))
        return [query.write_answer(ranking) for query, ranking in zip(queries, answers.rankings(), strict=True)]

    def _show(self, batch: Answered) -> None:
        for watcher in self.watchers:
            watcher(batch)

    def _run_large(self, query: Query) -> object:
        """Memory is held a step at a time, so that a slow model never keeps it from the others for long."""
        predictor = self.predictor
        with _holding(PARSED_PER_BYTE * query.size):
            items = query.read(predictor)
        if query.explains:
            return self._explain(query, items)
        reply_bytes = predictor.count(items) * query.entry_bytes(len(predictor.labels), self._label_bytes)
        if reply_bytes > predictor.limits.max_reply_bytes:
            raise LimitError(
                f"The reply would take about {reply_bytes:,} bytes and the limit is "
                f"{predictor.limits.max_reply_bytes:,}. Ask for less at a time, or raise CONVSERVE_MAX_REPLY_BYTES."
            )
        prepared: list[Item] = []
        entries: list[Any] = []
        for chunk, cost in predictor.preprocessor.chunks(items):
            with _holding(cost):
                prepared += self._answer_chunk(query, chunk, entries)
        if error := refusal(prepared):
            return error
        with _holding(WRITTEN_PER_BYTE * reply_bytes):
            return query.write(prepared, entries)

    def _answer_chunk(self, query: Query, chunk: list[Item], entries: list[Any]) -> list[Item]:
        """Add to `entries`, and return the prepared items without their samples."""
        items = [item for results in self.predictor.preprocessor.prepare(chunk) for item in results]
        good = [item for item in items if not item.error]
        for start in range(0, len(good), ROWS_AT_ONCE):
            if query.is_abandoned():
                raise UnavailableError(GONE)
            part = good[start : start + ROWS_AT_ONCE]
            samples = [item.value for item in part]
            answers = self.predictor.run(samples)
            entries += query.entries(answers)
            if query.is_traffic:
                metrics.batches.append((self.key, answers))
                self._show(Answered(self.predictor, [chunk], [part], samples, answers, query.size))
        for item in good:
            item.value = None
        return items

    def _explain(self, query: Query, items: list[Item]) -> object:
        if query.only_sample is None:
            check_count(self.predictor.count(items), self.predictor.contract.shape, self.predictor.limits)
        with _holding(self.predictor.cost(items)):
            [prepared] = self.predictor.prepare([items])
        if isinstance(prepared, InputError):
            return prepared
        if query.only_sample is not None:
            prepared = [one_of(prepared, query.only_sample)]
        entries = self.predictor.explain_items(prepared)
        if query.is_traffic:
            metrics.batches.append((self.key, self.predictor.run([item.value for item in prepared if not item.error])))
        return query.write(prepared, entries)


@contextmanager
def _holding(estimate: int) -> Iterator[None]:
    with _memory.hold(min(estimate, LARGEST_SHARE)):
        try:
            yield
        finally:
            if estimate > WORTH_TRIMMING and _trim_heap:
                _trim_heap(0)
