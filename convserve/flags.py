"""Flags that several commands share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from convserve.engines import Device, Format
from convserve.store.contract import Rows

DEFAULT_STORE = Path("model_store")

Model = Annotated[str, Parameter(help="NAME, or NAME:VERSION.")]
StoreFlag = Annotated[Path, Parameter(env_var="CONVSERVE_STORE", help="The folder of published models.")]
DeviceFlag = Annotated[Device, Parameter(env_var="CONVSERVE_DEVICE", help="auto takes a GPU if torch finds one.")]
FormatFlag = Annotated[
    Format, Parameter(env_var="CONVSERVE_FORMAT", help="auto runs ONNX on a CPU and TorchScript on a GPU.")
]


@Parameter(name="*", group="Tables")
@dataclass(frozen=True)
class TableFlags:
    label: str | None = None
    """The label column, by name or by position from 0."""
    id: str | None = None
    """Columns that identify a sample or a recording, separated by commas."""
    time: str | None = None
    """The time column."""
    channels: str | None = None
    """The columns to read, in the model's order, separated by commas."""
    rows: Rows | None = None
    """What a row is, where that is ambiguous."""
