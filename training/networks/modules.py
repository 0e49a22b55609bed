"""The few modules that torch lacks, or that it cannot export."""

import torch
from numpy.typing import ArrayLike
from torch import nn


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

    def set(self, mean: ArrayLike, std: ArrayLike) -> None:
        """Each argument is one number, or one for each channel."""
        self.mean.view(-1)[:] = torch.tensor(mean)
        self.std.view(-1)[:] = torch.tensor(std)


class Differences(nn.Module):
    """Puts a signal beside its slope and its curvature, which a small network is slow to find by itself."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        slope = x - torch.cat([x[..., :1], x[..., :-1]], 2)
        curvature = torch.cat([slope[..., 1:], slope[..., -1:]], 2) - slope
        return torch.cat([x, slope, curvature], 1)


class Magnitudes(nn.Module):
    """Adds what stays the same of each x, y and z however the device is worn.

    That is the vector's length, and its motion along and across its own mean, which on an accelerometer is gravity.
    """

    def __init__(self, triples: tuple[tuple[int, int, int], ...]) -> None:
        super().__init__()
        self.triples = triples

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        channels = [x]
        for triple in self.triples:
            vectors = torch.cat([x[:, axis : axis + 1] for axis in triple], 1)
            mean = vectors.mean(2, keepdim=True)
            motion = vectors - mean
            down = mean / _length(mean, 0.1)  # It fades where the mean is too small to have a direction.
            along = (motion * down).sum(1, keepdim=True)
            channels += [_length(vectors), along, _length(motion - along * down)]
        return torch.cat(channels, 1)


def _length(vectors: torch.Tensor, least_square: float = 1e-8) -> torch.Tensor:
    return ((vectors * vectors).sum(1, keepdim=True) + least_square).sqrt()


class Parallel(nn.ModuleList):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([branch(x) for branch in self], 1)


class GlobalAverage(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.mean(tuple(range(2, x.ndim)))


class TimeAverage(nn.Module):
    """It keeps a spectrogram's bands apart, since the same pattern means something else at another pitch."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.mean(3).flatten(1)


class Centre(nn.Module):
    """Takes away the shape that all samples share, beside which their differences would be lost."""

    profile: torch.Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("profile", torch.zeros(shape))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x - self.profile


class Threshold(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * (x > 0.1)


class AdaptivePool(nn.Module):
    """ONNX has no adaptive pooling. For a known input size, it is a gather and a reduction along each axis."""

    def __init__(self, inputs: tuple[int, ...], outputs: tuple[int, ...], is_max: bool) -> None:
        super().__init__()
        self._is_max = is_max
        for axis, (size, count) in enumerate(zip(inputs, outputs, strict=True)):
            bounds = torch.arange(count + 1)[:, None].double() * size / count
            starts, ends = bounds[:-1].floor().long(), bounds[1:].ceil().long()
            indices = starts + torch.arange(int((ends - starts).max()))
            self.register_buffer(f"weights{axis}", (indices < ends) / (ends - starts), persistent=False)
            self.register_buffer(f"indices{axis}", indices.minimum(ends - 1), persistent=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for axis in range(x.ndim - 2):
            windows = x.transpose(2 + axis, -1)[..., self.get_buffer(f"indices{axis}")]
            pooled = windows.amax(-1) if self._is_max else (windows * self.get_buffer(f"weights{axis}")).sum(-1)
            x = pooled.transpose(2 + axis, -1)
        return x
