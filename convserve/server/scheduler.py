"""Where each piece of work runs: cheap work on the event loop, in batches; the rest in bounded threads.

There is no timer. A batch is whatever arrived in one turn of the loop, so a lone request never waits and
a busy server batches by itself.
"""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple, TypeVar

from convserve.errors import ConvserveError, UnavailableError
from convserve.inputs.fitting import samples_in, working_bytes
from convserve.inputs.raw import Fitted, Unpacked
from convserve.limits import MIB, MemoryBudget
from convserve.predictor import MAX_BATCH
from convserve.server.messages import Reply, Request, Respond
from convserve.server.models import Model

INLINE_BODY = 64 * 1024
INLINE_WORKING_BYTES = MIB
INLINE_BATCH_SECONDS = 0.025
THREADS = 3
PARSED_PER_BYTE = 10  # memory that a byte of JSON or CSV takes once parsed
QUEUED_BODY_BYTES = 256 * MIB

T = TypeVar("T")
log = logging.getLogger("convserve")


class Job(NamedTuple):
    fitted: Fitted
    request: Request
    respond: Respond


def failure(error: BaseException) -> Reply:
    if isinstance(error, MemoryError):
        error = UnavailableError("The server is out of memory. Retry, or send less at a time.")
    elif not isinstance(error, ConvserveError):
        log.error("A request failed", exc_info=error)
        error = ConvserveError("The server failed on this request. Its log has the cause.")
    return Reply.of_error(error)


class Scheduler:
    def __init__(self, max_queue: int) -> None:
        self._loop = asyncio.get_running_loop()
        self._pool = ThreadPoolExecutor(THREADS)
        self._budget = MemoryBudget()
        self._max_queue = max_queue
        self._waiting: dict[Model, list[Job]] = {}
        self._busy: set[Model] = set()  # slow models with a batch in a thread
        self._queued = self._queued_bytes = 0

    def predict(self, model: Model, request: Request, respond: Respond) -> None:
        predictor = model.predictor
        self._check_room(request)
        if len(request.body) > INLINE_BODY:
            return self.in_thread(request, partial(self._unpack_and_answer, model, request.body), respond, respond)
        unpacked = predictor.unpack(request.body)
        estimate = working_bytes(unpacked, predictor.contract)
        if estimate > INLINE_WORKING_BYTES:
            return self.in_thread(request, partial(self._answer_alone, model, unpacked, estimate), respond, respond)
        fitted = predictor.fit(unpacked)
        job = Job(fitted, request, respond)
        if isinstance(fitted, list) and len(samples_in(fitted)) > MAX_BATCH:
            return self.in_thread(request, lambda: _answer(model, [job])[0], respond, respond)
        if model not in self._waiting:
            self._waiting[model] = []
            self._loop.call_soon(self._flush, model)
        self._waiting[model].append(job)
        self._queued += 1
        return None

    def in_thread(self, request: Request, work: Callable[[], T], then: Callable[[T], None], respond: Respond) -> None:
        """Run `work` off the loop and `then` on it. If either fails, the request gets the error."""
        self._check_room(request)
        self._queued += 1
        self._queued_bytes += len(request.body)

        def unless_abandoned() -> T:
            if request.is_abandoned():
                raise UnavailableError("The client has gone.")
            return work()

        def finish(future: asyncio.Future[T]) -> None:
            self._queued -= 1
            self._queued_bytes -= len(request.body)
            try:
                then(future.result())
            except Exception as error:
                respond(failure(error))
                error.__traceback__ = None  # its frames hold the body until a garbage collection

        self._loop.run_in_executor(self._pool, unless_abandoned).add_done_callback(finish)

    def _check_room(self, request: Request) -> None:
        too_much = self._queued_bytes and self._queued_bytes + len(request.body) > QUEUED_BODY_BYTES
        if self._queued >= self._max_queue or (too_much and len(request.body) > INLINE_BODY):
            raise UnavailableError("The server is overloaded: its queue is full. Retry in a moment.")

    def _flush(self, model: Model) -> None:
        if model in self._busy or model not in self._waiting:
            return
        jobs = self._waiting.pop(model)
        wanted = [job for job in jobs if not job.request.is_abandoned()]
        self._queued -= len(jobs) - len(wanted)
        if model.batch_seconds <= INLINE_BATCH_SECONDS:
            for start in range(0, len(wanted), MAX_BATCH):
                batch = wanted[start : start + MAX_BATCH]
                self._deliver(batch, _answer(model, batch))
        elif wanted:
            self._busy.add(model)
            future = self._loop.run_in_executor(self._pool, _answer, model, wanted)
            future.add_done_callback(partial(self._finish_slow_batch, model, wanted))

    def _finish_slow_batch(self, model: Model, jobs: list[Job], future: asyncio.Future[list[Reply]]) -> None:
        self._busy.remove(model)
        self._deliver(jobs, future.result())
        self._flush(model)

    def _deliver(self, jobs: list[Job], replies: list[Reply]) -> None:
        self._queued -= len(jobs)
        for job, reply in zip(jobs, replies, strict=True):
            job.respond(reply)

    def _unpack_and_answer(self, model: Model, body: bytes) -> Reply:
        with self._budget.hold(PARSED_PER_BYTE * len(body)):
            unpacked = model.predictor.unpack(body)
        return self._answer_alone(model, unpacked, working_bytes(unpacked, model.predictor.contract))

    def _answer_alone(self, model: Model, unpacked: Unpacked, estimate: int) -> Reply:
        predictor = model.predictor
        with self._budget.hold(estimate):
            return Reply.of_json(predictor.answer([predictor.fit(unpacked)])[0], headers=model.headers)


def _answer(model: Model, jobs: list[Job]) -> list[Reply]:
    try:
        answers = model.predictor.answer([job.fitted for job in jobs])
        return [Reply.of_json(answer, 200, model.headers) for answer in answers]
    except Exception as error:
        return [failure(error)] * len(jobs)
