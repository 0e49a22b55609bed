import base64
import io
import json
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from support import COLOUR, GREY, SEVEN, encoded, npy, tensor

from convserve.errors import InputError, LimitError
from convserve.items import Item
from convserve.limits import Limits
from convserve.reading.images import decode, read_image
from convserve.reading.options import ReadOptions
from convserve.store.contract import ImageContract

with Image.open(SEVEN) as seven:
    DIGIT = np.array(seven)
EXPECTED = DIGIT[None] / np.float32(255)
seeds = st.integers(0, 2**32 - 1)


def noise(seed, *shape):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def lossless_files(pixels):
    image = Image.fromarray(pixels)
    files = [encoded(image.convert(mode)) for mode in (image.mode, "RGB", "RGBA")]
    files += [encoded(image, "BMP"), encoded(image, "TIFF"), encoded(image, "WEBP", lossless=True)]
    files += [encoded(image, "TIFF", compression="tiff_lzw"), encoded(image, dpi=(72, 72))]
    if image.mode == "L":
        deep = pixels.astype(np.uint16) * 257
        files += [encoded(image.convert("LA")), encoded(image.convert("P")), encoded(image, "GIF"), encoded(deep)]
        files.append(encoded(Image.frombytes("I;16B", image.size, deep.astype(">u2").tobytes()), "TIFF"))
    return [*files, image, base64.b64encode(files[0]), b"data:image/png;base64," + base64.b64encode(files[0])]


@given(seeds, st.sampled_from([GREY, COLOUR]), st.integers(1, 70), st.integers(1, 70), st.booleans())
def test_every_lossless_file_gives_the_same_tensor(seed, contract, height, width, colour):
    first, *others = lossless_files(noise(seed, height, width, *[3] * colour))
    expected = tensor(first, contract)
    assert expected.shape == contract.shape and expected.dtype == np.float32
    for file in others:
        np.testing.assert_array_equal(tensor(file, contract), expected)


@given(seeds, st.sampled_from([GREY, COLOUR]), st.booleans())
def test_every_array_gives_the_files_tensor(seed, contract, colour):
    pixels = noise(seed, *contract.shape[1:], *[3] * colour)
    expected = tensor(encoded(pixels), contract)
    for array in (pixels, pixels.astype(np.uint16) * 257, pixels / 255, pixels.astype(int), np.asfortranarray(pixels)):
        as_json = [json.dumps({"data": array.tolist()}).encode()] if array.dtype != np.uint16 else []
        for payload in (array, npy(array), *as_json):
            np.testing.assert_array_equal(tensor(payload, contract), expected)


