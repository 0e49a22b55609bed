"""The supervisor's routes, which concern every worker: TorchServe's /models, and /metrics."""

import asyncio
import errno
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from prometheus_client import Metric

from convserve.auth import check_may_change, is_loopback
from convserve.errors import (
    BundleError,
    ConflictError,
    ConvserveError,
    ForbiddenError,
    InputError,
    InvalidModelError,
    ModelNotFoundError,
    StoreWriteError,
    UnauthorizedError,
    shorten,
)
from convserve.limits import MAX_BATCH
from convserve.server.http.access import Access
from convserve.server.http.app import Request
from convserve.server.http.replies import Reply, json_reply
from convserve.server.http.routes import Route
from convserve.server.protocols.management_forms import (
    ACCEPTED,
    Scaling,
    default_updated,
    describe_worker,
    integer,
    parameters,
    registration,
    success,
)
from convserve.server.registry import Registry
from convserve.server.settings import Settings
from convserve.server.store_reads import StoreReads
from convserve.server.telemetry import prometheus
from convserve.server.telemetry.metrics import Observer
from convserve.server.workers.pool import Pool
from convserve.store.manifest import Bundle

PAGE = 100
STORE_URL = re.compile(r"([^:/]+?)(?:[:/]([^:/]+)|\.mar)?")


class Manager:
    """It manages the store's models. With --mar, a subclass in handlers/hosting adds TorchServe archives."""

    def __init__(self, settings: Settings, pool: Pool) -> None:
        self.settings, self._pool = settings, pool
        self.observer = Observer(settings.access_log)
        self.changing = asyncio.Lock()
        # A model's labels are private, so other machines need the key to see them, as on the other ports.
        self._access_to_labels = Access() if is_loopback(settings.host) else Access.to_management(settings)
        self._reads = StoreReads()
        self._scales: dict[str, tuple[int, int]] = {}

    async def start(self) -> None:
        """Return once the models serve."""
        await self._pool.resize(self._pool.usual_size)

    async def stop(self) -> None:
        """This is called once the workers have ended."""

    async def urls(self) -> dict[str, str]:
        """Return each model's name, and what it is registered from."""
        return {name: name for name in await self._reads.run("", self._pool.registry.names)}

    def own_metrics(self) -> list[Metric]:
        """Return what no worker measures."""
        return []

    async def metrics(self, request: Request) -> Reply:
        statuses = await self._pool.statuses()
        self._pool.counts.update(self.observer.take_counts())
        own = self.own_metrics()
        families = set(request.call.options.get("name[]", [*prometheus.FAMILIES, *(family.name for family in own)]))
        try:
            self._access_to_labels.check(request.headers, needs_key=True)
        except UnauthorizedError:
            families -= prometheus.WITH_LABELS
        text = prometheus.render(self._pool.counts, statuses, families, own)
        return Reply(200, text, b"", b"text/plain; version=0.0.4; charset=utf-8")

    async def list_models(self, request: Request) -> Reply:
        given = parameters(request)
        models = [{"modelName": name, "modelUrl": url} for name, url in sorted((await self.urls()).items())]
        limit, offset = integer(given, "limit", PAGE), max(0, integer(given, "next_page_token", 0))
        end = offset + (limit if 0 < limit <= PAGE else PAGE)
        token = {"nextPageToken": str(end)} if end <= len(models) else {}
        return json_reply({**token, "models": models[offset:end]})

    async def describe(self, request: Request) -> Reply:
        name, version = request.call.name, request.call.version
        registry, statuses = self._pool.registry, await self._pool.statuses()
        serving = next((status.served[name] for status in statuses if name in status.served), None)
        if version == "all":
            bundles = await self._reads.run(name, partial(_readable_versions, registry, name))
        else:
            bundles = [await self._open(name, version or serving)]
        return json_reply([self._description(bundle, serving) for bundle in bundles])

    def _description(self, bundle: Bundle, serving: str | None) -> dict[str, object]:
        pool, manifest = self._pool, bundle.manifest
        statuses = [worker.status for worker in pool.workers.values() if worker.status]
        on_gpu = any("cuda" in status.engines.get(bundle.name, "") for status in statuses)
        queued = sum(status.queued for status in statuses)
        least, most = self._scales.get(bundle.name, (pool.usual_size, pool.usual_size))
        workers = [
            describe_worker(
                slot,
                worker.process.pid,
                worker.started,
                is_ready=bool(worker.status and bundle.name in worker.status.served),
                on_gpu=on_gpu,
            )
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
                "remainingCapacity": max(0, self.settings.max_queue * len(statuses) - queued),
                "pendingRequests": queued,
            },
            "isDefault": bundle.version == serving,
            **manifest.model_dump(include={"input", "labels", "metrics"}),
            **({"loadError": problem} if problem else {}),
        }

    async def register(self, request: Request) -> Reply:
        given = registration(request, self.settings.limits)
        if not (reference := STORE_URL.fullmatch(given["url"])):
            raise ModelNotFoundError(f"{shorten(given['url'])} is not NAME or NAME:VERSION. Only the store is read.")
        registry = self._pool.registry
        bundle = await self._reads.run(reference[1], partial(registry.store.open, reference[1], reference[2]))
        if given.get("model_name", bundle.name) != bundle.name:
            raise InputError(f"A model keeps its name in the store, {bundle.name}. Leave model_name out.")
        if (bundle.name, bundle.version) not in registry.unregistered:
            raise ConflictError(f"Model version {bundle.version} is already registered for model {bundle.name}")
        await self._set_unregistered(bundle.name, registry.unregistered - {(bundle.name, bundle.version)})
        try:
            await self._load_everywhere(bundle)
        except ConvserveError:
            await self._set_unregistered(bundle.name, registry.unregistered)
            raise
        workers = integer(given, "initial_workers", 0)
        if workers > 0 and given.get("synchronous", "true").lower() != "true":
            return ACCEPTED
        count = len(self._pool.workers)
        return success(f'Model "{bundle.name}" Version: {bundle.version} registered with {count} initial workers')

    async def unregister(self, request: Request) -> Reply:
        registry, name = self._pool.registry, request.call.name
        version, is_last = await self._reads.run(name, partial(_removable, registry, name, request.call.version))
        await self._set_unregistered(name, registry.unregistered | {(name, version)})
        if is_last:
            self._scales.pop(name, None)
            await self._resize()
        return success(f'Model "{name}" unregistered')

    async def set_default(self, request: Request) -> Reply:
        bundle = await self._open(request.call.name, request.call.version)
        await self._load_everywhere(bundle)
        try:
            await self._reads.run(bundle.name, partial(self._pool.registry.store.promote, bundle))
        except StoreWriteError as error:
            if getattr(error.__context__, "errno", None) in (errno.EROFS, errno.EACCES, errno.EPERM):
                raise ForbiddenError("The store is read-only, so its default cannot change from here.") from None
            raise
        await self._pool.tell(bundle.name)
        return default_updated(bundle.name, bundle.version)

    async def scale(self, request: Request) -> Reply | None:
        asked = Scaling.of(request)
        await self._open(asked.name, asked.version)
        self._scales[asked.name] = asked.least, asked.most
        if not asked.is_synchronous:
            request.respond(ACCEPTED)
            with suppress(ConvserveError):  # The worker has logged why.
                await self._resize()
            return None
        await self._resize()
        return asked.done()

    async def _resize(self) -> None:
        """Every worker serves every model, so the pool follows the model that asks for most."""
        await self._pool.resize(max([self._pool.usual_size, *(least for least, _ in self._scales.values())]))

    async def _open(self, name: str, version: str | None) -> Bundle:
        return await self._reads.run(name, partial(self._pool.registry.open, name, version))

    async def _set_unregistered(self, name: str, versions: frozenset[tuple[str, str]]) -> None:
        self._pool.registry = replace(self._pool.registry, unregistered=versions)
        await self._pool.tell(name)

    async def _load_everywhere(self, bundle: Bundle) -> None:
        for status in await self._pool.tell(bundle.name, bundle.version):
            if status.failure:
                raise InvalidModelError(status.failure)


