"""Fetching many small objects at once, since an object store takes far longer to begin a reply than to send it."""

import io
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from convserve.items import File, Item
from convserve.limits import MIB

AT_ONCE = 24
LARGEST_BYTES = 8 * MIB  # A larger object is streamed, so at most 192 MiB is held.


def read_ahead(items: Iterable[Item], will_be_read: Callable[[Item], bool] = lambda item: True) -> Iterator[Item]:
    """Yield the items in order, with their remote files on the way. A failure is raised when its file is opened."""
    pool = ThreadPoolExecutor(AT_ONCE)
    waiting: deque[Item] = deque()
    try:
        for item in items:
            file = item.value
            if type(file) is File and file.is_remote and (file.size or 0) <= LARGEST_BYTES and will_be_read(item):
                waiting.append(replace(item, value=_fetched(file, pool)))
            elif waiting:
                waiting.append(item)
                yield waiting.popleft()
            else:
                yield item
            if len(waiting) >= AT_ONCE:
                yield waiting.popleft()
        while waiting:
            yield waiting.popleft()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _fetched(file: File, pool: ThreadPoolExecutor) -> File:
    def fetch() -> bytes:
        with file.open() as stream:
            return stream.read()

    content = pool.submit(fetch)
    return file._replace(open=lambda: io.BytesIO(content.result()))
