"""Where each piece of work runs: cheap work on the event loop, in batches; the rest in bounded threads.

There is no timer. A batch is whatever arrived in one turn of the loop, so a lone request never waits and
a busy server batches by itself.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import NamedTuple, TypeVar

from convserve.errors import UnavailableError
from convserve.inputs.alike import fit_alike
from convserve.inputs.fitting import samples_in, working_bytes
from convserve.inputs.raw import Fitted, Unpacked
from convserve.items import Sample
from convserve.limits import MAX_BATCH, MIB, MemoryBudget
from convserve.server.api import Exchange, failure
from convserve.server.dialects import TorchServe
from convserve.server.messages import Reply
from convserve.server.models import Model

INLINE_BODY = 64 * 1024
INLINE_WORKING_BYTES = MIB
INLINE_BATCH_SECONDS = 0.0125
TURN = 2 * MAX_BATCH  # requests that are decoded and answered together
THREADS = 3
PARSED_PER_BYTE = 10  # memory that a byte of JSON or CSV takes once parsed
QUEUED_BODY_BYTES = 256 * MIB

GONE = Reply.of_error(UnavailableError("The client closed the connection while its request was queued."))
T = TypeVar("T")


@dataclass(slots=True)
class Job:
    exchange: Exchange
    dialect: TorchServe
    fitted: Fitted
    samples: list[Sample]


class Outcome(NamedTuple):
    exchanges: list[Exchange]
    replies: list[Reply]
    labels: list[str]  # the best of each sample
    started: float


class Scheduler:
    def __init__(self, max_queue: int) -> None:
        self._loop = asyncio.get_running_loop()
        self._pool = ThreadPoolExecutor(THREADS)
        self._budget = MemoryBudget()
        self._max_queue = max_queue
        self._waiting: dict[Model, list[tuple[TorchServe, Exchange]]] = {}
        self._busy: set[Model] = set()  # slow models with a batch in a thread
        self.queued = self._queued_bytes = 0

    def predict(self, model: Model, dialect: TorchServe, exchange: Exchange) -> None:
        if len(exchange.request.body) > INLINE_BODY or dialect.is_costly:
            return self.in_thread(exchange, partial(self._unpack_and_run, model, dialect, exchange), _deliver)
        self._check_room(0)
        if model not in self._waiting:
            self._waiting[model] = []
            self._loop.call_soon(self._flush, model)
        self._waiting[model].append((dialect, exchange))
        self.queued += 1
        return None

    def in_thread(self, exchange: Exchange, work: Callable[[], T], then: Callable[[T], None]) -> None:
        """Run `work` off the loop and `then` on it. If either fails, the request gets the error."""
        size = len(exchange.request.body)
        self._check_room(size)
        self.queued += 1
        self._queued_bytes += size

        def attempt() -> Callable[[], None]:
            try:
                if exchange.request.is_abandoned():
                    return partial(exchange.respond, GONE)
                return partial(then, work())
            except Exception as error:  # let go here, or its frames would hold the body until a collection
                return partial(exchange.respond, failure(error))

        def finish(future: asyncio.Future[Callable[[], None]]) -> None:
            self.queued -= 1
            self._queued_bytes -= size
            try:
                future.result()()
            except Exception as error:
                exchange.respond(failure(error))

        self._loop.run_in_executor(self._pool, attempt).add_done_callback(finish)

    def _check_room(self, body_bytes: int) -> None:
        too_heavy = body_bytes > INLINE_BODY and 0 < self._queued_bytes > QUEUED_BODY_BYTES - body_bytes
        if self.queued >= self._max_queue or too_heavy:
            raise UnavailableError("The server is overloaded: its queue is full. Retry in a moment.")

    def _flush(self, model: Model) -> None:
        if model in self._busy or model not in self._waiting:
            return None
        waiting = self._waiting.pop(model)
        if later := waiting[TURN:]:
            self._waiting[model] = later
        # Decoding a batch in one go, not between system calls, keeps its code in the CPU's caches.
        jobs = self._decode(model, waiting[:TURN])
        if model.batch_seconds <= INLINE_BATCH_SECONDS or not jobs:
            return self._finish(model, _run(model, jobs))
        self._busy.add(model)
        # Not the pool of large requests, or those would hold up this model's small ones.
        future = self._loop.run_in_executor(None, _run_unless_abandoned, model, jobs)
        future.add_done_callback(lambda done: self._finish(model, done.result()))
        return None

    def _decode(self, model: Model, waiting: list[tuple[TorchServe, Exchange]]) -> list[Job]:
        """Without the requests that were refused, or proved costly and went to a thread."""
        predictor, accepted, raws = model.predictor, [], []
        self.queued -= len(waiting)
        for entry in waiting:
            try:
                raws.append(entry[0].unpack(predictor, entry[1].request))
                accepted.append(entry)
            except Exception as error:
                entry[1].respond(failure(error))
        jobs = []
        samples = fit_alike(
            [raw[0] if type(raw) is list and len(raw) == 1 else raw for raw in raws], predictor.contract
        )
        for (dialect, exchange), raw, sample in zip(accepted, raws, samples, strict=True):
            if sample is not None:
                jobs.append(Job(exchange, dialect, [sample] if type(raw) is list else sample, [sample]))
            elif job := self._fit(model, dialect, exchange, raw):
                jobs.append(job)
        self.queued += len(jobs)
        return jobs

    def _fit(self, model: Model, dialect: TorchServe, exchange: Exchange, unpacked: Unpacked) -> Job | None:
        try:
            if working_bytes(unpacked, model.predictor.contract) > INLINE_WORKING_BYTES:
                work = partial(self._fit_and_run, model, dialect, exchange, unpacked)
            else:
                fitted = dialect.fit(model.predictor, unpacked)
                job = Job(exchange, dialect, fitted, samples_in(fitted))
                if len(job.samples) <= MAX_BATCH:
                    return job
                work = partial(_run, model, [job])
            self.in_thread(exchange, work, _deliver)
        except Exception as error:
            exchange.respond(failure(error))
        return None

    def _finish(self, model: Model, outcome: Outcome) -> None:
        self._busy.discard(model)
        self.queued -= len(outcome.exchanges)
        _deliver(outcome)
        if model in self._waiting:
            self._loop.call_soon(self._flush, model)  # after the loop has had a turn, for probes and other models

    def _unpack_and_run(self, model: Model, dialect: TorchServe, exchange: Exchange) -> Outcome:
        with self._budget.hold(PARSED_PER_BYTE * len(exchange.request.body)):
            unpacked = dialect.unpack(model.predictor, exchange.request)
        return self._fit_and_run(model, dialect, exchange, unpacked)

    def _fit_and_run(self, model: Model, dialect: TorchServe, exchange: Exchange, unpacked: Unpacked) -> Outcome:
        with self._budget.hold(working_bytes(unpacked, model.predictor.contract)):
            fitted = dialect.fit(model.predictor, unpacked)
            return _run(model, [Job(exchange, dialect, fitted, samples_in(fitted))])


def _run(model: Model, jobs: list[Job]) -> Outcome:
    exchanges, started = [job.exchange for job in jobs], perf_counter()
    if not jobs:
        return Outcome([], [], [], started)
    try:
        probabilities = model.predictor.probabilities([sample for job in jobs for sample in job.samples])
        rankings = model.predictor.rank(probabilities)
        replies, start = [], 0
        for job in jobs:
            end = start + len(job.samples)
            replies.append(job.dialect.reply(model, job.fitted, rankings[start:end], probabilities[start:end]))
            start = end
    except Exception as error:
        return Outcome(exchanges, [failure(error)] * len(jobs), [], started)
    return Outcome(exchanges, replies, [next(iter(ranking)) for ranking in rankings], started)


def _run_unless_abandoned(model: Model, jobs: list[Job]) -> Outcome:
    wanted, gone = [], []
    for job in jobs:
        if job.exchange.request.is_abandoned():
            gone.append(job.exchange)
        else:
            wanted.append(job)
    done = _run(model, wanted)
    return done._replace(exchanges=done.exchanges + gone, replies=done.replies + [GONE] * len(gone))


def _deliver(outcome: Outcome) -> None:
    counted = None
    for exchange, reply in zip(outcome.exchanges, outcome.replies, strict=True):
        exchange.respond(reply)
        if counted := exchange.model_metrics:
            counted.queue_seconds += outcome.started - exchange.started
    if counted:
        counted.labels.update(outcome.labels)
        for start in range(0, len(outcome.labels), MAX_BATCH):
            counted.batch_size.observe(min(MAX_BATCH, len(outcome.labels) - start))
