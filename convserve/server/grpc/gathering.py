"""Letting calls that wait together reach the batcher together.

The batcher takes what arrived in one turn of the loop. But grpcio hands over one call at a time, however many are
waiting, so each would be a batch of its own.
"""

import asyncio
from collections.abc import Callable

from convserve.limits import MAX_BATCH
from convserve.server.http.app import Request

QUIET_TURNS = 10  # grpcio takes about six from one waiting call to the next.
LOOK_EVERY = 8  # While calls come one by one, only one in so many waits for company.


class Gatherer:
    """It waits for idle turns of the loop, which take microseconds, and never for a timer."""

    def __init__(self, handle: Callable[[Request], None]) -> None:
        self._handle, self._loop = handle, asyncio.get_running_loop()
        self._held: list[Request] = []
        self._quiet_turns = self._since_company = 0

    def add(self, request: Request) -> None:
        self._since_company += 1
        if self._since_company % LOOK_EVERY != 1 and not self._held:
            self._handle(request)
            return
        if not self._held:
            self._loop.call_soon(self._take_turn)
        self._held.append(request)
        self._quiet_turns = 0

    def _take_turn(self) -> None:
        self._quiet_turns += 1
        if self._quiet_turns < QUIET_TURNS and len(self._held) < MAX_BATCH:
            self._loop.call_soon(self._take_turn)
            return
        held, self._held = self._held, []
        if len(held) > 1:
            self._since_company = 0
        for request in held:
            self._handle(request)
