"""Image files: their headers at once, and their pixels when a preprocessor asks."""

import io
import struct
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from PIL import (
    BmpImagePlugin,
    GifImagePlugin,
    Image,
    JpegImagePlugin,
    PngImagePlugin,
    TiffImagePlugin,
    WebPImagePlugin,
)

from convserve.errors import ConvserveError, InputError
from convserve.items import Item
from convserve.reading.images import depths, jpeg, memory, plain_png, tiff
from convserve.reading.images.profiles import conversion_for, in_srgb, orientation, turned_like
from convserve.reading.options import ReadOptions


def _open_heic(stream: io.BytesIO) -> Image.Image:
    """This and AVIF's decoder are large, so they load with the first such file."""
    try:
        from pi_heif.as_plugin import HeifImageFile
    except ImportError:  # A TorchServe's environment is filled by hand.
        raise ConvserveError("Reading HEIC needs a package that is missing: pip install pi-heif") from None
    image: Image.Image = HeifImageFile(stream)
    return image


def _open_avif(stream: io.BytesIO) -> Image.Image:
    from PIL.AvifImagePlugin import AvifImageFile

    return AvifImageFile(stream)


Decoder = Callable[[io.BytesIO], Image.Image]
# Calling these directly, not Image.open, leaves no other decoder in reach and lets our pixel limit
# stand in for Pillow's.
DECODERS: dict[str, Decoder] = {
    "PNG": PngImagePlugin.PngImageFile,
    "JPEG": JpegImagePlugin.JpegImageFile,  # It reads the first picture of a phone's MPO.
    "BMP": BmpImagePlugin.BmpImageFile,
    "GIF": GifImagePlugin.GifImageFile,
    "WebP": WebPImagePlugin.WebPImageFile,
    "TIFF": TiffImagePlugin.TiffImageFile,
    "HEIC": _open_heic,
    "AVIF": _open_avif,
}
ALWAYS_AS_VIEWED = ("HEIC", "AVIF")  # No stored model has answers to keep for these.
DIM = 64  # Above this, of 255, the bits that are dropped are under 2% of the picture's range.
SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".heic", ".heif", ".hif", ".avif")

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # The limit max_pixels decides.


class ImageFile(NamedTuple):
    """An encoded image whose header has been checked, but whose pixels are not decoded yet."""

    format: str
    content: bytes
    pixels: int
    plain_form: plain_png.Form | None
    is_deep: bool = False  # It may be decoded through floats, which take more memory.
    bytes_per_pixel: int = memory.PLAIN


def read_image(format: str, content: bytes, item: Item, options: ReadOptions) -> list[Item]:
    if plain := plain_png.form_of(content):
        (width, height), is_deep, bytes_each = plain.size, False, memory.PLAIN
    else:
        width, height, is_deep, bytes_each = _header(format, content, options)
    if width * height > options.limits.max_pixels:
        options.limits.check("max_pixels", width * height, "pixels")
    if bytes_each > memory.PLAIN:
        memory.check_request(width * height, bytes_each, options)
    item.value = ImageFile(format, content, width * height, plain, is_deep, bytes_each)
    return [item]


def decode(file: ImageFile, least_side: int | None = None, mode: str = "RGB", *, as_viewed: bool = True) -> Image.Image:
    """With a `least_side`, a large JPEG is decoded at the smallest fraction of its size that leaves that much.

    Preprocessing 1 and 2 are not `as_viewed`: they take whatever numbers Pillow gives, where it gives any.
    """
    if file.plain_form and (image := plain_png.decode(file.content, file.plain_form)):
        return image
    if file.format == "TIFF" and (layout := _layout_beyond_pillow(file.content, as_viewed)):
        with _reporting_damage("TIFF"):
            image = depths.image_of_tiff(layout, file.content)
        return in_srgb(image, conversion_for(image))
    image = _open(file.format, file.content)
    as_viewed = as_viewed or file.format in ALWAYS_AS_VIEWED
    conversion = conversion_for(image, file.content) if as_viewed else None
    if file.format == "JPEG":
        image = _loaded_jpeg(image, file.content, least_side, "L" if mode == "L" and not conversion else None)
    else:
        loaded(image)
    return in_srgb(image, conversion) if as_viewed else image


