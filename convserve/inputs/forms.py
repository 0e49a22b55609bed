"""Multipart and URL-encoded forms, and files sent as base64."""

import binascii
import re
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from convserve.errors import InputError
from convserve.limits import Limits

FIELDS = ("data", "body", "file", "image")
BASE64 = re.compile(rb"\s*(?:data:[^,]{0,200};base64,)?([A-Za-z0-9+/_ \r\n-]{8,}+)[=\s]*+")
# A space is a '+' that URL decoding has been at.
TO_STANDARD = bytes.maketrans(b"-_ ", b"+/+")


class Part(NamedTuple):
    name: str
    is_file: bool
    content: bytes


def multipart(body: bytes, limits: Limits) -> list[Part]:
    """The boundary is the body's first line, so a wrong or missing Content-Type does no harm."""
    first_line = body.lstrip(b"\r\n")[:80].partition(b"\n")[0]
    newline = b"\r\n" if first_line.endswith(b"\r") else b"\n"
    boundary = newline + first_line.rstrip()
    limits.check("max_samples", body.count(boundary) - 100, "files")  # leaves room for plain fields
    *sections, tail = body.split(boundary)
    if not tail.startswith(b"--") or not sections:
        raise InputError("The multipart body is cut short: its closing boundary is missing.")
    parts = []
    for section in filter(None, sections):
        headers, blank_line, content = section.partition(newline * 2)
        if not blank_line:
            raise InputError("A part of the multipart body has no empty line after its headers.")
        name = re.search(rb'(?i)[; ]name="?([^";\r\n]*)', headers[:4096])
        parts.append(Part(name[1].decode("latin-1") if name else "", b"filename" in headers.lower(), content))
    return parts


def urlencoded(body: bytes) -> list[Part]:
    fields = (field.partition(b"=") for field in body.split(b"&", 1000))
    return [Part(name.decode("latin-1"), False, _unquote(value)) for name, _, value in fields]


def payloads(parts: Sequence[Part]) -> list[bytes]:
    """The files of a form, or else the field that holds the payload."""
    chosen = [part for part in parts if part.is_file] or [part for part in parts if part.name in FIELDS]
    if not chosen and len(parts) != 1:
        raise InputError("The form holds no file and no 'data' field. Send one as curl -F data=@FILE.")
    return [part.content for part in chosen or parts]


def from_base64(text: bytes) -> bytes | None:
    """Plain, URL-safe or in a data URL, with or without padding. None if the text is something else."""
    if not (match := BASE64.fullmatch(text)):
        return None
    try:
        return binascii.a2b_base64(match[1].rstrip(b"\r\n").translate(TO_STANDARD) + b"==")
    except binascii.Error:
        return None


def _unquote(value: bytes) -> bytes:
    # In slices that start at an escape, since the library splits all of its input into a list at once.
    slices = re.finditer(rb"(?s).{1,65536}[^%]*+", value.replace(b"+", b" "))
    return b"".join(unquote_to_bytes(piece[0]) for piece in slices)
