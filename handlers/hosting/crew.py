"""The processes of one archive. A thread keeps each place filled, and batches borrow whichever process is idle."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from convserve.errors import ConvserveError, UnavailableError
from convserve.server.telemetry.logs import log

from .process import HandlerLostError, HandlerProcess

LONGEST_PAUSE_SECONDS = 60
LOOK_SECONDS = 0.01


class Crew:
    def __init__(
        self, name: str, start: Callable[[], HandlerProcess], startup_seconds: float, on_change: Callable[[], object]
    ) -> None:
        self._name, self._start, self._startup_seconds, self._on_change = name, start, startup_seconds, on_change
        self.size = 0
        self.problem: str | None = None  # why the last process to start did not load
        self.places: dict[int, HandlerProcess | None] = {}  # A place is here for as long as its thread runs.
        self._idle: list[HandlerProcess] = []
        self._lent: set[HandlerProcess] = set()
        self._changed = threading.Condition()

    @property
    def loaded(self) -> int:
        return sum(process.is_loaded for process in self.places.copy().values() if process)

    def resize(self, size: int) -> None:
        """A process that must leave finishes its batch first."""
        with self._changed:
            self.size, self.problem = size, None
            for place in set(range(size)) - self.places.keys():
                self.places[place] = None
                threading.Thread(target=self._keep_filled, args=[place], daemon=True).start()
            self._dismiss_spare()
            self._changed.notify_all()
        self._on_change()

    async def settle(self) -> None:
        """Return once there are as many processes as were asked for, or say why there are not."""
        while not self.loaded == len(self.places) == self.size:
            if self.problem:
                raise ConvserveError(self.problem)
            await asyncio.sleep(LOOK_SECONDS)

    async def stop(self) -> None:
        self.resize(0)
        for process in self._lent.copy():
            process.end()
        while self.places:
            await asyncio.sleep(LOOK_SECONDS)

    def check(self) -> None:
        """Refuse work that no process will come for. One that is only being replaced is worth the wait."""
        if not self.size or (self.problem and not self.loaded):
            reason = self.problem or "Please use scale workers API to add workers."
            raise UnavailableError(f'Model "{self._name}" has no worker to serve inference request. {reason}')

    @contextmanager
    def borrow(self) -> Iterator[HandlerProcess]:
        with self._changed:
            while not self._idle:
                self.check()
                self._changed.wait()
            process = self._idle.pop()
            self._lent.add(process)
        try:
            yield process
        finally:
            with self._changed:
                self._lent.remove(process)
                if process.is_loaded:
                    self._idle.append(process)
                self._dismiss_spare()
                self._changed.notify_all()

    def _dismiss_spare(self) -> None:
        for place, process in self.places.items():
            if place >= self.size and process and process not in self._lent:
                self._withdraw(process)

    def _withdraw(self, process: HandlerProcess) -> None:
        if process in self._idle:
            self._idle.remove(process)
        process.end()

    def _keep_filled(self, place: int) -> None:
        pause = 0
        while True:
            with self._changed:
                if self._changed.wait_for(lambda: place >= self.size, pause):
                    del self.places[place]
                    return
            try:
                self._fill(place)
                pause = 0
            except (HandlerLostError, OSError) as error:
                pause = min(2 * pause or 1, LONGEST_PAUSE_SECONDS)
                with self._changed:
                    if place < self.size:
                        self.problem = f"The handler did not load. {error}"
                        log("cannot load", "error", model=self._name, reason=self.problem)
                    self._changed.notify_all()
            self._on_change()

    def _fill(self, place: int) -> None:
        """Start a process, and return when it has ended."""
        process = self._start()
        try:
            with self._changed:
                self.places[place] = process
                self._dismiss_spare()
            process.load(self._startup_seconds)
            with self._changed:
                self.problem = None
                self._idle.append(process)
                self._dismiss_spare()
                self._changed.notify_all()
            self._on_change()
            code = process.wait()
            if place < self.size:
                log("a handler ended; starting another", "error", model=self._name, handler=process.pid, code=code)
        finally:
            with self._changed:
                self.places[place] = None
                self._withdraw(process)
            process.close()
