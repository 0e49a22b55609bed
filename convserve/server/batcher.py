"""Queues work for each model, and decides where it runs: quick batches on the event loop, the rest in threads.

Unless its model asks for a delay, no batch waits for a timer. It is whatever arrived in one turn of the loop, so a lone
request never waits and a busy server batches by itself.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import Any, Protocol

from convserve.errors import UnavailableError
from convserve.limits import MAX_BATCH, MIB

INLINE_BATCH_SECONDS = 0.0125  # A slower model runs in a thread.
LARGE_AT_ONCE = 3  # Beyond this many, only a model that has no large payload running may start one.
QUEUED_BYTES = 384 * MIB
ALWAYS_FITS = 64 * 1024  # A small payload of up to this many bytes needs only a place.
TIMER_ERROR_SECONDS = 0.0005  # The loop rounds its timers to milliseconds.
REFUSAL_SECONDS = 0.1  # Refused at once, clients that retry at once would keep the loop from other models.
GONE = "The client closed the connection while its request was queued."


class Payload(Protocol):
    """One request's work. Beyond these fields, only its model knows what it holds."""

    size: int  # bytes, as it arrived
    is_large: bool  # It runs alone and in a thread. The batcher sets this if the model finds it heavy.
    arrived: float  # by perf_counter
    started: float  # The batcher sets this to the time at which its batch began.

    def is_abandoned(self) -> bool: ...


class Model(Protocol):
    """Anything that can prepare and run a batch."""

    batch_seconds: float  # what a full forward pass takes
    batch_size: int = MAX_BATCH  # the weight of a full batch
    batch_delay: float = 0  # seconds that a payload waits for its batch to fill
    runners: int = 1  # how many batches of small payloads it can run at once

    def prepare(self, payload: Any) -> int:
        """Look into a small payload, on the event loop, and return its weight in samples. Over a batch, it is large."""

    def run(self, payloads: list[Any]) -> list[Any]:
        """Return a result or an exception for each: either of small payloads that were prepared, or of one large."""

    def run_alike(self, payloads: list[Any]) -> list[Any] | None:
        """A quick model is offered small payloads unprepared. It may take them if it sees that each is one sample."""
        return None


Job = tuple[Payload, Callable[[Any], None]]


class Lane:
    def __init__(self, queue: "Queue", is_large: bool) -> None:
        self.queue, self.is_large = queue, is_large
        self.waiting: list[Job] = []
        self.running = 0  # batches in threads
        self.timer: asyncio.TimerHandle | None = None  # It ends the delay of a batch that is filling.


class Queue:
    """One model's jobs. They have two lanes, so that the large never hold up the small."""

    def __init__(self, model: Model) -> None:
        self.model, self.small, self.large = model, Lane(self, False), Lane(self, True)
        self.jobs = self.bytes = 0  # waiting or running


