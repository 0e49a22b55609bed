"""The one door into every port: it finds a request's route, checks its key and size, and calls the handler."""

import asyncio
import itertools
import uuid
from collections.abc import Coroutine
from dataclasses import dataclass
from functools import lru_cache
from time import perf_counter
from typing import Any, Protocol
from urllib.parse import parse_qs, unquote

from convserve.auth import check_bearer
from convserve.errors import ConvserveError, LimitError, MethodNotAllowedError, RouteNotFoundError, shorten
from convserve.server.http.replies import Reply, error_reply
from convserve.server.http.routes import Route
from convserve.server.settings import Settings
from convserve.server.telemetry import metrics

SMALL_BODY = 64 * 1024
REQUEST_ID = f"{str(uuid.uuid4())[:24]}%012x".encode()  # shaped like TorchServe's UUIDs, at the price of a counter
_request_numbers = itertools.count()


@dataclass(slots=True, eq=False)
class Call:
    """What a method and a URL ask for. Requests that repeat both share one."""

    method: str
    path: str
    options: dict[str, list[str]]
    route: Route | None = None
    name: str = ""
    version: str | None = None


class Client(Protocol):
    def send(self, reply: Reply, request_id: bytes) -> None: ...

    def is_gone(self) -> bool: ...


@dataclass(slots=True)
class Request:
    call: Call
    headers: dict[bytes, bytes]  # names in lower case
    body: bytes
    client: Client
    arrived: float

    def respond(self, result: Reply | Exception, model: metrics.ModelKey | None = None, started: float = 0) -> None:
        """This is called once for each request. A callback spares predictions a task and a future."""
        reply = result if isinstance(result, Reply) else error_reply(result, self.call.path)
        request_id = REQUEST_ID % next(_request_numbers)
        self.client.send(reply, request_id)
        shared = self.call, reply.status, reply.error_type, model, started or self.arrived
        metrics.requests.append((shared, request_id, self.arrived, perf_counter()))


class App:
    """The routes of one port. Any of `keys` opens it, and none is needed if the first is empty."""

    def __init__(self, routes: list[Route], state: object, settings: Settings, keys: list[bytes], hint: str) -> None:
        self._routes, self._state, self.settings, self._keys, self._hint = routes, state, settings, keys, hint
        self._tasks: set[asyncio.Task[None]] = set()
        self.resolve = lru_cache(maxsize=256)(self._resolve)

    def _resolve(self, method: bytes, target: bytes) -> Call:
        url, _, query = target.partition(b"?")
        parts = url.split(b"/")
        if parts[0].endswith(b":"):  # a whole URL, as sent to a proxy
            parts = parts[3:]
        path = "/" + "/".join(unquote(part).replace("/", "%2F") for part in parts if part)
        call = Call(method.decode(), path, parse_qs(query.decode(errors="replace")))
        for route in self._routes:
            if call.method in route.allowed and (found := route.pattern.fullmatch(path)):
                return Call(call.method, path, call.options, route, **found.groupdict())
        return call

    def admit(self, call: Call, headers: dict[bytes, bytes], body_bytes: int) -> None:
        """These checks need no body, so a transport can refuse an upload before reading it."""
        if self._keys[0] and not (call.route and call.route.is_open):
            check_bearer(headers.get(b"authorization", b""), *self._keys)
        if call.route and call.route.takes:
            self.settings.limits.check("max_body_bytes", body_bytes, "bytes")
        elif body_bytes > SMALL_BODY:
            raise LimitError(f"This route takes up to {SMALL_BODY:,} bytes.") if call.route else self._no_route(call)

    def handle(self, request: Request) -> None:
        """Answer a request that was admitted."""
        try:
            if not request.call.route:
                raise self._no_route(request.call)
            result = request.call.route.handler(self._state, request)
        except Exception as error:
            result = error
        if isinstance(result, (Reply, Exception)):
            request.respond(result)
        elif result:
            task = asyncio.create_task(self._respond_later(request, result))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _respond_later(self, request: Request, answering: Coroutine[Any, Any, Reply | None]) -> None:
        try:
            if reply := await answering:
                request.respond(reply)
        except Exception as error:
            request.respond(error)

    def _no_route(self, call: Call) -> ConvserveError:
        if methods := " ".join(route.methods for route in self._routes if route.pattern.fullmatch(call.path)):
            return MethodNotAllowedError(methods.replace(" ", ", "))
        return RouteNotFoundError(f"There is nothing at {shorten(call.path)}. {self._hint}")
