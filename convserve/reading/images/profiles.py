"""Colour spaces to sRGB, through Little CMS. As in a viewer, a profile that is broken or does not fit is ignored."""

import io
import re
import struct
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms

from convserve.items import Array

Primaries = tuple[float, ...]
"""These are x and y of white, red, green and blue, as PNG lists them."""
D65 = (0.3127, 0.329)
SRGB = (*D65, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06)
ADOBE_RGB = (*D65, 0.64, 0.33, 0.21, 0.71, 0.15, 0.06)
P3 = (0.68, 0.32, 0.265, 0.69, 0.15, 0.06)
# PNG, HEIC and AVIF may name a space by the code points of ITU-T H.273.
CODED_PRIMARIES = {9: (*D65, 0.708, 0.292, 0.17, 0.797, 0.131, 0.046), 11: (0.314, 0.351, *P3), 12: (*D65, *P3)}
CODED_CURVES: dict[int, float | str] = {4: 2.2, 5: 2.8, 8: 1.0, 16: "PQ", 17: 2.6, 18: "HLG"}
CODE_POINTS = {
    "PNG": (re.compile(rb"\0\0\0\x04cICP(.)(.)", re.S), b"IDAT"),
    "AVIF": (re.compile(rb"colrnclx\0(.)\0(.)", re.S), b"mdat"),
}
D50 = np.array([0.9642, 1, 0.8249])
BRADFORD = np.array([[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]])
PAPER_WHITE_NITS = 203
LARGEST_PROFILE = 8 << 20  # The cache holds profiles that clients send, so their size is limited too.
RAMP = np.arange(256, dtype=np.uint8)


class Conversion(NamedTuple):
    transform: ImageCms.ImageCmsTransform
    greys: Array
    """This is the level in sRGB of each of the 256 stored greys."""

    def of_levels(self, levels: Array) -> Array:
        """Apply the tone curve alone to values from 0 to 1, keeping their depth."""
        toned: Array = np.interp(levels, RAMP / 255, self.greys / 255)
        return toned.astype(np.float32)


def conversion_for(image: Image.Image, content: bytes = b"") -> Conversion | None:
    """Return None for an image that is in sRGB, or does not say. It reads only the header."""
    if codes := _code_points(image, content):
        return _described(CODED_PRIMARIES.get(codes[0], SRGB), CODED_CURVES.get(codes[1], "sRGB"))
    info = image.info
    if profile := info.get("icc_profile"):
        is_usable = isinstance(profile, bytes) and len(profile) <= LARGEST_PROFILE
        return _embedded(profile) if is_usable else None
    if image.format == "PNG" and info.get("gamma") and "srgb" not in info:
        gamma, primaries = 1 / info["gamma"], tuple(info.get("chromaticity", SRGB))
        stands_for_srgb = abs(gamma - 2.2) < 0.05 and primaries == SRGB
        return None if stands_for_srgb else _described(primaries, gamma)
    return _described(ADOBE_RGB, 2.2) if _exif_says_adobe_rgb(image) else None


def in_srgb(image: Image.Image, conversion: Conversion | None) -> Image.Image:
    """Convert a loaded image, keeping its orientation and transparency."""
    if image.mode == "LAB":
        return turned_like(image, image.convert("RGB"))
    if conversion is None:
        return image
    if image.mode[0] in "1LIF":
        return turned_like(image, _grey_in_srgb(image, conversion))
    mode = "CMYK" if image.mode == "CMYK" else "RGB"
    if conversion.transform.input_mode != mode:
        return image
    colours = image.convert("RGBA") if image.has_transparency_data else image
    converted = conversion.transform.apply(colours if colours.mode == mode else colours.convert(mode))
    if colours.mode == "RGBA":
        converted.putalpha(colours.getchannel("A"))
    return turned_like(image, converted)


def orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Viewers, too, show an image as stored when its EXIF block is broken.
        return 1


def turned_like(original: Image.Image, image: Image.Image) -> Image.Image:
    return with_orientation(image, orientation(original))


def with_orientation(image: Image.Image, turn: object) -> Image.Image:
    """The image is left with no other metadata."""
    image.info = {}
    if turn in range(2, 9):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = turn
        image.info["exif"] = exif.tobytes()
    return image


def _grey_in_srgb(image: Image.Image, conversion: Conversion) -> Image.Image:
    if image.mode.startswith("I;16") and image.has_transparency_data:
        stored = np.asarray(image)
        layers = [conversion.greys[stored >> 8], (stored != image.info["transparency"]) * np.uint8(255)]
        return Image.fromarray(np.dstack(layers))
    if image.mode.startswith("I;16"):
        return Image.fromarray(conversion.of_levels(np.arange(65536) / 65535)[np.asarray(image)])
    if image.mode in ("I", "F"):
        return Image.fromarray(conversion.of_levels(np.asarray(image)))
    if image.has_transparency_data:
        return image.convert("LA").point([*conversion.greys.tolist(), *RAMP.tolist()])
    return image.convert("L").point(conversion.greys.tolist())


