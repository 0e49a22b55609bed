"""A head in closed form: linear discriminant analysis, whose covariance is shrunk by a ridge.

It needs no steps and no seed, and leaving a fold out is a subtraction, which makes cross-validation cheap.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from convserve.items import Array

ROWS_AT_ONCE = 2048
NEVER = -1e9  # the logit of a class that has no sample to learn from


class Views(NamedTuple):
    """Each row holds the features of one sample, as it is or changed."""

    features: Tensor
    targets: Tensor
    folds: Tensor


class Moments(NamedTuple):
    counts: Tensor  # for each class
    sums: Tensor  # for each class
    products: Tensor

    def without(self, other: "Moments") -> "Moments":
        return Moments(*(mine - theirs for mine, theirs in zip(self, other, strict=True)))

    def solve(self, ridge: float) -> tuple[Tensor, Tensor]:
        """Return the weights, with a column for each class, and the bias."""
        means = self.sums / self.counts.clamp(min=1)[:, None]
        covariance = torch.addmm(self.products, self.sums.T, means, alpha=-1).div_(self.counts.sum().clamp(min=1))
        covariance.diagonal().add_(ridge)
        weights = torch.cholesky_solve(means.T, torch.linalg.cholesky(covariance))
        return weights, torch.where(self.counts > 0, -0.5 * (means.T * weights).sum(0), NEVER)


def class_bias(targets: Array) -> Tensor:
    """As in training by steps, a common class is favoured by the square root of its size."""
    sizes = torch.from_numpy(targets).bincount()
    return (sizes / sizes.max()).log() / 2


class Discriminant:
    def __init__(self, views: Views, classes: int) -> None:
        self._views, self._classes = views, classes
        count, width = views.features.shape
        deviation, self._mean = torch.std_mean(views.features, 0, correction=0)
        # A feature that hardly varies must not have its noise blown up.
        self._scale = (deviation + 0.1 * deviation.mean()).clamp(min=1e-12)
        # With fewer rows than features, the solution lies in the space that the rows span, where it costs far less.
        self._basis: Tensor | None = None
        if count < width:
            self._basis, coordinates = torch.linalg.qr(((views.features - self._mean) / self._scale).T)
            self._reduced = coordinates.T
        self._all = self._moments(torch.arange(count))

    def out_of_fold(self, ridges: Sequence[float]) -> Tensor:
        """Return [ridge, row, class]: logits from heads that never saw the row's fold."""
        logits = self._mean.new_empty(len(ridges), len(self._views.folds), self._classes)
        for fold in sorted(set(self._views.folds.tolist())):
            others = self._without(self._all, fold)
            for index, (weights, bias) in enumerate(map(others.solve, ridges)):
                for rows in torch.split(self._rows_of(fold), ROWS_AT_ONCE):
                    logits[index, rows] = self._coordinates(rows) @ weights + bias
        return logits

    def linear(self, ridge: float, held_out: int | None = None) -> tuple[Tensor, Tensor]:
        """Return the weight and the bias of a dense layer that takes the features as they are."""
        weights, bias = (self._all if held_out is None else self._without(self._all, held_out)).solve(ridge)
        weight = (weights if self._basis is None else self._basis @ weights).T / self._scale
        return weight, bias - weight @ self._mean

    def _without(self, moments: Moments, fold: int) -> Moments:
        return moments.without(self._moments(self._rows_of(fold)))

    def _rows_of(self, fold: int) -> Tensor:
        return (self._views.folds == fold).nonzero()[:, 0]

    def _coordinates(self, rows: Tensor) -> Tensor:
        return (self._views.features[rows] - self._mean) / self._scale if self._basis is None else self._reduced[rows]

    def _moments(self, rows: Tensor) -> Moments:
        width = min(self._views.features.shape)
        zeros = self._views.features.new_zeros
        moments = Moments(zeros(self._classes), zeros(self._classes, width), zeros(width, width))
        for some in torch.split(rows, ROWS_AT_ONCE):
            x = self._coordinates(some)
            members = functional.one_hot(self._views.targets[some], self._classes).to(self._mean)
            moments.counts.add_(members.sum(0))
            moments.sums.addmm_(members.T, x)
            moments.products.addmm_(x.T, x)
        return moments
