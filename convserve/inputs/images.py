"""Image files to upright, opaque pixels, and those to the model's size."""

import io
import warnings
from collections.abc import Callable

import numpy as np
from PIL import (
    BmpImagePlugin,
    ExifTags,
    GifImagePlugin,
    Image,
    ImageOps,
    JpegImagePlugin,
    PngImagePlugin,
    TiffImagePlugin,
    WebPImagePlugin,
)

from convserve.errors import InputError
from convserve.inputs.formats import IMAGES, REFUSED, sniff
from convserve.inputs.handwriting import normalise_handwriting
from convserve.inputs.plain_png import decode_plain, plain_form
from convserve.inputs.raw import ImageFile
from convserve.items import Array, Sample
from convserve.limits import Limits
from convserve.store.contract import ImageContract

# Calling these directly, not Image.open, leaves no other decoder in reach and lets our pixel limit
# stand in for Pillow's.
DECODERS: dict[str, Callable[[io.BytesIO], Image.Image]] = {
    "PNG": PngImagePlugin.PngImageFile,
    "JPEG": JpegImagePlugin.JpegImageFile,  # reads the first picture of a phone's MPO
    "BMP": BmpImagePlugin.BmpImageFile,
    "GIF": GifImagePlugin.GifImageFile,
    "WebP": WebPImagePlugin.WebPImageFile,
    "TIFF": TiffImagePlugin.TiffImageFile,
}
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
DRAFT_MARGIN = 4  # a JPEG decoded at reduced size keeps this many pixels for each of the model's, each way
HANDWRITING_SIDE = 600
WHITE = np.float32(255)

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # max_pixels decides


def image_file(content: bytes, limits: Limits) -> ImageFile:
    kind = sniff(content)
    if kind in REFUSED:
        raise InputError(f"Got {kind} data, which is not read here. {REFUSED[kind]}")
    if kind not in IMAGES:
        raise InputError(f"The file is {'not an image' if content else 'empty'}. Images are {', '.join(IMAGES)}.")
    return check_image(content, limits)


def check_image(content: bytes, limits: Limits) -> ImageFile:
    """Read the header only."""
    if content.startswith(b"GIF"):  # Pillow fills a buffer of the declared size as it opens a GIF
        limits.check("max_pixels", _gif_screen_pixels(content), "pixels")
    width, height = plain[1] if (plain := plain_form(content)) else _open(content).size
    limits.check("max_pixels", width * height, "pixels")
    return ImageFile(content, width * height, plain)


def decode(file: ImageFile, contract: ImageContract | None = None) -> Image.Image:
    if file.plain_png and (image := decode_plain(file)):
        return image
    image = _open(file.content)
    if contract and contract.preprocessing >= 2 and image.format == "JPEG":
        side = HANDWRITING_SIDE if contract.handwriting else DRAFT_MARGIN * max(contract.resize or 0, *contract.shape)
        if min(image.size) >= 2 * side:
            image.draft("L" if contract.shape[0] == 1 else None, (side, side))  # square, as EXIF may yet turn it
    return _loaded(image)


def fit_image(image: Image.Image, contract: ImageContract) -> Sample:
    channels, height, width = contract.shape
    mode = "L" if channels == 1 else "RGB"
    if image.format or image.info or image.mode != mode or 0 in image.size:  # else it is bare pixels already
        image = upright_and_opaque(image, mode, contract.background)
    if contract.handwriting:
        grey = np.asarray(image) * 255 + 0.5 if image.mode == "F" else None
        page = image if grey is None else Image.fromarray(grey.astype(np.uint8))
        return normalise_handwriting(page, height, width)
    if image.size != (width, height) or contract.resize:
        image = _resize(image, contract)
    if image.mode == "F":
        return np.repeat(np.asarray(image)[None], channels, axis=0)
    pixels = np.frombuffer(image.tobytes(), np.uint8).reshape(height, width, channels)
    return unit_pixels(pixels.transpose(2, 0, 1))


def upright_and_opaque(image: Image.Image, mode: str, background: str) -> Image.Image:
    """In `mode`, or in mode F from 0 to 1 where grey has more than 8 bits of detail."""
    if image.width * image.height == 0:
        raise InputError("The image has no pixels.")
    turn = None
    if image.format or image.info:  # pixels built in memory have neither a file to load nor EXIF
        turn = UPRIGHT.get(_orientation(_loaded(image)))
    if image.mode[0] in "IF":
        image = _deep_grey(image, background)
    elif image.has_transparency_data:
        image = _composite(image, mode, background)
    if image.mode not in (mode, "F"):
        try:
            image = image.convert(mode)
        except ValueError:
            raise InputError(f"Colour mode {image.mode} is not supported. Save the image as RGB.") from None
    return image if turn is None else image.transpose(turn)