def _code_points(image: Image.Image, content: bytes) -> tuple[int, int] | None:
    if image.format != "PNG" and image.info.get("icc_profile"):  # Only in a PNG do they outrank a profile.
        return None
    if coded := image.info.get("nclx_profile"):
        return coded["color_primaries"], coded["transfer_characteristics"]
    if image.format in CODE_POINTS:
        pattern, pixels = CODE_POINTS[image.format]
        if found := pattern.search(content, 0, content.find(pixels)):
            return ord(found[1]), ord(found[2])
    return None


def _exif_says_adobe_rgb(image: Image.Image) -> bool:
    """A camera that is set to Adobe RGB says so here, and embeds no profile."""
    try:
        return b"R03\0" in image.info.get("exif", b"") and image.getexif().get_ifd(ExifTags.IFD.Interop)[1] == "R03"
    except Exception:  # Pillow's parsers raise many types.
        return False


@lru_cache(maxsize=16)
def _embedded(profile: bytes) -> Conversion | None:
    mode = {b"RGB ": "RGB", b"GRAY": "L", b"CMYK": "CMYK"}.get(profile[16:20])
    if mode is None:
        return None
    # Grey becomes a table of its own, so it can do without the shortcut, which is coarse in the shadows.
    flags = ImageCms.Flags.NOOPTIMIZE if mode == "L" else ImageCms.Flags.NONE
    try:
        srgb = ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(io.BytesIO(profile), srgb, mode, "RGB", flags=flags)
    except (ImageCms.PyCMSError, OSError):
        return None
    if mode == "CMYK":
        return Conversion(transform, RAMP)
    greys = np.asarray(transform.apply(Image.fromarray(RAMP[None]).convert(mode)))[0, :, 1]
    cube = np.stack(np.meshgrid(*[RAMP[::15]] * 3), axis=-1).reshape(1, -1, 3)
    probe = Image.fromarray(cube).convert(mode)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    is_srgb = np.abs(change).mean() < 0.25  # Most photos embed one of its many variants, and need no work.
    return None if is_srgb else Conversion(transform, greys)


@lru_cache(maxsize=16)
def _described(primaries: Primaries, curve: float | str) -> Conversion | None:
    if (primaries, curve) == (SRGB, "sRGB"):
        return None
    try:
        with np.errstate(all="raise", under="ignore"):
            return _embedded(matrix_profile(primaries, curve))
    except (ArithmeticError, ValueError, struct.error):  # The numbers describe no colour space.
        return None


def matrix_profile(primaries: Primaries, curve: float | str) -> bytes:
    """Write the ICC profile of a space with a gamma or a named curve. Pillow can only load one."""
    x, y = np.reshape(primaries, (4, 2)).T
    points = np.stack([x, y, 1 - x - y])
    white, corners = points[:, 0] / y[0], points[:, 1:]
    adaptation = np.linalg.inv(BRADFORD) @ np.diag(BRADFORD @ D50 / (BRADFORD @ white)) @ BRADFORD
    red, green, blue = (adaptation @ (corners * np.linalg.solve(corners, white))).T
    levels = RAMP / 255
    light = CURVES[curve](levels) if isinstance(curve, str) else levels**curve
    table = b"curv" + struct.pack(">4xI", len(light)) + np.rint(light.clip(0, 1) * 65535).astype(">u2").tobytes()
    colours = {b"wtpt": D50, b"rXYZ": red, b"gXYZ": green, b"bXYZ": blue}
    tags = {name: b"XYZ \0\0\0\0" + _fixed_point(values) for name, values in colours.items()}
    tags |= dict.fromkeys([b"rTRC", b"gTRC", b"bTRC"], table)
    index, end = struct.pack(">I", len(tags)), 132 + 12 * len(tags)
    for name, value in tags.items():
        index += struct.pack(">4sII", name, end, len(value))
        end += len(value)
    header = struct.pack(">I4xI12s12x4s28x12s48x", end, 0x2100000, b"mntrRGB XYZ ", b"acsp", _fixed_point(D50))
    return header + index + b"".join(tags.values())


def _fixed_point(values: Array) -> bytes:
    return struct.pack(">3i", *(round(value * 65536) for value in values))


def _srgb_light(levels: Array) -> Array:
    return np.where(levels <= 0.04045, levels / 12.92, ((levels + 0.055) / 1.055) ** 2.4)


def _pq_light(levels: Array) -> Array:
    power = levels ** (1 / 78.84375)
    nits: Array = 10_000 * ((power - 0.8359375).clip(0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125)
    return nits / PAPER_WHITE_NITS


def _hlg_light(levels: Array) -> Array:
    scene = np.where(levels <= 0.5, levels**2 / 3, (np.exp((levels - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    light: Array = 1000 * scene**1.2 / PAPER_WHITE_NITS
    return light


CURVES: dict[str, Callable[[Array], Array]] = {"sRGB": _srgb_light, "PQ": _pq_light, "HLG": _hlg_light}
