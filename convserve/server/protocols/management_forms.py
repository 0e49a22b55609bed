"""The parameters and replies of TorchServe's management API, for the store's models and for archives."""

import mmap
import pathlib
import re
from datetime import datetime
from typing import NamedTuple

from convserve.errors import InputError
from convserve.limits import Limits
from convserve.reading.json_text import parse_json
from convserve.server.http.app import Request
from convserve.server.http.replies import Reply, json_reply

MOST_WORKERS = 64
ACCEPTED = json_reply({"status": "Processing worker updates..."}, 202)


class Scaling(NamedTuple):
    name: str
    version: str | None
    least: int
    most: int
    is_synchronous: bool

    @classmethod
    def of(cls, request: Request) -> "Scaling":
        given = parameters(request)
        least = integer(given, "min_worker", 1)
        most = integer(given, "max_worker", least)
        if most < least:
            raise InputError("max_worker cannot be less than min_worker.")
        if not 0 <= least <= MOST_WORKERS:
            raise InputError(f"min_worker must be from 0 to {MOST_WORKERS}.")
        version = request.call.version or given.get("model_version")
        return cls(request.call.name, version, least, most, given.get("synchronous", "").lower() == "true")

    def done(self) -> Reply:
        version = f", version: {self.version}" if self.version else ""
        return success(f"Workers scaled to {self.least} for model: {self.name}{version}")


def parameters(request: Request) -> dict[str, str]:
    return {name: values[-1] for name, values in request.call.options.items()}


def registration(request: Request, limits: Limits) -> dict[str, str]:
    """Return a register call's parameters, which a JSON body may hold instead."""
    given = parameters(request)
    if request.body.lstrip().startswith(b"{"):
        body = parse_json(request.body, limits)
        if not isinstance(body, dict):
            raise InputError("The body must be one JSON object.")
        given = {name: str(value) for name, value in body.items() if value is not None} or given
    if "url" not in given:
        raise InputError("Parameter url is required: NAME or NAME:VERSION of a model in the store, or a file in --mar.")
    return given


def integer(given: dict[str, str], name: str, default: int) -> int:
    """As in TorchServe, what does not parse takes the default."""
    return int(given[name]) if re.fullmatch(r"-?[0-9]{1,9}", given.get(name, "")) else default


def success(message: str) -> Reply:
    return json_reply({"status": message})


def default_updated(name: str, version: str) -> Reply:
    return success(f'Default version successfully updated for model "{name}" to "{version}"')


def describe_worker(slot: int, pid: int | None, started: datetime, is_ready: bool, on_gpu: bool) -> dict[str, object]:
    return {
        "id": str(9000 + slot),
        "startTime": started.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
        "status": "READY" if is_ready else "UNLOADING",
        "memoryUsage": _resident_bytes(pid),
        "pid": pid,
        "gpu": on_gpu,
        "gpuUsage": "N/A",
    }


def _resident_bytes(pid: int | None) -> int:
    try:
        return int(pathlib.Path(f"/proc/{pid}/statm").read_text().split()[1]) * mmap.PAGESIZE
    except OSError:
        return 0
