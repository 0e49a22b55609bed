"""The models that one worker has loaded. The event loop only looks them up; threads load them."""

import asyncio
import threading
from contextlib import suppress
from typing import Any

from convserve.errors import BundleError, ConvserveError
from convserve.predictor import Predictor
from convserve.server.models import BundleModel
from convserve.server.registry import Registry
from convserve.server.settings import Settings
from convserve.server.telemetry.logs import log
from convserve.store.manifest import Bundle

OTHER_VERSIONS = 8  # how many versions that are no default stay loaded


class Catalog:
    def __init__(self, settings: Settings, threads: int, registry: Registry) -> None:
        self._settings, self._threads, self.registry = settings, threads, registry
        self._lock = threading.Lock()
        self.loaded: dict[tuple[str, str | None], BundleModel] = {}
        """By name and version, oldest first. A default is there a second time, with None as its version."""
        self.problems: dict[str, str] = {}

    @property
    def defaults(self) -> dict[str, BundleModel]:
        return {name: model for (name, version), model in self.loaded.copy().items() if version is None}

    async def find(self, name: str, version: str | None) -> BundleModel:
        return self.loaded.get((name, version)) or await asyncio.to_thread(self.load, name, version)

    def load(self, name: str, version: str | None) -> BundleModel:
        bundle = self.registry.open(name, version)
        with self._lock:
            return self._load(bundle) if version else self._serve(bundle)

    def refresh(self, registry: Registry) -> None:
        """Follow the store. While a new default cannot be loaded, the old one serves on."""
        with self._lock:
            self.registry, problems = registry, {}
            names = registry.names()
            for key, model in list(self.loaded.items()):
                # A store that has vanished whole is a lost mount, not an order to stop.
                if model.key in registry.unregistered or (
                    model.bundle.name not in names and registry.store.is_present()
                ):
                    del self.loaded[key]
            for name in names:
                try:
                    self._serve(registry.open(name))
                except ConvserveError as error:
                    problems[name] = str(error)
                    if (name, None) not in self.loaded and (version := dict(registry.last_served).get(name)):
                        with suppress(ConvserveError):
                            self._serve(registry.open(name, version))
            self.problems = problems

    def _serve(self, bundle: Bundle) -> BundleModel:
        model = self._load(bundle)
        if self.loaded.get((bundle.name, None)) is not model:
            self.loaded[bundle.name, None] = model
            log("serving", model=str(bundle), engine=model.predictor.engine.description)
        return model

    def _load(self, bundle: Bundle) -> BundleModel:
        model, settings = self.loaded.get((bundle.name, bundle.version)), self._settings
        if model and model.bundle == bundle:
            return model
        options: dict[str, Any] = {"device": settings.device, "format": settings.format, "limits": settings.limits}
        try:
            model = BundleModel(Predictor(bundle, threads=self._threads, **options))
        except ConvserveError:
            raise
        except Exception as error:  # Each engine has its own error types.
            raise BundleError(f"Cannot load {bundle}: {error}") from error
        self.loaded[model.key] = model
        others = [key for key, each in self.loaded.items() if self.loaded.get((key[0], None)) is not each]
        for key in others[:-OTHER_VERSIONS]:
            del self.loaded[key]
        return model
