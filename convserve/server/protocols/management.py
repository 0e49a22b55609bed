"""The supervisor's routes, which concern every worker: TorchServe's /models, and /metrics."""

import asyncio
import errno
import mmap
import pathlib
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace

from convserve.auth import MANAGEMENT_KEY, check_bearer, key_from
from convserve.errors import (
    BundleError,
    ConflictError,
    ConvserveError,
    ForbiddenError,
    InputError,
    InvalidModelError,
    MethodNotAllowedError,
    ModelNotFoundError,
    shorten,
)
from convserve.limits import MAX_BATCH
from convserve.reading.json_text import parse_json
from convserve.server.http.app import Request
from convserve.server.http.replies import Reply, json_reply
from convserve.server.http.routes import Route
from convserve.server.settings import Settings
from convserve.server.telemetry import prometheus
from convserve.server.telemetry.metrics import Observer
from convserve.server.workers.orders import Order
from convserve.server.workers.pool import Pool
from convserve.store.manifest import Bundle

PAGE = 100
MOST_WORKERS = 64
STORE_URL = re.compile(r"([^:/]+?)(?:[:/]([^:/]+)|\.mar)?")
ACCEPTED = json_reply({"status": "Processing worker updates..."}, 202)


class Manager:
    def __init__(self, settings: Settings, pool: Pool) -> None:
        self.settings, self._pool = settings, pool
        self.observer = Observer(settings.access_log)
        self.changing = asyncio.Lock()
        self._scales: dict[str, tuple[int, int]] = {}

    async def metrics(self, request: Request) -> Reply:
        statuses = await self._pool.statuses()
        self._pool.counts.update(self.observer.take_counts())
        text = prometheus.render(self._pool.counts, statuses, request.call.options.get("name[]", []))
        return Reply(200, text, b"", b"text/plain; version=0.0.4; charset=utf-8")

    def list_models(self, request: Request) -> Reply:
        given = _parameters(request)
        names = self._pool.registry.names()
        limit, offset = _integer(given, "limit", PAGE), max(0, _integer(given, "next_page_token", 0))
        end = offset + (limit if 0 < limit <= PAGE else PAGE)
        token = {"nextPageToken": str(end)} if end <= len(names) else {}
        return json_reply({**token, "models": [{"modelName": name, "modelUrl": name} for name in names[offset:end]]})

    async def describe(self, request: Request) -> Reply:
        name, version = request.call.name, request.call.version
        registry, statuses = self._pool.registry, await self._pool.statuses()
        serving = next((status.served[name] for status in statuses if name in status.served), None)
        wanted = list[str | None](registry.versions(name)) if version == "all" else []
        described = []
        for each in wanted or [version or serving]:
            try:
                described.append(self._description(registry.open(name, each), serving))
            except BundleError:
                if version != "all":
                    raise
        return json_reply(described)

    def _description(self, bundle: Bundle, serving: str | None) -> dict[str, object]:
        pool, manifest = self._pool, bundle.manifest
        statuses = [worker.status for worker in pool.workers.values() if worker.status]
        on_gpu = any("cuda" in status.engines.get(bundle.name, "") for status in statuses)
        queued = sum(status.queued for status in statuses)
        least, most = self._scales.get(bundle.name, (pool.usual_size, pool.usual_size))
        workers = [
            {
                "id": str(9000 + slot),
                "startTime": worker.started.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
                "status": "READY" if worker.status and bundle.name in worker.status.served else "UNLOADING",
                "memoryUsage": _resident_bytes(worker.process.pid),
                "pid": worker.process.pid,
                "gpu": on_gpu,
                "gpuUsage": "N/A",
            }
            for slot, worker in sorted(pool.workers.items())
        ]
        problem = next((status.problems[bundle.name] for status in statuses if bundle.name in status.problems), None)
        return {
            "modelName": bundle.name,
            "modelVersion": bundle.version,
            "modelUrl": str(bundle),
            "runtime": "python",
            "minWorkers": least,
            "maxWorkers": most,
            "batchSize": MAX_BATCH,
            "maxBatchDelay": 0,
            "deviceType": "gpu" if on_gpu else "cpu",
            "loadedAtStartup": True,
            "workers": workers,
            "jobQueueStatus": {
                "remainingCapacity": self.settings.max_queue * len(statuses) - queued,
                "pendingRequests": queued,
            },
            "isDefault": bundle.version == serving,
            **manifest.model_dump(include={"input", "labels", "metrics"}),
            **({"loadError": problem} if problem else {}),
        }

    async def register(self, request: Request) -> Reply:
        given = _parameters(request)
        if request.body.lstrip().startswith(b"{"):
            body = parse_json(request.body, self.settings.limits)
            if not isinstance(body, dict):
                raise InputError("The body must be one JSON object.")
            given = {name: str(value) for name, value in body.items() if value is not None} or given
        if "url" not in given:
            raise InputError("Parameter url is required: NAME or NAME:VERSION of a model in the store.")
        if not (reference := STORE_URL.fullmatch(given["url"])):
            raise ModelNotFoundError(f"{shorten(given['url'])} is not NAME or NAME:VERSION. Only the store is read.")
        registry = self._pool.registry
        bundle = registry.store.open(reference[1], reference[2])
        if given.get("model_name", bundle.name) != bundle.name:
            raise InputError(f"A model keeps its name in the store, {bundle.name}. Leave model_name out.")
        if (bundle.name, bundle.version) not in registry.unregistered:
            raise ConflictError(f"Model version {bundle.version} is already registered for model {bundle.name}")
        await self._set_unregistered(registry.unregistered - {(bundle.name, bundle.version)})
        try:
            await self._load_everywhere(bundle)
        except ConvserveError:
            await self._set_unregistered(registry.unregistered)
            raise
        workers = _integer(given, "initial_workers", 0)
        if workers > 0 and given.get("synchronous", "true").lower() != "true":
            return ACCEPTED
        count = len(self._pool.workers)
        return _status(f'Model "{bundle.name}" Version: {bundle.version} registered with {count} initial workers')

    async def unregister(self, request: Request) -> Reply:
        registry, name, version = self._pool.registry, request.call.name, request.call.version
        versions = registry.versions(name)
        default = registry.store.default(name).version if versions else None
        if (version := version or default) not in versions or version is None:
            registry.open(name, version)  # raises the right kind of 404; a damaged version can still be removed
        if version in (default, dict(registry.last_served).get(name)) and len(versions) > 1:
            raise ForbiddenError(f"Cannot remove default version for model {name}")
        await self._set_unregistered(registry.unregistered | {(name, str(version))})
        if len(versions) == 1:
            self._scales.pop(name, None)
            await self._resize()
        return _status(f'Model "{name}" unregistered')

    async def set_default(self, request: Request) -> Reply:
        bundle = self._pool.registry.open(request.call.name, request.call.version)
        await self._load_everywhere(bundle)
        try:
            await asyncio.to_thread(self._pool.registry.store.promote, bundle)
        except OSError as error:
            if error.errno not in (errno.EROFS, errno.EACCES, errno.EPERM):
                raise
            raise ForbiddenError("The store is read-only, so its default cannot change from here.") from None
        await self._pool.tell(Order(self._pool.registry))
        return _status(f'Default version successfully updated for model "{bundle.name}" to "{bundle.version}"')

    async def scale(self, request: Request) -> Reply | None:
        given = _parameters(request)
        name, version = request.call.name, request.call.version or given.get("model_version")
        self._pool.registry.open(name, version)
        least = _integer(given, "min_worker", 1)
        most = _integer(given, "max_worker", least)
        if most < least:
            raise InputError("max_worker cannot be less than min_worker.")
        if not 0 <= least <= MOST_WORKERS:
            raise InputError(f"min_worker must be from 0 to {MOST_WORKERS}.")
        self._scales[name] = least, most
        if given.get("synchronous", "").lower() != "true":
            request.respond(ACCEPTED)
            with suppress(ConvserveError):  # The worker has logged why.
                await self._resize()
            return None
        await self._resize()
        return _status(f"Workers scaled to {least} for model: {name}{f', version: {version}' if version else ''}")

    async def _resize(self) -> None:
        """Every worker serves every model, so the pool follows the model that asks for most."""
        await self._pool.resize(max([self._pool.usual_size, *(least for least, _ in self._scales.values())]))

    async def _set_unregistered(self, versions: frozenset[tuple[str, str]]) -> None:
        self._pool.registry = replace(self._pool.registry, unregistered=versions)
        await self._pool.tell(Order(self._pool.registry))

    async def _load_everywhere(self, bundle: Bundle) -> None:
        for status in await self._pool.tell(Order(load=(bundle.name, bundle.version))):
            if status.failure:
                raise InvalidModelError(status.failure)


