"""Requests and batches leave a record here. Soon after, a timer turns the records into counts and log lines."""

import asyncio
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from functools import partial
from itertools import groupby
from operator import itemgetter, sub
from typing import Any

import numpy as np

from convserve.answers import Answers
from convserve.drift import Tally, training_mix, validation_confidence
from convserve.limits import MAX_BATCH
from convserve.server.telemetry import logs
from convserve.server.telemetry.statistics import Usage, usage_in
from convserve.store.manifest import Bundle

LATENCY_BUCKETS = (0.0002, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_bucket_of = partial(bisect_left, LATENCY_BUCKETS)

ModelKey = tuple[str, str]
"""A name and a version."""
Counts = defaultdict[tuple[Any, ...], float]
"""A key names what is counted, and then its labels. Only models that exist appear, so no client can add keys."""

Record = tuple[tuple[Any, int, str | None, ModelKey | None], bytes, float, float, float, dict[bytes, bytes]]
"""A request's kind (call, status, type of error, model), id, times of arrival, start and end, and headers."""

requests: list[Record] = []
batches: deque[tuple[ModelKey, Answers]] = deque()
events: deque[tuple[tuple[Any, ...], float]] = deque()
"""Any thread may leave a key of the counts here, with what to add to it."""


def note_loaded(bundle: Bundle) -> None:
    """Record what training expects of a version. Every worker adds it, so the reader divides by the loads.

    Its counters start at zero, since Prometheus cannot see the rise that brings a series into being.
    """
    key, manifest = (bundle.name, bundle.version), bundle.manifest
    noted: dict[tuple[str, Any], float] = {("loads", None): 1, ("confident", 0): 0, ("confidence", None): 0}
    if manifest.tells_unfamiliar:
        noted["unfamiliar", None] = 0
    if (confidence := validation_confidence(manifest)) is not None:
        noted["validation confidence", None] = confidence
    for label, share in training_mix(manifest).items():
        noted |= {("training share", label): share, ("label", label): 0}
    events.extend([((kind, key, None, detail), value) for (kind, detail), value in noted.items()])


class Observer:
    def __init__(self, access_log: bool, trace: Callable[[list[Record]], None] | None = None) -> None:
        self._access_log, self._trace = access_log, trace
        self.earlier_usage: Usage = Counter()
        """All workers had this much, when this one last gave up its counts."""
        self._counts: Counts = defaultdict(float)
        self._tick()

    def take_counts(self) -> Counts:
        """Return what was counted since the last call."""
        self.digest()
        counts, self._counts = self._counts, defaultdict(float)
        return counts

    def usage(self) -> Usage:
        self.digest()
        return self.earlier_usage + usage_in(self._counts)

    def digest(self) -> None:
        """Records mostly come in runs of one kind, and a run is counted at once."""
        counts = self._counts
        for (call, status, error, model), run in groupby(requests, itemgetter(0)):
            _, request_ids, arrivals, starts, ends, _ = zip(*run, strict=True)
            seconds = list(map(sub, ends, arrivals))
            counts["replies", status] += len(seconds)
            if model:
                for bucket, within in groupby(map(_bucket_of, seconds)):
                    counts["requests", model, call.version, bucket] += len(list(within))
                counts["seconds", model, call.version, None] += sum(seconds)
                counts["waited", model, call.version, None] += sum(map(sub, starts, arrivals))
                if error:
                    counts["failed", model, None, None] += len(seconds)
                    counts["failed seconds", model, None, None] += sum(seconds)
            if error or (self._access_log and not call.route.is_open):
                logs.log_requests(request_ids, starts, ends, seconds, call.method, call.path, model, status, error)
        if self._trace:
            self._trace(requests)
        requests.clear()
        for _ in range(len(events)):
            key, value = events.popleft()
            counts[key] += value
        by_model: defaultdict[ModelKey, list[Answers]] = defaultdict(list)
        for _ in range(len(batches)):
            model, answers = batches.popleft()
            by_model[model].append(answers)
        for model, parts in by_model.items():
            self._count_answers(model, parts)

    def _count_answers(self, model: ModelKey, parts: list[Answers]) -> None:
        """All of a model's batches since the last digest are tallied as one."""
        counts, labels = self._counts, parts[0].labels
        marks = [part.unfamiliar for part in parts if part.unfamiliar is not None]
        probabilities = np.concatenate([part.probabilities for part in parts])
        tally = Tally.of(Answers(labels, probabilities, np.concatenate(marks) if marks else None))
        for index in np.flatnonzero(tally.by_label).tolist():
            counts["label", model, None, labels[index]] += tally.by_label[index]
        for bucket, count in enumerate(tally.by_confidence):
            counts["confident", model, None, bucket] += count
        counts["confidence", model, None, None] += tally.confidence
        if marks:
            counts["unfamiliar", model, None, None] += tally.unfamiliar
        for samples in map(len, parts):
            for start in range(0, samples, MAX_BATCH):
                counts["batches", model, None, min(MAX_BATCH, samples - start)] += 1

    def _tick(self) -> None:
        """Under load it comes often, so that no digest holds up the event loop for long."""
        asyncio.get_running_loop().call_later(0.02 if requests else 0.05, self._tick)
        self.digest()
