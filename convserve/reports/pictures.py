"""Samples and feature maps as small pictures, for reports, logs and `inspect`."""

import numpy as np
from PIL import Image, ImageDraw

from convserve.items import Array
from convserve.reports.plots import LINE_COLOURS

NEGATIVE, POSITIVE = np.array([37, 99, 235]), np.array([220, 38, 38])


def as_image(sample: Array) -> Image.Image:
    pixels = np.rint(sample.clip(0, 1) * 255).astype(np.uint8).transpose(1, 2, 0)
    return Image.fromarray(pixels[..., 0] if len(sample) == 1 else pixels)


def picture(sample: Array, height: int = 84, width: int | None = None) -> Image.Image:
    """An image with its pixels enlarged, or a signal with a line per channel."""
    if sample.ndim == 3:
        image = as_image(sample).convert("RGB")
        resample = Image.Resampling.NEAREST if height > image.height else Image.Resampling.BOX
        return image.resize((max(1, round(height * image.width / image.height)), height), resample)
    width = width or 2 * height
    canvas = Image.new("RGB", (2 * width, 2 * height), "#f8fafc")  # drawn large, then shrunk, for smooth lines
    x = np.linspace(4, canvas.width - 4, sample.shape[1])
    heights = (sample - sample.min()) / (np.ptp(sample) or 1)
    for channel, y in enumerate(canvas.height - 4 - heights * (canvas.height - 8)):
        ImageDraw.Draw(canvas).line(np.column_stack([x, y]).ravel().tolist(), LINE_COLOURS[channel % 8], 3)
    return canvas.reduce(2)


def feature_maps(maps: Array, width: int, limit: float | None = None, most: int = 64) -> Image.Image:
    """Red above zero and blue below: a tile per channel of an image, or a row per channel of a signal."""
    maps = np.atleast_2d(maps)[:most]
    strength = (maps / (limit or np.quantile(np.abs(maps), 0.995) or 1)).clip(-1, 1)[..., None]
    colours = (255 + np.abs(strength) * (np.where(strength < 0, NEGATIVE, POSITIVE) - 255)).astype(np.uint8)
    if maps.ndim == 2:
        return Image.fromarray(colours).resize((width, max(24, 2 * len(maps))), Image.Resampling.NEAREST)
    columns = 10 if len(maps) <= 20 else 16
    side = width // columns
    tall = max(2, side * maps.shape[1] // maps.shape[2])
    sheet = Image.new("RGB", (width, tall * -(-len(maps) // columns)), "#e2e8f0")
    for index, tile in enumerate(colours):
        enlarged = Image.fromarray(tile).resize((side - 1, tall - 1), Image.Resampling.NEAREST)
        sheet.paste(enlarged, (index % columns * side, index // columns * tall))
    return sheet
