"""One serving process: load the models, accept connections, obey the supervisor, drain on SIGTERM."""

import asyncio
import gc
import signal
import socket
import sys
from contextlib import suppress
from multiprocessing.connection import Connection as Pipe

import uvloop

from convserve.errors import ConvserveError
from convserve.server.batcher import Batcher
from convserve.server.catalog import Catalog
from convserve.server.http.access import Access
from convserve.server.http.app import App
from convserve.server.http.listener import Listener
from convserve.server.protocols import Service, kserve, pages, platforms, repository, torchserve
from convserve.server.registry import Registry
from convserve.server.settings import Settings
from convserve.server.telemetry import logs
from convserve.server.telemetry.metrics import Observer
from convserve.server.telemetry.statistics import usage_in
from convserve.server.telemetry.tracing import Trace, tracing
from convserve.server.workers.orders import Order, Status, readable

ROUTES = [*torchserve.ROUTES, *repository.ROUTES, *kserve.ROUTES, *pages.ROUTES]
HINT = "Send a sample to /predictions/NAME, or open /docs."
Link = socket.socket | None  # to the host of TorchServe archives, if there is one


def work(
    settings: Settings, listening: socket.socket, threads: int, registry: Registry, link: Link, pipe: Pipe
) -> None:
    sys.setswitchinterval(0.0005)  # how long the loop may wait for a thread with a large request
    with logs.writing(), tracing() as trace:
        uvloop.run(_serve(settings, listening, Catalog(settings, threads, registry), link, pipe, trace))


async def _serve(
    settings: Settings, listening: socket.socket, catalog: Catalog, link: Link, pipe: Pipe, trace: Trace | None
) -> None:
    observer = Observer(settings.access_log, trace)
    service = Service(catalog, Batcher(settings.max_queue, settings.timeout), observer)
    routes = [*platforms.routes(settings.model), *ROUTES]
    listener = Listener(App(routes, service, settings, Access.to_inference(settings), HINT))
    grpc_listener = None
    if settings.grpc_port:
        from convserve.server.grpc.listener import GrpcListener

        grpc_listener = GrpcListener(ROUTES, service, settings)
    started, stop = asyncio.Event(), asyncio.Event()

    async def load_and_listen() -> None:
        if link:
            await service.archives.connect(link)
        await catalog.start()
        gc.set_threshold(20_000)  # A full batch keeps thousands of objects alive, and almost none is in a cycle.
        gc.freeze()  # Start-up objects never die, so collections need not visit them.
        if grpc_listener:
            await grpc_listener.start()
        await listener.start(listening)
        started.set()
        await catalog.follow_store()

    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    tasks = [asyncio.create_task(job) for job in (load_and_listen(), _obey(pipe, service, observer, started))]
    for task in tasks:
        task.add_done_callback(lambda _: stop.set())
    await stop.wait()
    tasks[0].cancel()
    service.is_draining = True
    if started.is_set():
        await asyncio.gather(*(each.drain() for each in (listener, grpc_listener) if each))
    observer.digest()


async def _obey(pipe: Pipe, service: Service, observer: Observer, started: asyncio.Event) -> None:
    """Returns when the supervisor is gone. An answer is also the sign of life that it waits for."""
    catalog = service.catalog
    with suppress(EOFError, OSError):
        while True:
            await readable(pipe.fileno())
            order = pipe.recv()
            failure = await _carry_out(order, catalog)
            with suppress(TimeoutError):
                await asyncio.wait_for(started.wait(), 1)
            status = Status(
                has_started=started.is_set(),
                served={name: model.bundle.version for name, model in catalog.defaults.items()},
                engines={name: model.predictor.engine.description for name, model in catalog.defaults.items()},
                problems=catalog.problems.copy(),
                failure=failure,
                counts=observer.take_counts(),
                queued=service.batcher.queued,
                trials={trial.model.key: trial.share for trial in catalog.trials.copy().values()},
            )
            observer.earlier_usage = order.usage + usage_in(status.counts)
            pipe.send(status)


async def _carry_out(order: Order, catalog: Catalog) -> str | None:
    """Returns why it failed, if it did."""
    catalog.registry = order.registry
    try:
        if order.name:
            await (catalog.load(order.name, order.version) if order.version else catalog.check(order.name))
    except (ConvserveError, OSError) as error:
        return str(error)
    return None
