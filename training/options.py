"""Everything that `train` can be told. The command's flags and the function's keywords are these fields."""

import difflib
import re
import tomllib
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from cyclopts import Parameter
from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator, model_validator

from convserve.errors import InputError
from convserve.flags import section
from convserve.reading.options import TableFlags
from convserve.store.contract import ImageFit, LengthFit

PresetName = Literal["cnn2d", "lenet", "cnn1d", "spectrogram", "spectrum", "profile", "textbook", "linear"]
SIGNAL_PRESETS = ("cnn1d", "spectrogram", "spectrum", "profile")
ActivationName = Literal[
    "threshold", "relu", "hardtanh", "relu6", "elu", "leaky_relu", "prelu", "rrelu", "logsigmoid", "hardshrink",
    "tanhshrink", "softsign", "softplus", "softmin", "softmax", "softshrink", "log_softmax", "tanh", "sigmoid",
]  # fmt: skip
PoolName = Literal["max", "average", "lp", "adaptive_max", "adaptive_average"]
OptimiserName = Literal[
    "sgd", "asgd", "adagrad", "adadelta", "rmsprop", "adam", "adamw", "adamax", "muon", "lbfgs", "rprop"
]
CHOICES = {"activation": ActivationName, "pool": PoolName, "optimizer": OptimiserName}
LARGEST_SIDE = 512

INPUT = section("Fitting images and signals", 1)
LEARNING = section("Learning", 4)
LAYERS = section("Layers of a network from scratch", 5)

