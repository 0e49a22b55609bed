"""A connection to Ray: the caller's own, a running cluster's, or a private instance for one job."""

import importlib.util
import logging
import os
import secrets
import site
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from convserve.errors import ConvserveError, missing_extra

PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray to loopback
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(),
    "RAY_USAGE_STATS_ENABLED": "0",
}


@contextmanager
def ray_session(address: str) -> Iterator[None]:
    if not all(map(importlib.util.find_spec, ("ray", "pyarrow"))):
        raise missing_extra("Scoring on Ray", "ray")
    if address.startswith("ray://"):
        raise ConvserveError("Ray Data cannot run through ray://. Run this on a node of the cluster, with --ray auto.")
    with ExitStack() as stack:
        # Ray reads these as it is imported. Its core logs harmless notes as errors.
        stack.enter_context(_environment(RAY_BACKEND_LOG_LEVEL="fatal", **(PRIVATE if address == "local" else {})))
        import ray

        try:
            if not ray.is_initialized():
                stack.callback(ray.shutdown)
                workers = {"env_vars": {"HOME": str(Path.home())}} if address == "local" else None
                with _environment(**(_own_home(stack) if address == "local" else {})):
                    ray.init(
                        address,
                        include_dashboard=False,
                        runtime_env=workers,
                        logging_level=logging.ERROR,
                        log_to_driver=False,
                    )
            yield
        except (ConnectionError, ray.exceptions.RayError) as error:
            raise ConvserveError(f"Ray at {address} failed: {str(error).strip().splitlines()[-1]}") from error


def _own_home(stack: ExitStack) -> dict[str, str]:
    """Ray asks the clouds' metadata addresses where it runs, even with statistics off, unless it finds this file."""
    home = stack.enter_context(tempfile.TemporaryDirectory())
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    return {"HOME": home, "PYTHONUSERBASE": site.getuserbase()}


@contextmanager
def _environment(**variables: str) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)
