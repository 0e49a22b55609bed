"""Requests and batches leave a record here. Soon after, a timer turns the records into counts and log lines."""

import asyncio
import time
from bisect import bisect_left
from collections import defaultdict, deque
from functools import partial
from itertools import groupby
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

requests: list[tuple[tuple[Any, int, str | None, ModelKey | None, float], bytes, float, float]] = []
"""Each has what a batch may share (call, status, type of error, model, start), then its id, arrival and end."""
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
        counts, clock_offset = self._counts, time.time() - time.perf_counter()
        for (call, status, error, model, started), alike in groupby(requests, itemgetter(0)):
            _, request_ids, arrivals, ends = zip(*alike, strict=True)
            seconds = list(map(sub, ends, arrivals))
            counts["replies", status] += len(seconds)
            if model:
                for bucket, within in groupby(map(_bucket_of, seconds)):
                    counts["requests", model, call.version, bucket] += len(list(within))
                counts["seconds", model, call.version, None] += sum(seconds)
                counts["waited", model, call.version, None] += sum([started - arrived for arrived in arrivals])
            if error or (self._access_log and not call.route.is_open):
                logs.log_requests(
                    ends[-1] + clock_offset, request_ids, seconds, call.method, call.path, model, status, error
                )
        requests.clear()
        while batches:
            model, labels = batches.popleft()
            for label, same in groupby(sorted(labels)):
                counts["label", model, None, label] += len(list(same))
            for start in range(0, len(labels), MAX_BATCH):
                counts["batches", model, None, min(MAX_BATCH, len(labels) - start)] += 1

    def _tick(self) -> None:
        """Under load it comes often, so that no digest holds up the event loop for long."""
        asyncio.get_running_loop().call_later(0.005 if requests else 0.05, self._tick)
        self.digest()