class Batcher:
    def __init__(self, max_queue: int, deadline_seconds: float) -> None:
        self._loop = asyncio.get_running_loop()
        self._threads = ThreadPoolExecutor(2 * max_queue)  # Each lane bounds its own share of them.
        self._max_queue, self._deadline_seconds = max_queue, deadline_seconds
        self._queues: dict[Model, Queue] = {}
        self._turns: list[Lane] = []  # The lanes that may have a batch to start, in order.
        self._last_served: Lane | None = None
        self.queued = self._queued_bytes = self._large_running = 0
        self._expire()

    def submit(self, model: Model, payload: Payload, done: Callable[[Any], None]) -> None:
        """Call `done` once, on the event loop, with the payload's result or an exception.

        A model may hold no more than it leaves free, of places and of bytes, so there is always room for another.
        """
        queue = self._queues.get(model) or self._queues.setdefault(model, Queue(model))
        is_full = queue.jobs >= 2 * self._max_queue - self.queued
        if (payload.is_large or payload.size > ALWAYS_FITS) and self.queued and not is_full:
            is_full = queue.bytes + payload.size > QUEUED_BYTES - self._queued_bytes
        if is_full:
            self.refuse_as_full(done)
            return
        self.queued += 1
        self._queued_bytes += payload.size
        queue.jobs += 1
        queue.bytes += payload.size
        lane = queue.large if payload.is_large else queue.small
        lane.waiting.append((payload, done))
        if len(lane.waiting) == 1 or (lane.timer and len(lane.waiting) >= model.batch_size):
            self._ask_for_turn(lane)

    def refuse_as_full(self, done: Callable[[Any], None]) -> None:
        refusal = UnavailableError("The server is overloaded: this model's queue is full. Retry in a moment.")
        self._loop.call_later(REFUSAL_SECONDS, done, refusal)

    def waiting(self, model: Model) -> int:
        """Count the model's payloads that have not started."""
        queue = self._queues.get(model)
        return len(queue.small.waiting) + len(queue.large.waiting) if queue else 0

    def _ask_for_turn(self, lane: Lane) -> None:
        if lane.waiting and lane not in self._turns:
            if not self._turns:
                self._loop.call_soon(self._give_turn)
            self._turns.append(lane)

    def _give_turn(self) -> None:
        """One lane is served in each turn of the loop, so replies and probes get through between batches."""
        turns = self._turns
        must_yield = turns[0] is self._last_served and len(turns) > 1
        lane = self._last_served = turns.pop(1 if must_yield else 0)
        if turns:
            self._loop.call_soon(self._give_turn)
        model = lane.queue.model
        has_room = lane.running < model.runners or (lane.is_large and self._large_running < LARGE_AT_ONCE)
        if has_room and not (model.batch_delay and self._is_filling(lane)):
            self._start_batch(lane)
            self._ask_for_turn(lane)

    def _is_filling(self, lane: Lane) -> bool:
        """The delay counts from a payload's arrival, so one that has waited for a runner waits no more."""
        if lane.timer:
            lane.timer.cancel()
            lane.timer = None
        model = lane.queue.model
        if not lane.is_large and 0 < len(lane.waiting) < model.batch_size:
            seconds_left = lane.waiting[0][0].arrived + model.batch_delay - perf_counter()
            if seconds_left > TIMER_ERROR_SECONDS:
                lane.timer = self._loop.call_later(seconds_left, self._ask_for_turn, lane)
        return lane.timer is not None

    def _start_batch(self, lane: Lane) -> None:
        model = lane.queue.model
        is_inline = model.batch_seconds <= INLINE_BATCH_SECONDS and not lane.is_large
        if is_inline and self._ran_alike(lane):
            return
        jobs = self._take_batch(lane, is_inline)
        if not jobs:
            return
        if is_inline:
            self._finish(lane.queue, jobs, _run(model.run, jobs))
            return

        def finish(running: asyncio.Future[list[Any]]) -> None:
            lane.running -= 1
            self._large_running -= lane.is_large
            self._ask_for_turn(lane)
            self._finish(lane.queue, jobs, running.result())

        lane.running += 1
        self._large_running += lane.is_large
        self._loop.run_in_executor(self._threads, _run, model.run, jobs).add_done_callback(finish)

    def _ran_alike(self, lane: Lane) -> bool:
        model = lane.queue.model
        jobs = lane.waiting[: model.batch_size]
        results = _run(model.run_alike, jobs) if jobs else None
        if results is None:
            return False
        del lane.waiting[: len(jobs)]
        self._finish(lane.queue, jobs, results)
        return True

    def _take_batch(self, lane: Lane, is_inline: bool) -> list[Job]:
        """Preparing a batch in one go, not between system calls, keeps its code in the CPU's caches."""
        queue, batch, taken = lane.queue, [], 0
        room = 1 if lane.is_large else queue.model.batch_size
        for job in lane.waiting[:room]:
            payload = job[0]
            taken += 1
            try:
                if not is_inline and payload.is_abandoned():
                    raise UnavailableError(GONE)
                weight = 1 if lane.is_large else queue.model.prepare(payload)
            except Exception as error:
                self._finish(queue, [job], [error])
                continue
            if weight > MAX_BATCH:
                payload.is_large = True
                queue.large.waiting.append(job)
                self._ask_for_turn(queue.large)
                continue
            batch.append(job)
            room -= weight
            if is_inline and room <= 0:
                break
        del lane.waiting[:taken]
        return batch

    def _finish(self, queue: Queue, jobs: list[Job], results: list[Any]) -> None:
        size = sum([payload.size for payload, _ in jobs])
        self.queued -= len(jobs)
        self._queued_bytes -= size
        queue.jobs -= len(jobs)
        queue.bytes -= size
        for (_, done), result in zip(jobs, results, strict=True):
            done(result)

    def _expire(self) -> None:
        """Fail the jobs that have waited too long or that nobody wants, and let go of idle models."""
        self._loop.call_later(0.5, self._expire)
        oldest = perf_counter() - self._deadline_seconds
        late = f"The server is overloaded: the request waited {self._deadline_seconds:g} s. Retry in a moment."
        self._queues = {model: queue for model, queue in self._queues.items() if queue.jobs}
        for lane in [lane for queue in self._queues.values() for lane in (queue.small, queue.large)]:
            waiting, lane.waiting = lane.waiting, []
            for job in waiting:
                if job[0].arrived < oldest or job[0].is_abandoned():
                    self._finish(lane.queue, [job], [UnavailableError(late if job[0].arrived < oldest else GONE)])
                else:
                    lane.waiting.append(job)


def _run[Results](run: Callable[[list[Any]], Results], jobs: list[Job]) -> Results | list[Exception]:
    payloads, now = [payload for payload, _ in jobs], perf_counter()
    for payload in payloads:
        payload.started = now
    try:
        return run(payloads)
    except Exception as error:
        return [error] * len(jobs)
