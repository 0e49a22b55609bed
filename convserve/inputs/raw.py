"""The shapes that input takes on its way to a tensor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from PIL import Image

from convserve.errors import InputError
from convserve.items import Array, Sample
from convserve.limits import Limits
from convserve.store.contract import Columns, ImageContract, Rows, SignalContract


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


class Stack(NamedTuple):
    """Many raw samples along the first axis, which spares a scoring job a record for each."""

    names: list[str]
    samples: Array
    carried: list[tuple[str, ...]] | None = None


class Ready(NamedTuple):
    """A sample that has been fitted already."""

    sample: Sample


class Window(NamedTuple):
    start: int
    end: int
    start_time: str = ""
    end_time: str = ""


class Record(NamedTuple):
    """One entry of a data set. Only a scoring job gets stacks, ready samples, carried cells and windows."""

    id: str
    label: str | None
    content: Raw | InputError | Callable[[], Raw] | Stack | Ready
    """A callable defers opening a file until a worker is ready for it."""
    group: str | None = None
    """Its value in the --group column, or else the recording that it was cut from."""
    carried: tuple[str, ...] = ()
    window: Window | None = None

    def read(self) -> Raw:
        assert not isinstance(self.content, Stack | Ready)
        if isinstance(self.content, InputError):
            raise self.content
        return self.content() if callable(self.content) else self.content

    def opened(self) -> "Record":
        """With the file that it deferred, or with why that cannot be read."""
        if not callable(self.content):
            return self
        try:
            return Record(self.id, self.label, self.content(), *self[3:])
        except InputError as error:
            return self._replace(content=error)


Listed: TypeAlias = str | Sequence[str] | None
"""Columns in a list, or separated by commas."""


@dataclass(frozen=True)
class ColumnFlags:
    """What the user said about a table. Columns are names, or positions from 0."""

    label: str | None = None
    ids: tuple[str, ...] = ()
    time: str | None = None
    channels: tuple[str, ...] = ()
    rows: Rows | None = None
    group: str | None = None
    keep: tuple[str, ...] = ()

    @classmethod
    def parse(
        cls,
        label: str | None,
        ids: Listed,
        time: str | None,
        channels: Listed,
        rows: Rows | None,
        keep: Listed = None,
    ) -> "ColumnFlags":
        def listed(columns: Listed) -> tuple[str, ...]:
            return tuple(map(str.strip, columns.split(",") if isinstance(columns, str) else columns)) if columns else ()

        return cls(label, listed(ids), time, listed(channels), rows, keep=listed(keep))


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
    scoring: bool = False
    """Memory must stay flat, whatever the size of the input."""

    def __post_init__(self) -> None:
        if self.contract:
            self.columns = self.contract.columns
            self.windowed = isinstance(self.contract, SignalContract) and self.contract.windows is not None
