"""Who may use a port: its keys, the names that it answers to, and the web pages that may call it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from convserve.auth import API_KEY, MANAGEMENT_KEY, check_bearer, is_loopback, key_from
from convserve.errors import ConvserveError, shorten
from convserve.server.settings import Settings

# No stranger can point one of these at this machine: an address, a name without a dot, or one under localhost.
LOCAL_NAME = re.compile(rb"[\d.]+|\[[\da-f:.]+\]|[\w-]*|[\w.-]+\.localhost")
CORS = (
    b"access-control-allow-origin: %s\r\nvary: origin\r\n"
    b"access-control-expose-headers: x-model-version, x-request-id, retry-after, inference-header-content-length\r\n"
)
PREFLIGHT = (
    b"access-control-allow-methods: GET, POST, PUT\r\naccess-control-max-age: 600\r\n"
    b"access-control-allow-headers: authorization, *\r\n"
)


class ForeignHostError(ConvserveError):
    status = 403
    type = "ForbiddenException"


@dataclass(frozen=True)
class Access:
    keys: Sequence[bytes] = ()  # Any of them opens the port.
    own_name: str | None = None  # If it is set, the port answers only to it and to local names.
    origins: Sequence[str] = ()

    @classmethod
    def to_inference(cls, settings: Settings) -> "Access":
        if key := key_from(API_KEY):
            return cls([key], None, settings.cors)
        return cls((), None if settings.no_auth else settings.host, settings.cors)

    @classmethod
    def to_management(cls, settings: Settings) -> "Access":
        inference = cls.to_inference(settings)
        return cls(inference.keys and [*inference.keys, key_from(MANAGEMENT_KEY)], inference.own_name)

    @classmethod
    def to_metrics(cls, settings: Settings) -> "Access":
        """It never has a key, so on loopback its name is checked even if the other ports have one."""
        return cls((), settings.host if is_loopback(settings.host) and not settings.no_auth else None)

    def check(self, headers: dict[bytes, bytes], needs_key: bool) -> None:
        # A web page can reach a loopback port by having its own name resolve to it. Its name then gives it away.
        if self.own_name and not _is_local(host := headers.get(b"host", b""), self.own_name):
            raise ForeignHostError(
                f"This port has no key, so it does not answer to the name {shorten(host.decode('latin-1'))}. "
                f"Call it as localhost, or pass --no-auth."
            )
        if self.keys and needs_key:
            check_bearer(headers.get(b"authorization", b""), *self.keys)

    def cors_headers(self, headers: dict[bytes, bytes]) -> bytes:
        if not self.origins:
            return b""
        if "*" in self.origins:
            return CORS % b"*"
        origin = headers.get(b"origin", b"")
        return CORS % origin if origin.decode("latin-1") in self.origins else b"vary: origin\r\n"


@lru_cache(maxsize=16)
def _is_local(host: bytes, own_name: str) -> bool:
    name = re.sub(rb":\d*$", b"", host.lower()).removesuffix(b".")
    return bool(LOCAL_NAME.fullmatch(name)) or name == own_name.lower().encode()
