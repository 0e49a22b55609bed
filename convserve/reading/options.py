"""What a reader knows about its job."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from convserve.errors import InputError
from convserve.items import Array
from convserve.limits import Limits
from convserve.store.contract import Columns, ImageContract, RowMeaning, SignalContract

Split = Literal["train", "test"]


@dataclass(frozen=True)
class TableFlags:
    """What the user says about a table, in every command and in Python."""

    label: str | None = None
    """The label column, by name or by position from 0; or a pattern that finds it in file names, as '^(.+?)_'."""
    id: str | None = None
    """Columns that identify a sample or a recording, separated by commas."""
    time: str | None = None
    """The time column."""
    channels: str | None = None
    """The columns to read, in the model's order, separated by commas."""
    rows: RowMeaning | None = None
    """What a row is, where that is ambiguous."""
    rate: float | None = None
    """Steps a second, for files that have neither a rate nor a time column. Training resamples to it."""

    def __post_init__(self) -> None:
        if self.rate is not None and not 0 < self.rate < 1e9:
            raise InputError(f"--rate is a number of steps a second, and cannot be {self.rate:g}.")


@dataclass(frozen=True)
class ReadOptions:
    """Training has no model yet, so it has no contract, and its columns are those of the first table."""

    contract: ImageContract | SignalContract | None = None
    labels: tuple[str, ...] = ()
    columns: Columns | None = None
    windowed: bool = False
    flags: TableFlags = field(default_factory=TableFlags)
    keep: str | Sequence[str] | None = None  # The cells of these columns are carried to the output.
    group: str | None = None
    labelled: bool = False
    only_label: str | None = None  # The whole source is read as the folder of this class.
    split: Split = "test"
    limits: Limits = field(default_factory=Limits.for_own_files)
    trusts_columns: bool = False  # Every column of numbers that has no role is a channel, without a question.
    is_request: bool = False  # A stranger's bytes get only the formats whose cost the limits bound.
    share_out: Callable[[Iterable[Any]], Iterator[Any]] | None = None
    """It has workers read each `Part` of the file. With it, a large table's items may hold parts in place of rows."""

    @cached_property
    def plain_shapes(self) -> dict[tuple[int, ...], bool]:
        """An array of floats with one of these shapes is one sample, and lacks its channel's axis or not.

        Most requests are such an array, so this is worked out once.
        """
        contract = self.contract
        if contract is None or self.labelled or self.keep or self.flags != TableFlags():
            return {}
        may_lack_its_channel = contract.shape[0] == 1 and not getattr(contract, "variable_length", None)
        return {contract.shape: False} | ({contract.shape[1:]: True} if may_lack_its_channel else {})

    @cached_property
    def known_headers(self) -> dict[tuple[bytes, int, bool], Array | slice | None]:
        """`tables/plain.py` remembers here which columns a header stands for."""
        return {}

    @classmethod
    def for_model(cls, contract: ImageContract | SignalContract, labels: tuple[str, ...], **more: Any) -> "ReadOptions":
        return cls(contract, labels, contract.columns, contract.kind == "signal" and bool(contract.windows), **more)


def unusable(what: str, options: ReadOptions) -> InputError:
    if options.contract is None:
        return InputError(f"Got {what}.")
    files = "PNG, JPEG, HEIC, AVIF, BMP, GIF, WebP, TIFF" if options.contract.kind == "image" else "CSV, sound"
    return InputError(f"Got {what}. The model takes {options.contract.describe()}. Send {files}, JSON or .npy.")
