"""Reading the store off the event loop. A file that blocks, as on a hung mount, costs one thread and one model."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from time import monotonic
from typing import Any

from convserve.errors import UnavailableError

STUCK_SECONDS = 10  # After this long, nothing more waits behind a read.
LONGEST_READ_SECONDS = 45  # It is below the minute in which a worker must answer the supervisor.


class StillReadingError(UnavailableError):
    def __init__(self, name: str) -> None:
        super().__init__(f"{name[:100] or 'The store'} is still being read. Its files are slow, or one of them blocks.")


class StoreReads:
    """Each name has one read at a time."""

    def __init__(self) -> None:
        self._running: dict[str, tuple[asyncio.Future[Any], float]] = {}

    def is_busy(self, name: str) -> bool:
        return name in self._running

    def is_stuck(self, name: str) -> bool:
        return self.is_busy(name) and monotonic() - self._running[name][1] >= STUCK_SECONDS

    async def run[T](self, name: str, read: Callable[[], T]) -> T:
        while self.is_busy(name):
            if self.is_stuck(name):
                raise StillReadingError(name)
            await asyncio.wait([self._running[name][0]], timeout=1)
        reading = self.start(name, read)
        await asyncio.wait([reading], timeout=LONGEST_READ_SECONDS)
        if not reading.done():
            raise StillReadingError(name)
        return reading.result()

    def start[T](self, name: str, read: Callable[[], T]) -> asyncio.Future[T]:
        """The thread is a daemon, since a pool's would keep the process from ending while it blocks."""
        outcome: Future[T] = Future()

        def attempt() -> None:
            try:
                outcome.set_result(read())
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=attempt, daemon=True).start()
        reading = asyncio.wrap_future(outcome)
        reading.add_done_callback(lambda _: self._running.pop(name))
        self._running[name] = reading, monotonic()
        return reading
