"""The architectures, sized by the data and adjusted by the options."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

from convserve.errors import InputError

from ..options import Options, PoolName
from .layers import Activation, Conv, Dense, Layer, Plain, Pool, Shape


@dataclass(frozen=True)
class Preset:
    """Each tuple has an entry per convolution. A shorter one repeats its last entry."""

    widths: tuple[int, ...] = ()
    kernels: tuple[int, ...] = (3,)
    strides: tuple[int, ...] = (1,)
    padding: tuple[int | Literal["same"], ...] = ("same",)
    dilations: tuple[tuple[int, ...], ...] = ((1,),)
    pool_sizes: tuple[int, ...] = (2,)
    pool: PoolName = "max"
    dense: int = 0
    batch_norm: bool = False


def lenet(shape: Shape) -> Preset:
    return Preset(widths=(20, 50), kernels=(5,), padding=(0,), dense=500)


def cnn2d(shape: Shape) -> Preset:
    """This is LeNet's plan with 3x3 kernels, batch norm and widths that fill vector registers."""
    width = 16 if shape[0] == 1 else 32
    halvings = round(math.log2(min(shape[1:]) / 3.5))
    pool_sizes = tuple(2 if halvings > turn else 1 for turn in (2, 3, 1, 0))
    if halvings > 4:
        pool_sizes = (2, 2 ** (halvings - 3), 2, 2)
    return Preset(widths=(width, 2 * width, 2 * width, 4 * width), pool_sizes=pool_sizes, dense=128, batch_norm=True)


def cnn1d(shape: Shape) -> Preset:
    """Filters work at several scales. Pooling to about 32 steps lets the last ones see the whole signal."""
    halvings = max(0, round(math.log2(shape[1] / 32)))
    return Preset(
        widths=(32, 64, 64, 96),
        kernels=(9, 5, 5, 3),
        dilations=((1, 2, 4, 8), (1, 3), (1, 3), (2,)),
        pool_sizes=(*(2 ** ((halvings + 2 - stage) // 3) for stage in range(3)), 1),
        pool="average",
        batch_norm=True,
    )


def textbook(shape: Shape) -> Preset:
    return Preset(widths=(5,), kernels=(7,), strides=(2,), padding=(1,), dense=512)


def linear(shape: Shape) -> Preset:
    return Preset()


PRESETS = {preset.__name__: preset for preset in (lenet, cnn2d, cnn1d, textbook, linear)}
AXES = {"lenet": 3, "cnn2d": 3, "cnn1d": 2}


def design(options: Options, shape: Shape, classes: int) -> tuple[str, list[Layer]]:
    default = "cnn2d" if len(shape) == 3 else "cnn1d"
    arch = options.arch or default
    if AXES.get(arch, len(shape)) != len(shape):
        raise InputError(f"{arch} cannot take samples of shape {list(shape)}. Use --arch {default}.")
    if arch == "linear" and options.layer_flags:
        raise InputError(f"linear is one dense layer, so --{options.layer_flags[0]} does not apply.")
    changes = options.model_dump(include=set(options.layer_flags) - {"activation"})
    preset = replace(PRESETS[arch](shape), **changes)
    for flag in ("kernels", "strides", "padding"):
        if len(changes.get(flag, ())) > len(preset.widths):
            raise InputError(f"--{flag} has more entries than the {len(preset.widths)} convolutions. Set --widths too.")

    norm: list[Layer] = [Plain(kind="batch_norm")] if preset.batch_norm else []
    activation = [*norm, Activation(name=options.activation)]
    layers: list[Layer] = [Plain(kind="differences"), *norm] if arch == "cnn1d" else []
    for index, width in enumerate(preset.widths):
        columns: Any = (preset.kernels, preset.strides, preset.padding, preset.dilations, preset.pool_sizes)
        kernel, stride, padding, dilations, pool_size = (values[min(index, len(values) - 1)] for values in columns)
        geometry = {"kernel": kernel, "stride": stride, "padding": padding, "dilations": dilations}
        layers.append(Conv(width=width, bias=not preset.batch_norm, **geometry))
        pooling: list[Layer] = [Pool(name=preset.pool, size=pool_size)] if pool_size > 1 else []
        # Pooling first leaves cnn2d's batch norm a quarter of the work.
        layers += pooling + activation if arch == "cnn2d" else activation + pooling
    layers.append(Plain(kind="global_average" if arch == "cnn1d" else "flatten"))
    if preset.dense:
        layers += [Dense(width=preset.dense), *activation]
    return arch, [*layers, Dense(width=classes)]
