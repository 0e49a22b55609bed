"""HTTP/1.1 for one client: httptools parses, `Api.handle` answers."""

import asyncio
from collections import deque
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import NamedTuple, cast

import httptools

from convserve.errors import ConvserveError, InputError, LimitError, UnavailableError
from convserve.limits import MIB
from convserve.server.api import Api
from convserve.server.messages import Reply, Request

MAX_HEAD_BYTES = 64 * 1024
LINGER_SECONDS = 5
SLOWEST_UPLOAD = 50_000  # bytes a second
IDLE_TIMEOUTS = 2.5  # longer than a load balancer's usual 60 s, so that it is the one to close
RECEIVING_BYTES = 256 * MIB
SMALL_BODY = 64 * 1024
REMEMBERED_HEADS, REMEMBERED_HEAD_BYTES = 2048, 1024
STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus}


class Head(NamedTuple):
    method: bytes
    target: bytes
    headers: dict[bytes, bytes]
    body_bytes: int


@dataclass
class Clients:
    heads: dict[bytes, Head] = field(default_factory=dict)
    """What the parser made of recent heads. Clients repeat theirs, and the same bytes parse the same way."""
    open: set["Connection"] = field(default_factory=set)
    receiving_bytes: int = 0  # of bodies that are still arriving
    is_draining: bool = False


