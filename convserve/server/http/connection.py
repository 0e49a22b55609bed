"""HTTP/1.1 for one client: httptools parses, and the app answers."""

import asyncio
import io
from collections import deque
from http import HTTPStatus
from time import perf_counter
from typing import cast

import httptools

from convserve.errors import ConvserveError, InputError, LimitError, UnavailableError
from convserve.server.http.app import SMALL_BODY, App, Request
from convserve.server.http.clients import Clients
from convserve.server.http.compression import coding_of
from convserve.server.http.heads import Head
from convserve.server.http.replies import Reply

MAX_HEAD_BYTES = 64 * 1024
HEAD_TOO_LARGE = f"The URL and headers take more than {MAX_HEAD_BYTES:,} bytes."
LINGER_SECONDS = 5
DRAINING_IDLE_SECONDS = 0.5  # A busy keep-alive client is told to close by its next reply instead.
SLOWEST_TRANSFER = 50_000  # bytes a second
STALLED_UPLOAD_SECONDS = 10
PROBE_AFTER_SECONDS = 1
EVERY_REPLY_BEGINS = b"HTTP/1.1 "
IDLE_TIMEOUTS = 2.5  # longer than a load balancer's usual 60 s, so that it is the one to close
LONGEST_REFUSED_URL = 1024
STATUS_LINES = {status: b"HTTP/1.1 %d \r\n" % status for status in range(200, 600)}  # A handler may choose any.
STATUS_LINES |= {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus}
REPLY = b"%s%scontent-type: %s\r\nx-request-id: %s\r\n%s%s%scontent-length: %d\r\n\r\n%s"
UNTYPED_REPLY = REPLY.replace(b"content-type: %s\r\n", b"%s")

# A client's further bytes are parsed, or dropped because it was refused, or will never come.
OPEN, REFUSED, ENDED = "open", "refused", "ended"


class Incoming:
    """The request that is arriving."""

    target = b""
    head: Head | None = None
    received = 0  # bytes, counted after each read that leaves it unfinished
    bytes_without_body = 0  # since the last byte of its body
    last_heard = 0.0

    def __init__(self) -> None:
        self.body = io.BytesIO()
        self.headers: dict[bytes, bytes] = {}


