"""The end of a network, which weighs how far a sample lies from the training data before it answers.

A softmax ignores the logits' sum, so the sum carries the verdict: it is below zero for unfamiliar input alone. A model
file therefore keeps its one output, and every runtime gets the same answers.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm

from convserve.store.contract import Stored

Trait = Literal["features", "direction", "surface", "detail"]
SUREST_WHEN_UNFAMILIAR = 0.7
NEAREST, FARTHEST = -20.0, 9.0  # Within these, float32 keeps the order of logits that are nearly flat.
LEAST_DISTANCE = 0.05  # The logarithm of a smaller one would mostly be rounding. An ordinary sample's is about 1.
UNMEASURABLE = 1000.0  # It is the strangeness of a sample so large that its distance overflows.
ONE_CLASS_SLOPE = 2.0
DETAIL_STRIDE = 8  # rows


class Knowledge(Stored):
    """It says how to put a checkpoint's summaries together again."""

    traits: tuple[Trait, ...]
    is_one_class: bool = False


def _lengths(vectors: Tensor, keepdim: bool = False) -> Tensor:
    """ONNX Runtime vectorises these steps, but not its own norm, which is quicker only for a few values."""
    return (vectors * vectors).sum(-1, keepdim=keepdim).sqrt()


def surface_of(x: Tensor) -> Tensor:
    """Return each channel's size and roughness, which a network may well have learned to ignore."""
    values = x if x.ndim == 3 else x.reshape(-1, int(x.shape[1]), int(x.shape[2] * x.shape[3]))
    return torch.cat([_lengths(values), _lengths(values[..., 1:] - values[..., :-1])], 1)


def detail_of(x: Tensor) -> Tensor:
    """Return a photo's roughness. Without any, it is blank, however much a backbone finds it like a smooth class."""
    rows = x[:, :, ::DETAIL_STRIDE]
    return _lengths((rows[..., 1:] - rows[..., :-1]).flatten(1), keepdim=True)


SIZES: dict[Trait, Callable[[Tensor], Tensor]] = {"surface": surface_of, "detail": detail_of}
"""These traits are measured on the sample itself, and compared by their ratios."""


class Summary(nn.Module):
    """It holds each class's centre, in a space where the classes spread alike in every direction."""

    origin: Tensor
    projection: Tensor
    centres: Tensor

    def __init__(self, trait: Trait, origin: Tensor, projection: Tensor, centres: Tensor) -> None:
        """`origin` is the traits' mean or, for sizes, the least that counts."""
        super().__init__()
        self.trait = trait
        for name, tensor in [("origin", origin), ("projection", projection), ("centres", centres)]:
            self.register_buffer(name, tensor.float())

    def forward(self, values: Tensor, classes: Tensor) -> Tensor:
        """Return a column of distances: for features to the nearest centre, and for sizes to the class's own.

        A quiet class in the wrong unit may have the very surface of a loud one.
        """
        points = self.coordinates(values) @ self.projection
        if self.trait in SIZES:
            distances: Tensor = vector_norm(points - self.centres[classes], dim=1, keepdim=True)
            return distances
        return _lengths(points[:, None] - self.centres).amin(1, keepdim=True)

    def coordinates(self, values: Tensor) -> Tensor:
        if int(values.shape[1]) > len(self.origin):
            values = values[:, : len(self.origin)]
        if self.trait in SIZES:
            return (values + self.origin).log()
        if self.trait == "direction":
            values = values / _lengths(values, keepdim=True).clamp(min=1e-12)
        return values - self.origin


class Familiarity(nn.Module):
    limits: Tensor
    widths: Tensor

    def __init__(self, summaries: Sequence[Summary], limits: Tensor, widths: Tensor, is_one_class: bool) -> None:
        """A sample is unfamiliar if a distance's logarithm passes its limit. Its answer fades from a width before."""
        super().__init__()
        self.summaries = nn.ModuleList(summaries)
        self.knowledge = Knowledge(traits=tuple(summary.trait for summary in summaries), is_one_class=is_one_class)
        self.register_buffer("limits", limits.float())
        self.register_buffer("widths", widths.float())

    @classmethod
    def restored(cls, knowledge: Knowledge, tensors: Mapping[str, Tensor]) -> "Familiarity":
        summaries = [
            Summary(trait, *(tensors[f"summaries.{index}.{name}"] for name in ("origin", "projection", "centres")))
            for index, trait in enumerate(knowledge.traits)
        ]
        return cls(summaries, tensors["limits"], tensors["widths"], knowledge.is_one_class)

    def forward(self, x: Tensor, features: Tensor, logits: Tensor) -> Tensor:
        """The logits that come in must sum to zero."""
        strangeness = self.strangeness(x, features, logits.argmax(1)).clamp(min=NEAREST)
        most = UNMEASURABLE if self.knowledge.is_one_class else FARTHEST
        strangeness = torch.where(strangeness < most, strangeness, most)  # Unlike a clamp, this mends a NaN.
        if self.knowledge.is_one_class:
            return torch.cat([-ONE_CLASS_SLOPE * strangeness, 0 * strangeness], 1)
        # However sure the head is, the best logit stays below the cap divided by the square of the fading.
        fading, cap = (strangeness + 1).relu(), _largest_logit(int(logits.shape[1]), SUREST_WHEN_UNFAMILIAR)
        return logits / (1 + logits.amax(1, keepdim=True) * (fading * fading / cap)) - strangeness

    def strangeness(self, x: Tensor, features: Tensor, classes: Tensor) -> Tensor:
        """Return a column that is -1 where answers begin to fade, and 0 where samples become unfamiliar."""
        traits = [SIZES[trait](x) if trait in SIZES else features for trait in self.knowledge.traits]
        distances = torch.cat(
            [summary(values, classes) for summary, values in zip(self.summaries, traits, strict=True)], 1
        )
        return ((distances.clamp(min=LEAST_DISTANCE).log() - self.limits) / self.widths).amax(1, keepdim=True)


def _largest_logit(classes: int, probability: float) -> float:
    """Of logits that sum to zero, none that is at most this large has a greater probability."""
    odds = probability / (1 - probability)
    return math.log(odds * (classes - 1)) * (classes - 1) / classes
