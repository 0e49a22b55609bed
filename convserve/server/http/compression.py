"""Bodies that arrive compressed with gzip."""

import gzip
import io
import zlib

from convserve.errors import ConvserveError, InputError, shorten


class ContentEncodingError(InputError):
    status = 415
    type = "UnsupportedMediaTypeException"


class TransferEncodingError(ConvserveError):
    status = 501
    type = "NotImplementedException"


def is_compressed(headers: dict[bytes, bytes]) -> bool:
    """Refuses anything but one layer of gzip."""
    layers = 0
    for header, refusal in (b"content-encoding", ContentEncodingError), (b"transfer-encoding", TransferEncodingError):
        for coding in headers.get(header, b"").decode("latin-1").lower().replace(",", " ").split():
            layers += coding in ("gzip", "x-gzip")
            if coding not in ("gzip", "x-gzip", "identity", "chunked") or layers > 1:
                raise refusal(f"The body is encoded with {shorten(coding)}. Send it as it is, or with gzip once.")
    return bool(layers)


def inflate(body: bytes, most_bytes: int) -> bytes:
    try:
        return gzip.GzipFile(fileobj=io.BytesIO(body)).read(most_bytes)
    except (OSError, EOFError, zlib.error):
        raise InputError("The body is said to be gzip, but is damaged, cut short or not compressed.") from None
