"""The architectures, sized by the data and adjusted by the options."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from convserve.errors import InputError

from ..options import SIGNAL_PRESETS, Options, PoolName
from .layers import Activation, Conv, Dense, Layer, Mel, Plain, Pool, Shape, Spectral, Triples, Vectors

SOLVED = ("spectrum", "profile")  # Their only weights are the head's, which are found in closed form.
SHORTEST_FOR_SPECTRA = 64
LONGEST_FRAME = 1024
MOST_FREQUENCIES = 2048  # of all channels together
BANDS, COLUMNS = 32, 32
MEL_KNEE_HZ, LOWEST_MEL_RATE = 700, 8000
LEVEL_SHARE = 0.25  # A level says as much of the sensor and its distance as of the source, so it counts for less.


class Nature(NamedTuple):
    """It holds what is known of signals beyond their shape."""

    rate: float | None = None
    triples: Triples = ()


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


def spectrogram(shape: Shape) -> Preset:
    """It follows the front end, so `shape` is that of a spectrogram."""
    halvings = int(math.log2(min(shape[1:]))) - 2
    pool_sizes = tuple(2 if halvings > turn else 1 for turn in range(3))
    return Preset(widths=(16, 32, 48, 64), pool_sizes=(*pool_sizes, 1), batch_norm=True)


def textbook(shape: Shape) -> Preset:
    return Preset(widths=(5,), kernels=(7,), strides=(2,), padding=(1,), dense=512)


def linear(shape: Shape) -> Preset:
    return Preset()


PRESETS = {preset.__name__: preset for preset in (lenet, cnn2d, cnn1d, spectrogram, textbook, linear)}
PRESETS |= dict.fromkeys(SOLVED, linear)
AXES = {"lenet": 3, "cnn2d": 3} | dict.fromkeys(SIGNAL_PRESETS, 2)
SUMMARIES: dict[str, Any] = {"cnn1d": "global_average", "spectrogram": "time_average"}


def short_frames(length: int, rate: float | None) -> Spectral:
    """Frames grow with the root of the length, which gives sound the usual 20 to 40 ms for a clip of a second."""
    frame = min(LONGEST_FRAME, length // 2, 2 ** round(math.log2(4 * math.sqrt(length))))
    averaged = max(1, math.ceil((length - frame) / (COLUMNS * 0.75 * frame)))
    hop = max(1, (length - frame) // (COLUMNS * averaged - 1))
    mel = Mel(bands=min(BANDS, frame // 4), knee=MEL_KNEE_HZ / max(rate or 0, LOWEST_MEL_RATE))
    return Spectral(frame=frame, hop=hop, averaged=averaged, mel=mel, floor=1e-4, level_share=LEVEL_SHARE)


def long_frames(channels: int, length: int) -> Spectral:
    """Long frames part close tones, and averaging them all quietens the noise."""
    frame = max(8, min(LONGEST_FRAME, length // 2, 2 * MOST_FREQUENCIES // channels))
    hops = math.ceil(2 * (length - frame) / frame)
    hop = (length - frame) // hops
    return Spectral(frame=frame, hop=hop, averaged=(length - frame) // hop + 1, floor=1e-5, level_share=LEVEL_SHARE)


def front_end(arch: str, shape: Shape, nature: Nature) -> tuple[list[Layer], Shape]:
    """Return the layers that come before any convolution, and the shape that the convolutions are sized for."""
    if arch in ("spectrogram", "spectrum") and shape[1] < SHORTEST_FOR_SPECTRA:
        raise InputError(
            f"{arch} needs signals of {SHORTEST_FOR_SPECTRA} steps or more, and these have {shape[1]}. "
            "Use --arch cnn1d or a larger --window."
        )
    if arch == "spectrogram":
        frames = short_frames(shape[1], nature.rate)
        assert frames.mel
        return [frames, Plain(kind="batch_norm")], (shape[0], frames.mel.bands, COLUMNS)
    if arch == "spectrum":
        return [long_frames(*shape), Plain(kind="centre")], shape
    if arch == "profile":
        return [Plain(kind="centre")], shape
    if arch == "cnn1d":
        vectors: list[Layer] = [Vectors(triples=nature.triples)] if nature.triples else []
        return [*vectors, Plain(kind="differences"), Plain(kind="batch_norm")], shape
    return [], shape


def design(options: Options, shape: Shape, classes: int, nature: Nature | None = None) -> tuple[str, list[Layer]]:
    default = "cnn2d" if len(shape) == 3 else "cnn1d"
    arch = options.arch or default
    if AXES.get(arch, len(shape)) != len(shape):
        raise InputError(f"{arch} cannot take samples of shape {list(shape)}. Use --arch {default}.")
    if arch in SOLVED and options.descent_flags:
        raise InputError(
            f"{arch} is solved without steps, so --{options.descent_flags[0]} does not apply. Leave it out, or give "
            "another --arch."
        )
    if PRESETS[arch] is linear and options.layer_flags:
        raise InputError(f"{arch} is one dense layer, so --{options.layer_flags[0]} does not apply.")
    changes = options.model_dump(include=set(options.layer_flags) - {"activation"})
    layers, shape = front_end(arch, shape, nature or Nature())
    preset = replace(PRESETS[arch](shape), **changes)
    for flag in ("kernels", "strides", "padding"):
        if len(changes.get(flag, ())) > len(preset.widths):
            raise InputError(f"--{flag} has more entries than the {len(preset.widths)} convolutions. Set --widths too.")

    norm: list[Layer] = [Plain(kind="batch_norm")] if preset.batch_norm else []
    activation = [*norm, Activation(name=options.activation)]
    for index, width in enumerate(preset.widths):
        columns: Any = (preset.kernels, preset.strides, preset.padding, preset.dilations, preset.pool_sizes)
        kernel, stride, padding, dilations, pool_size = (values[min(index, len(values) - 1)] for values in columns)
        geometry = {"kernel": kernel, "stride": stride, "padding": padding, "dilations": dilations}
        layers.append(Conv(width=width, bias=not preset.batch_norm, **geometry))
        pooling: list[Layer] = [Pool(name=preset.pool, size=pool_size)] if pool_size > 1 else []
        # Pooling first leaves a picture's batch norm a quarter of the work.
        layers += pooling + activation if arch in ("cnn2d", "spectrogram") else activation + pooling
    layers.append(Plain(kind=SUMMARIES.get(arch, "flatten")))
    if preset.dense:
        layers += [Dense(width=preset.dense), *activation]
    return arch, [*layers, Dense(width=classes)]
