"""A table of routes as OpenAPI, with a synthetic example that each model accepts."""

import base64
import io
import re
from collections.abc import Iterator, Mapping
from importlib import metadata
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from convserve.errors import ConvserveError
from convserve.server.http.replies import KSERVE_ROOTS
from convserve.server.http.routes import Route
from convserve.server.protocols.schemas import ERRORS, OPTIONS, SCHEMAS, STRING, Json, named
from convserve.store.contract import ImageContract, SignalContract
from convserve.store.manifest import Bundle

INTRODUCTION = """\
To classify a file, send its bytes as the body of `POST /predictions/NAME`. Content decides what a body is, so \
`Content-Type` does not matter. A body may also be JSON, or a form with several files, and may have \
`Content-Encoding: gzip`.

If the server has an API key, send `Authorization: Bearer KEY` with every call but the probes.

A path without a version gets the model's default. Each answer names the version that gave it in the header \
`x-model-version`, and has an `x-request-id`, which is also in the server's log.

An error's body is an `Error`, or a `KServeError` under `/v1` and `/v2`. One bad sample fails its request, but a bad \
window of a long log gets a `FailedWindow` in its place.

A TorchServe archive has the same paths, but its own handler decides what it takes and answers, so it is not listed \
here. Management is on the next port, under `/models`, and `/metrics` is on the one after."""
LISTED_LABELS = 40
SERVER = "server"  # This is the tag of the routes that name no model.


def document(routes: list[Route], bundles: list[Bundle], versions: Mapping[str, list[str]]) -> Json:
    paths: Json = {}
    for bundle in bundles:
        examples = _examples(bundle)
        for route in routes:
            if route.summary and "{name}" in route.path:
                paths |= _paths(route, _operation(route, bundle.name, bundle, examples), bundle, versions[bundle.name])
    first = bundles[0] if bundles else None  # A route that names no model has its example.
    examples = _examples(first) if first else {}
    for route in routes:
        if route.summary and "{name}" not in route.path:
            paths[route.path] = {route.allowed[0].lower(): _operation(route, SERVER, first, examples)}
    tags = [{"name": bundle.name, "description": _about(bundle)} for bundle in bundles]
    return {
        "openapi": "3.1.0",
        "info": {"title": "convserve", "version": metadata.version("convserve"), "description": INTRODUCTION},
        "tags": [*tags, {"name": SERVER, "description": "These routes name no model."}],
        "paths": paths,
        "components": {
            "schemas": SCHEMAS,
            "responses": {name: _response(f"{error.type}: {why}", schema) for name, schema, error, why in _failures()},
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{}, {"key": []}],
    }


def _paths(route: Route, operation: Json, bundle: Bundle, versions: list[str]) -> Json:
    """OpenAPI has no optional parts, so a route with a version gets a second path."""
    method, path = route.allowed[0].lower(), route.path.replace("{name}", bundle.name)
    plain = re.sub(r"\[.*\]", "", path)
    if plain == path:
        return {plain: {method: operation}}
    versioned = re.sub(r"[][]", "", path)
    version = {"name": "version", "in": "path", "required": True, "schema": STRING, "example": bundle.version}
    version["description"] = f"The model has: {', '.join(versions)}."
    return {
        plain: {method: operation | {"x-versioned-path": versioned}},
        versioned: {method: operation | {"parameters": [version, *operation.get("parameters", [])]}},
    }


def _failures() -> Iterator[tuple[str, str, type[ConvserveError], str]]:
    """Yield each kind of failure in both shapes, with its name and its meaning."""
    for schema in ("Error", "KServeError"):
        for error, why in ERRORS.items():
            yield f"{schema}{error.status}", schema, error, why


def _operation(route: Route, tag: str, bundle: Bundle | None, examples: Json) -> Json:
    """The examples are bodies for that bundle."""
    error_schema = "KServeError" if route.path.split("/")[1] in KSERVE_ROOTS else "Error"
    responses = {"200": _response("OK", route.gives)}
    for name, schema, error, _ in _failures():
        if schema == error_schema and not route.is_open:
            responses[str(error.status)] = {"$ref": f"#/components/responses/{name}"}
    if route.is_open:
        responses["default"] = {"description": "The server is not ready."}
    operation: Json = {"tags": [tag], "summary": route.summary, "responses": responses}
    if route.takes:
        content: Json = {"application/json": {"schema": named(route.takes)}}
        if bundle:
            content["application/json"]["example"] = examples[route.takes]
        if route.takes == "Data":
            content["application/octet-stream"] = {"schema": STRING | {"format": "binary"}}
        operation["requestBody"] = {"required": True, "content": content}
    for name in route.options.split():
        example = {"example": bundle.name} if bundle and name == "model_name" else {}
        operation.setdefault("parameters", []).append({"name": name, "in": "query", **OPTIONS[name], **example})
    if route.is_open:
        operation["security"] = []
    return operation


def _about(bundle: Bundle) -> str:
    labels = bundle.manifest.labels
    more = f", and {len(labels) - LISTED_LABELS:,} more in its metadata" if len(labels) > LISTED_LABELS else ""
    return f"Takes: {what_it_takes(bundle.manifest.input)}\n\nLabels: {', '.join(labels[:LISTED_LABELS])}{more}."


def what_it_takes(contract: ImageContract | SignalContract) -> str:
    """Say in a few sentences all that a client must know of a model's input."""
    description = contract.describe()
    sentences = [f"{description[0].upper()}{description[1:]}."]
    if contract.kind == "image":
        return sentences[0]
    columns = contract.columns
    if columns and columns.rows == "steps":
        names = ", ".join(map(str, columns.features))
        if columns.width:
            sentences.append(f"Columns: {names} of {columns.width}, counted from 0, with no header.")
        else:
            sentences.append(f"Columns: {names}.")
    if contract.time_step:
        column = f", in the column {columns.time}" if columns and columns.time is not None else ""
        sentences.append(f"Time step: {contract.time_step:.4g}{column}.")
    if contract.windows:
        sentences.append(f"A window of {contract.shape[1]} steps begins every {contract.windows.stride}.")
    return " ".join(sentences)


def _response(description: str, schema: str) -> Json:
    return {"description": description, "content": {"application/json": {"schema": named(schema)}}}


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
