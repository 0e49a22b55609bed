"""The architectures, sized by the data."""

from collections.abc import Sequence

import torch
from torch import nn

from convserve.errors import InputError

from .layers import Activation, BatchNorm, Conv, Dense, Flatten, GlobalPool, Layer, Normalise, Pool, Shape
from .options import Architecture


def lenet(shape: Shape, classes: int) -> list[Layer]:
    padding = 0 if min(shape[1:]) >= 16 else 2
    return [
        *(Conv(width=20, kernel=5, padding=padding), Activation(), Pool()),
        *(Conv(width=50, kernel=5, padding=padding), Activation(), Pool()),
        *(Flatten(), Dense(width=500), Activation(), Dense(width=classes)),
    ]


def cnn1d(shape: Shape, classes: int) -> list[Layer]:
    layers: list[Layer] = []
    length = shape[1]
    for width, kernel, dilation in [(32, 9, 1), (48, 5, 2), (64, 3, 4)]:
        padding = dilation * (kernel // 2)
        layers += [
            Conv(width=width, kernel=kernel, padding=padding, dilation=dilation),
            BatchNorm(),
            Activation(),
        ]
        if length >= 48 and width < 64:
            layers.append(Pool(size=4 if length > 400 else 2))
            length //= 4 if length > 400 else 2
    return [*layers, GlobalPool(), Dense(width=classes)]


def design(arch: Architecture | None, shape: Shape, classes: int) -> tuple[Architecture, list[Layer]]:
    fitting: Architecture = "lenet" if len(shape) == 3 else "cnn1d"
    if arch not in (None, fitting):
        raise InputError(f"{arch} cannot take samples of shape {list(shape)}. Use --arch {fitting}.")
    return fitting, (lenet if fitting == "lenet" else cnn1d)(shape, classes)


def build(layers: Sequence[Layer], shape: Shape) -> nn.Sequential:
    """Each layer takes its input size from a sample passed through the layers before it."""
    network = nn.Sequential(Normalise(shape))
    sample = torch.zeros(1, *shape)
    for layer in layers:
        network.append(layer.build(tuple(sample.shape[1:])).eval())
        try:
            with torch.no_grad():
                sample = network[-1](sample)
        except RuntimeError:
            raise InputError(f"Samples of shape {list(shape)} are too small for the network. Use --size.") from None
    return network.eval()
