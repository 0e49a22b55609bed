"""A listening socket and its clients, from the first that it accepts to the last that it drains."""

import asyncio
import socket
from time import perf_counter

from convserve.server.http.app import App
from convserve.server.http.clients import Clients
from convserve.server.http.connection import Connection

DRAIN_SECONDS = 25
OTHERS_STOP_SECONDS = 0.2
SWEPT_PER_SECOND = 4000  # connections, which takes about a hundredth of the loop's time


class Listener:
    def __init__(self, app: App) -> None:
        self._app, self._clients = app, Clients()

    async def start(self, listening: socket.socket) -> None:
        tls, timeout = self._app.settings.tls(), self._app.settings.timeout
        self._server = await asyncio.get_running_loop().create_server(
            lambda: Connection(self._app, self._clients),
            sock=listening,
            backlog=2048,
            ssl=tls,
            ssl_handshake_timeout=timeout if tls else None,
        )
        self._sweeper = asyncio.create_task(self._sweep())

    async def drain(self) -> None:
        """Stop accepting, and return once every request that was accepted has its reply."""
        self._server.close()
        if self._clients.open:
            # A client that is told to close connects again. In the backlog of a worker that has yet to stop
            # listening, it would be reset with its request sent.
            await asyncio.sleep(OTHERS_STOP_SECONDS)
        self._clients.is_draining = True
        deadline = perf_counter() + DRAIN_SECONDS
        await asyncio.sleep(0.02)
        while self._clients.open and perf_counter() < deadline:
            await asyncio.sleep(0.02)

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(max(0.25, len(self._clients.open) / SWEPT_PER_SECOND))
            self._clients.sweep()
