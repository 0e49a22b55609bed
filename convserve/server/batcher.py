"""Queues work for each model, and decides where it runs: quick batches on the event loop, the rest in threads.

There is no timer. A batch is whatever arrived in one turn of the loop, so a lone request never waits and a busy
server batches by itself.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import Any, Protocol

from convserve.errors import UnavailableError
from convserve.limits import MAX_BATCH, MIB

TURN = 2 * MAX_BATCH  # small payloads that are read and answered together
LARGE_AT_ONCE = 3  # for each model
QUEUED_BYTES = 256 * MIB


class Payload(Protocol):
    """One request's work. Beyond these fields, only its model knows what it holds."""

    size: int  # bytes, as it arrived
    is_large: bool  # It runs alone and in a thread. The batcher sets this if the model finds it so.
    started: float  # The batcher sets this to the time at which its batch began.

    def is_abandoned(self) -> bool: ...


class Model(Protocol):
    """Anything that can prepare and run a batch."""

    is_quick: bool  # A full batch of small payloads may run on the event loop.

    def prepare(self, payload: Any) -> bool:
        """Look into a small payload, on the event loop. Returns whether it is light enough to share a batch."""

    def run(self, payloads: list[Any]) -> list[Any]:
        """Return a result or an exception for each: either of small payloads that were prepared, or of one large."""


Job = tuple[Payload, Callable[[Any], None]]
Lane = tuple[Model, bool]
"""A model has one queue for large payloads and one for small, so that the large never hold up the small."""


class Batcher:
    def __init__(self, max_queue: int) -> None:
        self._loop = asyncio.get_running_loop()
        self._threads = ThreadPoolExecutor(max_queue)  # Each lane bounds its own share of them.
        self._max_queue = max_queue
        self._waiting: dict[Lane, list[Job]] = {}
        self._running: list[Lane] = []  # once for each batch that is in a thread
        self.queued = self._queued_bytes = 0

    def submit(self, model: Model, payload: Payload, done: Callable[[Any], None]) -> None:
        """Call `done` once, on the event loop, with the payload's result or an exception."""
        is_too_heavy = payload.is_large and self._queued_bytes + payload.size > QUEUED_BYTES
        if self.queued >= self._max_queue or (is_too_heavy and self.queued):
            done(UnavailableError("The server is overloaded: its queue is full. Retry in a moment."))
            return
        self.queued += 1
        self._queued_bytes += payload.size
        self._enqueue((model, payload.is_large), [(payload, done)])

    def _enqueue(self, lane: Lane, jobs: list[Job]) -> None:
        if lane in self._waiting:
            self._waiting[lane] += jobs
        else:
            self._waiting[lane] = jobs
            self._loop.call_soon(self._take_turn, lane)

    def _take_turn(self, lane: Lane) -> None:
        """Start one batch. What is left waits until probes and the other lanes have had a turn."""
        model, is_large = lane
        batch_size, most_running = (1, LARGE_AT_ONCE) if is_large else (TURN, 1)
        if lane not in self._waiting or self._running.count(lane) >= most_running:
            return
        waiting = self._waiting.pop(lane)
        if len(waiting) > batch_size:
            self._enqueue(lane, waiting[batch_size:])
        is_inline = model.is_quick and not is_large
        # Preparing a batch in one go, not between system calls, keeps its code in the CPU's caches.
        jobs = [job for job in waiting[:batch_size] if self._joins_batch(lane, job, is_inline)]
        if is_inline or not jobs:
            self._finish(jobs, _run(model, jobs))
            return

        def finish(running: asyncio.Future[list[Any]]) -> None:
            self._running.remove(lane)
            self._loop.call_soon(self._take_turn, lane)
            self._finish(jobs, running.result())

        self._running.append(lane)
        self._loop.run_in_executor(self._threads, _run, model, jobs).add_done_callback(finish)

    def _joins_batch(self, lane: Lane, job: Job, is_inline: bool) -> bool:
        """A job that does not is either answered with an error or moved to the large lane."""
        (model, is_large), payload = lane, job[0]
        try:
            if not is_inline and payload.is_abandoned():
                raise UnavailableError("The client closed the connection while its request was queued.")
            if is_large or model.prepare(payload):
                return True
            payload.is_large = True
            self._enqueue((model, True), [job])
        except Exception as error:
            self._finish([job], [error])
        return False

    def _finish(self, jobs: list[Job], results: list[Any]) -> None:
        self.queued -= len(jobs)
        for (payload, done), result in zip(jobs, results, strict=True):
            self._queued_bytes -= payload.size
            done(result)


def _run(model: Model, jobs: list[Job]) -> list[Any]:
    payloads, now = [payload for payload, _ in jobs], perf_counter()
    for payload in payloads:
        payload.started = now
    try:
        return model.run(payloads) if payloads else []
    except Exception as error:
        return [error] * len(jobs)
