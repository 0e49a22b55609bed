"""The commands that concern TorchServe."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from convserve.bundle.store import Store
from convserve.cli.flags import DEFAULT_STORE, DeviceFlag, FormatFlag, Model, StoreFlag
from convserve.server.settings import POSITIVE, Port

from .archiving import requirements, write_archive
from .launcher import launch


def torchserve(
    *,
    port: Port = 8080,
    workers: Annotated[int | None, Parameter(env_var="CONVSERVE_WORKERS", validator=POSITIVE)] = None,
    store: StoreFlag = DEFAULT_STORE,
    device: DeviceFlag = "auto",
    format: FormatFlag = "auto",
) -> None:
    """Serve the store with TorchServe.

    Args:
        port: Predictions listen here, management on the next port and metrics on the one after.
        workers: Python processes per model. Default: half the cores, shared among the models.
    """
    launch(Store(store), port, device, format, workers)


def archive(
    name: Model,
    /,
    *,
    output: Path = Path(),
    handler: Path | None = None,
    workers: Annotated[int, Parameter(validator=POSITIVE)] = 1,
    store: StoreFlag = DEFAULT_STORE,
    device: DeviceFlag = "auto",
    format: FormatFlag = "auto",
) -> None:
    """Build a .mar for your own TorchServe.

    Args:
        output: A .mar file, or the folder for NAME.mar.
        handler: A Python file with one subclass of ImageHandler or VectorHandler.
        workers: Python processes that TorchServe starts for the model.
    """
    bundle = Store(store).find(name)
    path = output if output.suffix == ".mar" else output / f"{bundle.name}.mar"
    path.parent.mkdir(parents=True, exist_ok=True)
    write_archive(bundle, path, format=format, device=device, workers=workers, handler=handler)
    print(f"Wrote {bundle} to {path}. TorchServe's environment needs torch, pyyaml and:")
    print("  pip install", *(f"'{line}'" for line in requirements(format)))
