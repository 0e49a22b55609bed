"""A run's figure holds for what it says, with an interval that is wide enough, and no sample is lost to it."""

import json

import numpy as np
import pytest
from convserve.training import train
from convserve.training.learning import descent
from scipy import stats

import convserve
from convserve.reports.evaluation import evaluate
from convserve.reports.interval import accuracy_interval
from convserve.store.versions import Store

STEPS = np.arange(256)


@pytest.mark.parametrize(("groups", "size"), [(3, 500), (8, 100), (40, 10), (100, 1)])
def test_the_interval_covers_the_mean_of_groups_that_differ(groups, size):
    random = np.random.default_rng(0)
    rights = random.binomial(size, random.beta(8, 2, (400, groups))).tolist()
    low, high = np.transpose([accuracy_interval(np.mean(right) / size, right, [size] * groups) for right in rights])
    assert 0.92 < np.mean((low <= 0.8) & (high >= 0.8)) < 0.995


def test_unrelated_samples_get_wilsons_interval():
    wilson = stats.binomtest(450, 500).proportion_ci(method="wilson")
    assert accuracy_interval(0.9, [1] * 450 + [0] * 50, [1] * 500) == pytest.approx(wilson, abs=3e-4)


def test_many_windows_of_few_groups_prove_little():
    assert accuracy_interval(1, [1000] * 3, [1000] * 3)[0] < 0.95
    assert accuracy_interval(0.9, [900], [1000])[0] < 0.7


def voices(folder, speakers, pitch_of):
    random = np.random.default_rng(0)
    folder.mkdir()
    for speaker, name in enumerate(speakers):
        for word in (0, 1):
            for take in range(10):
                tone = np.sin(2 * np.pi * (pitch_of(speaker, word) * STEPS + random.random()))
                np.save(folder / f"{word}_{name}_{take}.npy", tone + random.normal(0, 0.3, len(STEPS)))
    return folder


def test_a_model_that_knows_only_its_speakers_is_found_out(cli, tmp_path):
    data = voices(tmp_path / "d", ["ann", "bo", "cy", "di"], lambda speaker, word: 0.1 * speaker + 0.05 * word + 0.05)
    command = ["train", data, "--label", r"^(\d)_", "--arch", "spectrum"]
    assert "Validation accuracy: 100.00% (80 of 80)" in cli(*command, "--name", "m", "--group", "none")[1]
    printed = cli(*command, "--name", "n")[1]
    manifest = json.loads((tmp_path / "model_store/n/1/manifest.json").read_text())
    low, accuracy, high = (manifest["metrics"][f"validation_accuracy{end}"] for end in ("_low", "", "_high"))
    assert low < 0.5 < high and accuracy < 0.8 and manifest["metrics"]["validation_mean_confidence"] < 0.8
    assert manifest["training"]["label_counts"] == {"0": 40, "1": 40} and "ann" not in str(manifest["training"])
    (report,) = (tmp_path / "runs/n").glob("*/report.html")
    for text in (printed, report.read_text()):
        assert f"95% interval {low:.1%} to {high:.1%}, over 4 groups" in text
        assert "groups that the model has not met, as field 2 of the file names tells" in text

    measured = ["evaluate", "m", data, "--label", r"^(\d)_"]
    assert "to 100.0%, over 4 groups" in cli(*measured)[1]
    assert 0.8 < json.loads(cli(*measured, "--json")[1])["accuracy_low"] < 0.9


def test_two_groups_are_enough_to_choose_a_spectrum(tmp_path):
    data = voices(tmp_path / "d", ["ann", "bo"], lambda speaker, word: 0.1 + 0.02 * word)
    result = train(data, "m", label=r"^(\d)_", store=tmp_path / "store", runs=tmp_path / "runs", quiet=True)
    training = result.publication.bundle.manifest.training
    assert (training["arch"], training["validation_samples"], result.validation.accuracy) == ("spectrum", 40, 1)


def test_a_small_set_is_cross_validated_by_short_runs_and_calibrated(tmp_path, monkeypatch):
    """Of the labels, a quarter are noise, which the network learns by heart."""
    monkeypatch.setitem(descent.OPTIMISERS, "adamw", descent.OPTIMISERS["adamw"]._replace(least_steps=40))
    for name, count in (("test", 600), ("train", 60)):
        random, y = np.random.default_rng(count), np.arange(count) % 2
        shown = np.where(random.random(count) < 0.25, 1 - y, y)
        np.savez(tmp_path / name, x=random.normal(size=(count, 24)) + 2 * shown[:, None], y=y)
    where = {"store": tmp_path / "store", "runs": tmp_path / "runs", "quiet": True}
    result = train(tmp_path / "train.npz", "m", arch="textbook", epochs=100, augment=False, **where)
    training = result.publication.bundle.manifest.training
    assert (training["samples"], training["validation_samples"]) == (60, 60) and training["temperature"] > 1.5
    tested = evaluate(convserve.load("m:1", where["store"]), tmp_path / "test.npz")
    low, high = result.validation.interval
    assert low < tested.accuracy < high < 0.9 and tested.metrics["calibration_error"] < 0.12


def test_a_mid_sized_set_of_images_is_learned_whole(tmp_path):
    random, y = np.random.default_rng(0), np.arange(1200) % 2
    np.savez(tmp_path / "d", x=(random.integers(0, 99, (1200, 8, 8)) + 99 * y[:, None, None]).astype(np.uint8), y=y)
    where = {"store": tmp_path / "store", "runs": tmp_path / "runs", "quiet": True}
    result = train(tmp_path / "d.npz", "m", arch="linear", epochs=2, test=tmp_path / "d.npz", **where)
    assert 100 <= result.validation.samples < 150 and result.test.seen_in_training == 1200


@pytest.mark.parametrize(("people", "judged"), [(5, 60), (2, 0)])
def test_recordings_saved_under_two_names_do_not_count_as_a_new_person(cli, tmp_path, people, judged):
    random = np.random.default_rng(0)
    own = [random.normal(size=(20, 16)) + np.arange(20)[:, None] % 2 for _ in range(people - 1)]
    for person, signals in enumerate([*own, own[0]]):
        for index, signal in enumerate(signals):
            (tmp_path / "data" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
            np.save(tmp_path / "data" / "ab"[index % 2] / f"subject{person}_{index}.npy", signal)
    status, out, errors = cli("train", "data", "--name", "m", "--arch", "profile")
    assert status == 0, errors
    assert ("It leaves out 40 samples that also occur" if judged else "accuracy is unknown") in out + errors
    assert Store("model_store").open("m", "1").manifest.training["validation_samples"] == judged
