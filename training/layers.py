"""A network is stored as a list of these layers, so a checkpoint opens whatever the presets become."""

from typing import Annotated, Literal

import torch
from pydantic import Field, PositiveInt
from torch import nn

from convserve.bundle.contract import Stored

Shape = tuple[int, ...]


class Normalise(nn.Module):
    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        per_channel = (shape[0],) + (1,) * (len(shape) - 1)
        # Buffers move with the module, where a traced constant would stay on the CPU.
        self.register_buffer("mean", torch.full(per_channel, 0.5))
        self.register_buffer("std", torch.full(per_channel, 0.5))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (x - self.mean) / self.std


class MeanAndMax(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x.flatten(2)
        return torch.cat([x.mean(2), x.amax(2)], 1)


class Conv(Stored):
    kind: Literal["conv"] = "conv"
    width: PositiveInt
    kernel: PositiveInt
    padding: int = 0
    dilation: PositiveInt = 1

    def build(self, shape: Shape) -> nn.Module:
        kind = nn.Conv1d if len(shape) == 2 else nn.Conv2d
        return kind(shape[0], self.width, self.kernel, padding=self.padding, dilation=self.dilation)


class BatchNorm(Stored):
    kind: Literal["batch_norm"] = "batch_norm"

    def build(self, shape: Shape) -> nn.Module:
        return (nn.BatchNorm2d if len(shape) == 3 else nn.BatchNorm1d)(shape[0])


class Activation(Stored):
    kind: Literal["activation"] = "activation"
    name: Literal["relu"] = "relu"

    def build(self, shape: Shape) -> nn.Module:
        return nn.ReLU()


class Pool(Stored):
    kind: Literal["pool"] = "pool"
    name: Literal["max"] = "max"
    size: PositiveInt = 2

    def build(self, shape: Shape) -> nn.Module:
        return (nn.MaxPool1d if len(shape) == 2 else nn.MaxPool2d)(self.size)


class GlobalPool(Stored):
    kind: Literal["global_pool"] = "global_pool"

    def build(self, shape: Shape) -> nn.Module:
        return MeanAndMax()


class Flatten(Stored):
    kind: Literal["flatten"] = "flatten"

    def build(self, shape: Shape) -> nn.Module:
        return nn.Flatten()


class Dense(Stored):
    kind: Literal["dense"] = "dense"
    width: PositiveInt

    def build(self, shape: Shape) -> nn.Module:
        return nn.Linear(shape[0], self.width)


Layer = Annotated[Conv | BatchNorm | Activation | Pool | GlobalPool | Flatten | Dense, Field(discriminator="kind")]
