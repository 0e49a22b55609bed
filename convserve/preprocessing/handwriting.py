"""A photo, scan or drawing of one character to MNIST's form: bold light ink, centred on black."""

import numpy as np
from PIL import Image

from convserve.errors import InputError
from convserve.items import Array, Sample
from convserve.preprocessing.image import ImagePreprocessor
from convserve.preprocessing.morphology import padded, pieces, thicken
from convserve.preprocessing.paper import FAINTEST, SMALL_PAGE, drawn_ink, ink_and_noise
from convserve.store.contract import ImageContract

DECODED_SIDE = 600
WORKING_SIDE = 400  # a pen line in a phone photo still shows at this size
KEPT_STROKE = 6  # A drawing is shrunk until its strokes are about this wide.
BOX = 20 / 28  # the share of the image that MNIST gives to the character
STROKE = 0.115  # the least stroke width, as a share of the character's size
SMALLEST, LARGEST_SOFT = 4, 40  # These are sizes of a character. In a larger one, uneven pressure shows.
INK = 0.3  # the share of the peak contrast at which ink begins


class HandwritingPreprocessor(ImagePreprocessor):
    def __init__(self, contract: ImageContract) -> None:
        super().__init__(contract)
        self._takes_own_size_as_is, self._least_side = False, DECODED_SIDE

    def _sized(self, image: Image.Image) -> Sample:
        if image.mode == "F":
            image = Image.fromarray((np.asarray(image) * 255 + 0.5).astype(np.uint8))
        return normalise_handwriting(image, *self.shape[1:], shrinks_drawings=self._contract.preprocessing >= 5)

    def stacked(self, values: Array) -> Array | None:
        if values.dtype != np.uint8 or max(self._size) > LARGEST_SOFT:
            return None
        pages, sides = values[:, 0], self.shape[1:]
        lone = _lone_strokes_on_black(pages) if len(pages) > 1 else {}
        try:
            return np.array(
                [
                    _placed(lone[at], *sides) if at in lone else normalise_handwriting(Image.fromarray(page), *sides)
                    for at, page in enumerate(pages)
                ]
            )
        except InputError:
            return None


