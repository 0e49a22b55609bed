"""What a browser gets: the playground, what it shows of a model, and the API's docs."""

from functools import partial
from importlib import resources

import orjson

from convserve.server.http.app import Request
from convserve.server.http.replies import Reply, json_reply
from convserve.server.http.routes import Route
from convserve.server.protocols import Service, kserve, openapi, torchserve
from convserve.store.manifest import EXAMPLES

TYPES = {"html": b"text/html; charset=utf-8", "js": b"text/javascript", "css": b"text/css", "svg": b"image/svg+xml"}
VARY = b"vary: accept\r\n"
POLICY = b"default-src 'self'; img-src 'self' blob:; media-src blob:; frame-ancestors 'none'"
HEADERS = b"content-security-policy: %s\r\n%s" % (POLICY, VARY)
FILES = {
    file.name: Reply(200, file.read_bytes(), HEADERS, TYPES[file.name.rpartition(".")[2]])
    for file in (resources.files("convserve.server") / "static").iterdir()
}
BROWSER = b"application/xhtml+xml"  # Java's client accepts text/html too.


def home(service: Service, request: Request) -> Reply:
    """To anything but a browser, this is KServe's liveness probe."""
    is_browser = BROWSER in request.headers.get(b"accept", b"")
    return FILES["playground.html"] if is_browser else json_reply({"status": "alive"}, 200, VARY)


def api_description(service: Service, request: Request) -> Reply:
    bundles = [model.bundle for _, model in sorted(service.catalog.defaults.items())]
    return json_reply(openapi.document([*torchserve.ROUTES, *kserve.ROUTES], bundles))


async def model_card(service: Service, request: Request) -> Reply:
    model = await service.catalog.find(request.call.name, request.call.version)
    bundle, manifest = model.bundle, model.bundle.manifest
    examples = b"[]"
    if EXAMPLES in manifest.files:
        examples = await service.catalog.reads.run(f"{bundle}/{EXAMPLES}", partial(bundle.read, EXAMPLES))
    card = {
        "version": bundle.version,
        "versions": service.catalog.versions[bundle.name],
        "takes": manifest.input.describe(),
        "input": manifest.input.model_dump(),
        "labels": manifest.labels,
        "accuracy": manifest.metrics.get("validation_accuracy"),
        "agreement": manifest.metrics.get("quantized_agreement"),
        "measured_on": manifest.training.get("validation_samples"),
        "examples": orjson.loads(examples),
    }
    return json_reply(card, 200, model.headers)


def _file_route(path: str, file: str) -> Route:
    return Route("GET", path, lambda service, request: FILES[file], is_open=True)


ROUTES = [
    Route("GET", "/", home, is_open=True),
    Route("OPTIONS", "/", api_description),
    Route("GET", "/openapi.json", api_description),
    Route("GET", "/api-description", api_description),
    Route("GET", "/playground/{name}[/{version}]", model_card),
    _file_route("/docs", "docs.html"),
    _file_route("/favicon.ico", "icon.svg"),
    *(_file_route(f"/static/{file}", file) for file in FILES if not file.endswith(".html")),
]
