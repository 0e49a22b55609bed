"""The routes of SageMaker and Vertex AI. Neither has a model's name in its path, nor passes a query string on."""

from collections.abc import Coroutine
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any
from urllib.parse import parse_qs

from convserve.errors import ConvserveError, InputError, UnavailableError, shorten
from convserve.items import Item
from convserve.predictor import Predictor
from convserve.reading.json_text import parse_request_json
from convserve.server.http.app import Call, Request
from convserve.server.http.replies import Reply
from convserve.server.http.routes import Route
from convserve.server.platforms import on_sagemaker, vertex_routes
from convserve.server.protocols import Service, kserve
from convserve.server.protocols.torchserve import Prediction

CUSTOM_ATTRIBUTES = b"x-amzn-sagemaker-custom-attributes"
OPTIONS = ("model_name", "top_k", "details")


class VertexPrediction(kserve.V1Prediction):
    def read(self, predictor: Predictor) -> list[Item]:
        if b'"parameters"' not in self.request.body:
            return super().read(predictor)
        body = parse_request_json(self.request.body, predictor.limits)
        parameters = body.get("parameters") if isinstance(body, dict) else None
        if parameters is not None:
            if not isinstance(parameters, dict) or parameters.keys() - {"top_k", "details"}:
                raise InputError(f"parameters may hold top_k and details, and is {shorten(parameters)}.")
            # Vertex AI's clients hold every number as a float.
            self.obey({name: [str(value).removesuffix(".0")] for name, value in parameters.items()})
        return super().read(predictor)


def invoke(
    kind: type[Prediction], model: str | None, service: Service, request: Request
) -> Coroutine[Any, Any, None] | None:
    call = _with_attributes(request.call, request.headers.get(CUSTOM_ATTRIBUTES, b""))
    request.call = _for_model(call, call.options.get("model_name", [model])[-1] or _only_model(service))
    return kind.submit(service, request)


async def health(model: str | None, service: Service, request: Request) -> Reply:
    """A platform sends traffic once this passes, so it passes only while `invoke` has a model to answer with."""
    try:
        request.call = _for_model(request.call, model or _only_model(service))
        await kserve.model_ready(service, request)
    except ConvserveError as error:
        raise UnavailableError(str(error)) from None
    return Reply(200, b"")  # SageMaker's batch jobs wait for an empty body.


def _only_model(service: Service) -> str:
    """A damaged model counts, so that another never answers in its place."""
    catalog = service.catalog
    names = sorted(filter(None, {*catalog.defaults, *catalog.problems.copy(), *catalog.registry.archives}))
    if not names:
        raise UnavailableError("There is no model to serve. A store holds NAME/VERSION/manifest.json.")
    if len(names) > 1:
        raise InputError(f"There are {len(names)} models. Name one with --model or CONVSERVE_MODEL.")
    return names[0]


@lru_cache(maxsize=256)
def _with_attributes(call: Call, attributes: bytes) -> Call:
    """SageMaker's callers may put anything in this header, so only the known options are taken from it."""
    given = parse_qs(attributes.decode("latin-1"))
    return replace(call, options={name: given[name] for name in OPTIONS if name in given} | call.options)


@lru_cache(maxsize=256)
def _for_model(call: Call, reference: str) -> Call:
    name, _, version = reference.partition(":")
    options = {option: values for option, values in call.options.items() if option != "model_name"}
    return replace(call, name=name, version=version or None, options=options)


def routes(model: str | None) -> list[Route]:
    """They come before the other routes, since a platform may choose any path."""
    predict, is_ready = partial(invoke, Prediction, model), partial(health, model)
    found = [Route("POST", "/invocations", predict, "Predict, as in SageMaker", "Data", "Answer", " ".join(OPTIONS))]
    if on_sagemaker():
        found.append(Route("GET POST", "/ping", is_ready, is_open=True))
    predict_path, health_path = vertex_routes()
    if predict_path:
        found.append(Route("POST", predict_path, partial(invoke, VertexPrediction, model), takes="Instances"))
    if health_path:
        found.append(Route("GET", health_path, is_ready, is_open=True))
    return found