Count = Annotated[int, Field(ge=1)]
AS_TYPED = Parameter(converter=lambda _, tokens: tokens[0].value, n_tokens=1, negative=())
Counts = Annotated[tuple[Count, ...] | None, AS_TYPED, LAYERS]


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)

    arch: str | None = None
    """cnn2d, lenet, cnn1d, spectrogram, spectrum, profile, textbook, linear, a pretrained timm model's name, or a
    folder that holds one. Default: the default version's; else MobileNetV3 for photos, cnn2d for small images, and
    for signals the one that suits the data."""
    one_class: bool = False
    """Learn from good samples alone, and answer normal or unusual."""
    widths: Counts = None
    """Channels of each convolution, such as 32,64."""
    kernels: Counts = None
    """Kernel size of each convolution, or one for all."""
    strides: Counts = None
    """Stride of each convolution, or one for all."""
    padding: Annotated[tuple[Annotated[int, Field(ge=0)], ...] | None, AS_TYPED, LAYERS] = None
    """Padding of each convolution, or one for all."""
    dense: Annotated[Annotated[int, Field(ge=0)] | None, LAYERS] = None
    """Width of the hidden dense layer; 0 for none."""
    activation: Annotated[ActivationName, AS_TYPED, LAYERS] = "relu"
    """What follows each layer."""
    pool: Annotated[PoolName | None, AS_TYPED, LAYERS] = None
    """Default: average in cnn1d, otherwise max."""
    optimizer: Annotated[OptimiserName, AS_TYPED, Parameter(alias="--optimiser"), LEARNING] = "adamw"
    """How the weights are updated. Unless this or --lr is given, cnn1d takes muon."""
    lr: Annotated[Annotated[float, Field(gt=0)] | None, LEARNING] = None
    """The peak learning rate. Default: one that suits the optimiser."""
    batch_size: Annotated[Annotated[int, Field(ge=2)] | None, LEARNING] = None
    """Samples in each step of training."""
    epochs: Count | None = None
    """Passes over the data. Default: more for small or hard data sets."""
    augment: Annotated[bool, LEARNING] = True
    """Train on randomly shifted and warped copies."""
    seed: Annotated[int, Field(ge=0, lt=2**32), LEARNING] = 0
    """The same seed gives the same weights on the same CPU."""
    group: Annotated[str | None, LEARNING] = None
    """What validation holds out whole: a column, a pattern in file paths, or none. Default: what the data shows."""
    size: Annotated[str | None, INPUT] = None
    """HEIGHTxWIDTH that images are fitted to. Default: the backbone's, or else their own up to 64 pixels a side."""
    fit: Annotated[Literal[ImageFit, LengthFit] | None, INPUT] = None
    """How another size is fitted: pad, crop or stretch for images; resample, pad or loudest for signals."""
    handwriting: Annotated[bool, INPUT] = False
    """Find the ink, then crop, thicken and centre it, in training and in serving."""
    table: Annotated[TableFlags, Parameter(parse=False)] = TableFlags()
    window: Annotated[int, Field(ge=2)] | None = None
    """Cut long logs into windows of this many steps."""
    stride: Annotated[Count | None, INPUT] = None
    """Steps from one window to the next. Default: the window's length."""
    fill: Annotated[int, Field(ge=0), INPUT] = 0
    """Bridge gaps of up to this many missing steps, in training and in serving."""
    length: Annotated[Annotated[int, Field(ge=2)] | None, INPUT] = None
    """Fit signals of varying length to this many steps."""

    @classmethod
    def checked(cls, values: dict[str, Any], recipe: str | Path | None = None) -> Self:
        """`values` override the recipe's."""
        try:
            stored = tomllib.loads(Path(recipe).read_text("utf-8-sig")) if recipe else {}
        except ValueError as error:
            raise InputError(f"{recipe} is not valid TOML: {error}.") from None
        spelled = {
            name.lower().replace("-", "_").replace("optimiser", "optimizer"): value
            for name, value in [*stored.items(), *values.items()]
        }
        try:
            return cls(**spelled)
        except ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0])
            if problem["type"] == "extra_forbidden":
                nearest = _nearest(name, list(cls.model_fields))
                raise InputError(f"There is no option {name!r}. Did you mean {nearest!r}?") from None
            raise InputError(f"{name}: {problem['msg'].removeprefix('Value error, ')}") from None

    @field_validator(*CHOICES, mode="before")
    @classmethod
    def _spell_choice(cls, value: object, info: ValidationInfo) -> object:
        if not isinstance(value, str):
            return value
        choices = {choice.replace("_", ""): choice for choice in get_args(CHOICES[str(info.field_name)])}
        typed = re.sub(r"[-_ ]", "", value.lower()).replace("avg", "average")
        if typed == "sparseadam":
            raise ValueError("SparseAdam takes only sparse gradients, and these networks have dense ones. Use adam.")
        if typed not in choices:
            raise ValueError(f"there is no {value!r}. Did you mean {choices[_nearest(typed, list(choices))]!r}?")
        return choices[typed]

    @field_validator("arch", mode="before")
    @classmethod
    def _spell_arch(cls, arch: object) -> object:
        typed = re.sub(r"[-_ ]", "", str(arch).lower())
        return typed if typed in get_args(PresetName) else str(arch) if isinstance(arch, Path) else arch

    @field_validator("widths", "kernels", "strides", "padding", mode="before")
    @classmethod
    def _split_numbers(cls, value: object) -> object:
        if value in ([], ()):
            raise ValueError("give at least one number.")
        typed = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        return None if value is None else typed.split(",")

    @field_validator("size", mode="before")
    @classmethod
    def _spell_size(cls, size: object) -> object:
        if size is None:
            return None
        sides = re.fullmatch(r"[(\[]?(\d+)(?:\s*[xX,]\s*(\d+))?[)\]]?", str(size))
        if not sides or not all(1 <= int(side) <= LARGEST_SIDE for side in sides.groups("1")):
            raise ValueError(f"write the size as HEIGHTxWIDTH, such as 48x64, up to {LARGEST_SIDE} a side")
        return f"{sides[1]}x{sides[2] or sides[1]}"

    @model_validator(mode="before")
    @classmethod
    def _gather_table_flags(cls, values: dict[str, Any]) -> dict[str, Any]:
        """They stand beside the others in a recipe and in Python, where columns may also come as a list."""
        values, given = dict(values), [field.name for field in fields(TableFlags) if field.name in values]
        table = {name: values.pop(name) for name in given}
        joined = {name: ",".join(map(str, value)) for name, value in table.items() if isinstance(value, list | tuple)}
        return values | {"table": table | joined} if table else values

    @property
    def layer_flags(self) -> list[str]:
        """These are the flags that were given and that only a network from scratch can obey."""
        names = {"widths", "kernels", "strides", "padding", "dense", "activation", "pool"}
        return list(self.model_dump(include=names, exclude_defaults=True))

    @property
    def descent_flags(self) -> list[str]:
        """These are the flags that were given and that only training in steps can obey."""
        names = {"optimizer", "lr", "batch_size", "epochs"}
        return [name.replace("_", "-") for name in self.model_dump(include=names, exclude_defaults=True)]

    @property
    def sides(self) -> tuple[int, int] | None:
        height, _, width = (self.size or "").partition("x")
        return (int(height), int(width)) if self.size else None


class TypedOptions(Options):
    """The command line hands its flags over unchecked, so that they get the same messages as recipes and Python do."""

    @model_validator(mode="wrap")
    @classmethod
    def _leave_unchecked(cls, values: dict[str, Any], check: object) -> Self:
        return cls.model_construct(**values)


def _nearest(word: str, known: list[str]) -> str:
    return difflib.get_close_matches(word, known, 1, 0)[0]
