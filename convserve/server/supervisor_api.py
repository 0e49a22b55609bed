"""The base of the ports that the supervisor serves, since they concern every worker, and the metrics port."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from convserve.server.api import Api, Exchange, Path, failure, not_found, query_of, require_method
from convserve.server.messages import Reply, Request
from convserve.server.metrics import QUEUE_DEPTH, Metrics, add_up, render
from convserve.server.pool import Pool
from convserve.server.settings import Settings


class SupervisorApi(Api):
    def __init__(self, settings: Settings, metrics: Metrics, pool: Pool) -> None:
        super().__init__(settings, metrics)
        self._pool = pool
        self._tasks: set[asyncio.Task[None]] = set()

    async def answer(self, request: Request, path: Path) -> Reply:
        raise NotImplementedError

    def route(self, exchange: Exchange, path: Path) -> None:
        async def respond() -> None:
            try:
                reply = await self.answer(exchange.request, path)
            except Exception as error:
                reply = failure(error)
            exchange.respond(reply)

        self._in_background(respond())

    def _in_background(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


class MetricsApi(SupervisorApi):
    def is_probe(self, path: Path) -> bool:
        return path == ("metrics",)

    async def answer(self, request: Request, path: Path) -> Reply:
        if path != ("metrics",):
            raise not_found(path, "This port serves /metrics.")
        require_method(request, b"GET")
        statuses = await self._pool.statuses()
        series = add_up([self._pool.counters().items(), self.metrics.snapshot().items()])
        series[QUEUE_DEPTH, "", ()] = sum(status.queued for status in statuses)
        series["convserve_workers", "", ()] = len(statuses)
        for name in {name for status in statuses for name in [*status.served, *status.problems]}:
            series["convserve_model_ready", "", (("model_name", name),)] = not any(name in s.problems for s in statuses)
        return Reply(
            200, render(series, query_of(request).get("name[]", ())), b"", b"text/plain; version=0.0.4; charset=utf-8"
        )
