"""What training, export and inspection know of a network, whatever it is made of."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import nn

from .familiarity import Familiarity
from .modules import Normalise


class Part(NamedTuple):
    name: str
    module: nn.Module


class Network(nn.Module):
    """The body turns normalised samples into features, and the head turns those into logits.

    Once it has learned, its familiarity has the last word on the logits.
    """

    def __init__(
        self, shape: tuple[int, ...], body: Sequence[Part], head: nn.Linear, is_pretrained: bool = False
    ) -> None:
        super().__init__()
        self.normalise = Normalise(shape)
        self.body = nn.Sequential(*(part.module for part in body))
        self.head, self.is_pretrained = head, is_pretrained
        self.parts = [Part("normalise", self.normalise), *body, Part("dense", head)]
        self.familiarity: Familiarity | None = None
        self.eval()

    def features(self, x: torch.Tensor) -> torch.Tensor:
        features: torch.Tensor = self.body(self.normalise(x))
        return features

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        features = self.features(x)
        logits: torch.Tensor = self.head(features)
        if self.familiarity is not None:
            logits = self.familiarity(x, features, logits)
        return logits

    def as_stored(self) -> nn.Module:
        """Return the same weights under the names that files use, which are the positions of the parts."""
        return nn.Sequential(*(part.module for part in self.parts))

    def for_training(self) -> nn.Module:
        """Return the same function with max-pooling before ReLU. They commute, and this order is a third faster."""
        modules = [part.module for part in self.parts]
        for index, (first, second) in enumerate(pairwise(list(modules))):
            if isinstance(first, nn.ReLU) and isinstance(second, nn.MaxPool1d | nn.MaxPool2d):
                modules[index : index + 2] = second, first
        return nn.Sequential(*modules)
