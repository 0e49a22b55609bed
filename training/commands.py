"""The commands that need the `train` extra."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from convserve.cli.flags import DEFAULT_STORE, DeviceFlag, StoreFlag

from .options import Options

Promote = Annotated[bool, Parameter(help="Let the new version become the default, if it is compatible.")]


def train(
    data: Path,
    /,
    *,
    name: str,
    test: Path | None = None,
    options: Annotated[Options | None, Parameter(name="*")] = None,
    promote: Promote = True,
    store: StoreFlag = DEFAULT_STORE,
    runs: Path = Path("runs"),
    device: DeviceFlag = "auto",
) -> None:
    """Train a model, export it and publish it.

    Args:
        data: A folder per class, an IDX folder, or a table, .ts or array file.
        name: The model's name in the store and in URLs.
        test: Labelled data to measure the finished model on.
        runs: Where checkpoints go.
    """
    from . import train

    given = options.model_dump(exclude_unset=True) if options else {}
    train(data, name, test=test, store=store, runs=runs, device=device, promote=promote, **given)


def export(checkpoint: Path, /, *, name: str, promote: Promote = True, store: StoreFlag = DEFAULT_STORE) -> None:
    """Publish a checkpoint as TorchScript and ONNX.

    Args:
        checkpoint: A folder under runs/.
        name: The model's name in the store and in URLs.
    """
    from . import export

    print(export(checkpoint, name, store, promote=promote).describe())
