"""The server's settings. A flag beats its environment variable, which beats the default."""

import os
from dataclasses import dataclass, field
from typing import Annotated

from cyclopts import Parameter, validators

from convserve.cli.flags import DEFAULT_STORE, DeviceFlag, FormatFlag, StoreFlag
from convserve.limits import Limits

POSITIVE = validators.Number(gt=0)
Port = Annotated[int, Parameter(env_var="CONVSERVE_PORT", validator=validators.Number(gte=1, lte=65533))]


@dataclass(frozen=True)
class Settings:
    host: Annotated[str, Parameter(env_var="CONVSERVE_HOST")] = "127.0.0.1"
    """Any address but loopback needs CONVSERVE_API_KEY or --no-auth."""
    port: Port = 8080
    """The port for predictions."""
    workers: Annotated[int | None, Parameter(env_var="CONVSERVE_WORKERS", validator=POSITIVE)] = None
    """Processes. Default: one per core of the CPU quota, up to 16; one on a GPU."""
    no_auth: Annotated[bool, Parameter(env_var="CONVSERVE_NO_AUTH", negative=())] = False
    """Allow a public address with no API key."""
    max_queue: Annotated[int, Parameter(env_var="CONVSERVE_MAX_QUEUE", validator=POSITIVE)] = 1024
    """Requests that may wait in one worker. Further ones get 503."""
    timeout: Annotated[float, Parameter(env_var="CONVSERVE_TIMEOUT", validator=POSITIVE)] = 75
    """Seconds that a client may stay idle, or take to send a request."""
    store: StoreFlag = DEFAULT_STORE
    device: DeviceFlag = "auto"
    format: FormatFlag = "auto"
    # Not a flag, since any user of the machine can read a command line.
    api_key: Annotated[str, Parameter(parse=False)] = field(
        default_factory=lambda: os.environ.get("CONVSERVE_API_KEY", ""), repr=False
    )
    limits: Annotated[Limits, Parameter(parse=False)] = field(default_factory=Limits.from_environment)

    @property
    def url(self) -> str:
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"http://[{host}]:{self.port}" if ":" in host else f"http://{host}:{self.port}"
