"""The models that one worker has loaded. The event loop only looks them up; threads load them."""

import logging
import threading

from convserve.bundle.store import Store
from convserve.errors import BundleError, ConvserveError
from convserve.predictor import Predictor
from convserve.server.settings import Settings

OTHER_VERSIONS = 16  # how many versions that are no default stay loaded
log = logging.getLogger("convserve")


class Model:
    def __init__(self, predictor: Predictor) -> None:
        self.predictor = predictor
        self.batch_seconds = predictor.warm_up()
        self.headers = f"x-model-version: {predictor.bundle.version}\r\n".encode()


class Models:
    def __init__(self, settings: Settings, threads: int) -> None:
        self._settings, self._threads = settings, threads
        self._store = Store(settings.store)
        self._lock = threading.Lock()
        self._reported: dict[str, str] = {}
        self.defaults: dict[str, Model] = {}
        self._others: dict[tuple[str, str], Model] = {}

    def loaded(self, name: str, version: str | None) -> Model | None:
        default = self.defaults.get(name)
        if version is None or (default and default.predictor.bundle.version == version):
            return default
        return self._others.get((name, version))

    def load(self, name: str, version: str | None) -> Model:
        with self._lock:
            if model := self.loaded(name, version):
                return model
            if version is None:
                return self._follow_default(name)
            self._others[name, version] = model = self._open(name, version)
            if len(self._others) > OTHER_VERSIONS:
                del self._others[next(iter(self._others))]
            return model

    def refresh(self) -> None:
        """Follow the store. A default that cannot be loaded is reported once, and the old one serves on."""
        for name in self._store.names():
            try:
                with self._lock:
                    self._follow_default(name)
                self._reported.pop(name, None)
            except ConvserveError as error:
                if self._reported.get(name) != str(error):
                    log.error("%s", error)
                self._reported[name] = str(error)

    def _follow_default(self, name: str) -> Model:
        bundle, current = self._store.open(name), self.defaults.get(name)
        if current is None or current.predictor.bundle != bundle:
            self.defaults[name] = current = self._open(name, bundle.version)
            log.info("Loaded %s with %s", bundle, current.predictor.engine.description)
        return current

    def _open(self, name: str, version: str) -> Model:
        settings, bundle = self._settings, self._store.open(name, version)
        try:
            return Model(
                Predictor(
                    bundle,
                    device=settings.device,
                    format=settings.format,
                    threads=self._threads,
                    limits=settings.limits,
                )
            )
        except ConvserveError:
            raise
        except Exception as error:  # each engine has its own error types
            raise BundleError(f"Cannot load {bundle}: {error}") from error