@given(seeds, st.integers(1, 40), st.integers(1, 40), st.booleans())
def test_the_fast_png_route_gives_pillows_pixels(seed, height, width, colour):
    file = encoded(noise(seed, height, width, *[3] * colour) // (1 + seed % 60))
    checked = read_image("PNG", file, Item(""), ReadOptions())[0].value
    assert checked.plain_form
    np.testing.assert_array_equal(decode(checked), Image.open(io.BytesIO(file)))


@pytest.mark.parametrize("shape", [(784,), (28, 28), (1, 28, 28), (28, 28, 1)])
def test_missing_axes_are_added(shape):
    np.testing.assert_array_equal(tensor(DIGIT.reshape(shape), GREY), EXPECTED)


@pytest.mark.parametrize("shape", [(3, 784), (3, 28, 28), (3, 1, 28, 28), (3, 28, 28, 1)])
def test_a_batch_axis_gives_a_list(shape):
    np.testing.assert_array_equal(tensor(np.stack([DIGIT] * 3).reshape(shape), GREY), [EXPECTED] * 3)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP", "JPEG"])
def test_exif_orientation(orientation, format):
    exif = Image.Exif()
    exif[274] = orientation
    file = encoded(noise(0, 30, 50, 3), format, exif=exif)
    upright = np.array(ImageOps.exif_transpose(Image.open(io.BytesIO(file))))
    assert upright.shape[0] == (50 if orientation > 4 else 30)
    for payload in (file, Image.open(io.BytesIO(file))):
        np.testing.assert_array_equal(tensor(payload, COLOUR), tensor(encoded(upright), COLOUR))


@pytest.mark.parametrize("mode", ["LA", "RGBA"])
@pytest.mark.parametrize("ink", [0, 255])
def test_ink_that_is_only_in_alpha_shows(mode, ink):
    image = Image.fromarray(np.dstack([np.full_like(DIGIT, ink), DIGIT])).convert(mode)
    np.testing.assert_array_equal(tensor(encoded(image), GREY), EXPECTED)
    np.testing.assert_allclose(
        tensor(encoded(image), GREY.model_copy(update={"background": "white"})), 1 - EXPECTED, atol=1e-6
    )


def test_colour_hidden_under_alpha_has_no_effect():
    alpha = np.where(DIGIT > 0, 255, 0).astype(np.uint8)
    image = np.dstack([np.where(alpha > 0, DIGIT, noise(0, 28, 28)), alpha])
    np.testing.assert_array_equal(tensor(encoded(image), GREY), EXPECTED)


def test_lossy_and_unusual_files():
    image = Image.fromarray(DIGIT).convert("RGB")
    phone = encoded(image, "MPO", save_all=True, append_images=[ImageOps.invert(image)], quality=98)
    for file in (encoded(image.convert("CMYK"), "JPEG", quality=98), phone):
        np.testing.assert_allclose(tensor(file, GREY), EXPECTED, atol=0.03)
    np.testing.assert_array_equal(tensor(encoded(DIGIT > 127), GREY), EXPECTED > 0.5)


def test_16_bit_detail_survives():
    deep = (np.arange(784).reshape(28, 28) + 7000).astype(np.uint16)
    np.testing.assert_allclose(tensor(encoded(deep), GREY)[0], deep / 65535, atol=1e-7)


def test_shrinking_is_antialiased():
    stripes = np.tile(np.array([255, 0], np.uint8), (280, 140))
    np.testing.assert_allclose(tensor(encoded(stripes), GREY), 0.5, atol=0.03)


@pytest.mark.parametrize(("fit", "top", "left"), [("pad", 0, 0), ("crop", 1, 1), ("stretch", 1, 0)])
def test_fits(fit, top, left):
    wide = np.zeros((40, 160), np.uint8)
    wide[:, 40:120] = 255
    fitted = tensor(encoded(wide), ImageContract(shape=(1, 20, 20), fit=fit))[0]
    assert (fitted[0, 10], fitted[10, 0], fitted[10, 10]) == (top, left, 1)


@pytest.mark.parametrize(
    ("payload", "contract", "message"),
    [
        (encoded(noise(0, 200, 200), "JPEG")[:9000], GREY, "cut short"),
        (encoded(DIGIT)[:100], GREY, "damaged"),
        (encoded(DIGIT).replace(b"\r", b"").replace(b"\n", b""), GREY, "curl -T"),
        (b"\0\0\0\x18ftypheic" + bytes(40), GREY, "HEIC image is damaged"),
        (encoded(DIGIT, "PPM"), GREY, "PNG, JPEG"),
        (encoded(DIGIT, "PCX"), GREY, "PNG, JPEG"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n", GREY, "model takes"),
        ((DIGIT / 255 - 0.5) / 0.5, GREY, "normalises by itself"),
        (DIGIT * 0.7, GREY, "0 to 1, or whole numbers from 0 to 255"),
        (np.where(DIGIT.max() == DIGIT, np.nan, DIGIT), GREY, r"pixel at \[0, \d+, \d+\] is NaN"),
        (np.zeros((32, 32)), GREY, r"\[32, 32\].*\[1, 28, 28\].*never resized"),
        (np.zeros((20, 12, 3)), COLOUR, "swapped"),
        (np.zeros(720), COLOUR, "flat list"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_cause(payload, contract, message):
    with pytest.raises(InputError, match=message):
        tensor(payload, contract)


def test_size_is_checked_before_decoding():
    header = b"IHDR" + struct.pack(">II5B", 20000, 20000, 1, 0, 0, 0, 0)
    small = encoded(DIGIT)
    with pytest.raises(LimitError, match=r"400,000,000 pixels.*CONVSERVE_MAX_PIXELS"):
        tensor(small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:], GREY)
    with pytest.raises(LimitError):
        tensor(small, GREY, Limits(max_pixels=783))
