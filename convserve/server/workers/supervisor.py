"""The parent process: it starts the workers, watches them, and serves management and metrics."""

import asyncio
import os
import resource
import signal
from importlib import import_module
from typing import cast

import uvloop

from convserve.cpus import cpu_budget
from convserve.engines import resolve_device
from convserve.errors import ConvserveError
from convserve.server.http.access import Access
from convserve.server.http.app import App
from convserve.server.http.listener import Listener
from convserve.server.protocols import management
from convserve.server.settings import Settings
from convserve.server.telemetry import logs
from convserve.server.workers.pool import Pool
from convserve.store.versions import Store

MOST_WORKERS = 16
MOST_DESCRIPTORS = 65_536
POLL_SECONDS = 1


def run(settings: Settings, greeting: str = "") -> None:
    settings.check()
    Store(settings.store, outlast_outages=True).names()  # fails now if the store cannot be read
    cpus = cpu_budget()
    size = settings.workers or (1 if resolve_device(settings.device) == "cuda" else min(cpus, MOST_WORKERS))
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("MALLOC_ARENA_MAX", "2")  # or each thread keeps a heap of its own
    _raise_descriptor_limit()
    with logs.writing():
        uvloop.run(_supervise(settings, Pool(settings, size, max(1, min(cpus // size, 4))), greeting))


def _raise_descriptor_limit() -> None:
    """Each connection takes one, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MOST_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, MOST_DESCRIPTORS)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


async def _supervise(settings: Settings, pool: Pool, greeting: str) -> None:
    stop, hurry = asyncio.Event(), asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    asyncio.get_running_loop().add_signal_handler(signal.SIGINT, lambda: (hurry if stop.is_set() else stop).set())
    manager = _manager_class(settings)(settings, pool)
    ports = [
        (management.ROUTES, Access.to_management(settings), "This port serves /models."),
        (management.METRICS_ROUTES, Access.to_metrics(settings), "This port serves /metrics."),
    ]
    listeners = [Listener(App(routes, manager, settings, access, hint)) for routes, access, hint in ports]
    try:
        for offset, listener in enumerate(listeners, 1):
            await listener.start(settings.listen(offset))
        serving = asyncio.create_task(_serve(settings, pool, manager, greeting))
        serving.add_done_callback(lambda _: stop.set())
        await stop.wait()
        if serving.done():
            serving.result()  # It ends only with an error.
        logs.log("draining")
        serving.cancel()
    finally:
        await pool.stop(hurry)
        await manager.stop()
    await asyncio.gather(*(listener.drain() for listener in listeners))
    manager.observer.digest()


def _manager_class(settings: Settings) -> type[management.Manager]:
    if not settings.mar:
        return management.Manager
    return cast(type[management.Manager], import_module("convserve.handlers.hosting.management").ArchiveManager)


async def _serve(settings: Settings, pool: Pool, manager: management.Manager, greeting: str) -> None:
    await manager.start()
    status = (await pool.statuses())[0]
    if status.problems and not status.served and settings.device == "cuda":
        raise ConvserveError(next(iter(status.problems.values())))
    names = sorted({*status.served, *pool.registry.archives})
    models = ", ".join(names) or f"no models yet (watching {Store(settings.store, outlast_outages=True)})"
    workers = f"{pool.usual_size} worker{'s' * (pool.usual_size > 1)}"
    engines = "".join(f"; {engine}" for engine in sorted(set(status.engines.values())))
    grpc = f" gRPC is on port {settings.grpc_port}." if settings.grpc_port else ""
    print(f"Serving {models} with {workers}{engines}.{grpc}\nThe playground is at {settings.url}. Ctrl-C stops.")
    print(greeting, end="\n" * bool(greeting), flush=True)
    await _watch_workers(pool)


async def _watch_workers(pool: Pool) -> None:
    reported: set[str] = set()
    while True:
        statuses = await pool.tell()
        problems = {problem for status in statuses if status.has_started for problem in status.problems.values()}
        for problem in problems - reported:
            logs.log("cannot load", "error", reason=problem)
        reported = problems
        await asyncio.sleep(POLL_SECONDS)