def _changing(handler: Callable[[Manager, Request], Awaitable[Reply | None]]) -> Callable[[Manager, Request], object]:
    """Calls that change anything need the management key, and take turns."""

    async def guarded(manager: Manager, request: Request) -> Reply | None:
        if not (key := key_from(MANAGEMENT_KEY)):
            message = f"Calls that change anything are off. Set {MANAGEMENT_KEY} to turn them on."
            raise MethodNotAllowedError("GET", message)
        check_bearer(request.headers.get(b"authorization", b""), key, what="management key")
        async with manager.changing:
            return await handler(manager, request)

    return guarded


ROUTES = [
    Route("GET", "/models", Manager.list_models),
    Route("POST", "/models", _changing(Manager.register)),
    Route("GET", "/models/{name}[/{version}]", Manager.describe),
    Route("PUT", "/models/{name}[/{version}]", _changing(Manager.scale)),
    Route("DELETE", "/models/{name}[/{version}]", _changing(Manager.unregister)),
    Route("PUT", "/models/{name}/{version}/set-default", _changing(Manager.set_default)),
]
METRICS_ROUTES = [Route("GET", "/metrics", Manager.metrics, is_open=True)]


def _parameters(request: Request) -> dict[str, str]:
    return {name: values[-1] for name, values in request.call.options.items()}


def _integer(given: dict[str, str], name: str, default: int) -> int:
    """As in TorchServe, what does not parse takes the default."""
    return int(given[name]) if re.fullmatch(r"-?[0-9]{1,9}", given.get(name, "")) else default


def _status(message: str) -> Reply:
    return json_reply({"status": message})


def _resident_bytes(pid: int | None) -> int:
    try:
        return int(pathlib.Path(f"/proc/{pid}/statm").read_text().split()[1]) * mmap.PAGESIZE
    except OSError:
        return 0
