"""A network is stored as a list of these layers, so a checkpoint opens whatever the presets become."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import nn

from convserve.errors import InputError, is_out_of_memory
from convserve.store.contract import Stored

from ..options import ActivationName, PoolName
from .modules import AdaptivePool, Centre, Differences, GlobalAverage, Magnitudes, Parallel, Threshold, TimeAverage
from .network import Network, Part
from .spectral import LogPower, mel_bank

Shape = tuple[int, ...]
Triples = tuple[tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt], ...]  # the channels of x, y and z

ACTIVATIONS: dict[ActivationName, Callable[[], nn.Module]] = {
    "threshold": Threshold,
    "relu": nn.ReLU,
    "hardtanh": nn.Hardtanh,
    "relu6": nn.ReLU6,
    "elu": nn.ELU,
    "leaky_relu": nn.LeakyReLU,
    "prelu": nn.PReLU,
    "rrelu": nn.RReLU,
    "logsigmoid": nn.LogSigmoid,
    "hardshrink": partial(nn.Hardshrink, 0.1),  # at torch's 0.5, a new network's second layer is all zeros
    "tanhshrink": nn.Tanhshrink,
    "softsign": nn.Softsign,
    "softplus": nn.Softplus,
    "softshrink": partial(nn.Softshrink, 0.1),
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    # Over the channels. Left implicit, torch's axis for [N,C,L] is the batch.
    "softmin": partial(nn.Softmin, dim=1),
    "softmax": partial(nn.Softmax, dim=1),
    "log_softmax": partial(nn.LogSoftmax, dim=1),
}
POOLS: dict[PoolName, tuple[Callable[[Any], nn.Module], Callable[[Any], nn.Module]]] = {
    "max": (nn.MaxPool1d, nn.MaxPool2d),
    "average": (nn.AvgPool1d, nn.AvgPool2d),
    "lp": (partial(nn.LPPool1d, 2), partial(nn.LPPool2d, 2)),
}


class Conv(Stored):
    """With several dilations, each gets its share of the width, side by side."""

    kind: Literal["conv"] = "conv"
    width: PositiveInt
    kernel: PositiveInt
    stride: PositiveInt = 1
    padding: NonNegativeInt | Literal["same"] = 0
    dilations: tuple[PositiveInt, ...] = (1,)
    bias: bool = True

    def build(self, shape: Shape) -> nn.Module:
        kind = nn.Conv1d if len(shape) == 2 else nn.Conv2d
        keeps_size = self.padding == "same" and self.kernel % 2 == 1
        dilations = self.dilations[: self.width if keeps_size else 1]
        branches = []
        for index, dilation in enumerate(dilations):
            share = len(range(index, self.width, len(dilations)))
            padding = dilation * (self.kernel // 2) if self.padding == "same" else self.padding
            branches.append(kind(shape[0], share, self.kernel, self.stride, padding, dilation, bias=self.bias))
        return branches[0] if len(branches) == 1 else Parallel(branches)


class Plain(Stored):
    """These layers have nothing to set."""

    kind: Literal["differences", "batch_norm", "global_average", "time_average", "flatten", "centre"]

    def build(self, shape: Shape) -> nn.Module:
        if self.kind == "batch_norm":
            return nn.BatchNorm2d(shape[0]) if len(shape) == 3 else nn.BatchNorm1d(shape[0])
        if self.kind == "centre":
            return Centre(shape)
        return {
            "differences": Differences(),
            "global_average": GlobalAverage(),
            "time_average": TimeAverage(),
            "flatten": nn.Flatten(),
        }[self.kind]


class Vectors(Stored):
    kind: Literal["magnitudes"] = "magnitudes"
    triples: Triples

    def build(self, shape: Shape) -> nn.Module:
        return Magnitudes(self.triples)


class Mel(Stored):
    bands: PositiveInt
    knee: PositiveFloat  # a share of the rate


class Spectral(Stored):
    """The log power of frames, at each frequency or in mel bands."""

    kind: Literal["spectral"] = "spectral"
    frame: PositiveInt
    hop: PositiveInt
    averaged: PositiveInt  # frames to a column
    mel: Mel | None = None
    floor: PositiveFloat  # a share of the sample's mean power
    level_share: float  # At 0 the sample's level is lost, and at 1 it counts in full.

    def build(self, shape: Shape) -> nn.Module:
        bank = mel_bank(self.frame, self.mel.bands, self.mel.knee) if self.mel else None
        return LogPower(self.frame, self.hop, self.averaged, bank, self.floor, self.level_share)


class Activation(Stored):
    kind: Literal["activation"] = "activation"
    name: ActivationName = "relu"

    def build(self, shape: Shape) -> nn.Module:
        return ACTIVATIONS[self.name]()


class Pool(Stored):
    """Divides each side by `size`. An adaptive pool stretches its windows to cover the remainder."""

    kind: Literal["pool"] = "pool"
    name: PoolName = "max"
    size: PositiveInt = 2

    def build(self, shape: Shape) -> nn.Module:
        if self.name in POOLS:
            return POOLS[self.name][len(shape) - 2](self.size)
        sides = tuple(max(1, side // self.size) for side in shape[1:])
        return AdaptivePool(shape[1:], sides, is_max=self.name == "adaptive_max")


class Dense(Stored):
    kind: Literal["dense"] = "dense"
    width: PositiveInt

    def build(self, shape: Shape) -> nn.Module:
        return nn.Linear(shape[0], self.width)


Layer = Annotated[Conv | Plain | Vectors | Spectral | Activation | Pool | Dense, Field(discriminator="kind")]


def describe(layer: Layer) -> str:
    if isinstance(layer, Conv):
        dilations = "" if layer.dilations == (1,) else f", dilation {'/'.join(map(str, layer.dilations))}"
        return f"conv, kernel {layer.kernel}, stride {layer.stride}, padding {layer.padding}{dilations}"
    if isinstance(layer, Spectral):
        return f"log {'mel ' if layer.mel else ''}spectrum, frame {layer.frame}, hop {layer.hop}"
    if isinstance(layer, Pool):
        return f"{layer.name} pool {layer.size}"
    return layer.name if isinstance(layer, Activation) else layer.kind.replace("_", " ")


@torch.no_grad()
def build(layers: Sequence[Layer], shape: Shape) -> Network:
    """Each layer takes its input size from a sample passed through those before it. The last one is the head."""
    parts, sample = [], torch.zeros(1, *shape)
    trail = ["The input is too small for this network:", f"  input: {list(shape)}"]
    for layer in layers:
        module = layer.build(tuple(sample.shape[1:])).eval()
        try:
            sample = module(sample)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            advice = "Use a larger --size or --window, more --padding, or smaller --kernels or --strides."
            raise InputError("\n".join([*trail, f"  {describe(layer)}: nothing is left", advice])) from None
        parts.append(Part(describe(layer), module))
        trail.append(f"  {describe(layer)}: {list(sample.shape[1:])}")
    assert isinstance(module, nn.Linear)
    return Network(shape, parts[:-1], module)
