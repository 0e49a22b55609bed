"""Flags that several commands share, and the sections of --help."""

from typing import Annotated

from cyclopts import Group, Parameter

from convserve.engines import Device, Format
from convserve.reading.options import TableFlags

DEFAULT_STORE = "model_store"


def section(title: str, place: int) -> Parameter:
    """Flags that are annotated with this are listed under `title`, and sections are listed by `place`.

    A flag with no section comes before them all, among the few that most users need.
    """
    return Parameter(group=Group(title, sort_key=place))


PUBLISHING = section("Publishing", 8)
WHERE = section("Where models are kept and run", 9)
SWITCH = Parameter(negative=())

ModelName = Annotated[str, Parameter(help="NAME, or NAME:VERSION.")]
StoreFlag = Annotated[
    str, WHERE, Parameter(env_var="CONVSERVE_STORE", help="The folder or s3:// URI of published models.")
]
DeviceFlag = Annotated[
    Device, WHERE, Parameter(env_var="CONVSERVE_DEVICE", help="auto takes a GPU if torch finds one.")
]
FormatFlag = Annotated[
    Format, WHERE, Parameter(env_var="CONVSERVE_FORMAT", help="auto runs ONNX on a CPU and TorchScript on a GPU.")
]
Tables = Annotated[TableFlags | None, Parameter(name="*"), section("Tables and recordings", 3)]
