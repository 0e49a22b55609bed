"""One serving process: load the models, accept connections, follow the store, drain on SIGTERM."""

import asyncio
import gc
import logging
import multiprocessing
import signal
import socket
from multiprocessing.connection import Connection as Pipe

import uvloop

from convserve.server.app import App
from convserve.server.connection import Connection
from convserve.server.models import Models
from convserve.server.settings import Settings

POLL_SECONDS = 1
DRAIN_SECONDS = 25
log = logging.getLogger("convserve")


def work(settings: Settings, listener: socket.socket, threads: int, ready: Pipe, is_first: bool) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the supervisor turns Ctrl-C into SIGTERM
    logging.basicConfig(level=logging.INFO if is_first else logging.WARNING, format="%(message)s")
    models = Models(settings, threads)
    models.refresh()
    gc.freeze()  # start-up objects never die, so collections need not visit them
    uvloop.run(_serve(settings, listener, models, ready))


async def _serve(settings: Settings, listener: socket.socket, models: Models, ready: Pipe) -> None:
    loop = asyncio.get_running_loop()
    app = App(settings, models)
    connections: set[Connection] = set()
    stop = asyncio.Event()
    loop.add_signal_handler(signal.SIGTERM, stop.set)
    if parent := multiprocessing.parent_process():
        loop.add_reader(parent.sentinel, stop.set)  # never outlive the supervisor
    server = await loop.create_server(lambda: Connection(app, connections), sock=listener, backlog=2048)
    chores = [asyncio.create_task(_follow_store(models)), asyncio.create_task(_expire_clients(connections))]
    ready.send(sorted(models.defaults))
    await stop.wait()

    server.close()
    chores[0].cancel()
    deadline = loop.time() + DRAIN_SECONDS
    while connections and loop.time() < deadline:
        await asyncio.sleep(0.05)  # lets requests that are already on the wire arrive
        for connection in list(connections):
            connection.drain()


async def _follow_store(models: Models) -> None:
    while True:
        await asyncio.sleep(POLL_SECONDS)
        try:
            await asyncio.to_thread(models.refresh)
        except OSError as error:
            log.error("Cannot read the store: %s", error)


async def _expire_clients(connections: set[Connection]) -> None:
    while True:
        await asyncio.sleep(POLL_SECONDS)
        now = asyncio.get_running_loop().time()
        for connection in list(connections):
            connection.expire(now)