def normalise_handwriting(page: Image.Image, height: int, width: int, *, shrinks_drawings: bool = False) -> Sample:
    shrink = -(-max(page.size) // WORKING_SIDE)
    pixels = _pixels(page.reduce(shrink) if shrink > 1 else page, np.uint8)
    ink = _of_a_bold_drawing(pixels) if shrinks_drawings and max(pixels.shape) > SMALL_PAGE else None
    return _placed(_crop_to_character(_find_ink(pixels) if ink is None else ink), height, width)


def _of_a_bold_drawing(page: Array) -> Array | None:
    """Return its ink at a size that still leaves each stroke a few pixels. It has no paper or ruling to remove."""
    if (ink := drawn_ink(page)) is None or ink.max() < FAINTEST:
        return None
    rows, columns = (lines.astype(np.int16) for lines in (ink[::4], ink.T[::4]))
    edges = np.abs(rows[:, 1:] - rows[:, :-1]).sum() + np.abs(columns[:, 1:] - columns[:, :-1]).sum()
    stroke = float(rows.sum() + columns.sum()) / max(1, int(edges))
    if (shrink := int(stroke / KEPT_STROKE)) < 2:
        return None
    small = _pixels(Image.fromarray(ink).reduce(shrink), np.uint8)
    strengths: Array = small / np.float32(small.max())
    return strengths


def _lone_strokes_on_black(pages: Array) -> dict[int, Array]:
    """Crop those of many small pages that hold one piece on pure black. Their borders part them in one tall image."""
    _, height, width = pages.shape
    peaks, borders = pages.max(axis=(1, 2)), pages[:, [0, -1]].max(axis=(1, 2)) | pages[:, :, [0, -1]].max(axis=(1, 2))
    places = np.flatnonzero((peaks >= FAINTEST) & (borders == 0))
    if not len(places):
        return {}
    ink = (pages[places] / peaks[places, None, None].astype(np.float32)).reshape(-1, width)
    mask = ink > INK
    boxes = pieces(mask)[1]
    ink *= thicken(mask, 1)
    page_of = boxes[:, 0] // height
    is_usable = (np.bincount(page_of)[page_of] == 1) & ((boxes[:, 2:] - boxes[:, :2]).max(axis=1) >= SMALLEST)
    found = zip(places[page_of[is_usable]].tolist(), boxes[is_usable].tolist(), strict=True)
    return {place: ink[top:bottom, left:right].copy() for place, (top, left, bottom, right) in found}


def _placed(character: Array, height: int, width: int) -> Sample:
    return _centred(_scaled(character, height * BOX, width * BOX), height, width)


def _pixels(image: Image.Image, dtype: type) -> Array:
    return np.ndarray((image.height, image.width), dtype, image.tobytes())


def _find_ink(page: Array) -> Array:
    """How strongly each pixel stands out from the paper around it, from 0 to 1."""
    ink, noise = ink_and_noise(page)
    peak = float(ink.max())
    if peak < max(FAINTEST, 8 * noise):
        raise _blank()
    ink /= peak
    return ink


def _crop_to_character(ink: Array) -> Array:
    mask = ink > INK
    owner, boxes = pieces(mask)
    if len(boxes) > 1:
        kept = _of_the_character(ink, mask, owner, boxes)
        mask[mask] = kept[owner]
        boxes = _box_around(boxes[kept])[None]
    top, left, bottom, right = boxes[0].tolist()
    size = max(bottom - top, right - left)
    if size < max(SMALLEST, max(ink.shape) / 50):
        raise _blank()
    ink, mask = ink[top:bottom, left:right], mask[top:bottom, left:right]
    if size <= LARGEST_SOFT:
        return np.where(thicken(mask, 1), ink, 0)
    pressures = np.sort(ink[mask])
    usual = (pressures[len(pressures) // 2] + pressures[(len(pressures) - 1) // 2]) / 2
    solid: Array = (ink / usual).clip(0, 1) * mask
    return solid


def _of_the_character(ink: Array, mask: Array, owner: Array, boxes: Array) -> Array:
    """Choose the main stroke and the pieces that belong to it, but no speck and no mark along the edges."""
    from_top, from_left = (
        np.minimum(1, 8 * np.minimum(np.arange(1, n + 1), np.arange(n, 0, -1)) / n) for n in ink.shape
    )
    rows, columns = np.divmod(np.flatnonzero(mask), ink.shape[1])
    mass = np.bincount(owner, ink[mask] * (from_top[rows] * from_left[columns]) ** 2)
    top, left, bottom, right = boxes.T
    on_edge = (top == 0) | (left == 0) | (bottom == len(ink)) | (right == ink.shape[1])
    main = int((mass * np.where(on_edge, 0.5, 1)).argmax())
    kept: Array = np.arange(len(mass)) == main
    candidates = mass > np.where(on_edge & ~on_edge[main], 0.1, 0.02) * mass[main]
    while (candidates := candidates & ~kept).any():
        box = _box_around(boxes[kept])
        size = max(box[2] - box[0], box[3] - box[1])
        distance = np.maximum.reduce([top - box[2], left - box[3], box[0] - bottom, box[1] - right])
        # A heavier piece, such as the bar of a 5, may lie further off than a speck.
        near = candidates & (distance <= size * np.minimum(0.08 + mass / mass[main], 0.5))
        if not near.any():
            break
        kept |= near
    return kept


def _box_around(boxes: Array) -> Array:
    return np.concatenate([boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0)])


def _scaled(ink: Array, height: float, width: float) -> Array:
    """Fit the box, with thin strokes thickened first so that shrinking does not fade them."""
    stroke = float(2.55 * ink.sum()) / _outline(ink)  # area over half the perimeter; steps overstate a curve by 4/pi
    lacking = (STROKE * max(ink.shape) - stroke) / (1 - STROKE) / max(ink.shape)
    if lacking > 0.015:
        fine = _resized(ink, 100 / max(ink.shape))
        radius = round(lacking * 100 / 2)
        ink = thicken(padded(fine, radius, radius), radius)
    small = _resized(ink, min(height / ink.shape[0], width / ink.shape[1]))
    scaled: Array = small / small.max()
    return scaled


def _outline(ink: Array) -> float:
    """Add up the steps between neighbours. Each is the larger value twice, less both."""
    flat, stride = padded(ink, 1, 1).ravel(), ink.shape[1] + 2
    larger = np.maximum(flat[stride:], flat[:-stride]), np.maximum(flat[1:], flat[:-1])
    return float(2 * np.concatenate(larger).sum(dtype=np.float64) - 4 * flat.sum(dtype=np.float64))


def _resized(ink: Array, scale: float) -> Array:
    size = max(1, round(ink.shape[1] * scale)), max(1, round(ink.shape[0] * scale))
    if size == ink.shape[::-1]:
        return ink
    image = Image.frombytes("F", (ink.shape[1], ink.shape[0]), ink.tobytes())
    return _pixels(image.resize(size, Image.Resampling.HAMMING), np.float32)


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
