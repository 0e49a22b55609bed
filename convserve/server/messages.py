"""Requests and replies, whatever carries them."""

from collections.abc import Callable
from dataclasses import dataclass

import orjson

from convserve.errors import ConvserveError, MethodNotAllowedError

EXTRA_HEADERS = {401: b"www-authenticate: Bearer\r\n", 503: b"retry-after: 1\r\n"}
JSON = b"application/json"


@dataclass(slots=True)
class Request:
    method: bytes
    target: bytes
    headers: dict[bytes, bytes]  # names in lower case
    body: bytes
    is_abandoned: Callable[[], bool]
    refusal: ConvserveError | None = None  # why the transport stopped reading it


@dataclass(slots=True)
class Reply:
    status: int
    body: bytes
    headers: bytes = b""  # whole lines, ready for the wire
    content_type: bytes = JSON
    error: tuple[str, str] | None = None  # its type and its message

    @classmethod
    def of_error(cls, error: ConvserveError) -> "Reply":
        headers = EXTRA_HEADERS.get(error.status, b"")
        if isinstance(error, MethodNotAllowedError):
            headers = f"allow: {error.allowed}\r\n".encode()
        return cls(error.status, error.json(), headers, JSON, (error.type, str(error)))

    @classmethod
    def of_json(cls, value: object, status: int = 200, headers: bytes = b"") -> "Reply":
        return cls(status, orjson.dumps(value, option=orjson.OPT_APPEND_NEWLINE | orjson.OPT_SERIALIZE_NUMPY), headers)


Send = Callable[[Reply, bytes], None]
"""Takes a reply and its request id, once per request. A callback spares the hot path a task and a future."""
