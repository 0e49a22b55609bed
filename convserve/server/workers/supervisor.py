"""The parent process: it starts the workers, has them follow the store, and serves management and metrics."""

import asyncio
import os
import signal

import uvloop

from convserve.auth import API_KEY, MANAGEMENT_KEY, key_from
from convserve.cpus import cpu_budget
from convserve.engines import resolve_device
from convserve.errors import ConvserveError
from convserve.server.http.app import App
from convserve.server.http.listener import Listener
from convserve.server.protocols import management
from convserve.server.settings import Settings
from convserve.server.telemetry import logs
from convserve.server.workers.orders import Order
from convserve.server.workers.pool import Pool
from convserve.store.versions import Store

MOST_WORKERS = 16
POLL_SECONDS = 1


def run(settings: Settings, greeting: str = "") -> None:
    settings.check()
    Store(settings.store, outlast_outages=True).names()  # fails now if the store cannot be read
    cpus = cpu_budget()
    size = settings.workers or (1 if resolve_device(settings.device) == "cuda" else min(cpus, MOST_WORKERS))
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("MALLOC_ARENA_MAX", "2")  # or each thread keeps a heap of its own
    with logs.writing():
        uvloop.run(_supervise(settings, Pool(settings, size, max(1, min(cpus // size, 4))), greeting))


async def _supervise(settings: Settings, pool: Pool, greeting: str) -> None:
    stop, hurry = asyncio.Event(), asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    asyncio.get_running_loop().add_signal_handler(signal.SIGINT, lambda: (hurry if stop.is_set() else stop).set())
    manager, keys = management.Manager(settings, pool), [key_from(API_KEY), key_from(MANAGEMENT_KEY)]
    listeners = [
        Listener(App(management.ROUTES, manager, settings, keys, "This port serves /models.")),
        Listener(App(management.METRICS_ROUTES, manager, settings, keys, "This port serves /metrics.")),
    ]
    try:
        for offset, listener in enumerate(listeners, 1):
            await listener.start(settings.listen(offset))
        await pool.resize(pool.usual_size)
        status = (await pool.statuses())[0]
        if status.problems and not status.served and settings.device == "cuda":
            raise ConvserveError(next(iter(status.problems.values())))
        models = ", ".join(sorted(status.served)) or f"no models yet (watching {pool.registry.store})"
        workers = f"{pool.usual_size} worker{'s' * (pool.usual_size > 1)}"
        engines = "".join(f"; {engine}" for engine in sorted(set(status.engines.values())))
        print(f"Serving {models} with {workers}{engines}.\nThe playground is at {settings.url}. Ctrl-C stops.")
        print(greeting, end="\n" * bool(greeting), flush=True)
        follower = asyncio.create_task(_follow_store(pool))
        await stop.wait()
        logs.log("draining")
        follower.cancel()
    finally:
        await pool.stop(hurry)
    await asyncio.gather(*(listener.drain() for listener in listeners))
    manager.observer.digest()


async def _follow_store(pool: Pool) -> None:
    reported: set[str] = set()
    while True:
        statuses = await pool.tell(Order(pool.registry))
        problems = {
            problem for status in statuses for problem in [*status.problems.values(), status.failure] if problem
        }
        for problem in problems - reported:
            logs.log("cannot load", "error", reason=problem)
        reported = problems
        await asyncio.sleep(POLL_SECONDS)