def _readable_versions(registry: Registry, name: str) -> list[Bundle]:
    bundles = []
    for version in registry.versions(name) or [""]:  # With no version, opening says that there is no such model.
        with suppress(BundleError):
            bundles.append(registry.open(name, version))
    return bundles


def _removable(registry: Registry, name: str, version: str | None) -> tuple[str, bool]:
    """Return the version that is meant, and whether it is the model's last."""
    versions = registry.versions(name)
    default = registry.store.default(name).version if versions else None
    version = version or default
    if version is None or version not in versions:
        version = registry.open(name, version).version  # This raises the right kind of 404.
    if version in (default, dict(registry.last_served).get(name)) and len(versions) > 1:
        raise ForbiddenError(f"Cannot remove default version for model {name}")
    return version, len(versions) == 1


def _calling(method: str) -> Callable[[Manager, Request], Awaitable[Reply | None]]:
    """The method is looked up in each call, so that a subclass's is found."""
    return lambda manager, request: getattr(manager, method)(request)


def _changing(method: str) -> Callable[[Manager, Request], object]:
    """Calls that change anything need the management key, and take turns."""

    async def guarded(manager: Manager, request: Request) -> Reply | None:
        check_may_change(request.headers.get(b"authorization", b""))
        async with manager.changing:
            return await _calling(method)(manager, request)

    return guarded


# These are all of TorchServe's parameters. Those that mean nothing here are passed over.
REGISTER_OPTIONS = (
    "url model_name initial_workers synchronous "
    "handler runtime batch_size max_batch_delay response_timeout startup_timeout s3_sse_kms"
)
SCALE_OPTIONS = "min_worker max_worker model_version synchronous number_gpu timeout"
ROUTES = [
    Route("GET", "/models", Manager.list_models, options="limit next_page_token"),
    Route("POST", "/models", _changing("register"), options=REGISTER_OPTIONS),
    Route("GET", "/models/{name}[/{version}]", _calling("describe"), options="customized"),
    Route("PUT", "/models/{name}[/{version}]", _changing("scale"), options=SCALE_OPTIONS),
    Route("DELETE", "/models/{name}[/{version}]", _changing("unregister"), options="synchronous timeout"),
    Route("PUT", "/models/{name}/{version}/set-default", _changing("set_default")),
]
METRICS_ROUTES = [Route("GET", "/metrics", Manager.metrics, is_open=True)]
