"""Each gRPC method as the HTTP route that answers it, with how its messages become that route's and back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import orjson
from google.protobuf.json_format import ParseDict

from convserve.server.grpc.inference import GrpcRequest
from convserve.server.grpc.messages import MESSAGES
from convserve.server.http.replies import Reply
from convserve.server.protocols.kserve import V2


def _as_it_is(request: GrpcRequest) -> None:
    pass


@dataclass(frozen=True, eq=False)
class Method:
    takes: str  # the name of a message
    route: str  # an HTTP method and a path, whose {name} and [{version}] come from the message
    write: Callable[[Reply], bytes]
    read: Callable[[GrpcRequest], None] = _as_it_is  # It makes the request's body what the route expects.
    is_open: bool = False  # It needs no key, and its message is never read.
    answers_when: tuple[int, ...] = ()  # These HTTP statuses are an answer, and no failure.


def _from_json(name: str, field: str = "") -> Callable[[Reply], bytes]:
    """The reply's JSON is the whole message, or one field of it."""

    def write(reply: Reply) -> bytes:
        value = orjson.loads(reply.body)
        message = ParseDict({field: value} if field else value, MESSAGES[name](), ignore_unknown_fields=True)
        return bytes(message.SerializeToString())

    return write


def _message(name: str, **fields: Any) -> bytes:
    return bytes(MESSAGES[name](**fields).SerializeToString())


def _readiness(reply: Reply) -> bytes:
    return _message("Ready", ready=reply.status == 200)


def _read_fields(request: GrpcRequest) -> None:
    request.fields = {field.key: field.value for field in request.message.input}


def _read_index_request(request: GrpcRequest) -> None:
    request.body = orjson.dumps({"ready": request.message.ready})


OPEN_INFERENCE = {
    "ServerLive": Method("Empty", "GET /v2/health/live", _from_json("Live"), is_open=True),
    "ServerReady": Method("Empty", "GET /v2/health/ready", _readiness, is_open=True, answers_when=(503,)),
    "ServerMetadata": Method("Empty", "GET /v2", _from_json("ServerMetadata")),
    "ModelReady": Method("ModelName", f"GET {V2}/ready", _readiness, answers_when=(404, 503)),
    "ModelMetadata": Method("ModelName", f"GET {V2}", _from_json("ModelMetadata")),
    "ModelConfig": Method("ModelName", f"GET {V2}/config", _from_json("ConfigResponse", "config")),
    "ModelInfer": Method("InferRequest", f"POST {V2}/infer", lambda reply: reply.body),
    "ModelStatistics": Method(
        "ModelName", "GET /v2/models[/{name}][/versions/{version}]/stats", _from_json("Statistics")
    ),
    "RepositoryIndex": Method(
        "IndexRequest", "POST /v2/repository/index", _from_json("Index", "models"), _read_index_request
    ),
}
TORCHSERVE = {
    # TorchServe sends its HTTP reply as the string.
    "Ping": Method("Empty", "GET /ping", lambda reply: _message("Health", health=reply.body), is_open=True),
    "Predictions": Method(
        "PredictionsRequest",
        "POST /predictions/{name}[/{version}]",
        lambda reply: _message("Prediction", prediction=reply.body),
        _read_fields,
    ),
}
SERVICES = {
    "inference.GRPCInferenceService": OPEN_INFERENCE,
    "org.pytorch.serve.grpc.inference.InferenceAPIsService": TORCHSERVE,
}
