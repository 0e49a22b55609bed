"""Bodies that arrive compressed with gzip."""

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
