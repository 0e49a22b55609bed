"""Each optimiser with the settings that make it work on these networks."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import optim

from ..options import OptimiserName
from .muon import Muon


class Optimiser(NamedTuple):
    build: Callable[..., optim.Optimizer]
    learning_rate: float
    least_batch: int = 1
    """L-BFGS and Rprop trust each gradient, so they need large batches to quieten it."""
    least_steps: int = 100
    """A shorter run says little about a longer one."""


OPTIMISERS: dict[OptimiserName, Optimiser] = {
    "sgd": Optimiser(partial(optim.SGD, momentum=0.9, nesterov=True, weight_decay=5e-4), 0.04),
    "asgd": Optimiser(optim.ASGD, 0.2),
    "adagrad": Optimiser(partial(optim.Adagrad, initial_accumulator_value=1e-4), 0.02),
    "adadelta": Optimiser(optim.Adadelta, 1.0),
    "rmsprop": Optimiser(partial(optim.RMSprop, alpha=0.9), 2e-3),
    "adam": Optimiser(partial(optim.Adam, fused=True), 4e-3),
    "adamw": Optimiser(partial(optim.AdamW, weight_decay=0.05, fused=True), 6e-3),
    "adamax": Optimiser(optim.Adamax, 8e-3),
    "muon": Optimiser(Muon, 6e-3, least_steps=60),
    "lbfgs": Optimiser(partial(optim.LBFGS, max_iter=8, history_size=8, line_search_fn="strong_wolfe"), 1.0, 512),
    "rprop": Optimiser(partial(optim.Rprop, step_sizes=(1e-6, 0.01)), 1e-3, 512),
}
