"""Bodies that arrive or leave compressed, with gzip or deflate."""

import zlib
from contextlib import suppress

from convserve.errors import ConvserveError, InputError, shorten
from convserve.reading.forms import inflate
from convserve.server.http.replies import Reply

CODINGS = {"gzip": "gzip", "x-gzip": "gzip", "deflate": "deflate"}
WINDOW_BITS = {b"gzip": 31, b"deflate": 15}  # They choose zlib's header.
WORTH_COMPRESSING = 1024


class ContentEncodingError(InputError):
    status = 415
    type = "UnsupportedMediaTypeException"


class TransferEncodingError(ConvserveError):
    status = 501
    type = "NotImplementedException"


def coding_of(headers: dict[bytes, bytes]) -> str:
    """Return gzip, deflate or "". Any other coding is refused, and so is a second layer."""
    found = ""
    for header, refusal in (b"content-encoding", ContentEncodingError), (b"transfer-encoding", TransferEncodingError):
        for coding in headers.get(header, b"").decode("latin-1").lower().replace(",", " ").split():
            if coding in CODINGS and not found:
                found = CODINGS[coding]
            elif coding not in ("identity", "chunked"):
                advice = "Send it as it is, or with gzip or deflate once."
                raise refusal(f"The body is encoded with {shorten(coding)}. {advice}")
    return found


def decompressed(body: bytes, coding: str, most_bytes: int) -> bytes:
    if coding == "gzip":
        return inflate(body, most_bytes)
    stream = zlib.decompressobj()
    with suppress(zlib.error):
        content = stream.decompress(body, most_bytes)
        if len(content) == most_bytes or (stream.eof and not stream.unused_data):
            return content
    raise InputError("The body is said to be deflate, but is damaged, cut short or not in zlib's format.")


def compressed_if_asked(reply: Reply, headers: dict[bytes, bytes]) -> Reply:
    """Most libraries offer a list of codings unasked, and would only be slowed. One that names just one means it."""
    coding = headers.get(b"accept-encoding", b"")
    if coding in WINDOW_BITS and len(reply.body) >= WORTH_COMPRESSING:
        reply.body = zlib.compress(reply.body, 1, WINDOW_BITS[coding])
        reply.headers += b"content-encoding: %s\r\n" % coding
    return reply
