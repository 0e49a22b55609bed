"""What a route answers with, and what an error becomes."""

from dataclasses import dataclass

import orjson

from convserve.errors import ConvserveError, MethodNotAllowedError, UnavailableError, json_line
from convserve.server.telemetry import logs

EXTRA_HEADERS = {401: b"www-authenticate: Bearer\r\n", 503: b"retry-after: 1\r\n"}
JSON_OPTIONS = orjson.OPT_APPEND_NEWLINE | orjson.OPT_SERIALIZE_NUMPY
KSERVE_ROOTS = ("v1", "v2")


@dataclass(slots=True)
class Reply:
    status: int
    body: bytes
    headers: bytes = b""  # whole lines, ready for the wire
    content_type: bytes = b"application/json"
    error_type: str | None = None


def json_reply(value: object, status: int = 200, headers: bytes = b"") -> Reply:
    return Reply(status, orjson.dumps(value, option=JSON_OPTIONS), headers)


def error_reply(error: Exception, path: str) -> Reply:
    """An error has the shape of the API that the path belongs to."""
    if isinstance(error, MemoryError):
        error = UnavailableError("The server is out of memory. Retry, or send less at a time.")
    elif not isinstance(error, ConvserveError):
        logs.log_crash(error)
        error = ConvserveError("The server failed on this request. Its log has the cause.")
    headers = EXTRA_HEADERS.get(error.status, b"")
    if isinstance(error, MethodNotAllowedError):
        headers = f"allow: {error.allowed}\r\n".encode()
    body = json_line({"error": str(error)}) if path.split("/")[1] in KSERVE_ROOTS else error.json()
    error.__traceback__ = error.__context__ = (
        None  # Their frames would hold the request's body until the next collection.
    )
    return Reply(error.status, body, headers, error_type=error.type)
