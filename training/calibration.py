"""Temperature scaling: one number that makes confidence match accuracy, and changes no prediction."""

import torch
from torch import nn
from torch.nn import functional

LEAST_SAMPLES = 100


def calibrate(head: nn.Linear, logits: torch.Tensor, targets: torch.Tensor) -> float:
    """Fold the best temperature into the head, and return it."""
    # Each target gives up a share of one sample, or a perfect score would call for infinite confidence.
    losses = {
        temperature: float(functional.cross_entropy(logits / temperature, targets, label_smoothing=1 / len(targets)))
        for temperature in torch.logspace(-2, 2, 81, base=2).tolist()
    }
    temperature: float = min(losses, key=losses.__getitem__)
    with torch.no_grad():
        for parameter in head.parameters():
            parameter.div_(temperature)
    return temperature
