"""An HTTP request to a TorchServe archive and back. On every route the body passes untranslated, as in TorchServe."""

from convserve.errors import InputError, UnavailableError, VersionNotFoundError, shorten
from convserve.server.archives import ArchiveCall, ArchiveReply
from convserve.server.http.app import Request
from convserve.server.http.replies import Reply, json_reply
from convserve.server.protocols import Service
from convserve.server.registry import Hosted


def submit(service: Service, request: Request, explains: bool) -> None:
    name, options = request.call.name, request.call.options
    if options:
        option = shorten(next(iter(options)))
        raise InputError(f"{name} is a TorchServe archive. Its handler decides the answer, so it takes no {option}.")

    def respond(result: ArchiveReply | Exception) -> None:
        if isinstance(result, Exception):
            request.respond(result)
        else:
            request.respond(_reply(result), (name, result.version), request.arrived + result.waited)

    body = request.body if request.fields is None else request.fields
    call = ArchiveCall(name, request.call.version, request.headers, body, explains, request.identify())
    service.archives.submit(call, respond, request.client.is_gone)


def ready(service: Service, request: Request) -> Reply:
    if service.is_draining or not _hosted(service, request).is_ready:
        raise UnavailableError(f"No process is running the handler of {request.call.name}.")
    return json_reply({"name": request.call.name, "ready": True})


def metadata(service: Service, request: Request) -> Reply:
    """An archive declares no tensors."""
    described = {"name": request.call.name, "versions": _hosted(service, request).versions}
    return json_reply(described | {"platform": "pytorch_torchserve", "inputs": [], "outputs": []})


def _hosted(service: Service, request: Request) -> Hosted:
    name, version = request.call.name, request.call.version
    hosted = service.catalog.registry.archives[name]
    if version and version not in hosted.versions:
        raise VersionNotFoundError.of(name, version)
    return hosted


def _reply(result: ArchiveReply) -> Reply:
    headers = {"x-model-version": result.version} | result.headers
    content_type = headers.pop("content-type", "")
    lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
    error_type = "InternalServerException" if result.failure else "HandlerStatus" if result.status >= 400 else None
    return Reply(result.status, result.body, lines.encode(), content_type.encode(), error_type)
