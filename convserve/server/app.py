"""`handle` is the one door into the server: authentication, routing and errors, beneath any transport."""

import hmac
from functools import lru_cache
from urllib.parse import unquote

from convserve.errors import InputError, MethodNotAllowedError, RouteNotFoundError, UnauthorizedError
from convserve.inputs.raw import shorten
from convserve.server.messages import Reply, Request, Respond
from convserve.server.models import Models
from convserve.server.scheduler import Scheduler, failure
from convserve.server.settings import Settings

HEALTHY = Reply.of_json({"status": "Healthy"})


@lru_cache(maxsize=256)
def _segments(target: bytes) -> tuple[str, ...]:
    return tuple(unquote(part) for part in target.partition(b"?")[0].split(b"/") if part)


class App:
    def __init__(self, settings: Settings, models: Models) -> None:
        self.settings = settings
        self._models = models
        self._scheduler = Scheduler(settings.max_queue)
        self._key = settings.api_key.encode()

    def admit(self, target: bytes, headers: dict[bytes, bytes], body_bytes: int) -> None:
        """The checks that need no body, so that a transport can refuse an upload before reading it."""
        if self._key and _segments(target) != ("ping",):
            scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
            if scheme.lower() != b"bearer" or not hmac.compare_digest(key.strip(), self._key):
                raise UnauthorizedError("Send the server's API key, as the header 'Authorization: Bearer KEY'.")
        self.settings.limits.check("max_body_bytes", body_bytes, "bytes")

    def handle(self, request: Request, respond: Respond) -> None:
        try:
            self.admit(request.target, request.headers, len(request.body))
            match _segments(request.target):
                case ("predictions", name):
                    self._predict(name, None, request, respond)
                case ("predictions", name, version):
                    self._predict(name, version, request, respond)
                case ("ping",):
                    respond(HEALTHY)
                case segments:
                    raise RouteNotFoundError(
                        f"There is nothing at {shorten('/' + '/'.join(segments))}. "
                        "Send a sample to /predictions/NAME or /predictions/NAME/VERSION."
                    )
        except Exception as error:
            respond(failure(error))

    def _predict(self, name: str, version: str | None, request: Request, respond: Respond) -> None:
        if request.method not in (b"POST", b"PUT"):
            raise MethodNotAllowedError("Send the sample with POST or PUT.")
        if request.headers.get(b"content-encoding", b"identity") != b"identity":
            raise InputError("The body is compressed (it has a Content-Encoding). Send it as it is.")
        scheduler = self._scheduler
        if model := self._models.loaded(name, version):
            scheduler.predict(model, request, respond)
        else:
            scheduler.in_thread(
                request,
                lambda: self._models.load(name, version),
                lambda model: scheduler.predict(model, request, respond),
                respond,
            )