class Connection(asyncio.Protocol):
    """Answers one request at a time, so pipelined replies keep their order and a client holds one queue slot."""

    def __init__(self, api: Api, clients: Clients) -> None:
        self._api, self._clients = api, clients
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpRequestParser(self)
        self._backlog: deque[tuple[Request, bool]] = deque()  # with whether to keep the connection
        self._answering = self._dispatching = self._write_paused = self._read_paused = False
        self._closing = self._gone = self._discarding = self._receiving = False
        self._head_only = False
        self._keep_alive = True
        self._since = self._loop.time()
        self._body_bytes = self._read_bytes = 0
        self._start_request()

    def _start_request(self) -> None:
        self._clients.receiving_bytes -= self._body_bytes
        self._target = b""
        self._headers: dict[bytes, bytes] = {}
        self._body: list[bytes] = []
        self._body_bytes = self._head_bytes = 0
        self._in_head = True

    # What asyncio calls

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._clients.open.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._gone = True
        self._clients.open.discard(self)
        self._backlog.clear()
        self._start_request()
        del self._parser  # it refers back to this connection

    def data_received(self, data: bytes) -> None:
        is_idle = not (self._receiving or self._answering or self._backlog or self._discarding or self._write_paused)
        head, _, body = data.partition(b"\r\n\r\n") if is_idle else (b"", b"", b"")
        known = self._clients.heads.get(head)
        if known and known.body_bytes == len(body) > 0:
            self._answering, self._keep_alive, self._head_only = True, True, False
            self._api.handle(Request(known.method, known.target, known.headers, body, self._is_gone), self._send)
            return
        while data and not (self._discarding or self._gone):
            data = self._parse(data)
        if self._backlog:
            self._remember(head, body)
            self._advance()

    def eof_received(self) -> bool:
        """A client may stop sending and still wait for its reply."""
        self._closing = True
        return (self._answering or bool(self._backlog)) and self._transport.can_write_eof()

    def pause_writing(self) -> None:
        self._write_paused = True

    def resume_writing(self) -> None:
        self._write_paused = False
        self._advance()

    # What httptools calls

    def on_message_begin(self) -> None:
        self._receiving, self._since = True, self._loop.time()

    def on_url(self, url: bytes) -> None:
        self._target += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        headers = self._headers
        self._in_head = False
        if self._head_bytes + self._read_bytes > MAX_HEAD_BYTES:
            self._count_head(len(self._target) + sum(map(len, headers.values())) - self._head_bytes)
        self._api.admit(self._target, headers, int(headers.get(b"content-length", 0)))
        if b"expect" in headers and not self._answering and not self._backlog:
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, body: bytes) -> None:
        self._body.append(body)
        self._body_bytes += len(body)
        self._clients.receiving_bytes += len(body)
        if len(self._body) > 1:
            self._api.admit(self._target, self._headers, self._body_bytes)  # chunked bodies declare no length
            if self._body_bytes > SMALL_BODY and self._clients.receiving_bytes - self._body_bytes > RECEIVING_BYTES:
                raise UnavailableError("The server is receiving too many large bodies. Retry in a moment.")
            if len(self._body) > 4096 and len(body) < 1024 and len(self._body[-2]) < 4096:
                self._body[-2:] = [b"".join(self._body[-2:])]  # a list of tiny pieces would outweigh them

    def on_message_complete(self) -> None:
        parser = self._parser
        if parser.should_upgrade():
            return
        request = Request(parser.get_method(), self._target, self._headers, b"".join(self._body), self._is_gone)
        self._backlog.append((request, parser.should_keep_alive() and parser.get_http_version() == "1.1"))
        self._receiving = False
        self._start_request()

    # What the listener calls

    def expire(self, now: float) -> None:
        timeout = self._api.settings.timeout
        allowed = timeout + self._body_bytes / SLOWEST_UPLOAD if self._receiving else IDLE_TIMEOUTS * timeout
        if not self._answering and now - self._since > (LINGER_SECONDS if self._discarding else allowed):
            self._transport.abort()

    def close_if_idle(self, since: float) -> None:
        if self._since < since and not (self._answering or self._backlog or self._receiving):
            self._transport.close()

    # Parsing and answering

    def _parse(self, data: bytes) -> bytes:
        """Returns what must be parsed again."""
        self._read_bytes = len(data)
        was_in_head, again = self._in_head and self._receiving, b""
        try:
            self._parser.feed_data(data)
            if was_in_head and self._in_head and self._receiving:  # the parser buffers an unfinished header
                self._count_head(len(data))
        except httptools.HttpParserUpgrade as upgrade:
            again = self._without_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            cause = error.__context__
            self._refuse(
                cause if isinstance(cause, ConvserveError) else InputError(f"This is not valid HTTP: {error}.")
            )
        except ConvserveError as error:
            self._refuse(error)
        return again

    def _remember(self, head: bytes, body: bytes) -> None:
        """Only if the parser found one ordinary request, with just this body."""
        (request, keep_alive), heads = self._backlog[0], self._clients.heads
        is_ordinary = keep_alive and request.method in (b"POST", b"PUT") and b"expect" not in request.headers
        if is_ordinary and len(head) < REMEMBERED_HEAD_BYTES and 0 < len(body) <= SMALL_BODY and request.body == body:
            if len(heads) >= REMEMBERED_HEADS:
                heads.clear()
            heads[head] = Head(request.method, request.target, request.headers, len(body))

    def _is_gone(self) -> bool:
        """A client that has closed looks like one that has only stopped sending. Neither gets costly work."""
        return self._gone or self._closing

    def _count_head(self, size: int) -> None:
        self._head_bytes += size
        if self._head_bytes > MAX_HEAD_BYTES:
            raise LimitError(f"The URL and headers take more than {MAX_HEAD_BYTES:,} bytes.")

    def _without_upgrade(self, rest: bytes) -> bytes:
        """Java's client and curl --http2 offer HTTP/2. The parser then skips the body, so parse it again."""
        method, target, headers = self._parser.get_method(), self._target, self._headers
        if headers.pop(b"upgrade", None) is None:
            self._refuse(InputError("This server is not a proxy."))
            return b""
        headers.pop(b"expect", None)
        lines = [b"%s %s HTTP/1.1" % (method, target), *(b"%s: %s" % header for header in headers.items())]
        self._parser = httptools.HttpRequestParser(self)
        self._start_request()
        return b"\r\n".join([*lines, b"", rest])

    def _refuse(self, error: ConvserveError) -> None:
        self._discarding, self._receiving = True, False
        method = self._parser.get_method() if self._target else b""
        self._backlog.append((Request(method, self._target, {}, b"", self._is_gone, error), False))
        self._start_request()

    def _advance(self) -> None:
        if self._dispatching:  # an immediate reply comes back here; the loop below goes on by itself
            return
        self._dispatching = True
        while self._backlog and not (self._answering or self._write_paused):
            entry, self._keep_alive = self._backlog.popleft()
            self._answering = True
            self._head_only = entry.method == b"HEAD"
            self._api.handle(entry, self._send)
        self._dispatching = False
        if bool(self._backlog) != self._read_paused and not self._transport.is_closing():
            self._read_paused = not self._read_paused
            (self._transport.pause_reading if self._read_paused else self._transport.resume_reading)()

    def _send(self, reply: Reply, request_id: bytes) -> None:
        self._answering = False
        if self._transport.is_closing():
            return
        self._since = self._loop.time()
        is_last = not self._keep_alive or ((self._closing or self._clients.is_draining) and not self._backlog)
        self._transport.write(
            b"%scontent-type: %s\r\nx-request-id: %s\r\n%s%scontent-length: %d\r\n\r\n%s"
            % (
                STATUS_LINES[reply.status],
                reply.content_type,
                request_id,
                reply.headers,
                b"connection: close\r\n" if is_last else b"",
                len(reply.body),
                b"" if self._head_only else reply.body,
            )
        )
        if is_last:
            self._backlog.clear()
            if self._discarding and not self._closing:
                # Closing on an unread upload would reset the connection before the client reads why.
                if self._transport.can_write_eof():
                    self._transport.write_eof()
            else:
                self._transport.close()
        if self._backlog or self._read_paused:
            self._advance()
