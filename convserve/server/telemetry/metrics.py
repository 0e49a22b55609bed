"""Requests and batches leave a record here. Soon after, a timer turns the records into counts and log lines."""

import asyncio
import time
from bisect import bisect_left
from collections import defaultdict, deque
from typing import Any

from convserve.limits import MAX_BATCH
from convserve.server.telemetry import logs

LATENCY_BUCKETS = (0.0002, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)

ModelKey = tuple[str, str]
"""A name and a version."""
Counts = defaultdict[tuple[Any, ...], float]
"""A key names what is counted, and then its labels. Only models that exist appear, so no client can add keys."""

requests: deque[tuple[Any, int, str | None, bytes, ModelKey | None, float, float, float]] = deque()
"""Each has its call, status, type of error, id and model, and when it arrived, how long it waited and when it ended."""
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
        while requests:
            call, status, error, request_id, model, arrived, waited, ended = requests.popleft()
            seconds = ended - arrived
            counts["replies", status] += 1
            if model:
                counts["requests", model, call.version, bisect_left(LATENCY_BUCKETS, seconds)] += 1
                counts["seconds", model, call.version, None] += seconds
                counts["waited", model, call.version, None] += waited
            if error or (self._access_log and not call.route.is_open):
                logs.log_request(
                    ended + clock_offset, request_id, seconds, call.method, call.path, model, status, error
                )
        while batches:
            model, labels = batches.popleft()
            for label in labels:
                counts["label", model, None, label] += 1
            for start in range(0, len(labels), MAX_BATCH):
                counts["batches", model, None, min(MAX_BATCH, len(labels) - start)] += 1

    def _tick(self) -> None:
        """Under load it comes often, so that no digest holds up the event loop for long."""
        asyncio.get_running_loop().call_later(0.005 if requests else 0.05, self._tick)
        self.digest()
