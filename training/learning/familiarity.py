"""Summaries of the training data, and the distance from them at which a sample counts as unfamiliar."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from convserve.errors import InputError
from convserve.items import Array

from ..data.dataset import Dataset
from ..data.signal_augment import spread_by_class
from ..data.split import ALWAYS_TRAINED, Split
from ..networks.familiarity import LEAST_DISTANCE, SIZES, Familiarity, Summary, Trait
from ..networks.network import Network
from .discriminant import Views
from .loop import VALUES_AT_ONCE

UNFAMILIAR_SHARE = 0.01  # of unseen samples
FADING_SHARE = 0.04
MOST_SAMPLES, MOST_VALUES = 5000, 20_000_000  # More would change a summary no further.
LEAST_PER_CENTRE = 3  # The mean of fewer would give a sample's features away.
NOWHERE = 1e6  # It stands for the centre of a class that has none, whose samples are all unfamiliar.
LEAST_DISTANCES = 8
TAIL = 20
LEAST_WIDTH = 0.03  # It keeps the rounding of a distance out of the probabilities.
RANK = 192  # Beyond this many directions, the ridge is larger than the spread.
DIMENSIONS, PRETRAINED_DIMENSIONS = 128, 512
RIDGES = {"features": 0.5, "direction": 0.2, "surface": 0.05, "detail": 0}  # shares of the mean variance
LEAST_SPREADS = {"surface": 0.05, "detail": 1}  # The logarithm of a size that never varied may still differ so much.
FAINTEST_SIZE = 1e-3  # of the usual one


class Limit(NamedTuple):
    """Both are logarithms of distances."""

    start: float  # of unfamiliar input
    width: float  # of the fading before it


NEAREST_DETAIL_LIMIT = Limit(math.log(2), 0.3)  # Light and focus may change a photo's detail fourfold, unremarked.


class Evidence(NamedTuple):
    """A way of learning leaves behind what it can say about familiarity more cheaply, or more fairly, than `teach`."""

    features: Views | None = None  # These are the final body's.
    unseen_distances: Tensor | None = None  # These come from bodies that had not learned the samples.


@torch.no_grad()
def teach(network: Network, data: Dataset, split: Split, evidence: Evidence) -> None:
    """Give the network its familiarity, if the data is enough for that."""
    is_one_class = data.normal_name is not None
    indices = _some_of(data, np.arange(len(data.items)))
    features = evidence.features or _features(network, data, split, indices)
    size: Trait = "detail" if network.is_pretrained else "surface"
    traits = {_trait_of_features(network, data): features, size: _views(SIZES[size], data, split, indices)}
    sharing = 1 if size == "detail" else len(traits)  # Ordinary photos seldom reach the limit of detail.
    summaries, limits = [], []
    for trait, views in traits.items():
        dimensions = PRETRAINED_DIMENSIONS if network.is_pretrained else DIMENSIONS
        references: list[Tensor | None] = [_out_of_fold(trait, views, len(data.labels), dimensions)]
        is_learned = trait not in SIZES and evidence.unseen_distances is not None
        if is_learned:
            references.append(evidence.unseen_distances)  # A body draws the samples that it learns closer together.
        found = [
            _limit(each, sharing, is_learned)
            for each in references
            if each is not None and len(each) >= LEAST_DISTANCES
        ]
        summary = _summarise(trait, views, len(data.labels), dimensions)
        if not found or summary is None:
            if is_one_class:
                raise InputError("--one-class needs more samples, or more recordings, to learn how good ones vary.")
            return
        summaries.append(summary)
        limits.append(max(*found, NEAREST_DETAIL_LIMIT) if trait == "detail" else max(found))
    for parameter in network.head.parameters():
        parameter.sub_(parameter if is_one_class else parameter.mean(0))
    starts, widths = torch.tensor(limits).T
    network.familiarity = Familiarity(summaries, starts, widths, is_one_class).to(network.head.weight.device)


@torch.no_grad()
def unseen_distances(network: Network, data: Dataset, split: Split, fold: int) -> Tensor:
    """Measure a fold's samples by a network that learned from the other folds alone."""
    learned, unseen = (
        _features(network, data, split, _some_of(data, rows)) for rows in (split.outside(fold), split.judged_in(fold))
    )
    return _distances(_trait_of_features(network, data), learned, unseen, len(data.labels), DIMENSIONS)


def _trait_of_features(network: Network, data: Dataset) -> Trait:
    """A picture of something else stirs the features weakly, which leaves them near the centres by distance alone."""
    has_learned_features = any(True for _ in network.body.parameters())
    return "direction" if data.contract.kind == "image" and has_learned_features else "features"


