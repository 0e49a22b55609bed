"""What a release has stored must open in every later one, and give the same answers."""

import json
from pathlib import Path

import numpy as np
import pytest
from support import SEVEN, WALKING, assert_same

import convserve

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize("release", sorted(path.name for path in STORED.iterdir()))
@pytest.mark.parametrize(("name", "sample"), [("image", SEVEN), ("signal", WALKING)])
def test_stored_bundles_and_checkpoints(release, name, sample, tmp_path):
    expected = json.loads((STORED / release / "answers.json").read_text())[name]
    for format in ("onnx", "torchscript"):
        assert_same(convserve.load(name, STORED / release / "store", format=format).predict(sample), expected)
    convserve.training.export(STORED / release / "runs" / name, name, tmp_path)
    assert_same(convserve.load(f"{name}:1", tmp_path).predict(sample), expected)


@pytest.mark.parametrize(("version", "tolerance"), [("1", 1e-4), ("2", 0.02)], ids=["rewritten", "int8"])
def test_stored_bundles_that_decode_at_reduced_size(version, tolerance):
    store = STORED / "format-1/preprocessing-2"
    label, probability = next(iter(json.loads((store / "answers.json").read_text())[version].items()))
    answer = convserve.load(f"image:{version}", store).predict(store / "large.jpg")
    assert answer[label] == pytest.approx(probability, abs=tolerance)


def test_a_stored_bundle_that_obeys_colour_profiles():
    store = STORED / "format-1/preprocessing-3"
    model = convserve.load("image", store)
    assert model.contract.preprocessing == 3
    for file, expected in json.loads((store / "answers.json").read_text()).items():
        assert_same(model.predict(store / file), expected)


@pytest.mark.parametrize(("number", "file"), [(4, "large.jpg"), (5, "drawing.png")])
def test_stored_bundles_that_shrink_their_input_early(number, file):
    store = STORED / f"format-1/preprocessing-{number}"
    model = convserve.load("image", store)
    assert model.contract.preprocessing == number
    assert_same(model.predict(store / file), json.loads((store / "answers.json").read_text()))


def test_a_stored_bundle_that_resamples_and_fills_gaps():
    store = STORED / "format-1/resampling"
    [expected] = json.loads((store / "answers.json").read_text())
    [answer] = convserve.load("signal", store).predict(store / "faster.csv")
    assert answer == pytest.approx(expected, rel=1e-3, abs=0)


def test_a_stored_import_with_independent_labels_and_its_librarys_resizing():
    store = STORED / "format-1/imported"
    answer = convserve.load("tags", store).predict(STORED / "format-1/preprocessing-2/large.jpg")
    assert answer == pytest.approx(json.loads((store / "answers.json").read_text()), abs=1e-5)


@pytest.mark.parametrize("name", ["spectrogram", "spectrum", "profile", "cnn1d"])
def test_stored_checkpoints_with_front_ends(name, tmp_path):
    folder = STORED / "format-1/front-ends"
    convserve.training.export(folder / name, name, tmp_path)
    answer = convserve.load(f"{name}:1", tmp_path).predict(1 + np.sin(np.arange(192) ** 1.2).reshape(3, 64))
    assert answer == pytest.approx(json.loads((folder / "answers.json").read_text())[name], rel=1e-3, abs=0)


@pytest.mark.parametrize("name", ["frozen", "tuned"])
def test_a_stored_checkpoint_with_a_backbone(name, tmp_path):
    folder = STORED / "format-1/backbone"
    convserve.training.export(folder / name, name, tmp_path)
    answer = convserve.load(f"{name}:1", tmp_path).predict(STORED / "format-1/preprocessing-2/large.jpg")
    assert_same(answer, json.loads((folder / "answers.json").read_text())[name])


@pytest.mark.parametrize("name", ["classes", "one-class"])
def test_stored_bundles_and_checkpoints_that_know_what_is_familiar(name, tmp_path):
    folder, signals = STORED / "format-1/familiarity", np.sin(0.3 * np.arange(16)) * np.array([[1], [1.2], [3]])
    convserve.training.export(folder / name, name, tmp_path)
    for store in (folder / "store", tmp_path):
        answers = convserve.load(f"{name}:1", store).predict(signals, details=True)
        for answer, expected in zip(answers, json.loads((folder / "answers.json").read_text())[name], strict=True):
            assert answer["unfamiliar"] == expected["unfamiliar"]
            assert_same(answer["probabilities"], expected["probabilities"])
