"""The models that one worker has loaded, kept in step with the store. Threads load them, and the loop looks them up."""

import asyncio
import random
import time
from contextlib import suppress
from functools import partial
from typing import Any

from convserve.errors import BundleError, ConvserveError, ModelNotFoundError
from convserve.predictor import Predictor
from convserve.server.models import BundleModel
from convserve.server.registry import Registry
from convserve.server.settings import Settings
from convserve.server.store_reads import StillReadingError, StoreReads
from convserve.server.telemetry.logs import log
from convserve.server.watching.keeping import keepers
from convserve.server.watching.trials import RunningTrial
from convserve.store.manifest import Bundle

OTHER_VERSIONS = 8  # how many versions that are no default stay loaded
POLLED_PER_SECOND = 50  # models, so that looking at a large store takes a small share of a core
PATIENCE_SECONDS = 3  # how long one model may keep the others from being looked at
WHOLE_STORE = ""  # the name under which the store's own problem is kept


class Catalog:
    def __init__(self, settings: Settings, threads: int, registry: Registry) -> None:
        self._settings, self._threads, self.registry = settings, threads, registry
        self.reads = StoreReads()
        self.loaded: dict[tuple[str, str | None], BundleModel] = {}
        """By name and version, oldest first. A default is there a second time, with None as its version."""
        self.versions: dict[str, list[str]] = {}
        self.problems: dict[str, str] = {}
        """Why the store's default is not the one that serves, by name."""
        self.trials: dict[str, RunningTrial] = {}
        self._trial_problems: dict[str, str | None] = {}
        self._watchers = keepers(settings)

    @property
    def defaults(self) -> dict[str, BundleModel]:
        return {name: model for (name, version), model in self.loaded.copy().items() if version is None}

    def is_ready(self) -> bool:
        """Every model answers, if only with an earlier default."""
        served, archives = self.defaults.keys(), self.registry.archives.values()
        if not all(archive.is_ready for archive in archives):
            return False
        return bool(served or archives) and self.problems.keys() - {WHOLE_STORE} <= served

    def choose(self, name: str, version: str | None) -> BundleModel | None:
        """Return the model that answers a request, if it is loaded. A version on trial gets its share."""
        if self.trials and version is None and (trial := self.trials.get(name)) and random.random() < trial.share:
            return trial.model
        return self.loaded.get((name, version))

    async def find(self, name: str, version: str | None) -> BundleModel:
        return self.loaded.get((name, version)) or await self.load(name, version)

    async def load(self, name: str, version: str | None) -> BundleModel:
        """Return the model as it is stored now."""
        return await self.reads.run(name, partial(self._open, name, version))

    async def check(self, name: str) -> None:
        await self.reads.run(name, self.registry.store.refresh)
        await self.reads.run(name, partial(self._follow, name))

    async def start(self) -> None:
        """Load every default. One is waited for as long as it uses the CPU, which a blocked read does not."""
        for name in await self._names():
            self.problems[name] = str(StillReadingError(name))
            loading, cpu_seconds = self.reads.start(name, partial(self._follow, name)), float("-inf")
            while not loading.done() and time.process_time() - cpu_seconds > 0.05:
                cpu_seconds = time.process_time()
                await asyncio.wait([loading], timeout=PATIENCE_SECONDS)

    async def follow_store(self) -> None:
        while True:
            await asyncio.sleep(max(1, len(self.defaults) / POLLED_PER_SECOND))
            for name in await self._names():
                if self.reads.is_stuck(name):
                    self.problems[name] = str(StillReadingError(name))
                elif not self.reads.is_busy(name):
                    await asyncio.wait([self.reads.start(name, partial(self._follow, name))], timeout=PATIENCE_SECONDS)

    async def _names(self) -> list[str]:
        """List the models to look at. A store that has vanished or gone empty is a lost mount, not an order to stop."""
        known = {name for name, _ in self.loaded.copy()} | self.problems.keys() - {WHOLE_STORE}
        try:
            names = await self.reads.run(WHOLE_STORE, self.registry.names)
            if known and not names and not await self.reads.run(WHOLE_STORE, lambda: self.registry.store.is_present()):
                raise BundleError("The store is empty or gone, as if its mount were lost. Its loaded models serve on.")
        except (ConvserveError, OSError) as error:
            self.problems[WHOLE_STORE] = str(error)
            return []
        self.problems.pop(WHOLE_STORE, None)
        return sorted({*names, *known})

    # These run in threads, one at a time for each name.

    def _follow(self, name: str) -> None:
        """Serve the model's default. While that cannot be loaded, the one before it serves."""
        default = problem = None
        try:
            default = self._open_default(name)
        except (ConvserveError, OSError) as error:
            problem = str(error)
        for key, model in self.loaded.copy().items():
            if key[0] == name and model is not default and self.registry.has_dropped(model.bundle):
                self.loaded.pop(key, None)
        if problem and (name, None) not in self.loaded:
            with suppress(ConvserveError, OSError):  # The model's folder may be unreadable.
                self._fall_back(name, problem)
        if problem:
            self.problems[name] = problem
        else:
            self.problems.pop(name, None)
        self._follow_trial(name)

    def _follow_trial(self, name: str) -> None:
        """While a version on trial cannot be loaded, the default answers every request."""
        default, wanted, problem = self.loaded.get((name, None)), None, None
        try:
            trial = self.registry.store.default(name).trial if default else None
            if trial and default and trial.version != default.bundle.version:
                wanted = RunningTrial(self._open(name, trial.version), default, trial.share)
        except (ConvserveError, OSError) as error:
            problem = None if name in self.problems else str(error)
        if problem and problem != self._trial_problems.get(name):
            log("cannot run the trial", "error", model=name, reason=problem)
        self._trial_problems[name] = problem
        if wanted != self.trials.get(name):
            if ended := self.trials.pop(name, None):
                ended.stop()
            if wanted:
                self.trials[name] = wanted
                wanted.start()

    def _open_default(self, name: str) -> BundleModel | None:
        try:
            return self._open(name, None)
        except ModelNotFoundError:
            if self.registry.has_default(name):
                raise
            return None

    def _fall_back(self, name: str, problem: str) -> None:
        for version in self.registry.earlier_defaults(name):
            with suppress(ConvserveError, OSError):
                self.loaded[name, None] = model = self._open(name, version)
                log("serving an earlier default", "warning", model=str(model.bundle), reason=problem)
                return

    def _open(self, name: str, version: str | None) -> BundleModel:
        bundle = self.registry.open(name, version)
        self.versions[name] = self.registry.versions(name)
        model = self.loaded.get((name, bundle.version))
        if not model or model.bundle != bundle:
            model = self.loaded[name, bundle.version] = self._new_model(bundle)
            loaded = self.loaded.copy()
            in_use = [*self.defaults.values(), *(trial.model for trial in self.trials.copy().values())]
            others = [key for key, each in loaded.items() if each not in in_use]
            for key in others[:-OTHER_VERSIONS]:
                self.loaded.pop(key, None)
        if version is None and self.loaded.get((name, None)) is not model:
            self.loaded[name, None] = model
            log("serving", model=str(bundle), engine=model.predictor.engine.description)
        return model

    def _new_model(self, bundle: Bundle) -> BundleModel:
        settings = self._settings
        options: dict[str, Any] = {"device": settings.device, "format": settings.format, "limits": settings.limits}
        try:
            return BundleModel(Predictor(bundle, threads=self._threads, **options), self._watchers)
        except ConvserveError:
            raise
        except Exception as error:  # Each engine has its own error types.
            raise BundleError(f"Cannot load {bundle}: {error}") from error
