"""A bar with the rate and the time left, on a terminal."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def progress_bar(total_bytes: int, status: Callable[[], tuple[int, int]], *, quiet: bool) -> Iterator[None]:
    """`status` gives the bytes read and the rows written. It is polled, so the job pays nothing for the bar."""
    if quiet or not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    started, (first_byte, first_row) = time.monotonic(), status()

    class Polled(Progress):
        def get_renderables(self) -> Any:
            position, rows = status()
            rate = (rows - first_row) / max(1e-3, time.monotonic() - started)
            for task in self.task_ids:
                self.update(
                    task, completed=max(first_byte, position), description=f"{rows:,} rows, {rate:,.0f} a second"
                )
            return super().get_renderables()

    columns = BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), "left", TextColumn("{task.description}")
    with Polled(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4) as bar:
        bar.add_task("", total=total_bytes, completed=first_byte)
        yield
