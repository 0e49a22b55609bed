"""One serving process: load the models, accept connections, obey the supervisor, drain on SIGTERM."""

import asyncio
import gc
import signal
import socket
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection as Pipe

import uvloop

from convserve.errors import ConvserveError
from convserve.server import logs
from convserve.server.inference import InferenceApi
from convserve.server.listener import Listener
from convserve.server.models import Models
from convserve.server.pool import Order, Status
from convserve.server.registry import Registry
from convserve.server.settings import Settings


def work(settings: Settings, listening: socket.socket, threads: int, registry: Registry, pipe: Pipe) -> None:
    sys.setswitchinterval(0.0005)  # how long the loop may wait for a thread with a large request
    logs.start_writer()
    models = Models(settings, threads, registry)
    with suppress(ConvserveError, OSError):  # the supervisor hears of it at the next refresh
        models.refresh(registry)
    gc.set_threshold(20_000)  # a full batch keeps thousands of objects alive, and almost none is in a cycle
    gc.freeze()  # start-up objects never die, so collections need not visit them
    uvloop.run(_serve(settings, listening, models, pipe))
    logs.flush()


async def _serve(settings: Settings, listening: socket.socket, models: Models, pipe: Pipe) -> None:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    loop.add_signal_handler(signal.SIGTERM, stop.set)
    api = InferenceApi(settings, models)
    listener = Listener(api)
    await listener.start(listening)

    def obey_until_orphaned() -> None:
        with suppress(EOFError, OSError):
            while True:
                pipe.send(_obey(pipe.recv(), models, api))
        with suppress(RuntimeError):  # the loop has closed already
            loop.call_soon_threadsafe(stop.set)

    threading.Thread(target=obey_until_orphaned, daemon=True).start()
    await stop.wait()
    api.is_draining = True
    await listener.drain()


def _obey(order: Order, models: Models, api: InferenceApi) -> Status:
    failure = None
    try:
        if order.registry:
            models.refresh(order.registry)
        if order.load:
            models.load(*order.load)
    except (ConvserveError, OSError) as error:
        failure = str(error)
    served = {name: model.bundle.version for name, model in models.defaults.items()}
    devices = {name: model.predictor.engine.description for name, model in models.defaults.items()}
    return Status(served, devices, models.problems, failure, api.metrics.snapshot(), api.scheduler.queued)
