"""Telling ink from the paper, the board or the canvas that it lies on."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from convserve.items import Array
from convserve.preprocessing.morphology import closing, dilate, padded

FAINTEST = 14  # grey levels between ink and paper, below which a page is blank
DARK_INK_ODDS = 1.5
SMALL_PAGE = 64  # A page with no longer side is about a sample's size already.
RULED_SIDE = 120  # in a smaller image, a line from edge to edge is part of the character
PAPER_SHARE = 0.4  # At least this much of a page holds no ink.
COARSE = 32  # The usual tone is found on a grid of this side.
# For each row or column of the grid, these list the nine that are near it, and say how often each is listed.
NEAR = sliding_window_view(np.pad(np.arange(COARSE), 8, mode="reflect"), 17)[:, ::2]
TIMES_NEAR = np.eye(COARSE, dtype=np.float32)[NEAR].sum(axis=1)
MIDDLE = NEAR.shape[1] ** 2 // 2


def ink_and_noise(page: Array) -> tuple[Array, float]:
    """Return how far each pixel stands out from the paper around it, and the noise, both in grey levels."""
    if max(page.shape) <= SMALL_PAGE and not any(_border(page)):
        return page.astype(np.float32), 0.0  # small and on pure black: there is no paper to remove
    reach, noise, usual = _reach(page), _noise(page), _local_medians(page)
    ink = None if noise else _off_a_canvas(page, usual)
    if ink is None:
        ink = _off_paper(page, usual, reach, noise)
    if _has_few_zeros(sampled := ink[::2, ::2], PAPER_SHARE):
        ink = (ink - np.quantile(sampled, PAPER_SHARE)).clip(0)
    if min(page.shape) >= RULED_SIDE:
        ink = _without_ruling(_without_ruling(ink).T).T
    return ink, noise


def drawn_ink(page: Array) -> Array | None:
    """Return the ink in grey levels if the page is strokes on its lightest or darkest tone, clear of the edges."""
    border, tone = _border(page), int(page[0, 0])
    if border.count(tone) < len(border):
        return None
    reach = _reach(page)
    step = max(1, reach // 8)
    steps_in_reach = ((2 * reach + 1) // step - 1) // 2
    has_no_blot = dilate(page[::step, ::step] == tone, steps_in_reach, steps_in_reach).all()
    if has_no_blot and tone == page.max():
        return tone - page
    return page - tone if has_no_blot and tone == page.min() else None


def _reach(page: Array) -> int:
    """A stroke is narrower than twice this."""
    return max(2, int(max(page.shape)) // 7)


def _border(page: Array) -> bytes:
    pixels, width = page.tobytes(), page.shape[1]
    return pixels[:width] + pixels[-width:] + pixels[::width] + pixels[width - 1 :: width]


def _noise(page: Array) -> float:
    """Return the median step between neighbours."""
    rows = page[::2]
    steps = np.maximum(rows[:, 1:], rows[:, :-1]) - np.minimum(rows[:, 1:], rows[:, :-1])
    return _median_tone(padded(steps, 0, 1)[:, :-1]) if 2 * np.count_nonzero(steps) >= rows.size else 0.0


def _median_tone(tones: Array) -> float:
    middles = np.bincount(tones.ravel()).cumsum().searchsorted([(tones.size - 1) // 2, tones.size // 2], "right")
    return float(middles.sum() / 2)


def _local_medians(page: Array) -> Array:
    """Return the usual tone around each point of the grid. Where most tones are the corner's, none is sorted."""
    coarse = np.asarray(Image.fromarray(page).resize((COARSE, COARSE), Image.Resampling.NEAREST))
    medians = np.full(coarse.shape, page[0, 0], np.float32)
    rows, columns = (TIMES_NEAR @ (coarse != page[0, 0]) @ TIMES_NEAR.T > MIDDLE).nonzero()
    if len(rows):
        neighbours = coarse.T[NEAR].transpose(0, 2, 1)[:, NEAR][columns, rows].reshape(len(rows), -1)
        medians[rows, columns] = np.sort(neighbours.astype(np.int32))[:, MIDDLE]  # NumPy sorts 32 bits with vectors.
    return medians


def _has_few_zeros(ink: Array, share: float) -> bool:
    """If this is false, the quantile at that share is zero, and need not be sought."""
    return bool(np.count_nonzero(ink == 0) < share * ink.size + 2)


def _off_a_canvas(page: Array, usual: Array) -> Array | None:
    """Return what `_off_paper` would for a drawing, where its usual tone is certain to be the canvas's."""
    ink = drawn_ink(page) if (usual == page[0, 0]).all() else None
    return None if ink is None else ink.astype(np.float32)


def _off_paper(page: Array, usual: Array, reach: int, noise: float) -> Array:
    """Erase strokes to see the paper, shadows and all."""
    framed = _framed(page, 2 * reach)
    paper, board = closing(framed, reach).copy(), ~closing(~framed, reach)
    dark, light = (paper - page).astype(np.float32), (page - board).astype(np.float32)
    # Gaps between strokes stand out too, but they match the local median tone where strokes do not.
    height, width = page.shape
    above_usual = page - np.asarray(Image.fromarray(usual).resize((width, height), Image.Resampling.BILINEAR))
    as_light = _strength(np.minimum(light, above_usual) - 2 * noise, board)
    if as_light and as_light > DARK_INK_ODDS * _strength(np.minimum(dark, -above_usual) - 2 * noise, paper):
        return light
    # A shadow dims ink's contrast along with the paper. What is far darker still is the desk.
    lit: Array = paper / np.float32(max(1, paper.max()))
    dark /= lit if lit.min() > 0.45 else np.where(lit > 0.45, lit, 1.5 - lit)
    return dark


def _framed(page: Array, margin: int) -> Array:
    """Continue the paper past the edges: in its one tone if it has one, so that a tight crop loses no stroke."""
    border = np.frombuffer(_border(page), np.uint8)
    tone = _median_tone(border)
    is_even = np.mean(np.abs(border - tone) < FAINTEST) > 0.55
    if (border == tone).all() or (is_even and abs(_median_tone(page) - tone) < FAINTEST):
        return padded(page, margin, margin, int(tone))
    return np.pad(page, margin, mode="edge")


def _strength(ink: Array, ground: Array) -> float:
    """The energy of the ink's edges where the ground is even, which it is not along a sheet's edge or a shadow's."""
    if ground.min() < ground.max():
        ink = ink - (dilate(ground, 3, 3) - ~dilate(~ground, 3, 3))
    ink = ink.clip(0)
    return float(np.square(ink[1:] - ink[:-1]).sum() + np.square(ink[:, 1:] - ink[:, :-1]).sum())


def _without_ruling(ink: Array) -> Array:
    """Subtract faint lines that run across the whole page, as on ruled or squared paper."""
    sampled, share = ink[:, ::4], 0.2
    if not _has_few_zeros(sampled.max(axis=0), share):
        return ink
    band = dilate(sampled, max(1, len(ink) // 60), 0)  # the lines may slope a little
    lines = np.quantile(band, share, axis=1, keepdims=True)
    cleaned: Array = (ink - np.where(lines < 0.6 * ink.max(), lines, 0)).clip(0)
    return cleaned
