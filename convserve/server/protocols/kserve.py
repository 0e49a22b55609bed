"""KServe's routes: V1, and the Open Inference Protocol (V2) with its probes and metadata."""

from importlib import metadata

from convserve.errors import UnavailableError
from convserve.server.http.app import Request
from convserve.server.http.replies import Reply, json_reply
from convserve.server.http.routes import Route
from convserve.server.models import BundleModel
from convserve.server.protocols import Service, archives
from convserve.server.protocols.tensors import Inference, TensorExplanation, outputs_of
from convserve.server.protocols.torchserve import Explanation, Prediction


class V1Prediction(Prediction):
    envelope = "predictions"


class V1Explanation(Explanation):
    envelope = "explanations"


def live(service: Service, request: Request) -> Reply:
    return json_reply({"live": True})


def ready(service: Service, request: Request) -> Reply:
    is_ready = service.catalog.is_ready() and not service.is_draining
    return json_reply({"ready": is_ready}, 200 if is_ready else 503)


def server_metadata(service: Service, request: Request) -> Reply:
    extensions = ["binary_tensor_data", "classification", "statistics"]
    return json_reply({"name": "convserve", "version": metadata.version("convserve"), "extensions": extensions})


def model_names(service: Service, request: Request) -> Reply:
    return json_reply({"models": sorted({*service.catalog.defaults, *service.catalog.registry.archives})})


async def model_ready(service: Service, request: Request) -> Reply:
    if request.call.name in service.catalog.registry.archives:
        return archives.ready(service, request)
    model = await service.catalog.find(request.call.name, request.call.version)
    if service.is_draining:
        raise UnavailableError("The server is shutting down.")
    return json_reply({"name": model.bundle.name, "ready": True}, 200, model.headers)


async def model_metadata(service: Service, request: Request) -> Reply:
    if request.call.name in service.catalog.registry.archives:
        return archives.metadata(service, request)
    model = await service.catalog.find(request.call.name, request.call.version)
    described = {
        "name": model.bundle.name,
        "versions": service.catalog.versions[model.bundle.name],
        "platform": "onnx_onnxv1" if model.predictor.engine.description.startswith("ONNX") else "pytorch_torchscript",
        "inputs": [{"name": "input", "datatype": "FP32", "shape": [-1, *_sample_shape(model)]}],
        "outputs": [{"name": name, "datatype": kind, "shape": [-1, *shape]} for name, kind, shape in _outputs(model)],
        "labels": model.predictor.labels,
    }
    return json_reply(described, 200, model.headers)


async def triton_config(service: Service, request: Request) -> Reply:
    model = await service.catalog.find(request.call.name, request.call.version)
    layout = "FORMAT_NCHW" if model.predictor.contract.kind == "image" else "FORMAT_NONE"
    config = {
        "name": model.bundle.name,
        "max_batch_size": model.predictor.limits.max_samples,
        "input": [{"name": "input", "data_type": "TYPE_FP32", "format": layout, "dims": _sample_shape(model)}],
        "output": [
            {"name": name, "data_type": "TYPE_STRING" if kind == "BYTES" else f"TYPE_{kind}", "dims": shape}
            for name, kind, shape in _outputs(model)
        ],
    }
    return json_reply(config, 200, model.headers)


def _outputs(model: BundleModel) -> list[tuple[str, str, list[int]]]:
    """Return each output's name, datatype and shape for one sample."""
    classes, outputs = len(model.predictor.labels), outputs_of(model.predictor)
    return [(name, datatype, [classes] if name == "probabilities" else []) for name, datatype in outputs.items()]


def _sample_shape(model: BundleModel) -> list[int]:
    contract = model.predictor.contract
    has_any_length = contract.kind == "signal" and (contract.windows or contract.variable_length)
    return [contract.shape[0], -1] if has_any_length else list(contract.shape)


V1, V2 = "/v1/models/{name}", "/v2/models/{name}[/versions/{version}]"
ROUTES = [
    Route(
        "POST PUT",
        f"{V1}:predict",
        V1Prediction.submit,
        "Predict, as in KServe V1",
        "Instances",
        "Predictions",
        "top_k",
    ),
    Route("POST PUT", f"{V1}:explain", V1Explanation.submit, "Explain, as in KServe V1", "Instances", "Explanations"),
    Route("POST PUT", f"{V2}/infer", Inference.submit, "Predict, by the Open Inference Protocol", "Inputs", "Outputs"),
    Route("POST PUT", f"{V2}/explain", TensorExplanation.submit, "Explain, in tensors", "Inputs", "Outputs"),
    Route("GET", V2, model_metadata, "Shapes, labels and versions", gives="Metadata"),
    Route("GET", f"{V2}/config", triton_config),
    Route("GET", f"{V2}/ready", model_ready, "200 if this model answers"),
    Route("GET", V1, model_ready),
    Route("GET", "/v2/health/live", live, "Liveness", is_open=True),
    Route("GET", "/v2/health/ready", ready, "Readiness: 200 while every model is being served, else 503", is_open=True),
    Route("GET", "/v1/models", model_names, "The names of the models", gives="Models"),
    Route("GET", "/v2/models", model_names),
    Route("GET", "/v2", server_metadata),
]
