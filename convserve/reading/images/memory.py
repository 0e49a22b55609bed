"""The memory that an image takes on its way to a tensor, judged by its header. The figures are measured peaks."""

from PIL import Image

from convserve.errors import LimitError
from convserve.reading.images.profiles import orientation
from convserve.reading.options import ReadOptions

# These are bytes for each pixel.
PLAIN = 5
COPIED = 12  # It is turned or converted, or its decoder keeps a copy.
LAYERED = 16  # It has transparency, or 16 bits of grey.
HEAVIEST = 24
SMALL_IMAGE = 1_000_000  # Up to this many pixels, the kind hardly matters.
CAUSE_A_COPY = {"icc_profile", "gamma", "xmp"}


def bytes_per_pixel(image: Image.Image, content: bytes, options: ReadOptions) -> int:
    if image.format == "WEBP" or image.mode in ("I", "F"):
        return HEAVIEST
    if image.has_transparency_data or image.mode.startswith("I;16"):
        return LAYERED
    if image.format not in ("JPEG", "PNG", "BMP", "GIF") or image.mode == "CMYK" or "progressive" in image.info:
        return COPIED
    if image.format == "JPEG":
        contract = options.contract
        is_decoded_small = contract and contract.preprocessing >= 2 and min(image.size) >= 10 * max(contract.shape)
        return PLAIN if is_decoded_small or (orientation(image) == 1 and "icc_profile" not in image.info) else COPIED
    return COPIED if CAUSE_A_COPY & image.info.keys() or b"eXIf" in content else PLAIN


def check_request(pixels: int, bytes_each: int, options: ReadOptions) -> None:
    """No image in a request may take more memory than a plain one at the limit."""
    most = options.limits.max_pixels * PLAIN // bytes_each
    if options.is_request and pixels > max(most, SMALL_IMAGE):
        raise LimitError(
            f"The image has {pixels:,} pixels, and the limit for its kind is {most:,}, since it takes more memory than "
            "a plain JPEG or PNG. Send it smaller, or raise CONVSERVE_MAX_PIXELS."
        )