def viewed(image: Image.Image) -> Image.Image:
    """Give an image that the caller opened the tones and colours that its file would get."""
    if not (image.format or image.info or image.mode == "LAB"):
        return image
    conversion = conversion_for(loaded(image))
    if isinstance(image, TiffImagePlugin.TiffImageFile) and image.mode[0] in "IF":
        image = turned_like(image, Image.fromarray(tiff.levels_of_opened(image)))
    return in_srgb(image, conversion)


def dim_planes(file: ImageFile, decoded: Image.Image) -> list[Image.Image] | None:
    """Return a deep colour image's channels in mode F if it is so dim that 8 bits would lose the picture."""
    if decoded.mode not in ("RGB", "RGBA", "LA"):
        return None
    ranges = np.reshape(decoded.getextrema(), (-1, 2))
    is_opaque = decoded.mode == "RGB" or ranges[-1, 0] == 255
    if not is_opaque or "transparency" in decoded.info or ranges[: 1 if decoded.mode == "LA" else 3].max() >= DIM:
        return None
    layout = tiff.Layout.of(file.content) if file.format == "TIFF" else None
    with _reporting_damage(file.format):
        planes = depths.colour_planes(file.content, layout, orientation(decoded))
    conversion = conversion_for(_open("PNG", file.content), file.content) if file.format == "PNG" else None
    if layout:
        planes[0].info["icc_profile"] = layout.tags.get(TiffImagePlugin.ICCPROFILE)
        conversion = conversion_for(planes[0])
    return [in_srgb(plane, conversion) for plane in planes]


def loaded(image: Image.Image) -> Image.Image:
    try:
        image.load()
    except Exception:
        with _reporting_damage(image.format):  # Entering it costs a small image several percent of its time.
            raise
    return image


@contextmanager
def _reporting_damage(format: str | None) -> Iterator[None]:
    try:
        yield
    except (ConvserveError, MemoryError):
        raise
    except Exception as error:  # Pillow's parsers raise many types.
        raise InputError(f"The {format} image is damaged or cut short ({str(error).strip()}).") from None


def _header(format: str, content: bytes, options: ReadOptions) -> tuple[int, int, bool, int]:
    """Return the width, the height, whether the image is deep, and the memory that a pixel takes."""
    if format == "GIF" and len(content) > 10:  # Pillow fills a buffer of the declared size as it opens a GIF.
        width, height = struct.unpack_from("<HH", content, 6)
        options.limits.check("max_pixels", width * height, "pixels")
    if format == "TIFF" and (layout := tiff.Layout.of(content)):
        is_deep = not layout.suits_pillow or (layout.bits > 8 and layout.samples > 1)
        is_plain = layout.bits <= 8 and layout.samples in (1, 3)
        return layout.width, layout.height, is_deep, memory.COPIED if is_plain else memory.HEAVIEST
    image = _open(format, content)
    is_deep = format == "PNG" and content[24:26] in depths.DEEP_PNG_COLOURS
    is_small = image.width * image.height <= memory.SMALL_IMAGE
    return *image.size, is_deep, memory.PLAIN if is_small else memory.bytes_per_pixel(image, content, options)


def _layout_beyond_pillow(content: bytes, as_viewed: bool) -> tiff.Layout | None:
    layout = tiff.Layout.of(content)
    if layout and as_viewed and not layout.suits_pillow:
        return layout
    try:
        _open("TIFF", content)
    except InputError:
        return layout
    return None


def _loaded_jpeg(image: Image.Image, content: bytes, least_side: int | None, draft_mode: str | None) -> Image.Image:
    def load(image: Image.Image) -> Image.Image:
        if least_side and min(image.size) >= 2 * least_side:
            image.draft(draft_mode, (least_side, least_side))  # It is square, as EXIF may yet turn it.
        image.load()
        return image

    try:
        return load(image)
    except MemoryError:
        raise
    except Exception as error:
        is_progressive = "progressive" in image.info
        if whole := jpeg.if_whole(content, is_progressive, lambda mended: load(_open("JPEG", mended))):
            return whole
        raise InputError(f"The JPEG image is damaged or cut short ({error}).") from None


def _open(format: str, content: bytes) -> Image.Image:
    try:
        return DECODERS[format](io.BytesIO(content))
    except (ConvserveError, MemoryError):
        raise
    except Exception as error:  # Pillow's parsers raise many types.
        hint = ""
        if content.startswith(b"\x89PNG\x1a"):
            hint = " Its line breaks are gone, as after curl -d: use curl -T or --data-binary."
        raise InputError(f"The {format} image is damaged ({str(error).strip()}).{hint}") from None
