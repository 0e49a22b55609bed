"""What the connections of one port share: memory, file descriptors and the clock.

When one of the first two runs out, the connection that has held most for longest makes way. Refusing the newcomer
would let a few stalled clients shut out all others, and behind a proxy no address tells clients apart.
"""

import resource
from email.utils import formatdate
from time import perf_counter
from typing import TYPE_CHECKING

from convserve.limits import MIB
from convserve.server.http.heads import RecentHeads

if TYPE_CHECKING:
    from convserve.server.http.connection import Connection

ROOM_BYTES = 256 * MIB  # for bodies that are arriving and replies that are leaving
SPARE_DESCRIPTORS = 128  # for the store's files


class Clients:
    def __init__(self) -> None:
        self.open: set[Connection] = set()
        self.heads = RecentHeads()
        self.receiving_bytes = 0
        self.is_draining = False
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._most_open = max(descriptors - SPARE_DESCRIPTORS, descriptors // 2)
        self.sweep()

    def add(self, connection: "Connection") -> None:
        self.open.add(connection)
        if len(self.open) > self._most_open:
            waiting = (each for each in self.open if each.is_waiting_for_client())
            min(waiting, key=lambda each: each.since, default=connection).evict()

    def count_upload(self, size: int) -> None:
        self.receiving_bytes += size
        if self.receiving_bytes > ROOM_BYTES:
            self._make_room()

    def sweep(self) -> None:
        self.date_line = f"date: {formatdate(usegmt=True)}\r\n".encode()
        now = perf_counter()
        for connection in list(self.open):
            connection.expire(now)
        self._make_room()

    def _make_room(self) -> None:
        """The last holder stays, so that a body limit above the room still works."""
        now, held = perf_counter(), {each: size for each in self.open if (size := each.held_bytes())}
        total = sum(held.values())
        for connection in sorted(held, key=lambda each: held[each] * (now - each.since), reverse=True)[:-1]:
            if total <= ROOM_BYTES:
                break
            total -= held[connection]
            connection.evict()
