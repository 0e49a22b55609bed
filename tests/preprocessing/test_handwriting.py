import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageOps
from support import GREY, SEVEN, best, encoded, tensor

from convserve.errors import InputError
from convserve.preprocessing import paper
from convserve.preprocessing.morphology import dilate, pieces

STROKES = {
    "1": [[(10, 55), (60, 0), (55, 100)]],
    "2": [[(10, 20), (25, 3), (50, 3), (60, 25), (45, 55), (5, 97), (70, 95)]],
    "4": [[(25, 0), (5, 60), (70, 58)], [(52, 10), (50, 100)]],
    "5": [[(18, 10), (12, 45), (45, 40), (62, 65), (45, 97), (8, 92)], [(28, 3), (70, 0)]],
    "7": [[(0, 3), (70, 0), (30, 100)]],
}


def drawn(digit, size, corner, scale, pen):
    page = Image.new("L", size, 255)
    for stroke in STROKES[digit]:
        points = [(corner[0] + x * scale, corner[1] + y * scale) for x, y in stroke]
        ImageDraw.Draw(page).line(points, fill=30, width=pen, joint="curve")
    return page


def photographed(page):
    """Grey paper under uneven light, with a hand's shadow and sensor noise."""
    y, x = np.mgrid[: page.height, : page.width]
    light = (200 - 30 * x / page.width) * (1 - 0.35 / (1 + np.exp((x + y / 4 - 500) / 40)))
    pixels = np.asarray(page) / 255 * light + np.random.default_rng(0).normal(0, 4, light.shape)
    return encoded(pixels.clip(0, 255).astype(np.uint8), "JPEG")


@pytest.mark.parametrize("digit", STROKES)
def test_photos_scans_and_drawings(digits, digit):
    scan = drawn(digit, (300, 200), (190, 20), 1.2, 3)
    scan.putpixel((20, 150), 0)
    canvas = drawn(digit, (280, 280), (60, 30), 2.2, 20)
    transparent = Image.merge("LA", [Image.new("L", canvas.size), canvas.point(lambda v: 255 * (v < 128))])
    tight = canvas.crop(ImageOps.invert(canvas).getbbox())
    photo = photographed(drawn(digit, (1200, 1600), (350, 700), 5, 9))
    answers = digits.predict([photo, scan, canvas, ImageOps.invert(canvas), transparent, tight])
    assert list(map(best, answers)) == [digit] * 6


@pytest.mark.parametrize("digit", STROKES)
@pytest.mark.parametrize(("scale", "pen"), [(2.2, 3), (2.2, 20), (1, 24)])
def test_only_new_models_shrink_a_bold_drawing_and_it_keeps_its_shape(digit, scale, pen):
    page = encoded(drawn(digit, (280, 280), (60, 30), scale, pen))
    stored, new = (tensor(page, GREY.model_copy(update={"handwriting": True, "preprocessing": n})) for n in (4, 5))
    assert np.array_equal(stored, new) == (pen == 3)
    assert np.corrcoef(stored.ravel(), new.ravel())[0, 1] > 0.8


def test_polarity_and_position_do_not_matter(digits):
    with Image.open(SEVEN) as seven:
        corner = Image.new("L", (200, 200))
        corner.paste(seven, (170, 170))
        assert list(map(best, digits.predict([ImageOps.invert(seven), corner]))) == ["7", "7"]


def test_blank_pages_are_refused(digits):
    speck = Image.new("L", (300, 300), 255)
    speck.putpixel((100, 100), 0)
    blanks = [Image.new("L", (28, 28)), Image.new("RGB", (90, 90), "white"), Image.new("RGBA", (280, 280)), speck]
    for page in [*blanks, Image.new("L", (1, 1)), photographed(Image.new("L", (1200, 1600), 255))]:
        with pytest.raises(InputError, match="blank"):
            digits.predict(page)


@given(st.integers(0, 999), st.integers(1, 130), st.integers(1, 130), st.floats(0, 1))
def test_any_image_gives_a_tensor_or_a_refusal(digits, seed, height, width, density):
    pixels = (np.random.default_rng(seed).random((height, width)) < density).astype(np.uint8) * 255
    try:
        sample = tensor(encoded(pixels), digits.contract)
    except InputError as error:
        assert "blank" in str(error)
    else:
        assert sample.shape == (1, 28, 28) and sample.min() >= 0 and sample.max() == 1


@given(st.integers(0, 999), st.integers(0, 12))
def test_dilation_is_a_running_maximum(seed, reach):
    row = np.random.default_rng(seed).integers(0, 255, (1, 30))
    assert dilate(row, 0, reach)[0].tolist() == [row[0, max(0, i - reach) : i + reach + 1].max() for i in range(30)]


def test_pieces_join_across_corners():
    owner, boxes = pieces(np.array([[1, 0, 1, 0, 1], [0, 1, 0, 0, 1], [0, 0, 0, 0, 0], [1, 1, 0, 0, 0]], bool))
    assert owner.tolist() == [0, 0, 1, 0, 1, 2, 2]
    assert boxes.tolist() == [[0, 0, 2, 3], [0, 4, 2, 5], [3, 0, 4, 2]]


@given(st.integers(0, 999), st.sampled_from([(255, 0), (0, 255), (240, 30), (128, 200)]), st.integers(1, 70))
def test_a_drawing_is_read_as_paper_would_be(seed, tones, pen):
    random = np.random.default_rng(seed)
    drawing = Image.new("L", random.integers(70, 200, 2).tolist(), tones[0])
    ImageDraw.Draw(drawing).line((random.uniform(0.25, 0.75, (4, 2)) * drawing.size).ravel().tolist(), tones[1], pen)
    page, reach = np.asarray(drawing), max(drawing.size) // 7
    usual = paper._local_medians(page)
    if (ink := paper._off_a_canvas(page, usual)) is not None:
        assert np.array_equal(ink, paper._off_paper(page, usual, reach, 0))
    else:
        assert pen > 8
