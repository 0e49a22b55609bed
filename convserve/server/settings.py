"""The servers' settings. A flag beats its environment variable, which beats the default."""

import re
import socket
import ssl
import tempfile
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from convserve.auth import check_exposure
from convserve.errors import ConvserveError, missing_extra
from convserve.flags import DEFAULT_STORE, DeviceFlag, FormatFlag, StoreFlag, section
from convserve.limits import Limits
from convserve.server.platforms import SAGEMAKER_PORT, VERTEX_PORT, vertex_routes

POSITIVE = validators.Number(gt=0)
SIZE, PROBABILITY = validators.Number(gt=0, lt=1e9), validators.Number(gte=0, lte=1)
PORT_VARIABLES = ["CONVSERVE_PORT", VERTEX_PORT, SAGEMAKER_PORT]
PORT = validators.Number(gte=1, lte=65535)
EXISTING = validators.Path(exists=True)
ORIGIN = re.compile(r"\*|[a-z][a-z\d+.-]*://[a-z\d_.:\[\]-]+")

ACCESS = section("Access", 1)
LOAD = section("Load and logs", 2)
KEEPING = section("Keeping inputs for the next model", 3)
ARCHIVES = section("TorchServe archives", 4)
PLATFORMS = section("gRPC and platforms", 5)


def _check_origins(_: object, origins: tuple[str, ...]) -> None:
    if not all(map(ORIGIN.fullmatch, origins)):
        raise ValueError("An origin is a scheme and a host in lower case, with no path: https://app.example:8443")


@dataclass(frozen=True)
class CommonSettings:
    """What the built-in server and TorchServe share."""

    host: Annotated[str, Parameter(env_var="CONVSERVE_HOST")] = "127.0.0.1"
    """Any address but loopback needs CONVSERVE_API_KEY or --no-auth."""
    port: Annotated[int, Parameter(env_var=PORT_VARIABLES, validator=validators.Number(gte=1, lte=65533))] = 8080
    """Predictions listen here, management on the next port and metrics on the one after."""
    workers: Annotated[int | None, Parameter(env_var="CONVSERVE_WORKERS", validator=POSITIVE)] = None
    """Processes. Default: follows the CPU quota."""
    no_auth: Annotated[bool, Parameter(env_var="CONVSERVE_NO_AUTH", negative=()), ACCESS] = False
    """Allow a public address with no API key."""
    tls_cert: Annotated[Path | None, Parameter(env_var="CONVSERVE_TLS_CERT"), ACCESS] = None
    """A PEM certificate chain, to serve HTTPS."""
    tls_key: Annotated[Path | None, Parameter(env_var="CONVSERVE_TLS_KEY"), ACCESS] = None
    """The certificate's PEM private key."""
    store: StoreFlag = DEFAULT_STORE
    device: DeviceFlag = "auto"
    format: FormatFlag = "auto"
    limits: Annotated[Limits, Parameter(parse=False)] = field(default_factory=Limits.from_environment)

    @property
    def url(self) -> str:
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"http{'s' * bool(self.tls_cert)}://{f'[{host}]' if ':' in host else host}:{self.port}"

    def check(self) -> None:
        """Refuse an unsafe address, a bad certificate or a port that is taken."""
        check_exposure(self.host, self.no_auth)
        self.tls()
        for offset in range(3):
            self.listen(offset).close()

    def tls(self) -> ssl.SSLContext | None:
        if not (self.tls_cert or self.tls_key):
            return None
        if not (self.tls_cert and self.tls_key):
            raise ConvserveError("HTTPS needs both --tls-cert and --tls-key.")
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            context.load_cert_chain(self.tls_cert, self.tls_key, password="")
        except OSError as error:
            raise ConvserveError(f"Cannot use {self.tls_cert} with {self.tls_key}: {error}") from None
        return context

    def listen(self, offset: int = 0, *, shared: bool = False) -> socket.socket:
        advice = f"The server needs ports {self.port} to {self.port + 2}. Choose another --port."
        return self._bind(self.port + offset, advice, shared)

    def _bind(self, port: int, advice: str, shared: bool = False) -> socket.socket:
        family, _, _, _, address = socket.getaddrinfo(self.host, port, type=socket.SOCK_STREAM)[0]
        try:
            is_every_address = address[0] == "::"  # IPv4's too
            return socket.create_server(
                address[:2], family=family, backlog=2048, reuse_port=shared, dualstack_ipv6=is_every_address
            )
        except (OSError, ValueError) as error:
            reason = str(error.args[-1]).partition(" (")[0]
            raise ConvserveError(f"Cannot listen on {self.host}:{port} ({reason}). {advice}") from None