def unit_pixels(pixels: Array) -> Sample:
    """Scale the pixels of one image to 0-1."""
    if pixels.dtype.kind == "u" and pixels.itemsize <= 2:
        return np.divide(pixels, np.float32(256**pixels.itemsize - 1), order="C")
    low, high = float(pixels.min()), float(pixels.max())
    if low >= -0.001 and high <= 1.001:
        return pixels.astype(np.float32).clip(0, 1)
    if low >= 0 and high <= 255 and (pixels == np.rint(pixels)).all():
        return np.divide(pixels.astype(np.float32), WHITE)
    if not np.isfinite(pixels).all():
        position = np.argwhere(~np.isfinite(pixels))[0].tolist()
        raise InputError(f"The pixel at {position} is NaN, null or infinite. Send a finite number there.")
    raise InputError(
        f"The pixels run from {low:g} to {high:g}. Send numbers from 0 to 1, or whole numbers from 0 to 255. "
        "Do not subtract a mean or divide by a deviation: the model normalises by itself."
    )


def _gif_screen_pixels(content: bytes) -> int:
    return int.from_bytes(content[6:8], "little") * int.from_bytes(content[8:10], "little")


def _open(content: bytes) -> Image.Image:
    name = sniff(content)
    try:
        return DECODERS[name](io.BytesIO(content))
    except Exception as error:  # Pillow's parsers raise many types
        hint = ""
        if content.startswith(b"\x89PNG\x1a"):
            hint = " Its line breaks are gone, as after curl -d: use curl -T or --data-binary."
        raise InputError(f"The {name} image is damaged ({error}).{hint}") from None


def _loaded(image: Image.Image) -> Image.Image:
    try:
        image.load()
    except Exception as error:
        raise InputError(f"The {image.format} image is damaged or cut short ({error}).") from None
    return image


def _orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers, too, show an image as stored when its EXIF block is broken
        return 1


def _deep_grey(image: Image.Image, background: str) -> Image.Image:
    stored = np.asarray(image)
    pixels = unit_pixels(stored)
    if (clear := image.info.get("transparency")) is not None:
        pixels[stored == clear] = background == "white"
    rounded = np.rint(pixels * WHITE).astype(np.uint8)
    # An 8-bit picture in a deeper container must be resized with the same rounding as the original.
    return Image.fromarray(rounded if np.array_equal(rounded / WHITE, pixels) else pixels)


def _composite(image: Image.Image, mode: str, background: str) -> Image.Image:
    if image.mode not in ("LA", "RGBA"):
        image = image.convert("LA" if image.mode == "La" else "RGBA")
    alpha = image.getchannel("A")
    colours = image.convert(mode)
    if alpha.getextrema() == (255, 255):
        return colours
    canvas = Image.new(mode, image.size, background)
    canvas.paste(colours, mask=alpha)
    darkest, lightest = np.reshape(canvas.getextrema(), (-1, 2)).T
    if (lightest - darkest).max() < 48 and alpha.getextrema()[0] == 0:
        # The ink has the background's colour, so the picture exists only in the alpha channel.
        return alpha if background == "black" else ImageOps.invert(alpha)
    return canvas


def _resize(image: Image.Image, contract: ImageContract) -> Image.Image:
    _, height, width = contract.shape
    resample = Image.Resampling.BILINEAR  # Pillow antialiases when it shrinks
    if contract.resize:
        return _resize_and_crop(image, contract.resize, width, height)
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


def _resize_and_crop(image: Image.Image, shorter: int, width: int, height: int) -> Image.Image:
    """Pixel for pixel as torchvision's Resize and CenterCrop."""
    kept = [min(side, 8 * min(image.size)) for side in image.size]  # a long strip would grow enormous
    image = _centre(image, *kept)
    size = int(shorter * image.width / min(kept)), int(shorter * image.height / min(kept))
    return _centre(image.resize(size, Image.Resampling.BILINEAR), width, height)


def _centre(image: Image.Image, width: int, height: int) -> Image.Image:
    left, top = round((image.width - width) / 2), round((image.height - height) / 2)
    return image.crop((left, top, left + width, top + height))
