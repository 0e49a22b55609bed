"""Which pixels or time steps drove an answer, found by hiding patches of the input in turn."""

from collections.abc import Callable
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from convserve.answers import Answers
from convserve.errors import InputError, LimitError
from convserve.items import Array, Item, Sample
from convserve.limits import MAX_BATCH, Limits
from convserve.store.manifest import Manifest

PATCHES_ACROSS = {2: 16, 3: 7}  # by a sample's number of axes; patches overlap by half
PHOTO_PIXELS, PATCHES_ACROSS_A_PHOTO = 128 * 128, 4  # A pass over a larger image takes milliseconds.
REPLY_VALUES = 2_000_000
Probabilities = Callable[[list[Sample]], Array]
LogOdds = Callable[[Array, int], Array]
SMALLEST = np.finfo(np.float32).smallest_subnormal
JUST_BELOW_ONE = 1 - np.finfo(np.float32).epsneg


def explanations(samples: list[Sample], model: Probabilities, manifest: Manifest) -> list[dict[str, Any]]:
    answers = Answers(manifest.labels, model(samples))
    log_odds = _own_log_odds if manifest.independent_labels else _log_odds
    return [
        {"label": answer.label, "probabilities": answer.ranking, "input": np.ascontiguousarray(sample)}
        | {"importance": _importance(sample, row, model, log_odds)}
        for sample, answer, row in zip(samples, answers, answers.probabilities, strict=True)
    ]


def _importance(sample: Sample, probabilities: Array, model: Probabilities, log_odds: LogOdds) -> Array:
    """The importance of a pixel or step is how far the answer's log-odds fall when the patches over it are hidden.

    A hidden patch takes its channel's median, which in most inputs is the background.
    """
    best = int(probabilities.argmax())
    background = np.median(sample, axis=tuple(range(1, sample.ndim)), keepdims=True)
    patches = _patches(sample.shape)

    def hidden(patch: tuple[slice, ...]) -> Sample:
        changed = sample.copy()
        changed[:, *patch] = background
        return changed

    odds = [log_odds(probabilities[None], best)]
    for start in range(0, len(patches), MAX_BATCH):
        odds.append(log_odds(model(list(map(hidden, patches[start : start + MAX_BATCH]))), best))
    total, covers = np.zeros((2, *sample.shape[1:]))
    for patch, fall in zip(patches, odds[0] - np.concatenate(odds[1:]), strict=True):
        total[patch] += fall
        covers[patch] += 1
    importance: Array = (total / covers).round(4)
    return importance


def check_count(count: int, shape: tuple[int, ...], limits: Limits) -> None:
    """An explanation costs a forward pass for each patch, and its reply holds its input."""
    most = max(1, min(limits.max_samples // len(_patches(shape)), REPLY_VALUES // int(np.prod(shape))))
    if count > most:
        raise LimitError(f"The input has {count:,} samples, and this model explains up to {most:,} at a time.")


def one_of(items: list[Item], index: int) -> Item:
    """Pick a prepared item, to be answered as if it had come alone."""
    if index >= len(items):
        raise InputError(f"There is no sample {index}. The input has {len(items):,}, counted from 0.")
    if error := items[index].error:
        raise InputError(str(error))
    return replace(items[index], place=())


def _patches(shape: tuple[int, ...]) -> list[tuple[slice, ...]]:
    is_photo = len(shape) == 3 and shape[1] * shape[2] > PHOTO_PIXELS
    across = PATCHES_ACROSS_A_PHOTO if is_photo else PATCHES_ACROSS[len(shape)]

    def along(length: int) -> list[slice]:
        size = -(-length // across)
        starts = {*range(0, length - size, -(-size // 2)), length - size}
        return [slice(start, start + size) for start in sorted(starts)]

    return list(product(*map(along, shape[1:])))


def _log_odds(probabilities: Array, best: int) -> Array:
    """Unlike a probability, these still move when the model is sure."""
    others = np.delete(probabilities, best, axis=1).sum(axis=1)
    odds: Array = np.log(probabilities[:, best].clip(SMALLEST), dtype=float) - np.log(
        others.clip(SMALLEST), dtype=float
    )
    return odds


def _own_log_odds(probabilities: Array, best: int) -> Array:
    """An independent label's odds are against its own absence, whatever becomes of the other labels."""
    own = probabilities[:, best].clip(SMALLEST, JUST_BELOW_ONE).astype(float)
    odds: Array = np.log(own / (1 - own))
    return odds
