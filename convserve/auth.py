"""API keys, for both servers. They come from the environment, since any user can read a command line."""

import hmac
import ipaddress
import os
import socket

from convserve.errors import ConvserveError, MethodNotAllowedError, UnauthorizedError

API_KEY = "CONVSERVE_API_KEY"
MANAGEMENT_KEY = "CONVSERVE_MANAGEMENT_KEY"


def key_from(variable: str) -> bytes:
    return os.fsencode(os.environ.get(variable, "").strip())


def check_bearer(authorization: bytes, *keys: bytes, what: str = "API key") -> None:
    scheme, _, given = authorization.partition(b" ")
    if scheme.lower() != b"bearer" or not any(key and hmac.compare_digest(given.strip(), key) for key in keys):
        raise UnauthorizedError(f"Send the server's {what}, as the header 'Authorization: Bearer KEY'.")


def check_may_change(authorization: bytes) -> None:
    if not (key := key_from(MANAGEMENT_KEY)):
        raise MethodNotAllowedError("GET", f"Calls that change anything are off. Set {MANAGEMENT_KEY} to turn them on.")
    check_bearer(authorization, key, what="management key")


def is_loopback(host: str) -> bool:
    try:
        addresses = [found[4][0] for found in socket.getaddrinfo(host, None)]
    except (OSError, UnicodeError):
        raise ConvserveError(f"{host!r} is not an address of this machine. Choose another --host.") from None
    return all(ipaddress.ip_address(address).is_loopback for address in addresses)


def check_exposure(host: str, no_auth: bool) -> None:
    if not (is_loopback(host) or key_from(API_KEY) or no_auth):
        raise ConvserveError(f"{host} is open to other machines. Set {API_KEY}, or pass --no-auth.")
