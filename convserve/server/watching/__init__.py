"""Work that follows from answers but is no part of them: comparing two versions, and keeping unsure inputs.

A model shows each answered batch to its watchers. They return at once, and leave the work to a sideline.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from convserve.answers import Answers
from convserve.errors import InputError
from convserve.items import Item, Sample
from convserve.limits import MIB
from convserve.predictor import Predictor
from convserve.server.telemetry.logs import log_crash

BUSY_SHARE = 0.05  # of the time, at most
WAITING_BYTES = 64 * MIB
LEAST_BYTES_PER_SAMPLE = 64 * 1024  # So about a thousand small samples may wait.
REPLY_SECONDS = 0.02  # A sideline that was idle waits this long, so that the replies leave first.


class Answered(NamedTuple):
    """One batch. The first two lists have an entry for each request, and the samples and answers run through all."""

    predictor: Predictor
    read: list[list[Item]]
    prepared: list[list[Item] | InputError]
    samples: list[Sample]
    answers: Answers
    body_bytes: int

    @property
    def bytes_held(self) -> int:
        return self.body_bytes + len(self.samples) * max(self.samples[0].nbytes, LEAST_BYTES_PER_SAMPLE)


Watcher = Callable[[Answered], None]


def with_samples(prepared: list[list[Item] | InputError]) -> Iterator[tuple[int, Item]]:
    """Yield each item that gave a sample, after the index of its request."""
    for request, items in enumerate(prepared):
        if not isinstance(items, InputError):
            yield from ((request, item) for item in items if not item.error)


class Sideline:
    """A thread that rests for most of the time, and turns work away before it lets any pile up."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[Iterator[None], int]] = deque()
        self._bytes, self._lock, self._has_work = 0, threading.Lock(), threading.Event()
        self._thread: threading.Thread | None = None

    def offer(self, work: Iterator[None], bytes_held: int) -> bool:
        """Return whether the work was taken on. It is a generator, which yields wherever it can rest."""
        with self._lock:
            if self._bytes and self._bytes + bytes_held > WAITING_BYTES:
                return False
            self._bytes += bytes_held
            self._waiting.append((work, bytes_held))
            if not self._thread:
                self._thread = threading.Thread(target=self._work_forever, daemon=True)
                self._thread.start()
        self._has_work.set()
        return True

    def _work_forever(self) -> None:
        while self._has_work.wait():
            self._has_work.clear()
            time.sleep(REPLY_SECONDS)
            while self._waiting:
                self._do(*self._waiting.popleft())

    def _do(self, work: Iterator[None], bytes_held: int) -> None:
        try:
            started = time.perf_counter()
            for _ in work:
                time.sleep((time.perf_counter() - started) * (1 / BUSY_SHARE - 1))
                started = time.perf_counter()
        except Exception as error:
            log_crash(error)
        with self._lock:
            self._bytes -= bytes_held