def _some_of(data: Dataset, indices: Array) -> Array:
    most = min(MOST_SAMPLES, MOST_VALUES // math.prod(data.contract.shape))
    return np.concatenate(spread_by_class(indices, data.targets, max(4 * LEAST_PER_CENTRE, most // len(data.labels))))


def _features(network: Network, data: Dataset, split: Split, indices: Array) -> Views:
    return _views(lambda x: network.features(x.to(network.head.weight.device)).cpu(), data, split, indices)


def _views(measure: Callable[[Tensor], Tensor], data: Dataset, split: Split, indices: Array) -> Views:
    at_once = max(1, min(256, VALUES_AT_ONCE // math.prod(data.contract.shape)))
    batches = (data.samples[indices[at : at + at_once]] for at in range(0, len(indices), at_once))
    values = torch.cat([measure(torch.from_numpy(batch)) for batch in batches])
    folds = np.where(split.is_judged[indices], split.folds[indices], ALWAYS_TRAINED)
    return Views(values, torch.from_numpy(data.targets[indices]), torch.from_numpy(folds))


def _out_of_fold(trait: Trait, views: Views, classes: int, dimensions: int) -> Tensor:
    distances = [torch.zeros(0)]
    for fold in sorted(set(views.folds.tolist()) - {ALWAYS_TRAINED}):
        others, own = (Views(*(part[rows] for part in views)) for rows in (views.folds != fold, views.folds == fold))
        distances.append(_distances(trait, others, own, classes, dimensions))
    return torch.cat(distances)


def _distances(trait: Trait, learned: Views, unseen: Views, classes: int, dimensions: int) -> Tensor:
    """Samples of a class that got no centre are left out, since they would rightly lie far away."""
    summary = _summarise(trait, learned, classes, dimensions)
    if summary is None:
        return torch.zeros(0)
    known = _has_a_centre(learned, classes)[unseen.targets].nonzero()[:, 0]
    return torch.cat([summary(unseen.features[rows], unseen.targets[rows])[:, 0] for rows in torch.split(known, 64)])


def _has_a_centre(views: Views, classes: int) -> Tensor:
    return views.targets.bincount(minlength=classes) >= LEAST_PER_CENTRE


def _summarise(trait: Trait, views: Views, classes: int, dimensions: int) -> Summary | None:
    has_a_centre = _has_a_centre(views, classes)
    if not has_a_centre.any():
        return None
    values, targets = (part[has_a_centre[views.targets]] for part in (views.features, views.targets))
    if trait in SIZES:
        origin = (FAINTEST_SIZE * values.mean(0)).clamp(min=1e-18)
    else:
        origin = (functional.normalize(values) if trait == "direction" else values).mean(0)
    summary = Summary(trait, origin, torch.zeros(0), torch.zeros(0))
    points = summary.coordinates(values)
    sums = torch.zeros(classes, points.shape[1]).index_add_(0, targets, points)
    centres = sums / targets.bincount(minlength=classes).clamp(min=1)[:, None]
    least_variance = LEAST_SPREADS[trait] ** 2 if trait in SIZES else 1e-6 * float(points.square().mean()) + 1e-12
    summary.projection = _whitening(points - centres[targets], RIDGES[trait], least_variance, dimensions)
    summary.centres = torch.where(has_a_centre[:, None], centres @ summary.projection, NOWHERE)
    return summary


def _whitening(offsets: Tensor, ridge_share: float, least_variance: float, dimensions: int) -> Tensor:
    """Return a matrix that evens out the offsets' spread, and leads into a random subspace if they have many axes."""
    count, width = offsets.shape
    ridge = ridge_share * float(offsets.square().mean()) + least_variance
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        _, spreads, axes = torch.svd_lowrank(offsets / math.sqrt(count), min(RANK, count, width), niter=1)
        subspace = torch.linalg.qr(torch.randn(width, min(width, dimensions))).Q
    shrinking = 1 - (ridge / (spreads.square() + ridge)).sqrt()
    whitening: Tensor = (subspace - (axes * shrinking) @ (axes.T @ subspace)) / math.sqrt(ridge * subspace.shape[1])
    return whitening


def _limit(distances: Tensor, traits: int, has_a_long_tail: bool) -> Limit:
    """Learned features gather most samples at a point and leave a few far out, so their tail is a power law."""
    distances, shares = distances.clamp(min=LEAST_DISTANCE), (UNFAMILIAR_SHARE / traits, FADING_SHARE / traits)
    if has_a_long_tail:
        start, fading = (_passed_by(share, distances.log()) for share in shares)
    else:
        start, fading = (math.log(_passed_by(share, distances)) for share in shares)
    return Limit(max(start, fading + LEAST_WIDTH), max(start - fading, LEAST_WIDTH))


def _passed_by(share: float, values: Tensor) -> float:
    """Return the value that this share of new samples will pass."""
    largest_first = values.sort(descending=True).values
    if share * len(values) >= 1:
        return float(largest_first[round(share * len(values)) - 1])
    # Few samples seldom reach so far out, so an exponential tail is laid through the farthest ones.
    tail = min(TAIL, len(values) // 2)
    scale = float((largest_first[:tail] - largest_first[tail]).quantile(0.5)) / math.log(2)
    return float(largest_first[tail]) + scale * math.log(tail / len(values) / share)
