"""A sign of life during a long pass over the data."""

import time
from collections.abc import Iterable, Iterator

from rich.console import Console
from rich.progress import track

SECONDS_BETWEEN_LINES = 5


def tracked[T](steps: Iterable[T], total: int, doing: str, console: Console) -> Iterator[T]:
    """Show a bar on a terminal, and a line now and then in a log."""
    if console.is_terminal:
        yield from track(steps, doing, total, console=console, transient=True)
        return
    printed_at = time.monotonic()
    for done, step in enumerate(steps):
        yield step
        if time.monotonic() - printed_at > SECONDS_BETWEEN_LINES:
            console.print(f"  {doing}: {min(1, done / total):.0%}")
            printed_at = time.monotonic()
