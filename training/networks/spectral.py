"""The spectral front end. It is a fixed convolution, so every format takes raw samples and exports it as it is."""

import math

import torch
from torch import nn
from torch.nn import functional

SILENCE = 1e-12  # It is a power, of a signal that was normalised to 1.


class LogPower(nn.Module):
    """Turns [channel, step] into the logarithm of the power in [channel, band, time].

    The floor follows each sample's own level. So padding looks the same in a loud clip as in a quiet one, and no
    logarithm is taken of rounding errors, on which engines disagree.
    """

    waves: torch.Tensor
    bank: torch.Tensor | None

    def __init__(
        self, frame: int, hop: int, averaged: int, bank: torch.Tensor | None, floor: float, level_share: float
    ) -> None:
        super().__init__()
        self._hop, self._averaged, self._floor, self._level_share = hop, averaged, floor, level_share
        self.register_buffer("waves", _windowed_waves(frame), persistent=False)
        self.register_buffer("bank", bank, persistent=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        channels, length = int(x.shape[1]), int(x.shape[2])
        parts = functional.conv1d(x.reshape(-1, 1, length), self.waves, stride=self._hop)
        cosines, sines = torch.split(parts * parts, len(self.waves) // 2, 1)
        power = cosines + sines
        if self._averaged > 1:
            power = functional.avg_pool1d(power, self._averaged)
        if self.bank is not None:
            power = self.bank @ power
        level = power.mean((1, 2), keepdim=True) + SILENCE
        logarithm: torch.Tensor = (power / level + self._floor).log() + self._level_share * level.log()
        return logarithm.reshape(-1, channels, int(power.shape[1]), int(power.shape[2]))

    def multiply_adds(self, output: torch.Size) -> int:
        _, channels, _, times = output
        banding = 0 if self.bank is None else self.bank.numel()
        return channels * times * (self._averaged * self.waves.numel() + banding)


def _windowed_waves(frame: int) -> torch.Tensor:
    """Return a cosine and a sine for each frequency, scaled so that white noise keeps its power."""
    window = torch.hann_window(frame, dtype=torch.float64)
    angles = torch.outer(torch.arange(frame // 2 + 1), torch.arange(frame)).double() * 2 * math.pi / frame
    return (torch.cat([angles.cos(), angles.sin()]) * window / window.square().sum().sqrt()).float()[:, None]


def mel_bank(frame: int, bands: int, knee: float) -> torch.Tensor:
    """Return [band, frequency]: triangles that are evenly spaced below `knee`, a share of the rate, and widen above."""
    mels = torch.linspace(0, math.log1p(0.5 / knee), bands + 2, dtype=torch.float64)
    corners = (frame * knee * mels.expm1())[:, None]
    offsets = torch.arange(frame // 2 + 1) - corners[1:-1]
    reaches = corners.diff(dim=0).clamp(min=1)  # A narrower triangle could fall between two frequencies.
    triangles = (1 - torch.maximum(-offsets / reaches[:-1], offsets / reaches[1:])).clamp(min=0)
    return (triangles / triangles.sum(1, keepdim=True)).float()
