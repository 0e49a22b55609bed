"""Temperature scaling: one number that makes confidence match accuracy, and changes no prediction."""

import torch
from torch import nn
from torch.nn import functional


def best_temperature(logits: torch.Tensor, targets: torch.Tensor, doublings: int = 2) -> tuple[float, float]:
    """Return the lowest loss and the temperature that gives it, which is within `doublings` of 1."""
    # Each target gives up a share of one sample, or a perfect score would call for infinite confidence.
    return min(
        (float(functional.cross_entropy(logits / temperature, targets, label_smoothing=1 / len(targets))), temperature)
        for temperature in torch.logspace(-doublings, doublings, 81, base=2).tolist()
    )


@torch.no_grad()
def scale_logits(head: nn.Linear, factor: float) -> None:
    for parameter in head.parameters():
        parameter.mul_(factor)
