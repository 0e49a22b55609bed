"""Muon (Jordan and others, 2024) makes a kernel's step orthogonal, so rare directions move as far as common ones.

Torch's own takes no convolution kernels, and works in bfloat16, which most CPUs emulate.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, optim

MOMENTUM = 0.9
KERNEL_RATE = 4  # It multiplies the learning rate.
ADAMS_STEP = 0.2  # A step is scaled to this root mean square, which is about AdamW's.
FEWEST_WEIGHTS = 1000
QUINTIC, ITERATIONS = (3.4445, -4.775, 2.0315), 5  # They draw every singular value close to 1.


class Muon(optim.AdamW):
    """AdamW updates all but the larger kernels."""

    def __init__(self, parameters: Iterable[Tensor], lr: float) -> None:
        super().__init__(parameters, lr, weight_decay=0.05, fused=True)

    def step(self, closure: Any = None) -> Any:
        loss = closure()
        [group] = self.param_groups
        for kernel in group["params"]:
            if kernel.ndim > 2 and kernel.numel() > FEWEST_WEIGHTS and kernel.grad is not None:
                self._update(kernel, KERNEL_RATE * group["lr"], group["weight_decay"])
                kernel.grad = None  # AdamW then passes over it.
        super().step()
        return loss

    @torch.no_grad()
    def _update(self, kernel: Any, rate: float, decay: float) -> None:
        if not (state := self.state[kernel]):
            state.update(step=torch.zeros(()), momentum=torch.zeros_like(kernel))  # AdamW's loader wants a step.
        state["momentum"].lerp_(kernel.grad, 1 - MOMENTUM)
        direction = _orthogonal(kernel.grad.lerp(state["momentum"], MOMENTUM).flatten(1))
        length = rate * ADAMS_STEP * max(direction.shape) ** 0.5
        kernel.mul_(1 - rate * decay).sub_(direction.reshape(kernel.shape), alpha=length)


def _orthogonal(matrix: Tensor) -> Tensor:
    """This is Newton and Schulz's iteration, which is cheaper on the shorter side."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonal(matrix.T).T
    x: Tensor = matrix / (matrix.norm() + 1e-7)
    linear, cubic, quintic = QUINTIC
    for _ in range(ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x
