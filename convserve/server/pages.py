"""The playground and the API's docs: their files, and what the playground shows of a model."""

from importlib import resources
from typing import Any

import orjson

from convserve.server.messages import Reply
from convserve.store.manifest import EXAMPLES, Bundle

FOLDER = resources.files(__package__) / "static"
TYPES = {"html": b"text/html; charset=utf-8", "js": b"text/javascript", "css": b"text/css", "svg": b"image/svg+xml"}
FILES: dict[tuple[str, ...], str] = {("docs",): "docs.html"}
FILES |= {("static", file.name): file.name for file in FOLDER.iterdir() if not file.name.endswith(".html")}
HEADERS = (
    b"content-security-policy: default-src 'self'; img-src 'self' blob:; frame-ancestors 'none'\r\nvary: accept\r\n"
)


def page(file: str) -> Reply:
    return Reply(200, (FOLDER / file).read_bytes(), HEADERS, TYPES[file.rpartition(".")[2]])


def model_card(bundle: Bundle, versions: list[str]) -> dict[str, Any]:
    manifest = bundle.manifest
    return {
        "version": bundle.version,
        "versions": versions,
        "takes": manifest.input.describe(),
        "input": manifest.input.model_dump(),
        "labels": manifest.labels,
        "accuracy": manifest.metrics.get("validation_accuracy"),
        "agreement": manifest.metrics.get("quantized_agreement"),
        "measured_on": manifest.training.get("validation_samples"),
        "examples": orjson.loads(bundle.read(EXAMPLES)) if EXAMPLES in manifest.files else [],
    }
