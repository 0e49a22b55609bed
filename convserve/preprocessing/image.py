"""Images and pixel arrays to the model's channels and size."""

from typing import Any

import numpy as np
from PIL import Image

from convserve.items import Array, Item, Sample, Signal
from convserve.preprocessing.pixels import WHITE, unit_pixels, upright_and_opaque
from convserve.preprocessing.preprocessor import Preprocessor
from convserve.reading.arrays import channels_first
from convserve.reading.images import ImageFile, decode, dim_planes, plain_png, viewed
from convserve.reading.images.levels import unit_floats
from convserve.reading.images.profiles import turned_like
from convserve.store.contract import ImageContract

BYTES_PER_PIXEL = 10  # This covers a decoded image and its working copies.
BYTES_PER_DEEP_PIXEL = 64
MOST_DEEP_PIXELS = 16_000_000  # A larger image is not decoded through floats in colour.
GREY_OF_COLOURS = np.array([0.299, 0.587, 0.114], np.float32)  # Pillow uses the same weights.
DRAFT_MARGIN = 4  # A JPEG decoded at reduced size keeps this many pixels for each of the model's, each way.
LARGE_DRAFT_MARGIN, SMALL_SIDE = 2, 128  # From preprocessing 4, a model with a longer side keeps fewer.
LARGEST_WHOLE_JPEG = 53_000_000  # pixels; a larger one, once turned, would not fit a request's memory
LARGEST_TOGETHER = 128 * 128  # Above this, a call's fixed cost no longer matters.


class ImagePreprocessor(Preprocessor):
    def __init__(self, contract: ImageContract) -> None:
        super().__init__(contract.shape)
        self._contract = contract
        self._mode = "L" if contract.shape[0] == 1 else "RGB"
        self._is_as_viewed = contract.preprocessing >= 3
        # A `resize` repeats another library's pixels, and those libraries decode the whole picture.
        self._decodes_at_reduced_size = contract.preprocessing == 2 or (self._is_as_viewed and not contract.resize)
        self._size = contract.shape[2], contract.shape[1]
        self._takes_own_size_as_is = contract.resize in (None, contract.shape[1:])
        side = int(max(np.max(contract.resize or 0), *contract.shape))
        self._least_side = side * (
            LARGE_DRAFT_MARGIN if contract.preprocessing >= 4 and side > SMALL_SIDE else DRAFT_MARGIN
        )

    def cost(self, item: Item) -> int:
        file = item.value
        if type(file) is not ImageFile:
            return super().cost(item)
        floats = min(file.pixels, MOST_DEEP_PIXELS) * BYTES_PER_DEEP_PIXEL if file.is_deep else 0
        return self._sample_bytes + file.pixels * max(BYTES_PER_PIXEL, file.bytes_per_pixel) + floats

    def _samples(self, item: Item) -> list[Item]:
        value = item.value
        if type(value) is ImageFile:
            sample = self._of_file(value)
        elif isinstance(value, Image.Image):
            sample = self._of_image(viewed(value) if self._is_as_viewed else value)
        else:
            sample = self._of_array(value)
        return [self._holding(item, sample)]

    def _of_file(self, file: ImageFile) -> Sample:
        is_too_large_whole = self._is_as_viewed and file.pixels > LARGEST_WHOLE_JPEG
        least_side = self._least_side if self._decodes_at_reduced_size or is_too_large_whole else None
        image = decode(file, least_side, self._mode, as_viewed=self._is_as_viewed)
        if file.is_deep and self._is_as_viewed and (planes := dim_planes(file, image)):
            return self._of_planes(planes)
        return self._of_image(image)

    def _of_planes(self, planes: list[Image.Image]) -> Sample:
        """Pillow has floats only in grey, so each colour is fitted as a grey image."""
        if len(planes) == 1:
            return self._of_image(planes[0])
        if self._mode == "RGB":
            return np.stack([self._of_image(plane)[0] for plane in planes])
        grey = np.dstack([np.asarray(plane) for plane in planes]) @ GREY_OF_COLOURS
        return self._of_image(turned_like(planes[0], Image.fromarray(grey)))

    def _of_array(self, value: Array | Signal) -> Sample:
        if isinstance(value, Signal):
            value = value.values[0] if value.is_row else value.values.T
        pixels = unit_pixels(channels_first(value, self._contract))
        if len(pixels) == self.shape[0] and self._takes_own_size_as_is:
            return pixels
        rounded = np.rint(pixels * WHITE).astype(np.uint8)
        return self._of_image(Image.fromarray(rounded[0] if len(rounded) == 1 else rounded.transpose(1, 2, 0)))

    def _of_image(self, image: Image.Image) -> Sample:
        is_bare_pixels = image.mode == self._mode and not (image.format or image.info or 0 in image.size)
        return self._sized(
            image if is_bare_pixels else upright_and_opaque(image, self._mode, self._contract.background)
        )

    def _sized(self, image: Image.Image) -> Sample:
        channels, height, width = self.shape
        if image.size != self._size or not self._takes_own_size_as_is:
            image = _resize(image, self._contract)
        if image.mode == "F":
            return np.repeat(np.asarray(image)[None], channels, axis=0)
        return _of_bytes(np.frombuffer(image.tobytes(), np.uint8).reshape(height, width, channels).transpose(2, 0, 1))

    def stacked(self, values: Array) -> Array | None:
        if not self._takes_own_size_as_is:
            return None
        return _of_bytes(values) if values.dtype == np.uint8 else unit_floats(values)

    def _together(self, values: list[Any]) -> dict[int, Sample]:
        if self._size[0] * self._size[1] > LARGEST_TOGETHER:
            return {}
        form = plain_png.Form.of_shape(self.shape)
        pngs = {
            at: file.content for at, file in enumerate(values) if type(file) is ImageFile and file.plain_form == form
        }
        if not pngs:
            return super()._together(values)
        pixels = plain_png.decode_together(list(pngs.values()), form)
        samples = None if pixels is None else self.stacked(pixels)
        return {} if samples is None else dict(zip(pngs, samples, strict=True))


