"""Depths, photometric readings, colour spaces and phone formats give what a viewer shows."""

import io
import struct
import warnings
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms
from support import encoded, tensor

from convserve.errors import InputError, LimitError
from convserve.limits import Limits
from convserve.reading.images import profiles
from convserve.store.contract import ImageContract

HEIGHT, WIDTH = 21, 35
COLOUR = ImageContract(shape=(3, HEIGHT, WIDTH), preprocessing=3)
GREY = ImageContract(shape=(1, HEIGHT, WIDTH), preprocessing=3)
EARLIER = ImageContract(shape=(3, HEIGHT, WIDTH), preprocessing=2)
LEVELS = np.random.default_rng(0).random((HEIGHT, WIDTH, 3))
PIXELS = np.rint(LEVELS * 255).astype(np.uint8)
DISPLAY_P3 = profiles.matrix_profile(profiles.CODED_PRIMARIES[12], "sRGB")
ADOBE_RGB = profiles.matrix_profile(profiles.ADOBE_RGB, 2.2)


def seen(payload, contract=COLOUR):
    return tensor(payload, contract).transpose(1, 2, 0)


def assert_shows(payload, levels, atol=0.5 / 255 + 1e-6, contract=COLOUR):
    shown = seen(payload, contract)
    np.testing.assert_allclose(shown, np.broadcast_to(levels, shown.shape), atol=atol)


def tiff(values, **options):
    stream = io.BytesIO()
    tifffile.imwrite(stream, values, **options)
    return stream.getvalue()


def packed_tiff(levels, bits, side=None):
    """Tifffile cannot pack bits without imagecodecs."""
    height, width, samples = levels.shape
    values = np.rint(levels * (2**bits - 1)).astype(int).reshape(height, -1, 1)
    data = np.packbits((values >> np.arange(bits)[::-1] & 1).reshape(height, -1), axis=1).tobytes()
    tags = {256: side or width, 257: side or height, 258: bits, 262: 1 + (samples == 3), 273: 8, 277: samples}
    entries = [struct.pack("<HHII", tag, 4, 1, value) for tag, value in (tags | {279: len(data)}).items()]
    return b"II*\0" + struct.pack("<I", 8 + len(data)) + data + struct.pack("<H", 7) + b"".join(entries) + bytes(4)


def chunk(name, data):
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))


