"""A line of JSON per event, on standard error. No line holds a payload, a query string or a key."""

import os
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache

from convserve.errors import json_line

Times = Sequence[float]
REQUEST_LINE = b'{"time": %.3f, "request_id": "%%s", "microseconds": %%d, %%s'  # It is filled in two steps.
FLUSH_SECONDS = 0.1
ATOMIC_WRITE = 4096  # a pipe keeps writes up to this size whole, so workers' lines never interleave
MOST_PENDING = 50_000  # The server never waits for its log. If the reader stalls, further requests are only counted.
_pending: deque[bytes] = deque(maxlen=2 * MOST_PENDING)
_unlogged = 0
_writing = threading.Lock()


def log(event: str, level: str = "info", **fields: object) -> None:
    _pending.append(
        json_line({"time": round(time.time(), 3), "level": level, "event": event, "pid": os.getpid(), **fields})
    )


def log_requests(ids: Sequence[bytes], starts: Times, ends: Times, seconds: Times, *shared: object) -> None:
    """Times are by perf_counter. Requests that started together are a batch, and their lines share its end."""
    global _unlogged
    if len(_pending) >= MOST_PENDING:
        _unlogged += len(seconds)
        return
    if _unlogged:
        log("the log's reader stalled", "warning", requests_left_out=_unlogged)
        _unlogged = 0
    offset, fields = time.time() - time.perf_counter(), _request_fields(*shared)
    lines = {start: REQUEST_LINE % (end + offset) for start, end in dict(zip(starts, ends, strict=True)).items()}
    requests = zip(starts, ids, seconds, strict=True)
    _pending.extend([lines[start] % (request_id, int(taken * 1e6), fields) for start, request_id, taken in requests])


@lru_cache(maxsize=256)
def _request_fields(method: str, path: str, model: tuple[str, str] | None, status: int, error: str | None) -> bytes:
    """They are encoded once, since most lines share them."""
    fields = {"level": "warning" if error else "info", "event": "request", "method": method, "path": path[:200]}
    return json_line(fields | {"model": model and ":".join(model), "status": status, "error": error})[1:]


def log_crash(error: BaseException) -> None:
    """The type and the stack, without the message, which may quote a payload."""
    log("crash", "error", error=type(error).__name__, stack=traceback.format_tb(error.__traceback__)[-6:])


@contextmanager
def writing() -> Iterator[None]:
    def write_forever() -> None:
        while True:
            time.sleep(FLUSH_SECONDS)
            flush()

    threading.Thread(target=write_forever, daemon=True).start()
    try:
        yield
    finally:
        flush()


def flush() -> None:
    if not _writing.acquire(timeout=1):
        return
    try:
        lines = b"".join([_pending.popleft() for _ in range(len(_pending))])
        start = 0
        with suppress(OSError):
            while start < len(lines):
                end = lines.rfind(b"\n", start, start + ATOMIC_WRITE) + 1 or len(lines)
                start += os.write(sys.stderr.fileno(), lines[start:end])
    finally:
        _writing.release()