class Connection(asyncio.Protocol):
    """It answers one request at a time, so pipelined replies keep their order and a client holds one queue slot."""

    def __init__(self, app: App, clients: Clients) -> None:
        self._app, self._clients = app, clients
        self._parser = httptools.HttpRequestParser(self)
        self._input = OPEN
        self._incoming: Incoming | None = None
        self._backlog: deque[tuple[Head, bytes | ConvserveError]] = deque()
        self._answering: Head | None = None
        self._can_write = True
        self.since = perf_counter()  # when it began to wait for the client
        self._last_read = self._reply_bytes = self._last_unsent = self._written_early = 0

    # What asyncio calls

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._clients.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._clients.open.discard(self)
        self._backlog.clear()
        self._drop_incoming()
        self._input = ENDED
        del self._parser  # It refers back to this connection.

    def data_received(self, data: bytes) -> None:
        is_idle = not (self._incoming or self._answering or self._backlog) and self._can_write
        raw_head, _, body = data.partition(b"\r\n\r\n") if is_idle and self._input == OPEN else (b"", b"", b"")
        if known := self._clients.heads.recall(raw_head, body):
            self._answering, headers = known
            self._app.handle(Request(self._answering.call, headers, body, self, perf_counter()))
            return
        self._last_read = len(data)
        while data and self._input == OPEN:
            data = self._parse(data)
        if self._backlog:
            head, parsed_body = self._backlog[0]
            if parsed_body == body:  # The parser found one request, with just this body.
                self._clients.heads.remember(raw_head, head)
            self._advance()
        if self._incoming:
            self._incoming.last_heard = perf_counter()
            self._incoming.received += self._last_read
            self._clients.count_upload(self._last_read)

    def eof_received(self) -> bool:
        """A client may stop sending and still wait for its reply."""
        self._input, self.since = ENDED, perf_counter()
        return bool(self._answering or self._backlog) and self._transport.can_write_eof()

    def pause_writing(self) -> None:
        self._can_write = False

    def resume_writing(self) -> None:
        self._can_write = True
        self._advance()

    # What httptools calls

    def on_message_begin(self) -> None:
        self._incoming, self.since = Incoming(), perf_counter()

    def on_url(self, url: bytes) -> None:
        assert self._incoming
        self._incoming.target += url

    def on_header(self, name: bytes, value: bytes) -> None:
        assert self._incoming
        if not self._incoming.head:  # Trailers are no headers.
            headers, name = self._incoming.headers, name.lower()
            headers[name] = headers[name] + b", " + value if name in headers else value

    def on_headers_complete(self) -> None:
        assert self._incoming
        app, parser, target, headers = self._app, self._parser, self._incoming.target, self._incoming.headers
        may_be_too_large = self._incoming.received + self._last_read > MAX_HEAD_BYTES
        if may_be_too_large and len(target) + sum(map(len, headers.values())) > MAX_HEAD_BYTES:
            raise LimitError(HEAD_TOO_LARGE)
        method, is_modern = parser.get_method(), parser.get_http_version() == "1.1"
        if is_modern and b"," in headers.get(b"host", b","):
            raise InputError("An HTTP/1.1 request needs exactly one Host header.")
        call = app.resolve(method, target, method == b"OPTIONS" and b"access-control-request-method" in headers)
        head = Head(call, headers, app.access.cors_headers(headers), int(headers.get(b"content-length", 0)))
        app.admit(call, headers, head.body_bytes)
        if parser.should_keep_alive():
            head.keep_alive = b"" if is_modern else b"connection: keep-alive\r\n"
        if b"content-encoding" in headers or b"transfer-encoding" in headers:
            head.is_compressed = bool(coding_of(headers))
        self._incoming.head = head
        if b"expect" in headers and is_modern and not (self._answering or self._backlog):
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, piece: bytes) -> None:
        incoming = self._incoming
        assert incoming and incoming.head
        incoming.body.write(piece)
        incoming.bytes_without_body, size = 0, incoming.body.tell()
        if size > incoming.head.body_bytes:  # A chunked body declares no length.
            self._app.admit(incoming.head.call, incoming.headers, size)

    def on_message_complete(self) -> None:
        assert self._incoming and self._incoming.head
        if not self._parser.should_upgrade():
            self._backlog.append((self._incoming.head, self._incoming.body.getvalue()))
            self._drop_incoming()

    # What `Clients` calls

    def held_bytes(self) -> int:
        """Count what is in memory on this client's account, apart from the request that is being answered."""
        waiting = sum(len(body) for _, body in self._backlog if isinstance(body, bytes))
        return waiting + self._unsent() + (self._incoming.received if self._incoming else 0)

    def is_waiting_for_client(self) -> bool:
        return not self._answering and not self._transport.is_closing()

    def evict(self) -> None:
        if self._incoming and not (self._answering or self._backlog or self._transport.get_write_buffer_size()):
            self._refuse(UnavailableError("The server is receiving too many large bodies. Retry in a moment."))
            self._advance()
        else:
            self._transport.abort()

    def expire(self, now: float) -> None:
        if self._answering:
            if self._input == ENDED and now - self.since > PROBE_AFTER_SECONDS:
                self._probe()
            return
        if (unsent := self._unsent()) != self._last_unsent:  # The client is reading.
            self._last_unsent, self.since = unsent, now
        if now > self._deadline():
            self._transport.abort()

    def _deadline(self) -> float:
        timeout, incoming = self._app.settings.timeout, self._incoming
        sending_seconds = self._reply_bytes / SLOWEST_TRANSFER if self._last_unsent else 0
        if self._input == REFUSED:
            return self.since + LINGER_SECONDS + sending_seconds
        if incoming:
            deadline = self.since + timeout + incoming.body.tell() / SLOWEST_TRANSFER + sending_seconds
            is_large = incoming.body.tell() > SMALL_BODY
            return min(deadline, incoming.last_heard + min(timeout, STALLED_UPLOAD_SECONDS)) if is_large else deadline
        idle_seconds = DRAINING_IDLE_SECONDS if self._clients.is_draining else IDLE_TIMEOUTS * timeout
        return self.since + idle_seconds + sending_seconds

    def _unsent(self) -> int:
        """TLS hides how much of a reply has left, so there the whole of the last one counts."""
        is_plain = self._transport.can_write_eof()
        return self._transport.get_write_buffer_size() if is_plain else self._reply_bytes

    def _probe(self) -> None:
        """Only a write tells a client that has closed from one that has stopped sending, so begin the reply early."""
        if self._written_early < len(EVERY_REPLY_BEGINS) and not self._transport.is_closing():
            self._transport.write(EVERY_REPLY_BEGINS[self._written_early :][:1])
            self._written_early += 1

    # What a request calls

    def is_gone(self) -> bool:
        return self._transport.is_closing()

    def send(self, reply: Reply, request_id: bytes) -> None:
        head, self._answering, transport = self._answering, None, self._transport
        if transport.is_closing() or not head:
            return
        expects_more = self._backlog or (self._input == OPEN and not self._clients.is_draining)
        keep_alive = head.keep_alive if expects_more else None
        message = (REPLY if reply.content_type else UNTYPED_REPLY) % (
            STATUS_LINES[reply.status],
            self._clients.date_line,
            reply.content_type,
            request_id,
            reply.headers,
            head.reply_headers,
            b"connection: close\r\n" if keep_alive is None else keep_alive,
            len(reply.body),
            b"" if head.call.method == "HEAD" else reply.body,
        )
        if self._written_early:
            message, self._written_early = message[self._written_early :], 0
        transport.write(message)
        self.since, self._reply_bytes = perf_counter(), len(message)
        if keep_alive is None:
            self._backlog.clear()
            if self._input != REFUSED:
                transport.close()
            elif transport.can_write_eof():
                # Closing on an unread upload would reset the connection before the client reads why.
                transport.write_eof()
                transport.resume_reading()
        elif self._backlog:
            asyncio.get_running_loop().call_soon(self._advance)

    # Parsing and answering

    def _parse(self, data: bytes) -> bytes:
        """Returns what must be parsed again."""
        unfinished = self._incoming
        if unfinished:  # The parser buffers an unfinished header or trailer, however long.
            unfinished.bytes_without_body += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            return self._without_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            cause = error.__context__
            self._refuse(
                cause if isinstance(cause, ConvserveError) else InputError(f"This is not valid HTTP: {error}.")
            )
        if self._incoming and self._incoming.bytes_without_body > MAX_HEAD_BYTES:
            self._refuse(LimitError(HEAD_TOO_LARGE))
        return b""

    def _without_upgrade(self, rest: bytes) -> bytes:
        """Java's client and curl --http2 offer HTTP/2. The parser then skips the body, so it must parse it again."""
        assert self._incoming
        method, target, headers = self._parser.get_method(), self._incoming.target, self._incoming.headers
        if headers.pop(b"upgrade", None) is None:
            self._refuse(InputError("This server is not a proxy."))
            return b""
        headers.pop(b"expect", None)
        lines = [b"%s %s HTTP/1.1" % (method, target), *(b"%s: %s" % header for header in headers.items())]
        self._parser = httptools.HttpRequestParser(self)
        self._drop_incoming()
        return b"\r\n".join([*lines, b"", rest])

    def _refuse(self, error: ConvserveError) -> None:
        target = self._incoming.target[:LONGEST_REFUSED_URL] if self._incoming else b""
        call = self._app.resolve(self._parser.get_method() if target else b"", target)
        headers = self._incoming.headers if self._incoming else {}
        self._backlog.append((Head(call, headers, self._app.access.cors_headers(headers)), error))
        self._input = REFUSED
        self._drop_incoming()

    def _drop_incoming(self) -> None:
        if self._incoming:
            self._clients.receiving_bytes -= self._incoming.received
            self._incoming = None

    def _advance(self) -> None:
        """Start on the next request. While more of them wait, nothing is read."""
        if self._backlog and self._can_write and not self._answering:
            head, body = self._backlog.popleft()
            self._answering = head
            if isinstance(body, bytes):
                handle = self._app.handle_compressed if head.is_compressed else self._app.handle
                handle(Request(head.call, head.headers, body, self, perf_counter()))
            else:
                Request(head.call, head.headers, b"", self, perf_counter()).respond(body)
        if self._backlog:
            self._transport.pause_reading()
        elif self._input != ENDED:
            if self._incoming:  # The silence while nothing was read is not the client's.
                self._incoming.last_heard = perf_counter()
            self._transport.resume_reading()
