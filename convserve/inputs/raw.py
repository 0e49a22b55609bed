"""The shapes that input takes on its way to a tensor."""

import reprlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from convserve.bundle.contract import Columns, ImageContract, Rows, SignalContract
from convserve.errors import InputError
from convserve.limits import Limits

Array: TypeAlias = NDArray[Any]
Sample: TypeAlias = NDArray[np.float32]
"""One input of exactly the model's shape."""


def _array_position(channel: int, step: int) -> str:
    return f"step {step} of channel {channel} (counted from 0)"


class Series(NamedTuple):
    """A signal as [channels, steps], with what its table knew about it."""

    values: Array
    times: Array | None = None
    locate: Callable[[int, int], str] = _array_position
    is_row: bool = False


class ImageFile(NamedTuple):
    """An encoded image whose header has been checked, but whose pixels are not decoded yet."""

    content: bytes
    pixels: int
    plain_png: tuple[str, tuple[int, int]] | None = None  # its mode and size


Raw: TypeAlias = ImageFile | Image.Image | Array | Series
Unpacked: TypeAlias = "Raw | list[Unpacked]"
Fitted: TypeAlias = "Sample | InputError | list[Fitted]"
"""Nested as the reply will be. An error stands in the place of a window that failed."""


class Record(NamedTuple):
    """One entry of a data set. `read` defers opening a file until a worker thread is ready for it."""

    id: str
    label: str | None
    read: Callable[[], Raw]
    group: str | None = None
    """Its value in the --group column, or else the recording that it was cut from."""

    @classmethod
    def of(cls, id: str, label: str | None, raw: Raw | InputError, group: str | None = None) -> "Record":
        def read() -> Raw:
            if isinstance(raw, InputError):
                raise raw
            return raw

        return cls(id, label, read, group)


@dataclass(frozen=True)
class ColumnFlags:
    """What the user said about a table. Columns are names, or positions from 0."""

    label: str | None = None
    ids: tuple[str, ...] = ()
    time: str | None = None
    channels: tuple[str, ...] = ()
    rows: Rows | None = None
    group: str | None = None

    @classmethod
    def parse(
        cls, label: str | None, ids: str | None, time: str | None, channels: str | None, rows: Rows | None
    ) -> "ColumnFlags":
        def listed(columns: str | None) -> tuple[str, ...]:
            return tuple(column.strip() for column in columns.split(",")) if columns else ()

        return cls(label, listed(ids), time, listed(channels), rows)


@dataclass
class Reading:
    """What readers know about the job. Training has no contract yet, and learns `columns` as it reads."""

    contract: ImageContract | SignalContract | None
    limits: Limits
    labels: tuple[str, ...] = ()
    flags: ColumnFlags = field(default_factory=ColumnFlags)
    labelled: bool = False
    windowed: bool = False
    columns: Columns | None = None

    def __post_init__(self) -> None:
        if self.contract:
            self.columns = self.contract.columns
            self.windowed = isinstance(self.contract, SignalContract) and self.contract.windows is not None


def shorten(value: object) -> str:
    """A user's value as it is quoted in a message."""
    text = (
        reprlib.repr(value) if isinstance(value, list | dict) else repr(value[:60] if isinstance(value, str) else value)
    )
    return text if len(text) <= 40 else text[:37] + "..."
