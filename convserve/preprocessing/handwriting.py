"""A photo, scan or drawing of one character to MNIST's form: bold light ink, centred on black."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from convserve.errors import InputError
from convserve.items import Array, Sample
from convserve.preprocessing.image import ImagePreprocessor
from convserve.preprocessing.morphology import closing, dilate, pieces, thicken
from convserve.store.contract import ImageContract

DECODED_SIDE = 600
WORKING_SIDE = 400  # a pen line in a phone photo still shows at this size
BOX = 20 / 28  # the share of the image that MNIST gives to the character
STROKE = 0.115  # the least stroke width, as a share of the character's size
FAINTEST = 14  # grey levels between ink and paper, below which a page is blank
DARK_INK_ODDS = 1.5
RULED_SIDE = 120  # in a smaller image, a line from edge to edge is part of the character
INK = 0.3  # the share of the peak contrast at which ink begins


class HandwritingPreprocessor(ImagePreprocessor):
    def __init__(self, contract: ImageContract) -> None:
        super().__init__(contract)
        self._takes_own_size_as_is, self._least_side = False, DECODED_SIDE

    def _sized(self, image: Image.Image) -> Sample:
        if image.mode == "F":
            image = Image.fromarray((np.asarray(image) * 255 + 0.5).astype(np.uint8))
        return normalise_handwriting(image, *self.shape[1:])


def normalise_handwriting(page: Image.Image, height: int, width: int) -> Sample:
    shrink = -(-max(page.size) // WORKING_SIDE)
    ink = _find_ink(np.asarray(page.reduce(shrink) if shrink > 1 else page))
    character = _crop_to_character(ink)
    return _centred(_scaled(character, height * BOX, width * BOX), height, width)


def _find_ink(page: Array) -> Array:
    """How strongly each pixel stands out from the paper around it, from 0 to 1."""
    if max(page.shape) <= 64 and not (page[[0, -1]].any() or page[:, [0, -1]].any()):
        ink, noise = page.astype(np.float32), 0.0  # small and on pure black: there is no paper to remove
    else:
        ink, noise = _remove_paper(page)
    peak = float(ink.max())
    if peak < max(FAINTEST, 8 * noise):
        raise _blank()
    return ink / peak


def _remove_paper(page: Array) -> tuple[Array, float]:
    """Erase strokes to see the paper, shadows and all. Returns ink in grey levels, and the noise."""
    reach = max(2, max(page.shape) // 7)
    framed = _framed(page, reach)
    inside = np.s_[reach:-reach, reach:-reach]
    paper, board = closing(framed, reach)[inside], ~closing(~framed, reach)[inside]
    dark, light = (paper - page).astype(np.float32), (page - board).astype(np.float32)
    noise = float(np.median(np.abs(np.diff(page[::2].astype(np.int16), prepend=page[::2, :1]))))
    # Gaps between strokes stand out too, but they match the local median tone where strokes do not.
    above_usual = page - _local_median(page)
    as_light = _strength(np.minimum(light, above_usual) - 2 * noise, board)
    if as_light > DARK_INK_ODDS * _strength(np.minimum(dark, -above_usual) - 2 * noise, paper):
        ink = light
    else:
        # A shadow dims ink's contrast along with the paper. What is far darker still is the desk.
        lit: Array = paper / np.float32(max(1, paper.max()))
        ink = np.divide(dark, np.where(lit > 0.45, lit, 1.5 - lit), dtype=np.float32)
    ink = (ink - np.quantile(ink[::2, ::2], 0.4)).clip(0)
    if min(page.shape) >= RULED_SIDE:
        ink = _without_ruling(_without_ruling(ink).T).T
    return ink, noise


def _framed(page: Array, margin: int) -> Array:
    """Continue the paper past the edges: in its one tone if it has one, so that a tight crop loses no stroke."""
    border = np.concatenate([page[0], page[-1], page[:, 0], page[:, -1]])
    tone = np.median(border)
    if np.mean(np.abs(border - tone) < FAINTEST) > 0.55 and abs(np.median(page) - tone) < FAINTEST:
        return np.pad(page, margin, constant_values=tone)
    return np.pad(page, margin, mode="edge")


def _local_median(page: Array) -> Array:
    coarse = np.asarray(Image.fromarray(page).resize((32, 32), Image.Resampling.NEAREST))
    neighbours = sliding_window_view(np.pad(coarse, 8, mode="reflect"), (17, 17))[:, :, ::2, ::2]
    medians = np.sort(neighbours.reshape(32, 32, -1))[:, :, 40].astype(np.float32)
    return np.asarray(Image.fromarray(medians).resize(page.shape[::-1], Image.Resampling.BILINEAR))


def _strength(ink: Array, ground: Array) -> float:
    """The energy of the ink's edges where the ground is even, which it is not along a sheet's edge or a shadow's."""
    lightest, darkest = dilate(dilate(ground, 3, 0), 3, 1), ~dilate(dilate(~ground, 3, 0), 3, 1)
    ink = (ink - (lightest - darkest)).clip(0)
    return float(np.square(np.diff(ink, axis=0)).sum() + np.square(np.diff(ink, axis=1)).sum())


