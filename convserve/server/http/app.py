"""The one door into every port: it finds a request's route, checks its key and size, and calls the handler."""

import asyncio
import itertools
import re
import uuid
from collections.abc import Coroutine
from dataclasses import dataclass, replace
from functools import lru_cache
from time import perf_counter
from typing import Any, Protocol
from urllib.parse import parse_qs, unquote

from convserve.errors import ConvserveError, InputError, LimitError, MethodNotAllowedError, RouteNotFoundError, shorten
from convserve.server.http.access import PREFLIGHT, Access
from convserve.server.http.compression import coding_of, decompressed
from convserve.server.http.replies import Reply, error_reply
from convserve.server.http.routes import Route
from convserve.server.settings import Settings
from convserve.server.telemetry import metrics

SMALL_BODY = 64 * 1024
REQUEST_ID = f"{str(uuid.uuid4())[:24]}%012x".encode()  # shaped like TorchServe's UUIDs, at the price of a counter
CALLERS_ID = re.compile(rb"[ !#-\[\]-~]{1,200}")  # It needs no escape in JSON.
NO_ROUTE = Route("", "", lambda state, request: None)
PREFLIGHT_ROUTE = Route("OPTIONS", "", lambda state, request: Reply(200, b"", PREFLIGHT), is_open=True)
_request_numbers = itertools.count()


@dataclass(slots=True, eq=False)
class Call:
    """What a method and a URL ask for. Requests that repeat both share one."""

    method: str
    path: str
    options: dict[str, list[str]]
    route: Route
    refusal: ConvserveError | None = None
    most_body_bytes: int = SMALL_BODY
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
    fields: dict[str, bytes] | None = None  # A transport that has named fields gives them here, in place of a form.
    id: bytes = b""

    def identify(self) -> bytes:
        """Return the caller's id if it is fit for a header and a log, or else a new one."""
        if not self.id:
            given = self.headers.get(b"x-request-id", b"").strip()
            self.id = given if CALLERS_ID.fullmatch(given) else REQUEST_ID % next(_request_numbers)
        return self.id

    def respond(self, result: Reply | Exception, model: metrics.ModelKey | None = None, started: float = 0) -> None:
        """This is called once for each request. A callback spares predictions a task and a future."""
        reply = result if isinstance(result, Reply) else error_reply(result, self.call.path)
        request_id = self.identify()
        self.client.send(reply, request_id)
        kind = self.call, reply.status, reply.error_type, model
        metrics.requests.append((kind, request_id, self.arrived, started or self.arrived, perf_counter(), self.headers))


class App:
    """The routes of one port. `hint` follows the message of a 404."""

    def __init__(self, routes: list[Route], state: object, settings: Settings, access: Access, hint: str) -> None:
        self._routes, self._state, self.settings, self.access, self._hint = routes, state, settings, access, hint
        self._tasks: set[asyncio.Task[None]] = set()
        self.resolve = lru_cache(maxsize=256)(self._resolve)

    def _resolve(self, method: bytes, target: bytes, is_preflight: bool = False) -> Call:
        url, _, query = target.partition(b"?")
        parts = url.split(b"/")
        if parts[0].endswith(b":"):  # a whole URL, as sent to a proxy
            parts = parts[3:]
        path = "/" + "/".join(unquote(part).replace("/", "%2F") for part in parts if part)
        call = Call(method.decode(), path, parse_qs(query.decode(errors="replace"), keep_blank_values=True), NO_ROUTE)
        if is_preflight and self.access.origins:
            return replace(call, route=PREFLIGHT_ROUTE)
        matches = [(route, found) for route in self._routes if (found := route.pattern.fullmatch(path))]
        for route, found in matches:
            if call.method in route.allowed:
                most = self.settings.limits.max_body_bytes if route.takes else SMALL_BODY
                refusal = _unknown_option(call, route)
                return Call(call.method, path, call.options, route, refusal, most, **found.groupdict())
        if matches:
            allowed = ", ".join(method for route, _ in matches for method in route.methods.split())
            return replace(call, refusal=MethodNotAllowedError(allowed))
        return replace(call, refusal=RouteNotFoundError(f"There is nothing at {shorten(path)}. {self._hint}"))

    def admit(self, call: Call, headers: dict[bytes, bytes], body_bytes: int) -> None:
        """These checks need no body, so a transport can refuse an upload before reading it."""
        self.access.check(headers, not call.route.is_open)
        self.check_size(call, body_bytes)

    def check_size(self, call: Call, body_bytes: int) -> None:
        if body_bytes > call.most_body_bytes:
            if call.route.takes:
                self.settings.limits.check("max_body_bytes", body_bytes, "bytes")
            raise call.refusal or LimitError(f"This route takes up to {SMALL_BODY:,} bytes.")

    def handle(self, request: Request) -> None:
        """Answer a request that was admitted."""
        try:
            result = request.call.refusal or request.call.route.handler(self._state, request)
        except Exception as error:
            result = error
        if result is None:
            return
        if isinstance(result, (Reply, Exception)):
            request.respond(result)
        else:
            self._in_background(request, result)

    def handle_compressed(self, request: Request) -> None:
        async def inflate_and_handle() -> None:
            coding, most_bytes = coding_of(request.headers), request.call.most_body_bytes + 1
            request.body = await asyncio.to_thread(decompressed, request.body, coding, most_bytes)
            self.check_size(request.call, len(request.body))
            self.handle(request)

        self._in_background(request, inflate_and_handle())

    def _in_background(self, request: Request, answering: Coroutine[Any, Any, Reply | None]) -> None:
        async def respond() -> None:
            try:
                if reply := await answering:
                    request.respond(reply)
            except Exception as error:
                request.respond(error)

        task = asyncio.create_task(respond())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


def _unknown_option(call: Call, route: Route) -> InputError | None:
    unknown = [name for name in call.options if name not in route.options.split()]
    if route.is_open or not unknown:
        return None
    known = route.options.replace(" ", ", ") or "none"
    return InputError(f"There is no option {shorten(unknown[0])}. This route takes {known}.")
