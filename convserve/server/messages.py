"""Requests and replies, whatever carries them."""

from collections.abc import Callable
from typing import NamedTuple

import orjson

from convserve.errors import ConvserveError

EXTRA_HEADERS = {
    401: b"www-authenticate: Bearer\r\n",
    405: b"allow: POST, PUT\r\n",
    503: b"retry-after: 1\r\n",
}


class Request(NamedTuple):
    method: bytes
    target: bytes
    headers: dict[bytes, bytes]  # names in lower case
    body: bytes
    is_abandoned: Callable[[], bool]


class Reply(NamedTuple):
    status: int
    body: bytes
    headers: bytes = b""  # whole lines, ready for the wire

    @classmethod
    def of_error(cls, error: ConvserveError) -> "Reply":
        return cls(error.status, error.json(), EXTRA_HEADERS.get(error.status, b""))

    @classmethod
    def of_json(cls, value: object, status: int = 200, headers: bytes = b"") -> "Reply":
        return cls(status, orjson.dumps(value, option=orjson.OPT_APPEND_NEWLINE), headers)


Respond = Callable[[Reply], None]
"""Called once per request, on the event loop. A callback spares the hot path a task and a future."""
