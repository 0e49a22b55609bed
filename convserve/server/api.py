"""`handle` is the one door into every port: authentication, limits, errors, metrics and the log."""

import itertools
import uuid
from dataclasses import replace
from functools import lru_cache
from time import perf_counter
from urllib.parse import parse_qs, unquote

from convserve.auth import API_KEY, check_bearer, key_from
from convserve.errors import (
    ConvserveError,
    LimitError,
    MethodNotAllowedError,
    RouteNotFoundError,
    UnavailableError,
    json_line,
    shorten,
)
from convserve.server import logs
from convserve.server.messages import Reply, Request, Send
from convserve.server.metrics import Metrics, ModelMetrics
from convserve.server.settings import Settings

Path = tuple[str, ...]


@lru_cache(maxsize=256)
def path_of(target: bytes) -> Path:
    parts = target.partition(b"?")[0].split(b"/")
    is_absolute = parts[0].endswith(b":")  # as sent to a proxy
    return tuple(unquote(part) for part in parts[3 * is_absolute :] if part)


def query_of(request: Request) -> dict[str, list[str]]:
    return parse_qs(request.target.partition(b"?")[2].decode(errors="replace"))


def require_method(request: Request, *methods: bytes) -> None:
    if request.method not in methods and not (request.method == b"HEAD" and b"GET" in methods):
        raise MethodNotAllowedError(b", ".join(methods).decode())


def not_found(path: Path, hint: str) -> RouteNotFoundError:
    return RouteNotFoundError(f"There is nothing at {shorten('/' + '/'.join(path))}. {hint}")


def failure(error: BaseException) -> Reply:
    if isinstance(error, MemoryError):
        error = UnavailableError("The server is out of memory. Retry, or send less at a time.")
    elif not isinstance(error, ConvserveError):
        logs.log_crash(error)
        error = ConvserveError("The server failed on this request. Its log has the cause.")
    return Reply.of_error(error)


class Exchange:
    """One request on its way to a reply."""

    __slots__ = ("_api", "_send", "model", "model_metrics", "request", "started")

    def __init__(self, api: "Api", request: Request, send: Send) -> None:
        self._api, self.request, self._send = api, request, send
        self.started = perf_counter()
        self.model: str | None = None
        self.model_metrics: ModelMetrics | None = None

    def respond(self, reply: Reply) -> None:
        api, request, seconds = self._api, self.request, perf_counter() - self.started
        if reply.error and path_of(request.target)[:1] in (("v1",), ("v2",)):  # KServe's error shape
            reply = replace(reply, body=json_line({"error": reply.error[1]}))
        request_id = api.next_request_id()
        self._send(reply, request_id)
        api.metrics.by_status[reply.status // 100] += 1
        if self.model_metrics:
            self.model_metrics.latency.observe(seconds)
        if reply.error or (api.settings.access_log and (self.model or not api.is_probe(path_of(request.target)))):
            error = reply.error and reply.error[0]
            logs.log_request(request_id, request.method, request.target, self.model, reply.status, error, seconds)


class Api:
    """The routes of one port."""

    max_body_bytes = 64 * 1024

    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self.settings, self.metrics = settings, metrics
        self._key = key_from(API_KEY)
        # Shaped like TorchServe's UUIDs, at the price of a counter.
        self.next_request_id = map(f"{str(uuid.uuid4())[:24]}%012x".encode().__mod__, itertools.count()).__next__

    def is_probe(self, path: Path) -> bool:
        """Such routes need no key and are not logged."""
        return False

    def route(self, exchange: Exchange, path: Path) -> Reply | None:
        """The reply, or None if `exchange.respond` will be called later."""
        raise NotImplementedError

    def authorise(self, target: bytes, headers: dict[bytes, bytes]) -> None:
        if not self.is_probe(path_of(target)):
            check_bearer(headers.get(b"authorization", b""), self._key)

    def admit(self, target: bytes, headers: dict[bytes, bytes], body_bytes: int) -> None:
        """The checks that need no body, so that a transport can refuse an upload before reading it."""
        if self._key:
            self.authorise(target, headers)
        if body_bytes > self.max_body_bytes:
            self.settings.limits.check("max_body_bytes", body_bytes, "bytes")
            raise LimitError(f"This port takes bodies of up to {self.max_body_bytes:,} bytes.")

    def handle(self, request: Request, send: Send) -> None:
        exchange = Exchange(self, request, send)
        try:
            if request.refusal:
                raise request.refusal
            self.admit(request.target, request.headers, len(request.body))
            reply = self.route(exchange, path_of(request.target))
        except Exception as error:
            reply = failure(error)
        if reply:
            exchange.respond(reply)
