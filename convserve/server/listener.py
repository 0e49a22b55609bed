"""A listening socket and its clients: their deadlines, the memory that they hold, and draining them."""

import asyncio
import socket

from convserve.server.api import Api
from convserve.server.connection import Clients, Connection

DRAIN_SECONDS = 25
IDLE_GRACE_SECONDS = 0.5  # a busy keep-alive client is told to close by its next reply instead


class Listener:
    def __init__(self, api: Api) -> None:
        self._api, self._clients = api, Clients()

    async def start(self, listening: socket.socket) -> None:
        tls, timeout = self._api.settings.tls(), self._api.settings.timeout
        self._server = await asyncio.get_running_loop().create_server(
            lambda: Connection(self._api, self._clients),
            sock=listening,
            backlog=2048,
            ssl=tls,
            ssl_handshake_timeout=timeout if tls else None,
        )
        self._sweeper = asyncio.create_task(self._expire_clients())

    async def drain(self) -> None:
        """Stop accepting, and return once every request that was accepted has its reply."""
        loop = asyncio.get_running_loop()
        self._server.close()
        self._clients.is_draining = True
        deadline = loop.time() + DRAIN_SECONDS
        await asyncio.sleep(0.02)
        while self._clients.open and loop.time() < deadline:
            for connection in list(self._clients.open):
                connection.close_if_idle(loop.time() - IDLE_GRACE_SECONDS)
            await asyncio.sleep(0.02)

    async def _expire_clients(self) -> None:
        while True:
            await asyncio.sleep(1)
            now = asyncio.get_running_loop().time()
            for connection in list(self._clients.open):
                connection.expire(now)
