"""How a request wraps its files: in multipart and URL-encoded forms, in base64 and in gzip."""

import binascii
import gzip
import io
import re
import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from convserve.errors import InputError
from convserve.items import Item
from convserve.limits import Limits
from convserve.reading.options import ReadOptions

FIELDS = ("data", "body", "file", "image")
BASE64 = re.compile(rb"\s*(?:data:[^,]{0,200};base64,)?([A-Za-z0-9+/_ \r\n-]{8,}+)[=\s]*+")
PART_NAME = re.compile(rb'(?i)[; ]name="?([^";\r\n]*)')
PART_TYPE = re.compile(rb"(?im)^content-type:[ \t]*([^;\s]*)")
LONGEST_HEADERS = 4096
# A space is a '+' that URL decoding has been at.
TO_STANDARD = bytes.maketrans(b"-_ ", b"+/+")


class Part(NamedTuple):
    name: str
    is_file: bool
    content: bytes
    content_type: str = ""


def read_multipart(body: bytes, item: Item, options: ReadOptions) -> list[Item]:
    return _items(multipart_parts(body, options.limits), item)


def multipart_parts(body: bytes, limits: Limits) -> list[Part]:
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
        name = PART_NAME.search(headers, 0, LONGEST_HEADERS)
        kind = PART_TYPE.search(headers, 0, LONGEST_HEADERS)
        name_text, kind_text = (found[1].decode(errors="replace") if found else "" for found in (name, kind))
        parts.append(Part(name_text, b"filename" in headers.lower(), content, kind_text))
    return parts


def read_urlencoded(body: bytes, item: Item, _: ReadOptions) -> list[Item]:
    return _items(urlencoded_parts(body), item)


def urlencoded_parts(body: bytes) -> list[Part]:
    fields = (field.partition(b"=") for field in body.split(b"&", 1000))
    return [Part(_unquote(name).decode(errors="replace"), False, _unquote(value)) for name, _, value in fields]


def read_base64(text: bytes, item: Item, _: ReadOptions) -> list[Item]:
    if (content := from_base64(text)) is None:
        raise InputError("The text begins as a file in base64, but holds other characters further on.")
    return [replace(item, value=content)]


def _items(parts: list[Part], form: Item) -> list[Item]:
    files = payloads(parts)
    places = [form.place] if len(files) == 1 else [(*form.place, index) for index in range(len(files))]
    return [
        Item(form.id, file, None, form.label, form.group, None, form.kept, place)
        for file, place in zip(files, places, strict=True)
    ]


def payloads(parts: Sequence[Part]) -> list[bytes]:
    """Return the files of a form, or else the field that holds the payload."""
    chosen = [part for part in parts if part.is_file] or [part for part in parts if part.name in FIELDS]
    if not chosen and len(parts) != 1:
        raise InputError("The form holds no file and no 'data' field. Send one as curl -F data=@FILE.")
    return [part.content for part in chosen or parts]


def from_base64(text: bytes) -> bytes | None:
    """It may be plain, URL-safe or in a data URL, with or without padding. Other text gives None."""
    if not (match := BASE64.fullmatch(text)):
        return None
    letters = match[1].translate(TO_STANDARD, b"\r\n")
    has_a_spare_letter = len(letters) % 4 == 1
    return binascii.a2b_base64((letters[:-1] if has_a_spare_letter else letters) + b"==")


def inflate(body: bytes, most_bytes: int) -> bytes:
    try:
        return gzip.GzipFile(fileobj=io.BytesIO(body)).read(most_bytes)
    except (OSError, EOFError, zlib.error):
        raise InputError("The body is said to be gzip, but is damaged, cut short or not compressed.") from None


def _unquote(value: bytes) -> bytes:
    # In slices that start at an escape, since the library splits all of its input into a list at once.
    slices = re.finditer(rb"(?s).{1,65536}[^%]*+", value.replace(b"+", b" "))
    return b"".join(unquote_to_bytes(piece[0]) for piece in slices)
