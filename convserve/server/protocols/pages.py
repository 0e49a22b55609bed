"""What a browser gets: the playground, what it shows of a model, and the API's docs."""

from functools import partial
from importlib import resources

import orjson

from convserve.server.http.app import Request
from convserve.server.http.replies import Reply, json_reply
from convserve.server.http.routes import Route
from convserve.server.protocols import Service, kserve, openapi, platforms, repository, torchserve
from convserve.server.protocols.overview import Overview, is_one_class
from convserve.store.manifest import EXAMPLES

TYPES = {"html": b"text/html; charset=utf-8", "js": b"text/javascript", "css": b"text/css", "svg": b"image/svg+xml"}
VARY = b"vary: accept\r\n"
POLICY = b"default-src 'self'; img-src 'self' blob:; media-src blob:; frame-ancestors 'none'"
HEADERS = b"content-security-policy: %s\r\n%s" % (POLICY, VARY)
STATIC = resources.files("convserve.server") / "static"
FILES = {
    folder + file.name: Reply(200, file.read_bytes(), HEADERS, TYPES[file.name.rpartition(".")[2]])
    for folder in ("", "playground/")
    for file in (STATIC / folder).iterdir()
    if file.is_file()
}
BROWSER = b"application/xhtml+xml"  # Java's client accepts text/html too.


def home(service: Service, request: Request) -> Reply:
    """To anything but a browser, this is KServe's liveness probe."""
    is_browser = BROWSER in request.headers.get(b"accept", b"")
    return FILES["playground.html"] if is_browser else json_reply({"status": "alive"}, 200, VARY)


def api_description(service: Service, request: Request) -> Reply:
    bundles = [model.bundle for _, model in sorted(service.catalog.defaults.items())]
    routes = [*torchserve.ROUTES, *kserve.ROUTES, *repository.ROUTES, *platforms.routes(None)]
    return json_reply(openapi.document(routes, bundles, service.catalog.versions))


def model_names(service: Service, request: Request) -> Reply:
    """Unlike KServe's list, this has only the models that have a card."""
    return json_reply({"models": sorted(service.catalog.defaults)})


async def model_card(service: Service, request: Request) -> Reply:
    model = await service.catalog.find(request.call.name, request.call.version)
    bundle, manifest = model.bundle, model.bundle.manifest
    examples = b"[]"
    if EXAMPLES in manifest.files:
        examples = await service.catalog.reads.run(f"{bundle}/{EXAMPLES}", partial(bundle.read, EXAMPLES))
    default = service.catalog.defaults.get(bundle.name)
    card = {
        "name": bundle.name,
        "version": bundle.version,
        "versions": service.catalog.versions[bundle.name],
        "default": default and default.bundle.version,
        "takes": openapi.what_it_takes(manifest.input),
        "most_bytes": model.predictor.limits.max_body_bytes,
        "input": manifest.input.model_dump(),
        "labels": manifest.labels,
        "accuracy": manifest.metrics.get("validation_accuracy"),
        "accuracy_low": manifest.metrics.get("validation_accuracy_low"),
        "accuracy_high": manifest.metrics.get("validation_accuracy_high"),
        "holds_for": manifest.training.get("holds_for"),
        "tells_unfamiliar": manifest.tells_unfamiliar,
        "is_one_class": is_one_class(manifest),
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
    Route("GET", "/playground", model_names),
    Route("GET", "/playground/{name}[/{version}]", model_card),
    Route("POST", "/playground/{name}[/{version}]", Overview.submit, takes="Data"),
    _file_route("/docs", "docs.html"),
    _file_route("/favicon.ico", "icon.svg"),
    *(_file_route(f"/static/{file}", file) for file in FILES if not file.endswith(".html")),
]
