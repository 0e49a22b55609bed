"""The worker processes, as the supervisor sees them."""

import asyncio
import multiprocessing
import signal
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from datetime import UTC, datetime
from multiprocessing import resource_tracker
from typing import Any, cast

from convserve.errors import ConvserveError
from convserve.server.registry import Registry
from convserve.server.settings import Settings
from convserve.server.telemetry.logs import log
from convserve.server.telemetry.statistics import Usage, usage_in
from convserve.server.workers.orders import Order, Status, readable
from convserve.server.workers.worker import Link, work

HUNG_SECONDS = 60
STOP_SECONDS = 28


class Worker:
    def __init__(self, pool: "Pool", *arguments: object) -> None:
        self._pool = pool
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=work, args=(*arguments, theirs))
        # Workers inherit a blocked SIGINT, since the supervisor turns Ctrl-C into SIGTERM.
        resource_tracker.ensure_running()  # starting it would unblock the signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            self.process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        theirs.close()
        self.started = datetime.now(UTC)
        self.status: Status | None = None  # None until it serves
        self.turn = asyncio.Lock()

    async def ask(self, name: str | None = None, version: str | None = None) -> Status | None:
        """None if the worker has died. One that hangs is killed, and so replaced."""
        async with self.turn:
            try:
                self._pipe.send(Order(self._pool.registry, self._pool.usage, name, version))
                await asyncio.wait_for(readable(self._pipe.fileno()), HUNG_SECONDS)
                status = cast(Status, self._pipe.recv())
            except (EOFError, OSError) as error:
                if isinstance(error, TimeoutError):
                    self.process.kill()
                return None
            self._pool.counts.update(status.counts)
            self._pool.usage.update(usage_in(status.counts))
            self.status = status if status.has_started else None
            return status

    async def ended(self) -> None:
        await readable(self.process.sentinel)
        self.process.join()


class Pool:
    def __init__(self, settings: Settings, size: int, threads: int) -> None:
        self._settings, self._threads, self.usual_size = settings, threads, size
        self.registry = Registry(settings.store)
        # A socket each, so that the kernel spreads connections evenly. They outlive a worker that dies.
        self._sockets = [settings.listen(shared=True) for _ in range(size)]
        self.workers: dict[int, Worker] = {}
        self._keepers: set[asyncio.Task[None]] = set()
        self.counts: Counter[Any] = Counter()  # of every worker that there has been
        self.usage: Usage = Counter()
        self.new_link: Callable[[], Link] = lambda: None

    async def resize(self, size: int) -> None:
        """Returns once the new workers serve. Workers that leave finish their requests first."""
        for slot in [slot for slot in self.workers if slot >= size]:
            if leaving := self.workers.get(slot):
                await leaving.ask()
                self.workers.pop(slot).process.terminate()
        added = [slot for slot in range(size) if slot not in self.workers]
        for slot in added:
            keeper = asyncio.create_task(self._keep_alive(slot, self._start(slot)))
            self._keepers.add(keeper)
            keeper.add_done_callback(self._keepers.discard)
        for worker in [self.workers[slot] for slot in added]:
            while not worker.status:  # It may load for as long as it gives signs of life.
                if not await worker.ask():
                    raise ConvserveError("A worker failed to start, for the reason above.")

    async def tell(self, name: str | None = None, version: str | None = None) -> list[Status]:
        """Give every living worker an `Order`, and return once all have carried it out."""
        asking = [worker.ask(name, version) for worker in self.workers.values()]
        statuses = list(filter(None, await asyncio.gather(*asking)))
        served = dict(self.registry.last_served) | {name: v for status in statuses for name, v in status.served.items()}
        self.registry = replace(self.registry, last_served=tuple(served.items()))
        return statuses

    async def statuses(self) -> list[Status]:
        """Fresh ones, except from workers that are busy loading a model."""
        await asyncio.gather(*(worker.ask() for worker in self.workers.values() if not worker.turn.locked()))
        return [worker.status for worker in self.workers.values() if worker.status]

    async def stop(self, hurry: asyncio.Event) -> None:
        """Let the workers drain, unless that takes too long or `hurry` is set."""
        leaving, self.workers = list(self.workers.values()), {}
        for listening in self._sockets:
            listening.close()
        for worker in leaving:
            worker.process.terminate()
        drained = asyncio.gather(*self._keepers)
        waits: list[asyncio.Future[Any]] = [drained, asyncio.create_task(hurry.wait())]
        await asyncio.wait(waits, timeout=STOP_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        for worker in leaving:
            worker.process.kill()
        await drained

    def _start(self, slot: int) -> Worker:
        listening = self._sockets[slot % len(self._sockets)]
        with self.new_link() or nullcontext() as link:
            self.workers[slot] = Worker(self, self._settings, listening, self._threads, self.registry, link)
        return self.workers[slot]

    async def _keep_alive(self, slot: int, worker: Worker) -> None:
        while True:
            await worker.ended()
            if worker.status is None and self.workers.get(slot) is worker:
                await asyncio.sleep(1)  # it never served, so do not spin
            if self.workers.get(slot) is not worker:
                return
            log("worker died; starting another", "error", worker=worker.process.pid, code=worker.process.exitcode)
            worker = self._start(slot)
