"""The training loop: the data set as one tensor, fused AdamW and a one-cycle learning rate."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

from convserve.errors import ConvserveError

from .augment import warp_images

LEARNING_RATE = 4e-3
WEIGHT_DECAY = 0.05
LABEL_SMOOTHING = 0.02


class Plan(NamedTuple):
    epochs: int
    batches: int  # per epoch


def plan(samples: int, is_image: bool, epochs: int | None) -> Plan:
    batches = math.ceil(samples / (64 if is_image else 32))
    least_steps = 300 if is_image else 800
    return Plan(epochs or max(round(950 / math.sqrt(samples)), math.ceil(least_steps / batches), 3), batches)


def fit(network: nn.Sequential, x: torch.Tensor, y: torch.Tensor, plan: Plan) -> Iterator[float]:
    """Train in place, yielding the loss of each step."""
    is_image = x.ndim == 4
    layout = torch.channels_last if is_image else torch.contiguous_format
    model = _pooling_first(network).to(memory_format=layout).train()
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=WEIGHT_DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser,
        LEARNING_RATE,
        total_steps=plan.epochs * plan.batches + 10,
        pct_start=0.2,
        anneal_strategy="linear",
    )
    for _ in range(plan.epochs):
        for batch in torch.randperm(len(x)).tensor_split(plan.batches):
            inputs = warp_images(x[batch]) if is_image else x[batch]
            loss = functional.cross_entropy(
                model(inputs.to(memory_format=layout)), y[batch], label_smoothing=LABEL_SMOOTHING
            )
            if not loss.isfinite():
                raise ConvserveError("Training diverged, so nothing was published.")
            optimiser.zero_grad()
            loss.backward()  # type: ignore[no-untyped-call]
            optimiser.step()
            schedule.step()
            yield loss.item()
    network.to(memory_format=torch.contiguous_format).eval()


@torch.inference_mode()
def accuracy(network: nn.Module, x: torch.Tensor, y: torch.Tensor) -> float:
    predicted = torch.cat([network(batch).argmax(1) for batch in torch.split(x, 256)])
    return int((predicted == y).sum()) / len(y)


def _pooling_first(network: nn.Sequential) -> nn.Sequential:
    """The same function, a third faster: ReLU and max-pooling commute, and pooling leaves less to do."""
    modules = list(network)
    for index in range(len(modules) - 1):
        if isinstance(modules[index], nn.ReLU) and isinstance(modules[index + 1], nn.MaxPool1d | nn.MaxPool2d):
            modules[index], modules[index + 1] = modules[index + 1], modules[index]
    return nn.Sequential(*modules)
