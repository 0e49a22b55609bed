"""The input contract: everything needed to turn a payload into the tensor that a model was trained on."""

import sys
from typing import Annotated, Any, Final, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt

RowMeaning = Literal["samples", "steps", "channels"]
ImageFit = Literal["pad", "crop", "stretch"]
Interpolation = Literal["bilinear", "bicubic", "nearest", "lanczos"]
LengthFit = Literal["resample", "pad"]
Column = str | int
"""A name, or a position from 0 in a table that has no header."""
PREPROCESSING: Final = 3
"""New image models get this version."""


class Stored(BaseModel):
    """Part of a file on disk. An unknown field may change the meaning, so it is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def omitted_if(default: object) -> Any:
    """Declare a field that is written only when it is used, so that older releases can read the other files."""
    return Field(default, exclude_if=lambda value: value == default)


class Columns(Stored):
    """The layout of the table that the model was trained on."""

    rows: RowMeaning
    features: tuple[Column, ...]
    label: Column | None = None
    ids: tuple[Column, ...] = ()
    time: Column | None = None
    width: PositiveInt | None = None  # set when the columns are positions


class ImageContract(Stored):
    kind: Literal["image"] = "image"
    # From 2, a large JPEG is decoded at a fraction of its size. From 3, colour profiles and all depths are obeyed.
    preprocessing: Literal[1, 2, 3] = 1
    shape: tuple[Literal[1, 3], PositiveInt, PositiveInt]
    fit: ImageFit = "pad"
    # An image is scaled to this shorter side, or to this height and width, and then its centre is taken.
    resize: PositiveInt | tuple[PositiveInt, PositiveInt] | None = None
    interpolation: Interpolation = omitted_if("bilinear")
    odd_margin: Literal["round", "floor"] = omitted_if("round")  # Torchvision rounds half of it. Transformers floors.
    background: Literal["black", "white"] = "black"
    handwriting: bool = False
    columns: Columns | None = None

    def describe(self) -> str:
        channels, height, width = self.shape
        return (
            f"an image file, or {'grey' if channels == 1 else 'colour'} pixels of height {height} and "
            f"width {width} (shape {list(self.shape)})"
        )


class Windows(Stored):
    """Long logs are cut into windows of the model's length."""

    stride: PositiveInt


class VariableLength(Stored):
    fit: LengthFit
    shortest: PositiveInt
    longest: PositiveInt


class SignalContract(Stored):
    kind: Literal["signal"] = "signal"
    preprocessing: Literal[1] = 1
    shape: tuple[PositiveInt, PositiveInt]
    windows: Windows | None = None
    variable_length: VariableLength | None = None
    time_step: PositiveFloat | None = None
    columns: Columns | None = None

    @property
    def lengths(self) -> range:
        """The numbers of steps that the model accepts, which are not only that of its tensor."""
        if self.variable_length:
            return range(self.variable_length.shortest, self.variable_length.longest + 1)
        return range(self.shape[1], sys.maxsize if self.windows else self.shape[1] + 1)

    def describe(self) -> str:
        channels, length = self.shape
        steps = f"at least {length}" if self.windows else str(length)
        if self.variable_length:
            steps = f"{self.variable_length.shortest} to {self.variable_length.longest}"
        return f"{channels} channel{'s' * (channels > 1)} of {steps} steps (shape {list(self.shape)})"


Contract = Annotated[ImageContract | SignalContract, Field(discriminator="kind")]
