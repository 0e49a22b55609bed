import json
import shutil

import pytest
from support import SAMPLES, SEVEN, WALKING, assert_same

TRAIN, TEST = SAMPLES / "BasicMotions_TRAIN.ts", SAMPLES / "BasicMotions_TEST.ts"


def test_from_training_to_a_rollback(cli, tmp_path):
    status, out, _ = cli("train", TRAIN, "--name", "m", "--epochs", 40, "--test", TEST)
    assert status == 0 and "It is now the default" in out and "Test accuracy" in out
    assert json.loads(cli("evaluate", "m", TEST, "--json")[1])["accuracy"] >= 0.9
    (checkpoint,) = (tmp_path / "runs/m").iterdir()
    assert "m:2" in cli("export", checkpoint, "--name", "m")[1]
    assert cli("promote", "m:1", "--if-better", TEST)[0] == 1
    assert cli("promote", "m:1")[0] == 0
    assert [line.split()[:2] for line in cli("models")[1].splitlines()[1:]] == [["m:1", "pinned"], ["m:2", "signal"]]
    first, second = (json.loads(cli("predict", version, WALKING)[1]) for version in ("m:1", "m:2"))
    assert_same(first["probabilities"], second["probabilities"])


def test_predict_goes_on_past_a_bad_file(cli, store, tmp_path):
    (tmp_path / "bad.png").write_text("hello")
    shutil.copy(SEVEN, tmp_path / "good.png")
    status, out, err = cli("predict", "digits", "bad.png", "gone.png", "good.png", "--store", store)
    assert status == 1 and json.loads(out)["label"] == "7"
    assert "bad.png: The file is not an image" in err and "gone.png: No such file" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["predict", "nope", SEVEN], "The store has digits"),
        (["predict", "digits:9", SEVEN], "It has 1"),
        (["promote", "digits"], "digits:VERSION"),
        (["evaluate", "digits", SAMPLES], "t10k"),
        (["export", SAMPLES, "--name", "m"], "not a checkpoint"),
        (["train", "gone", "--name", "m"], "No such file"),
        (["train", TRAIN, "--name", "../m"], "cannot name a model"),
        (["train", TRAIN, "--name", "m", "--arch", "lenet"], "cnn1d"),
        (["train", TRAIN, "--name", "m", "--handwriting"], "does not apply"),
        (["train", TRAIN, "--name", "m", "--size", "big"], "HEIGHTxWIDTH"),
        (["train", TRAIN, "--name", "m", "--epochs", 0], "epochs"),
        (["train", TRAIN, "--name", "m", "--test", SEVEN], "Got an image"),
        (["archive", "digits", "--handler", WALKING.with_name("README.md")], "not Python"),
        (["serve", "--host", "0.0.0.0"], "CONVSERVE_API_KEY"),
        (["torchserve", "--host", "0.0.0.0"], "CONVSERVE_API_KEY"),
        (["serve", "--tls-cert", SEVEN], "--tls-key"),
        (["train", TRAIN, "--name", "m", "--optimizer", "SparseAdam"], "dense"),
        (["train", TRAIN, "--name", "m", "--widths", "8,x"], "widths"),
    ],
)
def test_mistakes_get_a_message(cli, store, arguments, message):
    status, _, err = cli(*arguments, "--store", store)
    assert status != 0 and message in err


def test_missing_java_is_named(cli, store, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("JAVA_HOME", raising=False)
    assert "needs Java" in cli("torchserve", "--store", store)[2]
