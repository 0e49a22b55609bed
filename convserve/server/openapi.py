"""The inference API as OpenAPI, with a synthetic example that each model accepts."""

import base64
import io
from importlib import metadata
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from convserve.store.manifest import Bundle

Json = dict[str, Any]


def _object(**properties: Json) -> Json:
    return {"type": "object", "required": list(properties), "properties": properties}


def _list(items: Json) -> Json:
    return {"type": "array", "items": items}


def _named(name: str) -> Json:
    return {"$ref": f"#/components/schemas/{name}"}


STRING, INTEGER = {"type": "string"}, {"type": "integer"}
TENSOR = _object(name=STRING, datatype=STRING, shape=_list(INTEGER), data=_list({}))
SCHEMAS = {
    "Ranking": {"type": "object", "additionalProperties": {"type": "number"}, "maxProperties": 5},
    "Answer": {"anyOf": [_named("Ranking"), _named("KServeError"), _list(_named("Answer"))]},
    "Explanation": _object(label=STRING, probabilities=_named("Ranking"), input=_list({}), importance=_list({})),
    "Explained": {"anyOf": [_named("Explanation"), _named("KServeError"), _list(_named("Explained"))]},
    "Error": _object(code=INTEGER, type=STRING, message=STRING),
    "KServeError": _object(error=STRING),
}
ERRORS = {
    "400": "The input does not fit the model.",
    "401": "The API key is missing or wrong.",
    "404": "There is no such model.",
    "413": "The input is over a limit.",
    "503": "The server is overloaded or not ready.",
}
PLAIN_ROUTES = {
    "/ping": "Liveness, as in TorchServe",
    "/v2/health/live": "Liveness",
    "/v2/health/ready": "Readiness: 200 while a model is being served, otherwise 503",
    "/v1/models": "The names of the models",
}


def document(bundles: list[Bundle]) -> Json:
    paths: Json = {}
    for bundle in sorted(bundles, key=lambda bundle: bundle.name):
        paths |= _model_paths(bundle)
    for path, summary in PLAIN_ROUTES.items():
        responses = {"200": _content("OK", {"type": "object"}), "default": {"description": "An error."}}
        paths[path] = {"get": {"tags": ["server"], "summary": summary, "responses": responses}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "convserve", "version": metadata.version("convserve")},
        "paths": paths,
        "components": {"schemas": SCHEMAS, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
        "security": [{}, {"key": []}],
    }


def _model_paths(bundle: Bundle) -> Json:
    name, contract = bundle.name, bundle.manifest.input
    sample = _example(bundle)
    if contract.kind == "image":
        instance, tensor = {"b64": sample}, {"datatype": "BYTES", "shape": [1], "data": [sample]}
    else:
        instance, tensor = sample, {"datatype": "FP32", "shape": [1, *np.shape(sample)], "data": [sample]}

    def operation(summary: str, error: str, answer: Json, body: Json | None = None, example: object = None) -> Json:
        responses = {"200": _content("OK", answer)} | {
            code: _content(why, _named(error)) for code, why in ERRORS.items()
        }
        described = {"tags": [name], "summary": summary, "responses": responses}
        if body is None:
            return {"get": described}
        content = {"application/json": {"schema": body, "example": example}}
        return {
            "post": described
            | {"description": f"Takes {contract.describe()}.", "requestBody": {"required": True, "content": content}}
        }

    predictions, explanations = (
        operation(summary, "Error", _named(answer), _object(data={}), {"data": sample})
        for summary, answer in [("Predict, as in TorchServe", "Answer"), ("Show what drove the answer", "Explained")]
    )
    for described in (predictions, explanations):
        described["post"]["requestBody"]["content"]["application/octet-stream"] = {
            "schema": STRING | {"format": "binary"}
        }
    v1 = _object(predictions=_list(_named("Answer"))), _object(instances=_list({})), {"instances": [instance]}
    v2 = (
        _object(model_name=STRING, outputs=_list(TENSOR)),
        _object(inputs=_list(TENSOR)),
        {"inputs": [{"name": "input", **tensor}]},
    )
    return {
        f"/predictions/{name}": predictions,
        f"/explanations/{name}": explanations,
        f"/v1/models/{name}:predict": operation("Predict, as in KServe V1", "KServeError", *v1),
        f"/v1/models/{name}:explain": operation(
            "Explain, as in KServe V1", "KServeError", _object(explanations=_list(_named("Explained"))), *v1[1:]
        ),
        f"/v2/models/{name}/infer": operation("Predict, by the Open Inference Protocol", "KServeError", *v2),
        f"/v2/models/{name}": operation("Shapes, labels and versions", "KServeError", _object(name=STRING)),
    }


def _content(description: str, schema: Json) -> Json:
    return {"description": description, "content": {"application/json": {"schema": schema}}}


def _example(bundle: Bundle) -> Any:
    contract = bundle.manifest.input
    if contract.kind == "signal":
        length = contract.shape[1]
        if variable := contract.variable_length:
            length = min(max(length, variable.shortest), variable.longest)
        noise = bundle.manifest.probe.inputs((contract.shape[0], length), 1)[0]
        return [[float(f"{value:.3g}") for value in channel] for channel in noise]
    seven = Image.new("L", (28, 28))
    ImageDraw.Draw(seven).line([(7, 7), (20, 7), (12, 23)], fill=255, width=3)
    stream = io.BytesIO()
    seven.save(stream, "PNG")
    return base64.b64encode(stream.getvalue()).decode()
