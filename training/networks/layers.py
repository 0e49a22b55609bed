"""A network is stored as a list of these layers, so a checkpoint opens whatever the presets become."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt
from torch import nn

from convserve.store.contract import Stored

from ..options import ActivationName, PoolName
from .modules import Differences, GlobalAverage, Parallel

Shape = tuple[int, ...]

ACTIVATIONS: dict[ActivationName, Callable[[], nn.Module]] = {
    "threshold": partial(nn.Threshold, 0.1, 0.0),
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
    "adaptive_max": (nn.AdaptiveMaxPool1d, nn.AdaptiveMaxPool2d),
    "adaptive_average": (nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d),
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
        dilations = self.dilations[: self.width] if self.padding == "same" and self.kernel % 2 else self.dilations[:1]
        branches = [
            kind(
                shape[0],
                len(range(index, self.width, len(dilations))),
                self.kernel,
                self.stride,
                dilation * (self.kernel // 2) if self.padding == "same" else self.padding,
                dilation,
                bias=self.bias,
            )
            for index, dilation in enumerate(dilations)
        ]
        return branches[0] if len(branches) == 1 else Parallel(branches)


class Difference(Stored):
    kind: Literal["differences"] = "differences"

    def build(self, shape: Shape) -> nn.Module:
        return Differences()


class BatchNorm(Stored):
    kind: Literal["batch_norm"] = "batch_norm"

    def build(self, shape: Shape) -> nn.Module:
        return (nn.BatchNorm2d if len(shape) == 3 else nn.BatchNorm1d)(shape[0])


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
        kind = POOLS[self.name][len(shape) - 2]
        if self.name.startswith("adaptive"):
            return kind(tuple(max(1, side // self.size) for side in shape[1:]))
        return kind(self.size)


class GlobalPool(Stored):
    kind: Literal["global_average"] = "global_average"

    def build(self, shape: Shape) -> nn.Module:
        return GlobalAverage()


class Flatten(Stored):
    kind: Literal["flatten"] = "flatten"

    def build(self, shape: Shape) -> nn.Module:
        return nn.Flatten()


class Dense(Stored):
    kind: Literal["dense"] = "dense"
    width: PositiveInt

    def build(self, shape: Shape) -> nn.Module:
        return nn.Linear(shape[0], self.width)


Layer = Annotated[
    Conv | Difference | BatchNorm | Activation | Pool | GlobalPool | Flatten | Dense, Field(discriminator="kind")
]


def describe(layer: Layer) -> str:
    if isinstance(layer, Conv):
        dilations = "" if layer.dilations == (1,) else f", dilation {'/'.join(map(str, layer.dilations))}"
        return f"conv, kernel {layer.kernel}, stride {layer.stride}, padding {layer.padding}{dilations}"
    if isinstance(layer, Pool):
        return f"{layer.name} pool {layer.size}"
    return layer.name if isinstance(layer, Activation) else layer.kind.replace("_", " ")
