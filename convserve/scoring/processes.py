"""Scoring on every core of this machine.

Workers are plain subprocesses, not multiprocessing's: they need no `__main__` guard in the caller's script,
inherit no threads, and end by themselves when the job is killed and their pipe closes.
"""

import os
import pickle
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from itertools import chain, islice
from typing import Any, TypeVar

from convserve.errors import ConvserveError
from convserve.scoring.chunks import Chunk
from convserve.scoring.scorer import Scored, Scorer

AHEAD = 4  # chunks that each worker is given before its first result is awaited
T = TypeVar("T")


def score_here(scorer: Scorer, chunks: Iterable[Chunk], workers: int) -> Iterator[Scored]:
    """A GPU is fed by this process, and the workers only decode for it."""
    if scorer.device == "cpu":
        return _in_order(scorer, iter(chunks), workers)
    return (scorer.finish(prepared) for prepared in _in_order(scorer.prepare, iter(chunks), workers))


def _in_order(work: Callable[[Chunk], T], chunks: Iterator[Chunk], count: int) -> Iterator[T]:
    head = list(islice(chunks, 2))
    if count == 1 or len(head) < 2:
        yield from map(work, chain(head, chunks))
        return
    recipe = pickle.dumps(work)
    with ExitStack() as running:
        workers: list[_Worker] = []
        awaited: deque[_Worker] = deque()
        for index, chunk in enumerate(chain(head, chunks)):
            if index < count:
                workers.append(running.enter_context(closing(_Worker())))
                workers[-1].send(recipe)
            awaited.append(workers[index % count])
            awaited[-1].send(pickle.dumps(chunk, pickle.HIGHEST_PROTOCOL))
            if len(awaited) >= AHEAD * count:
                yield awaited.popleft().receive()
        for worker in awaited:
            yield worker.receive()


class _Worker:
    def __init__(self) -> None:
        env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        # In a session of its own, so that Ctrl-C reaches only the job.
        self._process: Any = subprocess.Popen(
            [sys.executable, "-Pm", __name__], env=env, start_new_session=True, **pipes
        )
        self._sender = ThreadPoolExecutor(1)

    def send(self, message: bytes) -> None:
        self._sender.submit(lambda: (self._process.stdin.write(message), self._process.stdin.flush()))

    def receive(self) -> Any:
        try:
            result = pickle.load(self._process.stdout)
        except (EOFError, pickle.UnpicklingError):
            raise ConvserveError(
                f"A worker ended with status {self._process.wait()}. If it ran out of memory, use fewer --workers. "
                "The same command resumes the job."
            ) from None
        if isinstance(result, ConvserveError):
            raise result
        return result

    def close(self) -> None:
        self._process.kill()
        self._sender.shutdown(cancel_futures=True)
        with suppress(BrokenPipeError), self._process:
            pass  # closes the pipes, and waits


def _serve() -> None:
    orders, results = sys.stdin.buffer, os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # whatever a library prints must not reach the pipe
    work = pickle.load(orders)
    while True:
        try:
            result = work(pickle.load(orders))
        except ConvserveError as error:
            result = error
        pickle.dump(result, results, pickle.HIGHEST_PROTOCOL)
        results.flush()


if __name__ == "__main__":
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):  # the job has gone
        _serve()
    os._exit(0)
