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


def test_evaluate_counts_what_it_cannot_score_as_wrong(cli, store, log_text, tmp_path):
    header, *lines = log_text(300).splitlines()
    lines[30:150] = [line.replace(",", ",x", 1) for line in lines[30:150]]
    (tmp_path / "log.csv").write_text("\n".join([header, *lines]))
    figures = json.loads(cli("evaluate", "shakes", "log.csv", "--json", "--store", store)[1])
    assert (figures["samples"], figures["accuracy"], figures["recall"]) == (18, 10 / 18, {"rest": 1 / 9, "shake": 1})


def test_the_table_flags_and_top_k_take_effect(cli, store, log_text, tmp_path):
    (tmp_path / "log.csv").write_text(log_text(300))
    steps = [line.split(",") for line in log_text(300).splitlines()[1:]]
    (tmp_path / "odd.csv").write_text(
        "\n".join(["s,c,b,a,k,unit", *(f"{t},{z},{y},{x},{k},u7" for t, x, y, z, k in steps)])
    )
    flags = ["--time", "s", "--channels", "a,b,c", "--id", "unit", "--label", "k", "--rows", "steps", "--store", store]
    plain, odd = (
        list(map(json.loads, cli("predict", "shakes", *arguments, "--top-k", 1)[1].splitlines()))
        for arguments in (["log.csv", "--store", store], ["odd.csv", *flags])
    )
    assert [line["probabilities"] for line in odd] == [line["probabilities"] for line in plain]
    assert len(odd) == 19 and odd[0]["id"] == "odd.csv:u7" and len(odd[0]["probabilities"]) == 1
    assert "accuracy: 100.00% (18 of 18)" in cli("evaluate", "shakes", "odd.csv", *flags, "--report", "r.html")[1]
    assert "Confusion matrix" in (tmp_path / "r.html").read_text()
    more = [
        "--top-k",
        2,
        "--all-probabilities",
        "--keep",
        "k",
        "--workers",
        1,
        "--format",
        "torchscript",
        "--device",
        "cpu",
    ]
    assert cli("score", "shakes", "odd.csv", "--output", "out.jsonl", *flags, *more)[0] == 0
    first = json.loads((tmp_path / "out.jsonl").read_text().splitlines()[0])
    assert (first["id"], first["end_time"], first["k"], first["label_2"]) == ("u7", "0.580", "rest", "shake")
    assert first["p_rest"] == first["probability"] == pytest.approx(plain[0]["probabilities"]["rest"], abs=1e-4)
