"""One serving process: load the models, accept connections, obey the supervisor, drain on SIGTERM."""

import asyncio
import gc
import signal
import socket
import sys
from contextlib import suppress
from multiprocessing.connection import Connection as Pipe

import uvloop

from convserve.auth import API_KEY, key_from
from convserve.errors import ConvserveError
from convserve.server.batcher import Batcher
from convserve.server.catalog import Catalog
from convserve.server.http.app import App
from convserve.server.http.listener import Listener
from convserve.server.protocols import Service, kserve, pages, torchserve
from convserve.server.registry import Registry
from convserve.server.settings import Settings
from convserve.server.telemetry import logs
from convserve.server.telemetry.metrics import Observer
from convserve.server.workers.orders import Order, Status, readable

ROUTES = [*torchserve.ROUTES, *kserve.ROUTES, *pages.ROUTES]
HINT = "Send a sample to /predictions/NAME, or open /docs."


def work(settings: Settings, listening: socket.socket, threads: int, registry: Registry, pipe: Pipe) -> None:
    sys.setswitchinterval(0.0005)  # how long the loop may wait for a thread with a large request
    with logs.writing():
        catalog = Catalog(settings, threads, registry)
        _carry_out(Order(registry), catalog)  # The supervisor hears of a failure at the next refresh.
        gc.set_threshold(20_000)  # A full batch keeps thousands of objects alive, and almost none is in a cycle.
        gc.freeze()  # Start-up objects never die, so collections need not visit them.
        uvloop.run(_serve(settings, listening, catalog, pipe))


async def _serve(settings: Settings, listening: socket.socket, catalog: Catalog, pipe: Pipe) -> None:
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    service, observer = Service(catalog, Batcher(settings.max_queue)), Observer(settings.access_log)
    listener = Listener(App(ROUTES, service, settings, [key_from(API_KEY)], HINT))
    await listener.start(listening)
    obeying = asyncio.create_task(_obey_until_orphaned(pipe, service, observer))
    obeying.add_done_callback(lambda _: stop.set())
    await stop.wait()
    service.is_draining = True
    await listener.drain()
    observer.digest()


async def _obey_until_orphaned(pipe: Pipe, service: Service, observer: Observer) -> None:
    catalog = service.catalog
    with suppress(EOFError, OSError):
        while True:
            await readable(pipe.fileno())
            failure = await asyncio.to_thread(_carry_out, pipe.recv(), catalog)
            served = {name: model.bundle.version for name, model in catalog.defaults.items()}
            engines = {name: model.predictor.engine.description for name, model in catalog.defaults.items()}
            pipe.send(
                Status(served, engines, catalog.problems, failure, observer.take_counts(), service.batcher.queued)
            )


def _carry_out(order: Order, catalog: Catalog) -> str | None:
    """Returns why it failed, if it did."""
    try:
        if order.registry:
            catalog.refresh(order.registry)
        if order.load:
            catalog.load(*order.load)
    except (ConvserveError, OSError) as error:
        return str(error)
    return None
