"""The models that one worker has loaded. The event loop only looks them up; threads load them."""

import threading
from contextlib import suppress

from convserve.errors import BundleError, ConvserveError
from convserve.predictor import Predictor
from convserve.server.logs import log
from convserve.server.registry import Registry
from convserve.server.settings import Settings
from convserve.store.manifest import Bundle

OTHER_VERSIONS = 8  # how many versions that are no default stay loaded


class Model:
    def __init__(self, predictor: Predictor) -> None:
        self.predictor, self.bundle = predictor, predictor.bundle
        self.reference = str(predictor.bundle)
        self.batch_seconds = predictor.warm_up()
        self.headers = f"x-model-version: {predictor.bundle.version}\r\n".encode()


class Models:
    def __init__(self, settings: Settings, threads: int, registry: Registry) -> None:
        self._settings, self._threads, self.registry = settings, threads, registry
        self._lock = threading.Lock()
        self.defaults: dict[str, Model] = {}
        self._others: dict[tuple[str, str], Model] = {}
        self.problems: dict[str, str] = {}

    def loaded(self, name: str, version: str | None) -> Model | None:
        default = self.defaults.get(name)
        if version is None or (default and default.bundle.version == version):
            return default
        return self._others.get((name, version))

    def load(self, name: str, version: str | None) -> Model:
        bundle = self.registry.open(name, version)
        with self._lock:
            return self._follow_default(name) if version is None else self._load(bundle)

    def refresh(self, registry: Registry) -> None:
        """Follow the store. While a new default cannot be loaded, the old one serves on."""
        with self._lock:
            self.registry, problems = registry, {}
            names = registry.names()

            def stays(model: Model) -> bool:
                # A store that has vanished whole is a lost mount, not an order to stop.
                is_deleted = model.bundle.name not in names and registry.root.is_dir()
                return not is_deleted and (model.bundle.name, model.bundle.version) not in registry.unregistered

            self._others = {key: model for key, model in self._others.items() if stays(model)}
            self.defaults = {name: model for name, model in self.defaults.items() if stays(model)}
            for name in names:
                try:
                    self._follow_default(name)
                except ConvserveError as error:
                    problems[name] = str(error)
                    if name not in self.defaults and (version := dict(registry.last_served).get(name)):
                        with suppress(ConvserveError):
                            self.defaults = self.defaults | {name: self._load(registry.open(name, version))}
            self.problems = problems

    def _follow_default(self, name: str) -> Model:
        bundle, old = self.registry.open(name), self.defaults.get(name)
        if old and old.bundle == bundle:
            return old
        new = self._load(bundle)
        self.defaults = self.defaults | {name: new}  # replaced, not changed, since the loop may be reading it
        self._others.pop((name, bundle.version), None)
        if old:
            self._keep(old)  # for a quick rollback
        log("serving", model=new.reference, engine=new.predictor.engine.description)
        return new

    def _load(self, bundle: Bundle) -> Model:
        model, settings = self.loaded(bundle.name, bundle.version), self._settings
        if model and model.bundle == bundle:
            return model
        try:
            model = Model(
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
        self._keep(model)
        return model

    def _keep(self, model: Model) -> None:
        self._others[model.bundle.name, model.bundle.version] = model
        if len(self._others) > OTHER_VERSIONS:
            del self._others[next(iter(self._others))]
