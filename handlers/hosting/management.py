"""The management API for archives. A call that names none goes on to the store's manager."""

import asyncio
import json
import uuid
from pathlib import Path
from typing import Any

from prometheus_client import Metric

from convserve.errors import (
    ConvserveError,
    ForbiddenError,
    InputError,
    InvalidModelError,
    ModelNotFoundError,
    shorten,
)
from convserve.server.archives import ArchiveCall
from convserve.server.http.app import Request
from convserve.server.http.replies import Reply, json_reply
from convserve.server.protocols import management_forms as forms
from convserve.server.protocols.management import Manager
from convserve.server.settings import Settings
from convserve.server.telemetry.logs import log
from convserve.server.workers.pool import Pool

from .host import Host
from .model import ArchiveModel, Job, Result
from .startup import archives_in, load_first

ASKED = {
    "initial_workers": "minWorkers",
    "batch_size": "batchSize",
    "max_batch_delay": "maxBatchDelay",
    "response_timeout": "responseTimeout",
    "startup_timeout": "startupTimeout",
}


class ArchiveManager(Manager):
    def __init__(self, settings: Settings, pool: Pool) -> None:
        super().__init__(settings, pool)
        assert settings.mar
        self._mar = settings.mar
        self._host = Host(settings, pool)

    async def start(self) -> None:
        async with self.changing:
            await load_first(self._host, self._mar, super().start)

    async def stop(self) -> None:
        await self._host.stop()

    async def urls(self) -> dict[str, str]:
        stored = await super().urls()
        return stored | {name: self._host.find(name, None).settings.file for name in self._host.models}

    def own_metrics(self) -> list[Metric]:
        ready, depth = Metric("convserve_model_ready", "", "gauge"), Metric("convserve_queue_depth", "", "gauge")
        for name, hosted in self._pool.registry.archives.items():
            ready.add_sample(ready.name, {"model_name": name}, hosted.is_ready)
        depth.add_sample(depth.name, {}, self._host.batcher.queued)
        return [ready, depth, *self._host.metrics.families()]

    async def describe(self, request: Request) -> Reply:
        name, version = request.call.name, request.call.version
        if name not in self._host.models:
            return await super().describe(request)
        models = list(self._host.models[name].values()) if version == "all" else [self._host.find(name, version)]
        described = [self._describe_archive(model) for model in models]
        if forms.parameters(request).get("customized", "").lower() == "true":
            for model, description in zip(models, described, strict=True):
                description["customizedMetadata"] = await self._ask_handler(model)
        return json_reply(described)

    async def register(self, request: Request) -> Reply:
        given = forms.registration(request, self.settings.limits)
        path = (await asyncio.to_thread(archives_in, self._mar)).get(given["url"])
        if not path:
            try:
                return await super().register(request)
            except ModelNotFoundError:
                raise ModelNotFoundError(
                    f"{shorten(given['url'])} is no archive in --mar and no model in the store. Nothing is downloaded."
                ) from None
        if overrides := {"handler", "runtime"} & given.keys():
            raise InputError(f"An archive runs as its manifest says. Leave {min(overrides)} out.")
        model = await self._add(path, given)
        (name, version), count = model.key, model.crew.size
        if count and given.get("synchronous", "true").lower() != "true":
            return forms.ACCEPTED
        try:
            await model.crew.settle()
        except ConvserveError:
            await self._host.remove(model)
            raise
        await self._host.announce()
        hint = "" if count else ". Use scale workers API to add workers for the model."
        return forms.success(f'Model "{name}" Version: {version} registered with {count} initial workers{hint}')

    async def unregister(self, request: Request) -> Reply:
        name = request.call.name
        if name not in self._host.models:
            return await super().unregister(request)
        model = self._host.find(name, request.call.version)
        if model is self._host.find(name, None) and len(self._host.models[name]) > 1:
            raise ForbiddenError(f"Cannot remove default version for model {name}")
        await self._host.remove(model)
        return forms.success(f'Model "{name}" unregistered')

    async def set_default(self, request: Request) -> Reply:
        if request.call.name not in self._host.models:
            return await super().set_default(request)
        name, version = self._host.find(request.call.name, request.call.version).key
        self._host.defaults[name] = version
        await self._host.announce()
        return forms.default_updated(name, version)

    async def scale(self, request: Request) -> Reply | None:
        if request.call.name not in self._host.models:
            return await super().scale(request)
        asked = forms.Scaling.of(request)
        model = self._host.find(asked.name, asked.version)
        model.scale(asked.least, asked.most)
        if not asked.is_synchronous:
            return forms.ACCEPTED
        await model.crew.settle()
        await self._host.announce()
        return asked.done()

    async def _add(self, path: Path, given: dict[str, str]) -> ArchiveModel:
        asked = {key: given[parameter] for parameter, key in ASKED.items() if parameter in given}
        try:
            model = await self._host.add(path, given.get("model_name"), None, asked)
        except InvalidModelError as error:
            raise InvalidModelError(f"Cannot serve {path.name}: {error}") from None
        if model.settings.not_honoured:
            log("settings are not honoured", "warning", model=":".join(model.key), settings=model.settings.not_honoured)
        await self._host.announce()
        return model

    async def _ask_handler(self, model: ArchiveModel) -> object:
        """Return what its `describe_handle` says."""
        answered: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        call = ArchiveCall(*model.key, {b"describe": b"True"}, {}, False, str(uuid.uuid4()).encode())
        self._host.submit(Job(call), answered.set_result)
        result = await answered
        if isinstance(result, Exception) or result.failure:
            return None
        try:
            return json.loads(result.body)
        except ValueError:
            return result.body.decode(errors="replace")

    def _describe_archive(self, model: ArchiveModel) -> dict[str, Any]:
        settings, crew = model.settings, model.crew
        waiting = self._host.batcher.waiting(model)
        workers = [
            forms.describe_worker(place, process.pid, process.started, process.is_loaded, process.gpu is not None)
            for place, process in sorted(crew.places.copy().items())
            if process
        ]
        return {
            "modelName": settings.name,
            "modelVersion": settings.version,
            "modelUrl": settings.file,
            "runtime": "python",
            "minWorkers": settings.min_workers,
            "maxWorkers": settings.max_workers,
            "batchSize": settings.batch_size,
            "maxBatchDelay": settings.max_batch_delay,
            "responseTimeout": settings.response_timeout,
            "startupTimeout": settings.startup_timeout,
            "clientTimeoutInMills": settings.client_timeout_in_mills,
            "deviceType": "gpu" if settings.gpus else "cpu",
            "loadedAtStartup": settings.is_from_startup,
            "workers": workers,
            "jobQueueStatus": {
                "remainingCapacity": max(0, (settings.job_queue_size or self.settings.max_queue) - waiting),
                "pendingRequests": waiting,
            },
            "isDefault": self._host.defaults[settings.name] == settings.version,
            **({"notHonoured": settings.not_honoured} if settings.not_honoured else {}),
            **({"loadError": crew.problem} if crew.problem else {}),
        }