def _without_ruling(ink: Array) -> Array:
    """Subtract faint lines that run across the whole page, as on ruled or squared paper."""
    band = dilate(ink, max(1, len(ink) // 60), axis=0)  # the lines may slope a little
    lines = np.quantile(band[:, ::4], 0.2, axis=1, keepdims=True)
    cleaned: Array = (ink - np.where(lines < 0.6 * ink.max(), lines, 0)).clip(0)
    return cleaned


def _crop_to_character(ink: Array) -> Array:
    """Keep the main stroke and the pieces that belong to it; drop specks and marks along the edges."""
    mask = ink > INK
    owner, boxes = pieces(mask)
    inwards = [
        np.minimum(1, 8 * np.minimum(at + 1, side - at) / side)
        for at, side in zip(mask.nonzero(), ink.shape, strict=True)
    ]
    mass = np.bincount(owner, ink[mask] * (inwards[0] * inwards[1]) ** 2)
    top, left, bottom, right = boxes.T
    on_edge = (top == 0) | (left == 0) | (bottom == len(ink)) | (right == ink.shape[1])
    main = int((mass * np.where(on_edge, 0.5, 1)).argmax())
    kept = np.arange(len(mass)) == main
    candidates = mass > np.where(on_edge & ~on_edge[main], 0.1, 0.02) * mass[main]
    while True:
        box = top[kept].min(), left[kept].min(), bottom[kept].max(), right[kept].max()
        size = max(box[2] - box[0], box[3] - box[1])
        if len(mass) == 1:
            break
        distance = np.maximum.reduce([top - box[2], left - box[3], box[0] - bottom, box[1] - right])
        # A heavier piece, such as the bar of a 5, may lie further off than a speck.
        near = candidates & ~kept & (distance <= size * np.minimum(0.08 + mass / mass[main], 0.5))
        if not near.any():
            break
        kept |= near
    if size < max(4, max(ink.shape) / 50):
        raise _blank()
    mask[mask] = kept[owner]
    crop = np.s_[box[0] : box[2], box[1] : box[3]]
    ink, mask = ink[crop], mask[crop]
    if size > 40:  # large enough that a pen's uneven pressure shows: make the stroke solid
        return np.where(mask, np.minimum(ink / np.median(ink[mask]), 1), np.float32(0))
    return np.where(thicken(mask, 1), ink, np.float32(0))


def _scaled(ink: Array, height: float, width: float) -> Array:
    """Fit the box, with thin strokes thickened first so that shrinking does not fade them."""
    outline = np.abs(np.diff(ink, axis=0, prepend=0, append=0)).sum()
    outline += np.abs(np.diff(ink, axis=1, prepend=0, append=0)).sum()
    stroke = 2.55 * ink.sum() / outline  # area over half the perimeter; steps overstate a curve by 4/pi
    lacking = (STROKE * max(ink.shape) - stroke) / (1 - STROKE) / max(ink.shape)
    if lacking > 0.015:
        fine = _resized(ink, 100 / max(ink.shape))
        radius = round(lacking * 100 / 2)
        ink = thicken(np.pad(fine, radius), radius)
    small = _resized(ink, min(height / ink.shape[0], width / ink.shape[1]))
    scaled: Array = small / small.max()
    return scaled


def _resized(ink: Array, scale: float) -> Array:
    size = max(1, round(ink.shape[1] * scale)), max(1, round(ink.shape[0] * scale))
    if size == ink.shape[::-1]:
        return ink
    return np.asarray(Image.fromarray(ink.astype(np.float32)).resize(size, Image.Resampling.HAMMING))


def _centred(ink: Array, height: int, width: int) -> Sample:
    def offset(profile: Array, side: int) -> int:
        centre = float(profile @ np.arange(len(profile)) / profile.sum())
        return min(max(round((side - 1) / 2 - centre), 0), side - len(profile))

    top, left = offset(ink.sum(axis=1), height), offset(ink.sum(axis=0), width)
    sample = np.zeros((1, height, width), np.float32)
    sample[0, top : top + ink.shape[0], left : left + ink.shape[1]] = ink
    return sample


def _blank() -> InputError:
    return InputError(
        "The image is blank: no writing stands out from the background. "
        "Send a picture of one character, taken closer or written more boldly."
    )
