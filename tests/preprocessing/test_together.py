"""Preparing many items at once must give the very samples of preparing each."""

import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image, ImageDraw
from support import COLOUR, GREY, SEVEN, SIGNAL, encoded, tensor

from convserve import InputError
from convserve.items import Item
from convserve.preprocessing import preprocessor_for
from convserve.reading.formats import read_item
from convserve.reading.images.plain_png import DATA
from convserve.reading.options import ReadOptions


def opened(files):
    return [next(read_item(Item("", file), ReadOptions())).value for file in files]


def assert_as_prepared_singly(values, contract):
    """Return whether each value took the route for many."""
    preprocessor, items = preprocessor_for(contract), [Item("", value) for value in values]
    for item, [together] in zip(items, preprocessor.prepare(items), strict=True):
        [[alone]] = preprocessor.prepare([item])
        assert str(together.error) == str(alone.error)
        assert alone.error or (together.value.dtype == np.float32 and together.value.tobytes() == alone.value.tobytes())
    return [index in preprocessor._together(values) for index in range(len(values))]


@given(st.sampled_from([GREY, COLOUR]), st.integers(0, 10**6), st.integers(2, 9))
def test_pngs_decoded_together(contract, seed, count):
    random, (channels, *size) = np.random.default_rng(seed), contract.shape
    # Slopes under a little noise make the encoder use filters that look at the row above.
    pictures = random.integers(0, 4, (count, *size, channels)).cumsum(1).cumsum(2).astype(np.uint8).squeeze()
    files = [*map(encoded, pictures), encoded(pictures[0][1:]), encoded(pictures[0], "BMP")]
    fitted = assert_as_prepared_singly(opened(files), contract)
    assert fitted == [True] * count + [False, False]


@settings(max_examples=300)
@given(
    st.sampled_from([GREY, COLOUR]), st.integers(0, 2), st.integers(DATA.start, 70), st.binary(min_size=1, max_size=2)
)
def test_a_damaged_png_among_sound_ones(contract, which, at, piece):
    """The file keeps its length and its header, so it is offered to the route for many."""
    pictures = np.random.default_rng(0).integers(0, 4, (3, *contract.shape)).cumsum(2).cumsum(3).astype(np.uint8)
    files = [encoded(picture.transpose(1, 2, 0).squeeze()) for picture in pictures]
    files[which] = files[which][:at] + piece + files[which][at + len(piece) :]
    assert_as_prepared_singly(opened(files), contract)


@given(st.integers(0, 10**6))
def test_small_handwriting_cropped_together(seed):
    random, pages = np.random.default_rng(seed), []
    for strokes, margin in [(1, 4), (0, 4), (2, 4), (1, 0), (1, 12), (1, 4)]:
        pages.append(Image.new("L", (28, 28)))
        for ends in random.uniform(margin, 28 - margin, (strokes, 6)).tolist():
            ImageDraw.Draw(pages[-1]).line(ends, int(random.integers(5, 256)), int(random.integers(1, 4)))
    pages[-1] = pages[-1].resize((14, 14)).resize((28, 28), Image.Resampling.BILINEAR)
    files = opened([*(encoded(np.asarray(page)) for page in pages), SEVEN.read_bytes()])
    contract = GREY.model_copy(update={"handwriting": True})
    is_together = assert_as_prepared_singly(files, contract)
    assert not any(is_together)  # The blank page needs a message of its own.
    assert all(assert_as_prepared_singly([files[-1]] * 2, contract))
    for file in files:
        assert_as_prepared_singly([file, files[-1], file], contract)


@given(st.integers(41, 300), st.integers(1, 255))
def test_a_damaged_png_does_not_touch_its_batch_mates(place, flip):
    good = encoded(np.random.default_rng(0).integers(0, 9, (28, 28), np.uint8))
    damaged = good[:place] + bytes([good[place] ^ flip]) + good[place + 1 :]
    data = good[41:-16][: -(flip % 12) - 1]
    cut_short = good[:33] + len(data).to_bytes(4) + b"IDAT" + data + good[-16:]
    for bad in (damaged, cut_short):
        assert_as_prepared_singly(opened([good, bad, good]), GREY)


@given(st.lists(arrays(st.sampled_from(["f8", "f4", "i2", "u1"]), SIGNAL.shape), min_size=2, max_size=4))
def test_signals_prepared_together(signals):
    is_tame = all(np.abs(signal.astype(float)).max() < 1e12 for signal in signals)
    is_of_one_type = len({signal.dtype for signal in signals}) == 1
    assert all(assert_as_prepared_singly(signals, SIGNAL)) or not (is_tame and is_of_one_type)


def test_a_bad_sample_of_a_batch_is_still_named():
    batch = np.ones((2000, *SIGNAL.shape))
    batch[1500, 1, 2] = np.nan
    with pytest.raises(InputError, match=r"Sample 1500.*step 2 of channel 1"):
        tensor(batch, SIGNAL)


@pytest.mark.parametrize("contract", [GREY, COLOUR])
def test_only_new_bundles_decode_a_large_jpeg_at_reduced_size(contract):
    scene = Image.fromarray(np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)).resize((2300, 1300))
    exif = Image.Exif()
    exif[0x0112] = 6
    newer, large, small = (
        contract.model_copy(update={"preprocessing": 2}),
        encoded(scene, "JPEG", exif=exif),
        encoded(scene.reduce(10), "JPEG"),
    )
    assert np.array_equal(tensor(large, contract), tensor(Image.open(io.BytesIO(large)), contract))
    assert 0 < np.abs(tensor(large, newer) - tensor(large, contract)).max() < 5 / 255
    assert np.array_equal(tensor(small, newer), tensor(small, contract))


def test_only_new_photo_models_halve_a_jpeg_of_two_megapixels():
    photo = encoded(
        Image.fromarray(np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)).resize((1600, 1200)), "JPEG"
    )
    whole, stored, new = (
        tensor(photo, COLOUR.model_copy(update={"shape": (3, 224, 224), "preprocessing": number}))
        for number in (1, 3, 4)
    )
    assert np.array_equal(stored, whole) and 0 < np.abs(new - whole).max() < 5 / 255


@given(st.lists(st.sampled_from([1, 1.0009, 1.002, 2, 255, 256, -1, np.nan]), min_size=2, max_size=3), st.booleans())
def test_each_image_of_floats_keeps_its_own_scale(peaks, are_whole):
    images = [np.random.default_rng(0).random(GREY.shape, np.float32) * peak for peak in peaks]
    is_together = assert_as_prepared_singly([image.round() if are_whole else image for image in images], GREY)
    assert all(is_together) or set(peaks) != {1}


@given(st.lists(arrays(st.sampled_from(["u1", "?", "u2"]), GREY.shape), min_size=2, max_size=4))
def test_pixel_arrays_prepared_together(images):
    assert assert_as_prepared_singly(images, GREY) == [all(image.dtype == np.uint8 for image in images)] * len(images)
