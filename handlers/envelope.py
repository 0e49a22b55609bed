"""Getting a request's payload back from what TorchServe's front end has made of it."""

import json
from typing import Any

from convserve.errors import InputError
from convserve.limits import Limits
from convserve.reading.forms import FIELDS, Part, inflate, payloads

PART_OVERHEAD = 300  # bytes of headers that one part of a form may take, its file name included


def http_headers(headers: dict[str, Any]) -> dict[str, str]:
    """Beside the HTTP headers, in the client's spelling, TorchServe lists each field's content type."""
    return {name.lower(): value for name, value in headers.items() if isinstance(value, str)}


def payload_of(fields: dict[str, Any], headers: dict[str, Any], limits: Limits) -> bytes | list[bytes]:
    http = http_headers(headers)
    content_type = http.get("content-type", "").lower()
    if content_type.startswith("multipart/"):
        parts = [Part(name, bool(_type_of(name, headers)), _as_bytes(value)) for name, value in fields.items()]
        if all(isinstance(value, bytes | bytearray | str) for value in fields.values()):
            _check_nothing_was_dropped(parts, content_type, http.get("content-length", ""))
        files = payloads(parts)
        return files[0] if len(files) == 1 else files
    if "body" in fields and "gzip" in http.get("content-encoding", "").lower():
        return inflate(_as_bytes(fields["body"]), limits.max_body_bytes + 1)  # The reader refuses that last byte.
    for name in FIELDS:
        if name in fields:
            return _as_bytes(fields[name])
    if content_type.startswith("application/x-www-form-urlencoded"):
        raise InputError(
            "TorchServe parsed the body as a form and destroyed it, because its Content-Type is "
            "application/x-www-form-urlencoded, the default of curl -d and --data-binary. Send it with "
            "curl -T FILE, or add -H 'Content-Type: application/octet-stream'."
        )
    return b""


def _type_of(name: str, headers: dict[str, Any]) -> str:
    described = headers.get(name)
    return str(described.get("content-type") or "") if isinstance(described, dict) else ""


def _as_bytes(value: Any) -> bytes:
    """A worker decodes text and JSON unless decode_input_request is off. The one path starts from bytes."""
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    return (value if isinstance(value, str) else json.dumps(value)).encode(errors="replace")


def _check_nothing_was_dropped(parts: list[Part], content_type: str, sent: str) -> None:
    boundary = len(content_type.partition("boundary=")[2])
    most = boundary + sum(len(part.content) + boundary + PART_OVERHEAD for part in parts)
    if sent.isdecimal() and int(sent) > most:
        raise InputError(
            "TorchServe keeps only the last of several files that share a field name. Give each its own: "
            "curl -F a=@first.png -F b=@second.png."
        )
