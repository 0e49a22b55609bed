"""The commands that concern TorchServe."""

from pathlib import Path
from typing import Annotated
from urllib.parse import quote

from cyclopts import Parameter

from convserve.flags import DEFAULT_STORE, DeviceFlag, FormatFlag, ModelName, StoreFlag
from convserve.server.settings import POSITIVE, CommonSettings
from convserve.store.versions import Store

from .archiving import requirements, write_archive
from .launcher import launch


def torchserve(*, settings: Annotated[CommonSettings | None, Parameter(name="*")] = None) -> None:
    """Serve the store with TorchServe."""
    launch(settings or CommonSettings())


def archive(
    name: ModelName,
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
    print("  pip install", *(f"'{line}'" for line in requirements(bundle, format)))
    print("With the file in its model store, a TorchServe that runs with --enable-model-api takes it by:")
    print(f"  curl -X POST -H \"Authorization: Bearer $MANAGEMENT_KEY\" '127.0.0.1:8081/models?url={quote(path.name)}'")
