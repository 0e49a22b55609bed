"""The inference port: TorchServe's routes, KServe V1, the Open Inference Protocol, probes and the pages."""

from collections.abc import Callable
from functools import partial
from importlib import metadata

from convserve.errors import InputError, UnavailableError
from convserve.server import openapi, pages
from convserve.server.api import Api, Exchange, Path, not_found, require_method
from convserve.server.dialects import OUTPUTS, Explaining, KServeV1, KServeV2, TorchServe
from convserve.server.messages import Reply
from convserve.server.metrics import Metrics
from convserve.server.models import Model, Models
from convserve.server.scheduler import Scheduler
from convserve.server.settings import Settings

TORCHSERVE, KSERVE_V1 = TorchServe(), KServeV1()
EXPLAINING, EXPLAINING_V1 = Explaining(as_kserve=False), Explaining(as_kserve=True)
PROBES = {(), ("ping",), ("v2", "health", "live"), ("v2", "health", "ready"), ("favicon.ico",), *pages.FILES}
BROWSER = b"application/xhtml+xml"  # Java's client accepts text/html too
HINT = "Send a sample to /predictions/NAME, or open /docs."


class InferenceApi(Api):
    def __init__(self, settings: Settings, models: Models) -> None:
        super().__init__(settings, Metrics())
        self.max_body_bytes = settings.limits.max_body_bytes
        self._models = models
        self.scheduler = Scheduler(settings.max_queue)
        self.is_draining = False

    def is_probe(self, path: Path) -> bool:
        return path in PROBES

    def route(self, exchange: Exchange, path: Path) -> Reply | None:
        match path:
            case ("predictions", name):
                return self._predict(exchange, TORCHSERVE, name, None)
            case ("predictions", name, version):
                return self._predict(exchange, TORCHSERVE, name, version)
            case ("v1", "models", call) if call.endswith(":predict"):
                return self._predict(exchange, KSERVE_V1, call.removesuffix(":predict"), None)
            case ("explanations", name, *rest) if len(rest) < 2:
                return self._predict(exchange, EXPLAINING, name, next(iter(rest), None))
            case ("v1", "models", call) if call.endswith(":explain"):
                return self._predict(exchange, EXPLAINING_V1, call.removesuffix(":explain"), None)
            case ("playground", name, *rest) if len(rest) < 2:
                return self._describe(exchange, name, next(iter(rest), None), self._card)
            case ("v2", "models", name, "versions", version, *rest):
                return self._v2_model(exchange, name, version, rest)
            case ("v2", "models", name, *rest):
                return self._v2_model(exchange, name, None, rest)
            case ("v1", "models", name) if ":" not in name:
                return self._describe(exchange, name, None, self._readiness)
        return self._server_route(exchange, path)

    def _server_route(self, exchange: Exchange, path: Path) -> Reply:
        served = self._models.defaults
        answer: object
        match path:
            case () if exchange.request.method == b"OPTIONS":
                self.admit(b"/api-description", exchange.request.headers, 0)  # "/" is open, but the models are not
                return Reply.of_json(openapi.document([model.bundle for model in served.values()]))
            case () if BROWSER in exchange.request.headers.get(b"accept", b"") and exchange.request.method == b"GET":
                return pages.page("playground.html")
            case ():  # KServe's liveness probe
                require_method(exchange.request, b"GET")
                return Reply.of_json({"status": "alive"}, 200, b"vary: accept\r\n")
            case ("ping",):
                return Reply.of_json({"status": "Healthy"})
            case ("v2", "health", "live"):
                answer = {"live": True}
            case ("v2", "health", "ready"):
                is_ready = bool(served) and not self.is_draining
                return Reply.of_json({"ready": is_ready}, 200 if is_ready else 503)
            case ("v1" | "v2", "models"):
                answer = {"models": sorted(served)}
            case ("v2",):
                extensions = ["binary_tensor_data", "classification"]
                answer = {"name": "convserve", "version": metadata.version("convserve"), "extensions": extensions}
            case ("openapi.json" | "api-description",):
                answer = openapi.document([model.bundle for model in served.values()])
            case _ if path in pages.FILES:
                return pages.page(pages.FILES[path])
            case _:
                raise not_found(path, HINT)
        require_method(exchange.request, b"GET")
        return Reply.of_json(answer)

    def _v2_model(self, exchange: Exchange, name: str, version: str | None, rest: list[str]) -> Reply | None:
        if rest == ["infer"]:
            return self._predict(exchange, KServeV2(), name, version)
        views = {(): self._metadata, ("ready",): self._readiness, ("config",): _triton_config}
        if tuple(rest) not in views:
            raise not_found(("v2", "models", name, *rest), HINT)
        return self._describe(exchange, name, version, views[tuple(rest)])

    def _predict(self, exchange: Exchange, dialect: TorchServe, name: str, version: str | None) -> Reply | None:
        request = exchange.request
        require_method(request, b"POST", b"PUT")
        if request.headers.get(b"content-encoding", b"identity") != b"identity":
            raise InputError("The body is compressed (it has a Content-Encoding). Send it as it is.")

        if model := self._models.loaded(name, version):
            self._submit(exchange, dialect, version is not None, model)
        else:
            self._with_model(exchange, name, version, partial(self._submit, exchange, dialect, version is not None))
        return None

    def _submit(self, exchange: Exchange, dialect: TorchServe, is_named: bool, model: Model) -> None:
        exchange.model = model.reference
        exchange.model_metrics = self.metrics.models[model.bundle.name, model.bundle.version, is_named]
        self.scheduler.predict(model, dialect, exchange)

    def _describe(
        self, exchange: Exchange, name: str, version: str | None, view: Callable[[Model], object]
    ) -> Reply | None:
        require_method(exchange.request, b"GET")
        self._with_model(
            exchange, name, version, lambda model: exchange.respond(Reply.of_json(view(model), 200, model.headers))
        )
        return None

    def _with_model(self, exchange: Exchange, name: str, version: str | None, then: Callable[[Model], None]) -> None:
        if model := self._models.loaded(name, version):
            then(model)
        else:
            self.scheduler.in_thread(exchange, lambda: self._models.load(name, version), then)

    def _readiness(self, model: Model) -> object:
        if self.is_draining:
            raise UnavailableError("The server is shutting down.")
        return {"name": model.bundle.name, "ready": True}

    def _card(self, model: Model) -> object:
        return pages.model_card(model.bundle, self._models.registry.versions(model.bundle.name))

    def _metadata(self, model: Model) -> object:
        predictor = model.predictor
        shapes = {"probabilities": [-1, len(predictor.labels)], "label": [-1]}
        return {
            "name": model.bundle.name,
            "versions": self._models.registry.versions(model.bundle.name),
            "platform": "onnx_onnxv1" if predictor.engine.description.startswith("ONNX") else "pytorch_torchscript",
            "inputs": [{"name": "input", "datatype": "FP32", "shape": [-1, *_sample_shape(model)]}],
            "outputs": [{"name": name, "datatype": kind, "shape": shapes[name]} for name, kind in OUTPUTS.items()],
            "labels": predictor.labels,
        }


def _sample_shape(model: Model) -> list[int]:
    contract = model.predictor.contract
    is_open = contract.kind == "signal" and (contract.windows or contract.variable_length)
    return [contract.shape[0], -1] if is_open else list(contract.shape)


def _triton_config(model: Model) -> object:
    layout = "FORMAT_NCHW" if model.predictor.contract.kind == "image" else "FORMAT_NONE"
    return {
        "name": model.bundle.name,
        "max_batch_size": model.predictor.limits.max_samples,
        "input": [{"name": "input", "data_type": "TYPE_FP32", "format": layout, "dims": _sample_shape(model)}],
        "output": [
            {"name": "probabilities", "data_type": "TYPE_FP32", "dims": [len(model.predictor.labels)]},
            {"name": "label", "data_type": "TYPE_STRING", "dims": []},
        ],
    }
