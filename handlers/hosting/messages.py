"""What TorchServe's front end makes of a request on its way to a handler, and of the answer on its way back."""

import json
import re

from convserve.auth import API_KEY, key_from
from convserve.limits import Limits
from convserve.reading.forms import multipart_parts, urlencoded_parts
from convserve.server.archives import ArchiveCall, ArchiveReply

from .inside.service import Request

# These describe the transfer, which the server does by itself.
TRANSFER_HEADERS = (b"content-encoding", b"content-length", b"expect", b"transfer-encoding")
SERVER_HEADERS = {"connection", "content-length", "date", "keep-alive", "transfer-encoding", "upgrade", "x-request-id"}
HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
HEADER_VALUE = re.compile(r"[^\x00-\x08\x0a-\x1f\x7f\ud800-\udfff]*")
WITHOUT_BODY = (204, 205, 304)
HAS_KEY = bool(key_from(API_KEY))


def request_for(call: ArchiveCall, limits: Limits) -> Request:
    headers = {name: value for name, value in call.headers.items() if name not in TRANSFER_HEADERS}
    if HAS_KEY:
        headers.pop(b"authorization", None)  # The server's key is none of the handler's business.
    headers |= {b"explain": b"True" if call.explains else b"False", b"url_path": b""}
    if isinstance(call.body, bytes):
        headers[b"content-length"] = b"%d" % len(call.body)
        fields = _fields(call.body, headers.get(b"content-type", b"").decode("latin-1"), limits)
    else:
        fields = [(name, "", content) for name, content in call.body.items()]
    # TorchServe's service decodes every header as UTF-8.
    readable = [
        (name, value if value.isascii() else value.decode("latin-1").encode()) for name, value in headers.items()
    ]
    return call.request_id, readable, fields


def _fields(body: bytes, content_type: str, limits: Limits) -> list[tuple[str, str, bytes]]:
    kind = content_type.partition(";")[0].strip()
    if kind.lower() == "multipart/form-data":
        parts = multipart_parts(body, limits)
    elif kind.lower() == "application/x-www-form-urlencoded":
        parts = urlencoded_parts(body) if b"=" in body else []
    else:
        return [("body", kind, body)]
    return [
        (part.name, (part.content_type or "application/octet-stream") if part.is_file else "", part.content)
        for part in parts
        if part.name
    ]


def answer(status: int, headers: dict[str, str], body: bytes, version: str, waited: float) -> ArchiveReply:
    if not 200 <= status <= 599:
        return failure(500, f"The handler set the status {status}, which cannot end a request.", version, waited)
    for name, value in headers.items():
        if not (HEADER_NAME.fullmatch(name) and HEADER_VALUE.fullmatch(value)):
            return failure(500, f"The handler set a header that HTTP cannot carry: {name[:60]!r}.", version, waited)
    kept = {name: value for name, value in headers.items() if name not in SERVER_HEADERS}
    return ArchiveReply(status, b"" if status in WITHOUT_BODY else body, kept, version, waited)


def failure(status: int, message: str, version: str, waited: float) -> ArchiveReply:
    """TorchServe gives every error of a handler this type, on every route, and turns 413 into 507."""
    status = 507 if status == 413 else status if 200 <= status <= 599 and status not in WITHOUT_BODY else 500
    error = {"code": status, "type": "InternalServerException", "message": message}
    body = json.dumps(error, indent=2, ensure_ascii=False).encode(errors="replace") + b"\n"
    return ArchiveReply(status, body, {"content-type": "application/json"}, version, waited, message)