def png(values, *chunks):
    height, width, samples = values.shape
    header = struct.pack(">II5B", width, height, 8 * values.itemsize, [0, 4, 2, 6][samples - 1], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(values.dtype.newbyteorder(">")).tobytes() for row in values)
    parts = [chunk(b"IHDR", header), *chunks, chunk(b"IDAT", zlib.compress(rows)), chunk(b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(parts)


def srgb_of_light(light):
    return np.where(light <= 0.0031308, light * 12.92, 1.055 * light ** (1 / 2.4) - 0.055)


@pytest.mark.parametrize("bits", [3, 4, 6, 10, 12, 14])
@pytest.mark.parametrize("samples", [1, 3])
def test_packed_depths(bits, samples):
    levels = np.rint(LEVELS[..., :samples] * (2**bits - 1)) / (2**bits - 1)
    assert_shows(packed_tiff(levels, bits), levels)


@given(
    st.sampled_from(["u1", "i1", "u2", "i2", "u4", "i4", "f2", "f4", "f8"]),
    st.sampled_from(["minisblack", "miniswhite", "rgb", "planar"]),
    st.sampled_from([{}, {"compression": "zlib"}, {"compression": "zlib", "predictor": True}]),
    st.sampled_from([{"rowsperstrip": 4}, {"tile": (16, 16)}, {"bigtiff": True}]),
    st.sampled_from("<>"),
)
def test_every_number_type_and_layout(dtype, reading, compression, layout, byteorder):
    levels = LEVELS if reading in ("rgb", "planar") else LEVELS[..., :1]
    stored = 1 - levels if reading == "miniswhite" else levels
    if dtype[0] == "f":
        compression = compression | {"predictor": None}  # That one needs imagecodecs.
    else:
        stored = np.rint(stored * (256.0 ** int(dtype[1]) - 1) + np.iinfo(dtype).min)
    options = {"photometric": reading, "byteorder": byteorder, **compression, **layout}
    if reading == "planar":
        stored, options = stored.transpose(2, 0, 1), options | {"photometric": "rgb", "planarconfig": "separate"}
    assert_shows(tiff(stored.squeeze().astype(dtype), **options), levels, atol=1 / 255)


def test_lzw_with_the_predictor_for_floats():
    file = encoded(LEVELS[..., 0].astype(np.float32), "TIFF", compression="tiff_lzw", tiffinfo={317: 3})
    assert_shows(file, LEVELS[..., :1], atol=1e-6)


def test_alpha_and_orientation_of_a_float_tiff():
    half_clear = np.dstack([LEVELS / 2, np.full((HEIGHT, WIDTH), 0.5)]).astype(np.float32)
    options = {"photometric": "rgb", "extrasamples": ["assocalpha"], "extratags": [(274, "H", 1, 6)]}
    assert_shows(tiff(np.rot90(half_clear), **options), LEVELS / 2, atol=2 / 255)


def test_an_opened_tiff_reads_as_its_file():
    signed = np.rint(LEVELS[..., 0] * 65535 - 32768).astype(np.int16)
    for file in (packed_tiff(LEVELS[..., :1], 12), tiff(signed)):
        np.testing.assert_array_equal(seen(Image.open(io.BytesIO(file))), seen(file))


def test_dim_colour_keeps_its_depth():
    dim, opaque = PIXELS.astype(np.uint16), np.full((HEIGHT, WIDTH), 65535, np.uint16)
    for file in (png(dim), png(np.dstack([dim, opaque])), tiff(dim, photometric="rgb")):
        assert_shows(file, dim / 65535, atol=1e-8)
        assert_shows(file, (dim / 65535 @ [0.299, 0.587, 0.114])[..., None], atol=1e-8, contract=GREY)
    assert_shows(png(np.dstack([dim[..., 0], opaque])), dim[..., :1] / 65535, atol=1e-8)


def test_what_cannot_be_shown_says_why():
    with pytest.raises(InputError, match="does not say what is white"):
        seen(tiff((LEVELS * 3000).astype(np.float32), photometric="rgb"))
    with pytest.raises(LimitError, match="12 bits"):
        tensor(packed_tiff(LEVELS, 12, side=9000), COLOUR, Limits(max_pixels=10**9))


@given(st.lists(st.tuples(st.integers(4, 300), st.integers(0, 255)), max_size=4), st.booleans())
def test_a_mangled_tiff_gives_a_tensor_or_a_message(changes, is_tiled):
    layout = {"tile": (16, 16), "compression": "zlib"} if is_tiled else {"rowsperstrip": 8}
    file = bytearray(tiff(LEVELS.astype(np.float32), photometric="rgb", **layout))
    for position, value in changes:
        file[position] = value
    with warnings.catch_warnings(action="ignore"):
        try:
            assert np.isfinite(seen(bytes(file))).all()
        except InputError as error:
            assert str(error)


@pytest.mark.parametrize(
    ("profile", "red", "green"), [(DISPLAY_P3, (234, 51, 35), (117, 251, 76)), (ADOBE_RGB, (219, 0, 0), (144, 255, 60))]
)
def test_the_published_values_of_srgbs_primaries(profile, red, green):
    for stored, channel in [(red, 0), (green, 1)]:
        image = Image.new("RGB", (WIDTH, HEIGHT), stored)
        assert_shows(encoded(image, icc_profile=profile), np.eye(3)[channel], atol=0.04)


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP", "JPEG", "AVIF"])
def test_a_profile_is_obeyed_along_with_orientation(format):
    upright = np.full((HEIGHT, WIDTH, 3), (200, 60, 30), np.uint8)
    upright[:, 16:] = (60, 160, 90)
    wide = ImageCms.profileToProfile(Image.fromarray(upright), ImageCms.createProfile("sRGB"), io.BytesIO(ADOBE_RGB))
    exif = Image.Exif()
    exif[274] = 6
    options = {"PNG": {}, "TIFF": {}, "WEBP": {"lossless": True}}.get(format, {"quality": 100})
    file = encoded(wide.transpose(Image.Transpose.ROTATE_90), format, icc_profile=ADOBE_RGB, exif=exif, **options)
    for payload in (file, Image.open(io.BytesIO(file))):
        np.testing.assert_allclose(seen(payload)[:, [2, -2]], upright[:, [2, -2]] / 255, atol=0.03)


def test_spaces_that_are_named_without_a_profile():
    as_p3, as_adobe = (seen(encoded(PIXELS, icc_profile=profile)) for profile in (DISPLAY_P3, ADOBE_RGB))
    assert_shows(png(PIXELS, chunk(b"cICP", bytes([12, 13, 0, 1]))), as_p3)
    corners = struct.pack(">8I", *(round(value * 1e5) for value in profiles.ADOBE_RGB))
    assert_shows(png(PIXELS, chunk(b"gAMA", struct.pack(">I", 45455)), chunk(b"cHRM", corners)), as_adobe, atol=0.01)
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = {ExifTags.IFD.Interop: {1: "R03"}}
    assert_shows(encoded(PIXELS, "JPEG", exif=exif), seen(encoded(PIXELS, "JPEG", icc_profile=ADOBE_RGB)))
    for values in (PIXELS, PIXELS[..., :1], PIXELS[..., :1] * np.uint16(257)):
        linear = png(values, chunk(b"gAMA", struct.pack(">I", 100_000)))
        assert_shows(linear, srgb_of_light(PIXELS[..., : values.shape[2]] / 255), atol=1.5 / 255)


def one_tag_profile(kind, name, tag):
    header = DISPLAY_P3[4:12] + kind + DISPLAY_P3[24:128]
    return struct.pack(">I", 144 + len(tag)) + header + struct.pack(">I4sII", 1, name, 144, len(tag)) + tag


def test_grey_and_cmyk_profiles():
    linear = one_tag_profile(b"mntrGRAYXYZ ", b"kTRC", b"curv" + bytes(8))
    assert_shows(encoded(PIXELS[..., 0], icc_profile=linear), srgb_of_light(PIXELS[..., :1] / 255), atol=1.5 / 255)
    # Without black ink, this press prints a neutral L* of 50.
    identity, ramp = struct.pack(">9i", *(np.eye(3, dtype=int).ravel() << 16)), bytes(range(256))
    table = (
        b"mft1"
        + bytes([0, 0, 0, 0, 4, 3, 2, 0])
        + identity
        + ramp * 4
        + bytes([128, 128, 128, 0, 128, 128] * 8)
        + ramp * 3
    )
    press = one_tag_profile(b"prtrCMYKLab ", b"A2B0", table)
    assert_shows(encoded(Image.fromarray(PIXELS).convert("CMYK"), "TIFF", icc_profile=press), 119 / 255, atol=0.01)


def test_srgb_and_broken_profiles_change_nothing():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    files = [encoded(PIXELS, icc_profile=profile) for profile in (srgb, b"broken", ADOBE_RGB[:200])]
    usual_gamma = chunk(b"gAMA", struct.pack(">I", 45455))
    files += [png(PIXELS, usual_gamma), png(PIXELS, usual_gamma, chunk(b"cHRM", bytes(32)))]
    for file in files:
        assert_shows(file, PIXELS / 255, atol=1e-7)


def test_a_stored_model_keeps_its_reading_and_gains_the_files_that_it_refused():
    assert_shows(encoded(PIXELS, icc_profile=ADOBE_RGB), PIXELS / 255, contract=EARLIER)
    assert_shows(packed_tiff(LEVELS[..., :1], 12), LEVELS[..., :1] / 16, atol=1e-4, contract=EARLIER)
    assert_shows(tiff(LEVELS.astype(np.float32), photometric="rgb"), LEVELS, contract=EARLIER)


@pytest.mark.parametrize("preprocessing", [2, 3])
def test_a_phones_heic_is_upright_and_in_srgb(preprocessing):
    file = (Path(__file__).parent / "files/turned-p3.heic").read_bytes()
    shown = seen(file, ImageContract(shape=(3, 80, 48), preprocessing=preprocessing))
    np.testing.assert_allclose(shown[[5, -5], 2] * 255, [(200, 60, 30), (40, 160, 90)], atol=6)
    with pytest.raises(InputError, match="damaged"):
        seen(file[:-20])


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_a_jpeg_may_lack_its_end_marker_but_no_pixel(options):
    file = encoded(PIXELS, "JPEG", **options)
    for missing in (1, 2):
        np.testing.assert_array_equal(seen(file[:-missing]), seen(file))
    markers = [at for at in range(len(file) - 2) if file[at] == 255 and file[at + 1] in (0xC4, 0xD0, 0xDA)]
    for end in [*markers, *range(len(file) // 2, len(file) - 8, 13)]:
        with pytest.raises(InputError, match="damaged"):
            seen(file[:end])


def test_an_imported_resize_starts_from_the_whole_jpeg():
    file = encoded(Image.fromarray(PIXELS).resize((400, 300)), "JPEG")
    contract = ImageContract(shape=(3, 8, 8), resize=10, preprocessing=3)
    np.testing.assert_array_equal(seen(file, contract), seen(Image.open(io.BytesIO(file)), contract))
