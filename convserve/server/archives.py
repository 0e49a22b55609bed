"""How a worker reaches TorchServe archives. Their queues and processes are the supervisor's, so all workers share them.

Only plain values cross the link, so a worker needs neither torch nor TorchServe.
"""

import asyncio
import itertools
import pickle
import socket
import struct
from collections.abc import Callable
from typing import Any, NamedTuple, cast

from convserve.errors import UnavailableError

LENGTH = struct.Struct("<Q")
WATCH_SECONDS = 0.5


class ArchiveCall(NamedTuple):
    """A request as it came. No protocol looks into it, since only the archive's handler knows what it means."""

    name: str
    version: str | None
    headers: dict[bytes, bytes]  # names in lower case
    body: bytes | dict[str, bytes]  # A protocol that has named fields, as gRPC does, gives those.
    explains: bool
    request_id: bytes


class ArchiveReply(NamedTuple):
    status: int
    body: bytes
    headers: dict[str, str]  # the handler's, with any content-type; names in lower case
    version: str
    waited: float  # seconds in the queue
    failure: str | None = None  # If the handler gave no answer, why. The body then says so as TorchServe would.


Done = Callable[[ArchiveReply | Exception], None]


class Channel(asyncio.Protocol):
    """Messages over a socket. Those of one turn of the loop leave together."""

    def __init__(self, receive: Callable[[Any], None]) -> None:
        self._receive = receive
        self._incoming = bytearray()
        self._outgoing: list[object] = []
        self._transport: asyncio.Transport | None = None
        self.is_lost = False

    async def open(self, end: socket.socket) -> None:
        await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=end)

    def send(self, message: object) -> None:
        if not self._outgoing:
            asyncio.get_running_loop().call_soon(self._flush)
        self._outgoing.append(message)

    def _flush(self) -> None:
        frame, self._outgoing = pickle.dumps(self._outgoing, pickle.HIGHEST_PROTOCOL), []
        if self._transport and not self._transport.is_closing():
            self._transport.writelines([LENGTH.pack(len(frame)), frame])

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_lost = True

    def data_received(self, data: bytes) -> None:
        incoming = self._incoming
        incoming += data
        while len(incoming) >= LENGTH.size and len(incoming) >= (end := LENGTH.size + LENGTH.unpack_from(incoming)[0]):
            messages = pickle.loads(memoryview(incoming)[LENGTH.size : end])
            del incoming[:end]
            for message in messages:
                self._receive(message)


class Archives:
    """A worker's end of the link. It sends (number, call), or (number, None) once nobody wants the answer."""

    def __init__(self) -> None:
        self._channel = Channel(self._answer)
        self._numbers = itertools.count()
        self._waiting: dict[int, tuple[Done, Callable[[], bool]]] = {}

    async def connect(self, end: socket.socket) -> None:
        await self._channel.open(end)
        self._watch()

    def submit(self, call: ArchiveCall, done: Done, is_abandoned: Callable[[], bool]) -> None:
        """Call `done` once, on the event loop."""
        number = next(self._numbers)
        self._waiting[number] = done, is_abandoned
        self._channel.send((number, call))

    def _answer(self, message: tuple[int, ArchiveReply | Exception]) -> None:
        done, _ = self._waiting.pop(message[0])
        done(message[1])

    def _watch(self) -> None:
        asyncio.get_running_loop().call_later(WATCH_SECONDS, self._watch)
        for number, (_, is_abandoned) in list(self._waiting.items()):
            if self._channel.is_lost:
                self._answer((number, UnavailableError("The server is shutting down.")))
            elif is_abandoned():
                self._channel.send((number, None))