def _of_bytes(pixels: Array) -> Sample:
    return np.divide(pixels, WHITE, order="C")


def _resize(image: Image.Image, contract: ImageContract) -> Image.Image:
    _, height, width = contract.shape
    resample = Image.Resampling[contract.interpolation.upper()]  # Pillow antialiases when it shrinks
    if isinstance(contract.resize, tuple):
        return _centre(image.resize(contract.resize[::-1], resample), width, height, contract.odd_margin)
    if contract.resize:
        return _centre(_with_shorter_side(image, contract.resize, resample), width, height, contract.odd_margin)
    if contract.fit == "stretch":
        return image.resize((width, height), resample, reducing_gap=8)
    if contract.fit == "crop":
        scale = min(image.width / width, image.height / height)
        left, top = max(0, image.width - width * scale) / 2, max(0, image.height - height * scale) / 2
        box = (left, top, image.width - left, image.height - top)
        return image.resize((width, height), resample, box, reducing_gap=8)
    scale = min(width / image.width, height / image.height)
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    colour = float(contract.background == "white") if image.mode == "F" else contract.background
    canvas = Image.new(image.mode, (width, height), colour)
    corner = (width - size[0]) // 2, (height - size[1]) // 2
    canvas.paste(image.resize(size, resample, reducing_gap=8), corner)
    return canvas


def _with_shorter_side(image: Image.Image, shorter: int, resample: Image.Resampling) -> Image.Image:
    """The result is, pixel for pixel, that of torchvision's Resize."""
    kept = [min(side, 8 * min(image.size)) for side in image.size]  # a long strip would grow enormous
    image = _centre(image, kept[0], kept[1], "round")
    size = int(shorter * image.width / min(kept)), int(shorter * image.height / min(kept))
    return image.resize(size, resample)


def _centre(image: Image.Image, width: int, height: int, odd_margin: str) -> Image.Image:
    margins = image.width - width, image.height - height
    left, top = (margin // 2 if odd_margin == "floor" else round(margin / 2) for margin in margins)
    return image.crop((left, top, left + width, top + height))
