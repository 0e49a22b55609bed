"""A table of routes as OpenAPI, with a synthetic example that each model accepts."""

import base64
import io
import re
from importlib import metadata
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from convserve.server.http.replies import KSERVE_ROOTS
from convserve.server.http.routes import Route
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
    "Object": _object(),
    "Data": _object(data={}),
    "Instances": _object(instances=_list({})),
    "Inputs": _object(inputs=_list(TENSOR)),
    "Ranking": {"type": "object", "additionalProperties": {"type": "number"}},
    "Details": _object(label=STRING, probabilities=_named("Ranking")),
    "Answer": {"anyOf": [_named("Ranking"), _named("Details"), _named("KServeError"), _list(_named("Answer"))]},
    "Explanation": _object(label=STRING, probabilities=_named("Ranking"), input=_list({}), importance=_list({})),
    "Explained": {"anyOf": [_named("Explanation"), _named("KServeError"), _list(_named("Explained"))]},
    "Predictions": _object(predictions=_list(_named("Answer"))),
    "Explanations": _object(explanations=_list(_named("Explained"))),
    "Outputs": _object(model_name=STRING, outputs=_list(TENSOR)),
    "Error": _object(code=INTEGER, type=STRING, message=STRING),
    "KServeError": _object(error=STRING),
}
OPTIONS = {"top_k": {"description": "How many labels to rank.", "schema": INTEGER | {"minimum": 1, "default": 5}}}
OPTIONS["details"] = {
    "description": "Answer with objects that have label, probabilities and, for a window, start, end and their times.",
    "schema": {"type": "boolean", "default": False},
}
OPTIONS["sample"] = {
    "description": "Explain only this one of the input's samples or windows, counted from 0.",
    "schema": INTEGER | {"minimum": 0},
}
ERRORS = {
    "400": "The input does not fit the model.",
    "401": "The API key is missing or wrong.",
    "404": "There is no such model.",
    "413": "The input or its reply is over a limit.",
    "503": "The server is overloaded or not ready.",
}


def document(routes: list[Route], bundles: list[Bundle]) -> Json:
    paths = {}
    for bundle in [*bundles, None]:
        examples = _examples(bundle) if bundle else {}
        for route in routes:
            if route.summary and ("{name}" in route.path) == bool(bundle):
                path = re.sub(r"\[.*\]", "", route.path).format(name=bundle and bundle.name)
                paths[path] = {route.allowed[0].lower(): _operation(route, bundle, examples.get(route.takes))}
    return {
        "openapi": "3.1.0",
        "info": {"title": "convserve", "version": metadata.version("convserve")},
        "paths": paths,
        "components": {"schemas": SCHEMAS, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
        "security": [{}, {"key": []}],
    }


def _operation(route: Route, bundle: Bundle | None, example: object) -> Json:
    error = "KServeError" if route.path.split("/")[1] in KSERVE_ROOTS else "Error"
    failures = {code: _response(why, error) for code, why in ERRORS.items()}
    responses = {"200": _response("OK", route.gives), **(failures if bundle else {"default": {"description": "Error"}})}
    operation: Json = {"tags": [bundle.name if bundle else "server"], "summary": route.summary, "responses": responses}
    if bundle and route.takes:
        content: Json = {"application/json": {"schema": _named(route.takes), "example": example}}
        if route.takes == "Data":
            content["application/octet-stream"] = {"schema": STRING | {"format": "binary"}}
        operation["description"] = f"Takes {bundle.manifest.input.describe()}."
        operation["requestBody"] = {"required": True, "content": content}
    if route.options:
        operation["parameters"] = [{"name": name, "in": "query", **OPTIONS[name]} for name in route.options.split()]
    return operation


def _response(description: str, schema: str) -> Json:
    return {"description": description, "content": {"application/json": {"schema": _named(schema)}}}


def _examples(bundle: Bundle) -> Json:
    """There is one for each schema of a body."""
    contract = bundle.manifest.input
    sample: Any
    instance: Any
    if contract.kind == "signal":
        length = contract.shape[1]
        if variable := contract.variable_length:
            length = min(max(length, variable.shortest), variable.longest)
        noise = bundle.manifest.probe.inputs((contract.shape[0], length), 1)[0]
        sample = instance = [[float(f"{value:.3g}") for value in channel] for channel in noise]
        tensor = {"name": "input", "datatype": "FP32", "shape": [1, *np.shape(sample)], "data": [sample]}
    else:
        seven, file = Image.new("L", (28, 28)), io.BytesIO()
        ImageDraw.Draw(seven).line([(7, 7), (20, 7), (12, 23)], fill=255, width=3)
        seven.save(file, "PNG")
        sample = base64.b64encode(file.getvalue()).decode()
        instance, tensor = {"b64": sample}, {"name": "input", "datatype": "BYTES", "shape": [1], "data": [sample]}
    return {"Data": {"data": sample}, "Instances": {"instances": [instance]}, "Inputs": {"inputs": [tensor]}}
