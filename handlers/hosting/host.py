"""The archives that are registered, and the way from each worker's link to their queues."""

import asyncio
import itertools
import os
import shutil
import socket
import tempfile
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from convserve.auth import API_KEY, MANAGEMENT_KEY
from convserve.cpus import cpu_budget
from convserve.engines import resolve_device
from convserve.errors import (
    ConflictError,
    ConvserveError,
    ModelNotFoundError,
    VersionNotFoundError,
)
from convserve.server.archives import ArchiveCall, Channel, Done
from convserve.server.batcher import Batcher
from convserve.server.registry import Hosted
from convserve.server.settings import Settings
from convserve.server.telemetry.logs import log_crash
from convserve.server.workers.pool import STOP_SECONDS, Pool

from .config import ModelSettings, ServerConfig
from .crew import LOOK_SECONDS, Crew
from .metrics import HandlerMetrics
from .model import ArchiveModel, Job, Result
from .process import HandlerProcess
from .tether import Tether
from .unpacking import Archive, open_archive


class Host:
    def __init__(self, settings: Settings, pool: Pool) -> None:
        self._settings, self._pool, self._loop = settings, pool, asyncio.get_running_loop()
        self.config = ServerConfig(settings.ts_config, _count_gpus(settings.device))
        self.batcher, self.metrics = Batcher(settings.max_queue, settings.timeout), HandlerMetrics()
        self.models: dict[str, dict[str, ArchiveModel]] = {}  # by name and version
        self.defaults: dict[str, str] = {}
        self._folders: dict[ArchiveModel, Path] = {}  # It also holds the models that are leaving.
        self._home = tempfile.mkdtemp(prefix="convserve-")
        self._tether = Tether('rm -rf "$1"', self._home)
        self._gpu_turns = itertools.count()
        self._links: set[asyncio.Task[None]] = set()
        pool.new_link = self._new_link

    def find(self, name: str, version: str | None) -> ArchiveModel:
        if name not in self.models:
            raise ModelNotFoundError(f"Model not found: {name[:100]}")
        if model := self.models[name].get(version or self.defaults[name]):
            return model
        raise VersionNotFoundError.of(name, version)

    async def add(self, path: Path, name: str | None, workers: int | None, asked: dict[str, Any]) -> ArchiveModel:
        """Register an archive and start its processes, without waiting for them. `settings_for` has the arguments."""
        scratch = Path(tempfile.mkdtemp(dir=self._home))
        try:
            archive = await asyncio.to_thread(open_archive, path, scratch)
            settings = self.config.settings_for(archive, name, workers, asked)
            await self._check_free(settings.name, settings.version)
        except ConvserveError:
            await asyncio.to_thread(shutil.rmtree, scratch, ignore_errors=True)
            raise
        name, version = settings.name, settings.version
        crew = Crew(name, partial(self._start_process, archive, settings), settings.startup_timeout, self._on_change)
        model = ArchiveModel(settings, crew, self._settings.limits, self.metrics.observe)
        self._folders[model] = scratch
        self.models.setdefault(name, {})[version] = model
        if name not in self.defaults or self.config.is_default(name, version):
            self.defaults[name] = version
        model.scale(settings.min_workers, settings.max_workers)
        self._publish()
        return model

    async def remove(self, model: ArchiveModel) -> None:
        """Its requests are answered first, for as long as a server would drain."""
        name, version = model.key
        del self.models[name][version]
        if not self.models[name]:
            del self.models[name], self.defaults[name]
        elif self.defaults[name] == version:
            self.defaults[name] = next(iter(self.models[name]))
        await self.announce()
        with suppress(TimeoutError):
            async with asyncio.timeout(STOP_SECONDS):
                while model.unanswered:
                    await asyncio.sleep(LOOK_SECONDS)
        await model.crew.stop()
        await asyncio.to_thread(shutil.rmtree, self._folders.pop(model), ignore_errors=True)

    async def announce(self) -> None:
        """Return once every worker knows what is registered."""
        self._publish()
        await self._pool.tell()

    async def stop(self) -> None:
        await asyncio.gather(*(model.crew.stop() for model in self._folders))
        self._tether.pull()

    def submit(self, job: Job, done: Done) -> None:
        try:
            model = self.find(job.call.name, job.call.version)
            model.crew.check()
        except ConvserveError as error:
            done(error)
            return
        room = model.settings.job_queue_size
        if room and self.batcher.waiting(model) >= max(room, model.batch_size):
            self.batcher.refuse_as_full(done)
            return

        def finish(result: Result) -> None:
            model.unanswered -= 1
            done(result)

        model.unanswered += 1
        self.batcher.submit(model, job, finish)

    async def _check_free(self, name: str, version: str) -> None:
        if version in self.models.get(name, {}):
            raise ConflictError(f"Model version {version} is already registered for model {name}")
        if name in await asyncio.to_thread(self._pool.registry.names):
            raise ConflictError(
                f"The store has a model named {name} too. Give the archive another name, with model_name in a register "
                "call or load_models=NAME=FILE in --ts-config, or use another --store."
            )

    def _start_process(self, archive: Archive, settings: ModelSettings) -> HandlerProcess:
        config, gpus = self.config, settings.gpus
        load = {
            "model_name": settings.name,
            "model_dir": str(archive.folder),
            "handler": archive.model["handler"],
            "gpu_id": gpus[next(self._gpu_turns) % len(gpus)] if gpus else None,
            "batch_size": settings.batch_size,
            "envelope": config.envelope,
            "limit_max_image_pixels": config.limits_pixels,
        }
        environment = {
            name: value
            for name, value in os.environ.items()
            if name not in (API_KEY, MANAGEMENT_KEY) and not config.hidden_variables.fullmatch(name)
        }
        # Torch would start a thread for every core in each process.
        environment.setdefault("OMP_NUM_THREADS", str(max(1, cpu_budget() // max(1, settings.min_workers))))
        plan = {"load": load, "decodes": config.decodes, "metrics_config": config.metrics_config}
        return HandlerProcess(f"{settings.name}:{settings.version}", plan, environment)

    def _on_change(self) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._publish)

    def _publish(self) -> None:
        """Workers learn of it with their next order."""
        archives = {}
        for name, versions in self.models.items():
            crew = self.find(name, None).crew
            archives[name] = Hosted(tuple(versions), self.defaults[name], crew.loaded > 0 or crew.size == 0)
        self._pool.registry = replace(self._pool.registry, archives=archives)

    def _new_link(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        opening = asyncio.create_task(Link(self).open(ours))
        self._links.add(opening)
        opening.add_done_callback(self._links.discard)
        return theirs


class Link(Channel):
    """The supervisor's end of one worker's link."""

    def __init__(self, host: Host) -> None:
        super().__init__(self._take)
        self._host = host
        self._jobs: dict[int, Job] = {}

    def _take(self, message: tuple[int, ArchiveCall | None]) -> None:
        number, call = message
        if call:
            job = self._jobs[number] = Job(call)
            self._host.submit(job, partial(self._answer, number))
        elif number in self._jobs:
            self._jobs[number].is_wanted = False

    def _answer(self, number: int, result: Result) -> None:
        del self._jobs[number]
        if not isinstance(result, tuple | ConvserveError):
            log_crash(result)
            result = ConvserveError("The server failed on this request. Its log has the cause.")
        self.send((number, result))

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        for job in self._jobs.values():
            job.is_wanted = False


def _count_gpus(device: str) -> int:
    if resolve_device(device) != "cuda":
        return 0
    import torch

    if not torch.cuda.is_available():
        raise ConvserveError("--device cuda was asked for, but torch finds no GPU.")
    return torch.cuda.device_count()
