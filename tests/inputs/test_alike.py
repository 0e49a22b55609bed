"""Fitting many samples at once must give the very tensors of fitting each."""

import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image
from support import COLOUR, GREY, SIGNAL, encoded, tensor

from convserve import InputError
from convserve.inputs.alike import fit_alike
from convserve.inputs.fitting import fit
from convserve.inputs.images import check_image
from convserve.limits import Limits


def assert_as_fitted_singly(raws, contract):
    samples = fit_alike(raws, contract)
    for raw, sample in zip(raws, samples, strict=True):
        if sample is not None:
            assert sample.dtype == np.float32 and sample.tobytes() == fit(raw, contract).tobytes()
    return [sample is not None for sample in samples]


@given(st.sampled_from([GREY, COLOUR]), st.integers(0, 10**6), st.integers(2, 9))
def test_pngs_decoded_together(contract, seed, count):
    random, (channels, *size) = np.random.default_rng(seed), contract.shape
    # Slopes under a little noise make the encoder use filters that look at the row above.
    pictures = random.integers(0, 4, (count, *size, channels)).cumsum(1).cumsum(2).astype(np.uint8).squeeze()
    files = [*map(encoded, pictures), encoded(pictures[0][1:]), encoded(pictures[0], "BMP")]
    fitted = assert_as_fitted_singly([check_image(file, Limits()) for file in files], contract)
    assert fitted == [True] * count + [False, False]


@given(st.integers(41, 300), st.integers(1, 255))
def test_a_damaged_png_does_not_touch_its_batch_mates(place, flip):
    good = encoded(np.random.default_rng(0).integers(0, 9, (28, 28), np.uint8))
    damaged = good[:place] + bytes([good[place] ^ flip]) + good[place + 1 :]
    data = good[41:-16][: -(flip % 12) - 1]
    cut_short = good[:33] + len(data).to_bytes(4) + b"IDAT" + data + good[-16:]
    for bad in (damaged, cut_short):
        assert_as_fitted_singly([check_image(file, Limits()) for file in (good, bad, good)], GREY)


@given(st.lists(arrays(st.sampled_from(["f8", "f4", "i2", "u1"]), SIGNAL.shape), min_size=2, max_size=4))
def test_signals_fitted_together(signals):
    is_tame = all(np.abs(signal.astype(float)).max() < 1e12 for signal in signals)
    assert all(assert_as_fitted_singly(signals, SIGNAL)) or not is_tame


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


@given(st.lists(arrays(st.sampled_from(["u1", "?", "u2"]), GREY.shape), min_size=2, max_size=4))
def test_pixel_arrays_fitted_together(images):
    assert assert_as_fitted_singly(images, GREY) == [image.dtype == np.uint8 for image in images]
