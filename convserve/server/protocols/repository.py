"""Triton's extensions that tell what a server holds and how much it has been used."""

from collections.abc import Iterator
from dataclasses import replace

from convserve.errors import InputError, VersionNotFoundError
from convserve.limits import Limits
from convserve.reading.json_text import parse_json
from convserve.server.http.app import Request
from convserve.server.http.replies import Reply, json_reply
from convserve.server.http.routes import Route
from convserve.server.protocols import Service, kserve
from convserve.server.telemetry.statistics import described


def index(service: Service, request: Request) -> Reply:
    asked = parse_json(request.body, Limits()) if request.body.strip() else {}
    if not isinstance(asked, dict):
        raise InputError('The body must be empty, or an object such as {"ready": true}.')
    entries = [
        {"name": name, "version": version, "state": "UNAVAILABLE" if problem else "READY", "reason": problem}
        for name, version, problem in sorted(_versions(service))
        if not (problem and asked.get("ready"))
    ]
    return json_reply(entries)


async def statistics(service: Service, request: Request) -> Reply:
    name, version = request.call.name, request.call.version
    if not name and "stats" in service.catalog.defaults and request.call.method != "gRPC":
        request.call = replace(request.call, name="stats")  # This is also the path of that model's metadata.
        return await kserve.model_metadata(service, request)
    if name and name not in service.catalog.registry.archives:
        await service.catalog.find(name, version)
    models = [(each, number) for each, number, _ in sorted(_versions(service)) if number and name in ("", each)]
    if version and (name, version) not in models:
        raise VersionNotFoundError.of(name, version)
    usage = service.observer.usage()
    return json_reply({"model_stats": [described(usage, model) for model in models if version in (None, model[1])]})


def _versions(service: Service) -> Iterator[tuple[str, str, str]]:
    """Yield each name and version, with why it does not serve. A version that is not loaded yet loads on request."""
    catalog = service.catalog
    served = catalog.defaults
    for name in served:
        yield from ((name, version, "") for version in catalog.versions[name])
    for name, problem in catalog.problems.copy().items():
        if name and name not in served:
            yield name, "", problem
    for name, hosted in catalog.registry.archives.items():
        problem = "" if hosted.is_ready else "No process is running its handler."
        yield from ((name, version, problem) for version in hosted.versions)


ROUTES = [
    Route("POST", "/v2/repository/index", index),
    Route("GET", "/v2/models/stats", statistics),
    Route("GET", f"{kserve.V2}/stats", statistics, "Counts and times, as in Triton"),
]
