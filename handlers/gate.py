"""A key for TorchServe's management API. Its own keys are random and expire, so it listens on a private socket."""

import http.client
import socket
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from convserve.auth import API_KEY, MANAGEMENT_KEY, check_bearer, check_may_change, key_from
from convserve.errors import ConvserveError, UnavailableError

LOOPBACK = "127.0.0.1"
Address = int | Path
"""This is a port on loopback, or a Unix socket."""


def call(address: Address, method: str, path: str) -> tuple[int, bytes]:
    with closing(http.client.HTTPConnection(LOOPBACK, address if isinstance(address, int) else 0, 150)) as client:
        if isinstance(address, Path):
            client.sock = socket.socket(socket.AF_UNIX)
            client.sock.settimeout(client.timeout)
            client.sock.connect(str(address))
        client.request(method, path)
        reply = client.getresponse()
        return reply.status, reply.read()


@contextmanager
def gate(port: int, management: Path) -> Iterator[None]:
    """Pass on the calls that the built-in server's keys would allow."""

    class Gate(BaseHTTPRequestHandler):
        timeout = 10

        def answer(self) -> None:
            try:
                _check(self.command, self.headers.get("authorization", "").encode("latin-1"))
                status, body = _forward(management, self.command, self.path)
            except ConvserveError as error:
                status, body = error.status, error.json()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_OPTIONS = do_PUT = do_POST = do_DELETE = answer

        def log_message(self, *_: object) -> None:
            """TorchServe keeps the log."""

    with ThreadingHTTPServer((LOOPBACK, port), Gate) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


def _check(method: str, authorization: bytes) -> None:
    if api_key := key_from(API_KEY):
        check_bearer(authorization, api_key, key_from(MANAGEMENT_KEY))
    if method not in ("GET", "OPTIONS"):
        check_may_change(authorization)


def _forward(management: Path, method: str, path: str) -> tuple[int, bytes]:
    try:
        return call(management, method, path)
    except (OSError, ValueError, http.client.HTTPException):
        raise UnavailableError("TorchServe did not answer.") from None
