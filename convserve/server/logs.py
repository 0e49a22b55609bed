"""A line of JSON per event, on standard error. No line holds a payload, a query string or a key."""

import os
import sys
import threading
import time
import traceback
from collections import deque
from contextlib import suppress
from datetime import UTC, datetime

import orjson

FLUSH_SECONDS = 0.1
ATOMIC_WRITE = 4096  # a pipe keeps writes up to this size whole, so workers' lines never interleave
# If the reader stalls, the oldest lines are dropped. The server never waits for its log.
_pending: deque[dict[str, object]] = deque(maxlen=20_000)
_writing = threading.Lock()

record = _pending.append


def log(event: str, level: str = "info", **fields: object) -> None:
    record({"time": datetime.now(UTC), "level": level, "event": event, "pid": os.getpid(), **fields})


def log_crash(error: BaseException) -> None:
    """The type and the stack, without the message, which may quote a payload."""
    log("crash", "error", error=type(error).__name__, stack=traceback.format_tb(error.__traceback__)[-6:])


def start_writer() -> None:
    def write_forever() -> None:
        while True:
            time.sleep(FLUSH_SECONDS)
            flush()

    threading.Thread(target=write_forever, daemon=True).start()


def flush() -> None:
    if not _writing.acquire(timeout=1):
        return
    try:
        lines = bytearray()
        for _ in range(len(_pending)):
            with suppress(orjson.JSONEncodeError):
                lines += orjson.dumps(_pending.popleft(), option=orjson.OPT_APPEND_NEWLINE)
        start = 0
        with suppress(OSError):
            while start < len(lines):
                end = lines.rfind(b"\n", start, start + ATOMIC_WRITE) + 1 or len(lines)
                start += os.write(sys.stderr.fileno(), lines[start:end])
    finally:
        _writing.release()