@dataclass(frozen=True)
class Settings(CommonSettings):
    max_queue: Annotated[int, Parameter(env_var="CONVSERVE_MAX_QUEUE", validator=POSITIVE), LOAD] = 1024
    """Requests that may wait for one model in one worker. Further ones get 503."""
    timeout: Annotated[float, Parameter(env_var="CONVSERVE_TIMEOUT", validator=POSITIVE), LOAD] = 30
    """Seconds that a client may take to send a request, plus one for every 50 kB, and that one may wait in a queue."""
    access_log: Annotated[bool, Parameter(env_var="CONVSERVE_ACCESS_LOG"), LOAD] = True
    """Log every request. Otherwise only failures are logged."""
    cors: Annotated[tuple[str, ...], Parameter(env_var="CONVSERVE_CORS", validator=_check_origins), ACCESS] = ()
    """An origin whose pages may call the inference port, such as https://app.example, or * for any. May be repeated."""
    keep_unsure: Annotated[Path | None, Parameter(env_var="CONVSERVE_KEEP_UNSURE"), KEEPING] = None
    """Save unsure and unfamiliar inputs in this folder, to be labelled and trained on."""
    keep_megabytes: Annotated[float, Parameter(env_var="CONVSERVE_KEEP_MEGABYTES", validator=SIZE), KEEPING] = 500
    """No more is kept while the unreviewed files take this much."""
    unsure_below: Annotated[float, Parameter(env_var="CONVSERVE_UNSURE_BELOW", validator=PROBABILITY), KEEPING] = 0.8
    """An answer is unsure if its highest probability is below this."""
    mar: Annotated[Path | None, Parameter(env_var="CONVSERVE_MAR", validator=EXISTING), ARCHIVES] = None
    """A TorchServe archive, or a folder of them, to serve with its own handler. This runs the code in it."""
    ts_config: Annotated[Path | None, Parameter(env_var="CONVSERVE_TS_CONFIG", validator=EXISTING), ARCHIVES] = None
    """TorchServe's config.properties, for the archives in --mar."""
    grpc_port: Annotated[int | None, Parameter(env_var="CONVSERVE_GRPC_PORT", validator=PORT), PLATFORMS] = None
    """Also serve gRPC on this port: the Open Inference Protocol, and TorchServe's Predictions."""
    model: Annotated[str | None, Parameter(env_var="CONVSERVE_MODEL"), PLATFORMS] = None
    """NAME or NAME:VERSION that answers /invocations and Vertex AI's route. Default: the only model."""

    def check(self) -> None:
        super().check()
        vertex_routes()
        if self.ts_config and not self.mar:
            raise ConvserveError("--ts-config needs --mar, the folder of archives, since nothing runs without it.")
        if self.mar and not (find_spec("ts") and find_spec("yaml")):
            raise missing_extra("--mar", "torchserve")
        if self.grpc_port:
            if not find_spec("grpc"):
                raise missing_extra("--grpc-port", "grpc")
            if self.port <= self.grpc_port <= self.port + 2:
                raise ConvserveError(f"HTTP takes ports {self.port} to {self.port + 2}. Choose another --grpc-port.")
            self._bind(self.grpc_port, "Choose another --grpc-port.").close()
        if self.keep_unsure:
            try:
                self.keep_unsure.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=self.keep_unsure).close()
            except OSError as error:
                raise ConvserveError(f"--keep-unsure cannot write to {self.keep_unsure}: {error.strerror}.") from None
