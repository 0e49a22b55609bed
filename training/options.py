"""Everything that `train` can be told. The command's flags and the function's keywords are these fields."""

import difflib
import re
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from convserve.bundle.contract import ImageFit, LengthFit, Rows
from convserve.errors import InputError
from convserve.inputs.raw import ColumnFlags

Architecture = Literal["lenet", "cnn1d"]
Count = Annotated[int, Field(ge=1)]
LARGEST_SIDE = 512


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    arch: Architecture | None = None
    """The network. Default: lenet for images, cnn1d for signals."""
    epochs: Count | None = None
    """Passes over the data. Default: more for small data sets, fewer for large ones."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """The same seed gives the same weights on the same CPU."""
    size: str | None = None
    """HEIGHTxWIDTH that images are fitted to. Default: their own, up to 64 pixels a side."""
    fit: Literal[ImageFit, LengthFit] | None = None
    """How another size is fitted: pad, crop or stretch for images; resample or pad for signals."""
    handwriting: bool = False
    """Find the ink, then crop, thicken and centre it, in training and in serving."""
    label: str | None = None
    """The label column, by name or by position from 0."""
    id: str | None = None
    """Columns that identify a sample or a recording, separated by commas."""
    time: str | None = None
    """The time column."""
    channels: str | None = None
    """The columns to learn from, separated by commas."""
    rows: Rows | None = None
    """What a row of a table is, where that is ambiguous."""
    window: Annotated[int, Field(ge=2)] | None = None
    """Cut long logs into windows of this many steps."""
    stride: Count | None = None
    """Steps from one window to the next. Default: the window's length."""
    length: Annotated[int, Field(ge=2)] | None = None
    """Fit signals of varying length to this many steps."""

    @classmethod
    def checked(cls, values: dict[str, Any]) -> Self:
        try:
            return cls(**values)
        except ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0])
            if problem["type"] == "extra_forbidden":
                nearest = difflib.get_close_matches(name, list(cls.model_fields), 1, 0)[0]
                raise InputError(f"There is no option {name!r}. Did you mean {nearest!r}?") from None
            raise InputError(f"{name}: {problem['msg']}.") from None

    @field_validator("size", mode="before")
    @classmethod
    def _spell_size(cls, size: object) -> object:
        if size is None:
            return None
        sides = re.fullmatch(r"[(\[]?(\d+)(?:\s*[xX,]\s*(\d+))?[)\]]?", str(size))
        if not sides or not all(1 <= int(side) <= LARGEST_SIDE for side in sides.groups("1")):
            raise ValueError(f"write the size as HEIGHTxWIDTH, such as 48x64, up to {LARGEST_SIDE} a side")
        return f"{sides[1]}x{sides[2] or sides[1]}"

    @field_validator("id", "channels", mode="before")
    @classmethod
    def _join_columns(cls, columns: object) -> object:
        return ",".join(map(str, columns)) if isinstance(columns, list | tuple) else columns

    @property
    def sides(self) -> tuple[int, int] | None:
        height, _, width = (self.size or "").partition("x")
        return (int(height), int(width)) if self.size else None

    @property
    def column_flags(self) -> ColumnFlags:
        return ColumnFlags.parse(self.label, self.id, self.time, self.channels, self.rows)
