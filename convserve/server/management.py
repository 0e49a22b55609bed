"""The management port: TorchServe's /models routes."""

import asyncio
import errno
import mmap
import pathlib
import re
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
from convserve.inputs.json_text import parse_json
from convserve.limits import MAX_BATCH
from convserve.server.api import Path, not_found, query_of, require_method
from convserve.server.messages import Reply, Request
from convserve.server.metrics import Metrics
from convserve.server.pool import Order, Pool
from convserve.server.settings import Settings
from convserve.server.supervisor_api import SupervisorApi
from convserve.store.manifest import Bundle

PAGE = 100
MOST_WORKERS = 64
STORE_URL = re.compile(r"([^:/]+?)(?:[:/]([^:/]+)|\.mar)?")
ACCEPTED = Reply.of_json({"status": "Processing worker updates..."}, 202)


class ManagementApi(SupervisorApi):
    def __init__(self, settings: Settings, metrics: Metrics, pool: Pool) -> None:
        super().__init__(settings, metrics, pool)
        self._management_key = key_from(MANAGEMENT_KEY)
        self._scales: dict[str, tuple[int, int]] = {}
        self._changing = asyncio.Lock()

    def authorise(self, target: bytes, headers: dict[bytes, bytes]) -> None:
        check_bearer(headers.get(b"authorization", b""), self._key, self._management_key)

    async def answer(self, request: Request, path: Path) -> Reply:
        if path[:1] != ("models",) or len(path) > 4 or (len(path) == 4 and path[3] != "set-default"):
            raise not_found(path, "This port serves /models.")
        allowed = {1: (b"GET", b"POST"), 4: (b"PUT",)}.get(len(path), (b"GET", b"PUT", b"DELETE"))
        require_method(request, *allowed)
        given = {name: values[-1] for name, values in query_of(request).items()}
        name, version = (*path[1:3], None, None)[:2]
        if request.method in (b"GET", b"HEAD"):
            return await self._describe(name, version) if name else self._list(given)
        if not self._management_key:
            raise MethodNotAllowedError(
                "GET", f"Calls that change anything are off. Set {MANAGEMENT_KEY} to turn them on."
            )
        check_bearer(request.headers.get(b"authorization", b""), self._management_key, what="management key")
        async with self._changing:
            if name is None:
                return await self._register(self._json_parameters(request) or given)
            if len(path) == 4:
                return await self._set_default(self._pool.registry.open(name, version))
            if request.method == b"DELETE":
                return await self._unregister(name, version)
            return await self._scale(name, version or given.get("model_version"), given)

    def _list(self, given: dict[str, str]) -> Reply:
        names = self._pool.registry.names()
        limit, offset = _integer(given, "limit", PAGE), max(0, _integer(given, "next_page_token", 0))
        end = offset + (limit if 0 < limit <= PAGE else PAGE)
        token = {"nextPageToken": str(end)} if end <= len(names) else {}
        return Reply.of_json({**token, "models": [{"modelName": name, "modelUrl": name} for name in names[offset:end]]})

    async def _describe(self, name: str, version: str | None) -> Reply:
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
        return Reply.of_json(described)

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

    def _json_parameters(self, request: Request) -> dict[str, str]:
        if not request.body.lstrip().startswith(b"{"):
            return {}
        body = parse_json(request.body, self.settings.limits)
        if not isinstance(body, dict):
            raise InputError("The body must be one JSON object.")
        return {name: str(value) for name, value in body.items() if value is not None}

    async def _register(self, given: dict[str, str]) -> Reply:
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

    async def _unregister(self, name: str, version: str | None) -> Reply:
        registry = self._pool.registry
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

    async def _set_default(self, bundle: Bundle) -> Reply:
        await self._load_everywhere(bundle)
        try:
            await asyncio.to_thread(self._pool.registry.store.promote, bundle)
        except OSError as error:
            if error.errno not in (errno.EROFS, errno.EACCES, errno.EPERM):
                raise
            raise ForbiddenError("The store is read-only, so its default cannot change from here.") from None
        await self._pool.tell(Order(self._pool.registry))
        return _status(f'Default version successfully updated for model "{bundle.name}" to "{bundle.version}"')

    async def _scale(self, name: str, version: str | None, given: dict[str, str]) -> Reply:
        self._pool.registry.open(name, version)
        least = _integer(given, "min_worker", 1)
        most = _integer(given, "max_worker", least)
        if most < least:
            raise InputError("max_worker cannot be less than min_worker.")
        if not 0 <= least <= MOST_WORKERS:
            raise InputError(f"min_worker must be from 0 to {MOST_WORKERS}.")
        self._scales[name] = least, most
        if given.get("synchronous", "").lower() != "true":
            self._in_background(self._resize_in_turn())
            return ACCEPTED
        await self._resize()
        return _status(f"Workers scaled to {least} for model: {name}{f', version: {version}' if version else ''}")

    async def _resize_in_turn(self) -> None:
        async with self._changing:
            await self._resize()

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


def _integer(given: dict[str, str], name: str, default: int) -> int:
    """As in TorchServe, what does not parse takes the default."""
    return int(given[name]) if re.fullmatch(r"-?[0-9]{1,9}", given.get(name, "")) else default


def _status(message: str) -> Reply:
    return Reply.of_json({"status": message})


def _resident_bytes(pid: int | None) -> int:
    try:
        return int(pathlib.Path(f"/proc/{pid}/statm").read_text().split()[1]) * mmap.PAGESIZE
    except OSError:
        return 0
