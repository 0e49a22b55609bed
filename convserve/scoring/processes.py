"""Scoring on every core of this machine."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from convserve.errors import ConvserveError

if TYPE_CHECKING:  # The job waits while each fresh worker in turn imports this file, so it must be light.
    from convserve.items import File
    from convserve.reading.tables.parts import Part
    from convserve.scoring.chunks import Chunker
    from convserve.scoring.scorer import Scored, Scorer
    from convserve.scoring.work import Chunk

AHEAD = 4  # Each worker is given this many chunks before the first result is awaited.
SMALL_JOB_BYTES = 1 << 18
THREADS = Path("/proc/self/task")

_work: Callable[[Chunk], Any]  # Each worker sets it once.


@contextmanager
def scoring_here(scorer: Scorer, chunker: Chunker, workers: int) -> Iterator[Iterator[Scored]]:
    """A GPU is fed by this process, and the workers only decode for it."""
    is_on_cpu, listing = scorer.device == "cpu", chunker.listing
    with _Workers(scorer if is_on_cpu else scorer.prepare, workers) as pool:
        if listing.groups > 1 or listing.size > SMALL_JOB_BYTES:
            pool.start()  # A reader or the progress bar may start a thread, and then it is too late to fork.
        if is_on_cpu:
            yield pool.results(chunker.chunks(pool.share_out))
        else:
            yield (scorer.finish(*prepared) for prepared in pool.results(chunker.chunks(None)))


def started_ahead[T](tasks: Iterator[T], count: int) -> Iterator[T]:
    """Yield each task once `count` of them, from it on, have been started."""
    started = deque(islice(tasks, count - 1))
    for task in tasks:
        started.append(task)
        yield started.popleft()
    yield from started


class _Workers(ExitStack):
    def __init__(self, work: Callable[[Chunk], Any], count: int) -> None:
        super().__init__()
        self._work, self._count = work, count

    def start(self) -> None:
        if self._count > 1:
            self._pool.submit(int)

    def results(self, chunks: Iterator[Chunk]) -> Iterator[Any]:
        head = list(islice(chunks, 2))
        if self._count == 1 or len(head) < 2:
            yield from map(self._work, chain(head, chunks))
        else:
            yield from self._in_order(_do, chain(head, chunks))

    def share_out(self, file: File, parts: Iterable[Part]) -> Iterator[Any]:
        tasks = ((part, file) for part in parts)
        return (part.read(file) for part in parts) if self._count == 1 else self._in_order(_read, tasks)

    def _in_order(self, function: Callable[[bytes], Any], tasks: Iterable[object]) -> Iterator[Any]:
        pickled = (pickle.dumps(task, pickle.HIGHEST_PROTOCOL) for task in tasks)  # Loky's own pickler is slower.
        try:
            for future in started_ahead((self._pool.submit(function, task) for task in pickled), AHEAD * self._count):
                yield future.result()
        except BrokenExecutor:
            raise ConvserveError(
                "A worker ended. If it ran out of memory, use fewer --workers. The same command resumes the job."
            ) from None

    @cached_property
    def _pool(self) -> Any:
        """A forked worker need not import anything, but only a process with one thread can fork safely.

        Loky's fresh workers, unlike multiprocessing's, need no `__main__` guard in the caller's script.
        """
        begin: Any = {"initializer": _begin, "initargs": (pickle.dumps(self._work), os.getpid())}
        if THREADS.is_dir() and len(list(THREADS.iterdir())) == 1:
            others = set(multiprocessing.active_children())
            forked = self.enter_context(ProcessPoolExecutor(self._count, multiprocessing.get_context("fork"), **begin))
            forked.submit(int)  # The first task makes it fork.
            for worker in set(multiprocessing.active_children()) - others:
                self.callback(worker.kill)
            return forked
        import loky

        fresh = loky.ProcessPoolExecutor(self._count, env={"OPENBLAS_NUM_THREADS": "1"}, **begin)
        self.callback(fresh.shutdown, kill_workers=True)
        return fresh


def _begin(work: bytes, job: int) -> None:
    def end_with_the_job() -> None:
        while os.getppid() == job:
            time.sleep(0.5)
        os._exit(0)

    global _work
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the job to handle.
    threading.Thread(target=end_with_the_job, daemon=True).start()
    _work = pickle.loads(work)


def _do(chunk: bytes) -> Any:
    return _work(pickle.loads(chunk))


def _read(task: bytes) -> Any:
    part, file = pickle.loads(task)
    return part.read(file)
