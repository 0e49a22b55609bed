"""Curves and signals as SVG, each with axes and a scale."""

import math
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

import numpy as np

from convserve.items import Array

LINE_COLOURS = ("#3b82f6", "#ef4444", "#10b981", "#d97706", "#8b5cf6", "#0891b2", "#db2777", "#6b7280")
LEFT, RIGHT, TOP, BOTTOM = 44, 14, 8, 32  # These margins hold the scales.


class Axis(NamedTuple):
    low: float
    high: float
    ticks: list[float]

    @classmethod
    def between(cls, low: float, high: float, most_steps: int, least_step: float = 0) -> "Axis":
        """Its ticks are round numbers."""
        if high <= low:
            low, high = low - (abs(low) or 1) / 10, high + (abs(high) or 1) / 10
        rough = max((high - low) / most_steps, least_step)
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        return cls(low, high, [index * step for index in range(math.ceil(low / step), math.floor(high / step) + 1)])

    def share(self, values: Array | Sequence[float]) -> Array:
        return np.asarray(np.subtract(values, self.low) / (self.high - self.low), float)


def curve(name: str, epochs: Sequence[float], values: Sequence[float]) -> str:
    """An accuracy is drawn in percent, up to 100, and a loss from 0."""
    is_accuracy = name.endswith("accuracy")
    shown = np.array(values) * (100 if is_accuracy else 1)
    low, high = (min(95, 5 * (shown.min() // 5)), 100) if is_accuracy else (min(0, shown.min()), shown.max())
    across, up = Axis.between(0, epochs[-1], 6, least_step=1), Axis.between(low, high, 5)
    title = name.replace("_", " ").capitalize() + (", in percent" if is_accuracy else "")
    drawing = _plot(title, (335, 180), across, "epoch", up, [(np.array(epochs), shown)])
    return f"<figure><figcaption>{escape(title)}</figcaption>{drawing}</figure>"


def scale_of(signals: Sequence[Array]) -> Axis:
    """Signals share one scale, since how strong one is often tells its class."""
    drawn = [signal[: len(LINE_COLOURS)] for signal in signals]
    return Axis.between(float(min(map(np.min, drawn))), float(max(map(np.max, drawn))), 5)


def signal(sample: Array, scale: Axis) -> str:
    """A long signal is thinned to its lowest and highest value at each point, so that no spike is lost."""
    width, steps = 170, sample.shape[1]
    channels, at = sample[: len(LINE_COLOURS)], np.arange(steps)
    if steps > 2 * width:
        starts = np.linspace(0, steps, width, endpoint=False).astype(int)
        ends = [extreme.reduceat(channels, starts, axis=1) for extreme in (np.minimum, np.maximum)]
        channels, at = np.stack(ends, axis=2).reshape(len(channels), -1), starts.repeat(2)
    across = Axis.between(0, steps, 3, least_step=1)
    return _plot("A signal", (width, 125), across, "step", scale, [(at, channel) for channel in channels])


def _plot(
    title: str, size: tuple[int, int], across: Axis, across_name: str, up: Axis, lines: list[tuple[Array, Array]]
) -> str:
    width, height = size
    right, bottom = width - RIGHT, height - BOTTOM

    def x(values: Array | Sequence[float]) -> list[float]:
        return list((LEFT + (right - LEFT) * across.share(values)).round(1).tolist())

    def y(values: Array | Sequence[float]) -> list[float]:
        return list((bottom - (bottom - TOP) * up.share(values)).round(1).tolist())

    parts = [f'<path class="axes" d="M{LEFT} {TOP}V{bottom}H{right}"/>']
    for tick, at in zip(up.ticks, y(up.ticks), strict=True):
        parts.append(f'<path class="grid" d="M{LEFT} {at}H{right}"/>')
        parts.append(f'<text class="up" x="{LEFT - 4}" y="{at + 4:.1f}">{tick:.6g}</text>')
    for tick, at in zip(across.ticks, x(across.ticks), strict=True):
        parts.append(f'<path class="axes" d="M{at} {bottom}v3"/><text x="{at}" y="{bottom + 14}">{tick:.6g}</text>')
    parts.append(f'<text x="{(LEFT + right) / 2}" y="{height - 4}">{across_name}</text>')
    for (places, values), colour in zip(lines, LINE_COLOURS, strict=False):
        points = [f"{left:g},{top:g}" for left, top in zip(x(places), y(values), strict=True)]
        parts.append(f'<polyline points="{" ".join([points[0], *points])}" stroke="{colour}"/>')  # One point is a dot.
    return (
        f'<svg width="{width}" viewBox="0 0 {width} {height}" role="img" aria-label="{escape(title)}">'
        f"{''.join(parts)}</svg>"
    )
