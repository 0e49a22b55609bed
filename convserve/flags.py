"""Flags that several commands share."""

from typing import Annotated

from cyclopts import Parameter

from convserve.engines import Device, Format
from convserve.reading.options import TableFlags

DEFAULT_STORE = "model_store"

ModelName = Annotated[str, Parameter(help="NAME, or NAME:VERSION.")]
StoreFlag = Annotated[str, Parameter(env_var="CONVSERVE_STORE", help="The folder or s3:// URI of published models.")]
DeviceFlag = Annotated[Device, Parameter(env_var="CONVSERVE_DEVICE", help="auto takes a GPU if torch finds one.")]
FormatFlag = Annotated[
    Format, Parameter(env_var="CONVSERVE_FORMAT", help="auto runs ONNX on a CPU and TorchScript on a GPU.")
]


Tables = Annotated[TableFlags | None, Parameter(name="*", group="Tables")]
