"""The input contract: everything needed to turn a payload into the tensor that a model was trained on."""

import sys
from typing import Annotated, Any, Final, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt

RowMeaning = Literal["samples", "steps", "channels"]
ImageFit = Literal["pad", "crop", "stretch"]
Interpolation = Literal["bilinear", "bicubic", "nearest", "lanczos"]
LengthFit = Literal["resample", "pad", "loudest"]
Column = str | int
"""A name, or a position from 0 in a table that has no header."""
RATE_TOLERANCE = 0.1  # Loggers drift and jitter by less than this.
PREPROCESSING: Final = 5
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
    files: tuple[str, ...] = omitted_if(())  # set when a recording has a file for each sensor or channel


class ImageContract(Stored):
    kind: Literal["image"] = "image"
    # From 2, a large JPEG is decoded at a fraction of its size. From 3, colour profiles and all depths are obeyed.
    # From 4, a large model decodes a JPEG smaller still. From 5, a bold drawing is shrunk before it is read.
    preprocessing: Literal[1, 2, 3, 4, 5] = 1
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
    preprocessing: Literal[1, 2] = 1  # From 2, another rate is resampled, and not refused.
    shape: tuple[PositiveInt, PositiveInt]
    windows: Windows | None = None
    variable_length: VariableLength | None = None
    time_step: PositiveFloat | None = None  # It is in the unit of the training data's time column.
    rate: PositiveFloat | None = omitted_if(None)  # It is in hertz.
    lowest_rate_share: PositiveFloat | None = omitted_if(
        None
    )  # This share of the rate still holds what the model uses.
    fill: NonNegativeInt = omitted_if(0)  # Gaps of up to this many steps are bridged.
    columns: Columns | None = None

    def pace(self, rate: float | None, time_step: float | None) -> float:
        """Return how many steps of a signal pass in one of the model's. Where units differ, time is in seconds."""
        if rate and self.rate:
            return 1 if abs(rate / self.rate - 1) < 0.002 else rate / self.rate
        step = 1 / rate if rate else time_step
        own_step = self.time_step or (self.rate and 1 / self.rate)
        if not (step and own_step) or abs(step / own_step - 1) <= RATE_TOLERANCE:
            return 1
        return min(max(own_step / step, 1e-12), 1e12)  # Lengths must stay finite until such a pace is refused.

    def window_at(self, pace: float) -> tuple[int, int]:
        """Return a window's length and stride, in the steps of a signal at that pace."""
        stride = self.windows.stride if self.windows else self.shape[1]
        return max(1, round(self.shape[1] * pace)), max(1, round(stride * pace))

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
        at_rate = f" at {self.rate:g} Hz" if self.rate else ""
        return f"{channels} channel{'s' * (channels > 1)} of {steps} steps{at_rate} (shape {list(self.shape)})"


Contract = Annotated[ImageContract | SignalContract, Field(discriminator="kind")]
