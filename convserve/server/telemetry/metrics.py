"""Requests and batches leave a record here. Soon after, a timer turns the records into counts and log lines."""

import asyncio
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from functools import partial
from itertools import chain, groupby
from operator import itemgetter, sub
from typing import Any

from convserve.limits import MAX_BATCH
from convserve.server.telemetry import logs

LATENCY_BUCKETS = (0.0002, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_bucket_of = partial(bisect_left, LATENCY_BUCKETS)

ModelKey = tuple[str, str]
"""A name and a version."""
Counts = defaultdict[tuple[Any, ...], float]
"""A key names what is counted, and then its labels. Only models that exist appear, so no client can add keys."""

requests: list[tuple[tuple[Any, int, str | None, ModelKey | None], bytes, float, float, float]] = []
"""Each has its kind (call, status, type of error and model), its id, and when it arrived, started and ended."""
batches: deque[tuple[ModelKey, list[str]]] = deque()
"""Each has its model, and the best label of each sample."""


class Observer:
    def __init__(self, access_log: bool) -> None:
        self._access_log = access_log
        self._counts: Counts = defaultdict(float)
        self._tick()

    def take_counts(self) -> Counts:
        """Return what was counted since the last call."""
        self.digest()
        counts, self._counts = self._counts, defaultdict(float)
        return counts

    def digest(self) -> None:
        """Records mostly come in runs of one kind, and a run is counted at once."""
        counts = self._counts
        for (call, status, error, model), run in groupby(requests, itemgetter(0)):
            _, request_ids, arrivals, starts, ends = zip(*run, strict=True)
            seconds = list(map(sub, ends, arrivals))
            counts["replies", status] += len(seconds)
            if model:
                for bucket, within in groupby(map(_bucket_of, seconds)):
                    counts["requests", model, call.version, bucket] += len(list(within))
                counts["seconds", model, call.version, None] += sum(seconds)
                counts["waited", model, call.version, None] += sum(map(sub, starts, arrivals))
            if error or (self._access_log and not call.route.is_open):
                logs.log_requests(request_ids, starts, ends, seconds, call.method, call.path, model, status, error)
        requests.clear()
        for key, alike in groupby([batches.popleft() for _ in range(len(batches))], itemgetter(0)):
            labels = [each for _, each in alike]
            for label, count in Counter(chain.from_iterable(labels)).items():
                counts["label", key, None, label] += count
            for samples in map(len, labels):
                for start in range(0, samples, MAX_BATCH):
                    counts["batches", key, None, min(MAX_BATCH, samples - start)] += 1

    def _tick(self) -> None:
        """Under load it comes often, so that no digest holds up the event loop for long."""
        asyncio.get_running_loop().call_later(0.02 if requests else 0.05, self._tick)
        self.digest()
