"""The gRPC port. grpcio moves the bytes, and an `App` admits and answers each call as it would an HTTP request."""

import asyncio
import re
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from time import perf_counter
from typing import Any
from urllib.parse import quote

import grpc
import orjson
from google.protobuf.message import DecodeError

from convserve.errors import ConvserveError, InputError, LimitError
from convserve.server.grpc import inference
from convserve.server.grpc.gathering import Gatherer
from convserve.server.grpc.inference import GrpcRequest
from convserve.server.grpc.messages import MESSAGES
from convserve.server.grpc.methods import SERVICES, Method
from convserve.server.http.access import Access
from convserve.server.http.app import NO_ROUTE, App, Call
from convserve.server.http.connection import IDLE_TIMEOUTS
from convserve.server.http.listener import DRAIN_SECONDS
from convserve.server.http.replies import Reply
from convserve.server.http.routes import Route
from convserve.server.protocols import Service
from convserve.server.protocols.kserve import V2
from convserve.server.settings import Settings

CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    408: grpc.StatusCode.DEADLINE_EXCEEDED,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    501: grpc.StatusCode.UNIMPLEMENTED,
    503: grpc.StatusCode.UNAVAILABLE,
}
LONGEST_DETAILS = 600  # characters. Escaped, they stay within the 8 kB of metadata that a client accepts.
LONGEST_NAME = 200
LARGEST_OPTION = 2**31 - 1
MODEL_VERSION = re.compile(rb"x-model-version: ([!-~]+)")
ROUTES = [
    Route("POST", f"{V2}/infer", inference.infer, takes="Inputs"),
    Route("POST", "/predictions/{name}[/{version}]", inference.GrpcPrediction.submit, takes="Data"),
]


class SlowMessageError(ConvserveError):
    status = 408
    type = "RequestTimeoutException"


class Exchange(asyncio.Future[tuple[Reply, bytes]]):
    """One call's client. A call that is cancelled, or whose deadline passes, cancels this."""

    def send(self, reply: Reply, request_id: bytes) -> None:
        if not self.cancelled():
            self.set_result((reply, request_id))

    def is_gone(self) -> bool:
        return self.cancelled()


class GrpcListener:
    def __init__(self, routes: list[Route], service: Service, settings: Settings) -> None:
        self._app = App([*ROUTES, *routes], service, settings, Access.to_inference(settings), "")
        self._call = lru_cache(maxsize=256)(self._resolve)
        self._gatherer = Gatherer(self._app.handle)

    async def start(self) -> None:
        settings = self._app.settings
        self._server = grpc.aio.server(
            options=[
                ("grpc.max_receive_message_length", min(settings.limits.max_body_bytes, LARGEST_OPTION)),
                ("grpc.max_connection_idle_ms", int(min(1000 * IDLE_TIMEOUTS * settings.timeout, LARGEST_OPTION))),
                ("grpc.so_reuseport", 1),  # Each worker listens, and the kernel spreads the connections.
                ("grpc.enable_channelz", 0),
            ]
        )
        for service, methods in SERVICES.items():
            # A handler of a stream starts before its message is read, so the key is checked first.
            handlers = {
                name: grpc.stream_unary_rpc_method_handler(
                    partial(self._answer, method, Call("gRPC", f"/{service}/{name}", {}, NO_ROUTE))
                )
                for name, method in methods.items()
            }
            self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, handlers)])
        address = f"[{settings.host}]" if ":" in settings.host else settings.host
        if settings.tls_cert and settings.tls_key:
            credentials = grpc.ssl_server_credentials([(settings.tls_key.read_bytes(), settings.tls_cert.read_bytes())])
            self._server.add_secure_port(f"{address}:{settings.grpc_port}", credentials)
        else:
            self._server.add_insecure_port(f"{address}:{settings.grpc_port}")
        await self._server.start()

    async def drain(self) -> None:
        await self._server.stop(DRAIN_SECONDS)

    async def _answer(self, method: Method, unrouted: Call, _: object, context: Any) -> bytes:
        headers = {name.encode(): text.encode() for name, text in context.invocation_metadata() if type(text) is str}
        exchange = Exchange()
        request = GrpcRequest(unrouted, headers, b"", exchange, perf_counter())
        try:
            self._app.access.check(headers, needs_key=not method.is_open)
            self._read(method, request, b"" if method.is_open else await self._receive(context))
        except ConvserveError as error:
            request.respond(error)
        else:
            self._gatherer.add(request)
        reply, request_id = await exchange
        context.set_trailing_metadata((("x-request-id", request_id.decode()), *_version_metadata(reply.headers)))
        if reply.status < 400 or reply.status in method.answers_when:
            return method.write(reply)
        context.set_code(CODES.get(reply.status, grpc.StatusCode.INTERNAL))
        context.set_details(_details(reply))
        return b""

    async def _receive(self, context: Any) -> object:
        """grpcio does not tell how much has arrived, so a large message gets no more time than a small one."""
        try:
            async with asyncio.timeout(self._app.settings.timeout):
                return await context.read()
        except TimeoutError:
            raise SlowMessageError("The message did not arrive within the server's --timeout.") from None

    def _read(self, method: Method, request: GrpcRequest, body: object) -> None:
        if not isinstance(body, bytes):  # grpcio has refused it, and told the client so.
            raise LimitError("The message is missing, or larger than CONVSERVE_MAX_BODY_BYTES.")
        try:
            message = request.message = MESSAGES[method.takes].FromString(body)
        except DecodeError:
            raise InputError("The message is not valid protobuf of this method's type.") from None
        name, version = getattr(message, "name", ""), getattr(message, "version", "")
        request.call = self._call(method, name[:LONGEST_NAME], version[:LONGEST_NAME])
        request.body, request.arrived = body, perf_counter()
        self._app.check_size(request.call, len(body))
        method.read(request)

    def _resolve(self, method: Method, name: str, version: str) -> Call:
        verb, path = method.route.split()
        for field, value in ("{name}", name), ("{version}", version):
            if not value:
                path = re.sub(rf"\[[^\]]*{field}\]", "", path)
        if "{name}" in path and not name:
            raise InputError("The message names no model.")
        target = re.sub(r"[\[\]]", "", path).format(name=quote(name, safe=""), version=quote(version, safe=""))
        return replace(self._app.resolve(verb.encode(), target.encode()), method="gRPC")


@lru_cache(maxsize=256)
def _version_metadata(headers: bytes) -> tuple[tuple[str, str], ...]:
    return tuple(("x-model-version", version.decode()) for version in MODEL_VERSION.findall(headers))


def _details(reply: Reply) -> str:
    """An archive's handler may answer with any body. Every other error has its message in JSON."""
    text = reply.body.decode(errors="replace")
    with suppress(ValueError, TypeError, KeyError):
        error = orjson.loads(reply.body)
        text = str(error["error"] if "error" in error else error["message"])
    return text[:LONGEST_DETAILS]
