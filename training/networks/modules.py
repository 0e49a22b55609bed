"""The few modules that torch does not have."""

import torch
from torch import nn
from torch.nn import functional


class Normalise(nn.Module):
    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        per_channel = (shape[0],) + (1,) * (len(shape) - 1)
        # Buffers move with the module, where a traced constant would stay on the CPU.
        self.register_buffer("mean", torch.full(per_channel, 0.5))
        self.register_buffer("std", torch.full(per_channel, 0.5))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (x - self.mean) / self.std


class Differences(nn.Module):
    """A signal beside its slope and its curvature, which a small network is slow to find by itself."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        slope = functional.pad(x[..., 1:] - x[..., :-1], (1, 0))
        curvature = functional.pad(slope[..., 1:] - slope[..., :-1], (0, 1))
        return torch.cat([x, slope, curvature], 1)


class Parallel(nn.ModuleList):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([branch(x) for branch in self], 1)


class GlobalAverage(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.mean(tuple(range(2, x.ndim)))


class ExportableAdaptivePool(nn.Module):
    """ONNX has no adaptive pooling. For a known input size, it is a gather and a reduction along each axis."""

    def __init__(self, inputs: tuple[int, ...], outputs: tuple[int, ...], is_max: bool) -> None:
        super().__init__()
        self._is_max, self._outputs = is_max, outputs
        for axis, (size, count) in enumerate(zip(inputs, outputs, strict=True)):
            starts, ends = torch.arange(count) * size // count, -(-(torch.arange(count) + 1) * size // count)
            indices = starts[:, None] + torch.arange(int((ends - starts).max()))
            self.register_buffer(f"weights{axis}", (indices < ends[:, None]) / (ends - starts)[:, None])
            self.register_buffer(f"indices{axis}", indices.minimum(ends[:, None] - 1).flatten())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for axis, count in enumerate(self._outputs):
            windows = x.transpose(2 + axis, -1).index_select(-1, self.get_buffer(f"indices{axis}"))
            windows = windows.unflatten(-1, (count, -1))  # type: ignore[no-untyped-call]
            pooled = windows.amax(-1) if self._is_max else (windows * self.get_buffer(f"weights{axis}")).sum(-1)
            x = pooled.transpose(2 + axis, -1)
        return x
