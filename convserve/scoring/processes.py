"""Scoring on every core of this machine. Loky's workers, unlike multiprocessing's, need no `__main__` guard."""

from __future__ import annotations

import os
import pickle
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, TypeVar

from convserve.errors import ConvserveError

if TYPE_CHECKING:  # The job waits while each worker in turn imports this file, so it must be light.
    from convserve.scoring.chunks import Chunk
    from convserve.scoring.scorer import Scored, Scorer

AHEAD = 4  # Each worker is given this many chunks before the first result is awaited.
T = TypeVar("T")

_work: Callable[[Chunk], Any]  # Each worker sets it once.


def score_here(scorer: Scorer, chunks: Iterable[Chunk], workers: int) -> Iterator[Scored]:
    """A GPU is fed by this process, and the workers only decode for it."""
    if scorer.device == "cpu":
        return _in_order(scorer, iter(chunks), workers)
    return (scorer.finish(prepared) for prepared in _in_order(scorer.prepare, iter(chunks), workers))


def _in_order(work: Callable[[Chunk], T], chunks: Iterator[Chunk], workers: int) -> Iterator[T]:
    head = list(islice(chunks, 2))
    if workers == 1 or len(head) < 2:
        yield from map(work, chain(head, chunks))
        return
    from loky import ProcessPoolExecutor

    start = {"initializer": _begin, "initargs": (pickle.dumps(work), os.getpid())}
    pool = ProcessPoolExecutor(workers, env={"OPENBLAS_NUM_THREADS": "1"}, **start)
    awaited: deque[Future[T]] = deque()
    try:
        for chunk in chain(head, chunks):
            awaited.append(pool.submit(_do, pickle.dumps(chunk, pickle.HIGHEST_PROTOCOL)))  # Loky's pickler is slower.
            if len(awaited) >= AHEAD * workers:
                yield awaited.popleft().result()
        yield from (future.result() for future in awaited)
    except BrokenExecutor:
        raise ConvserveError(
            "A worker ended. If it ran out of memory, use fewer --workers. The same command resumes the job."
        ) from None
    finally:
        pool.shutdown(kill_workers=True)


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
