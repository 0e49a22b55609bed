"""serve --keep-unsure, and training on what it kept."""

import io
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import requests
import soundfile
from convserve.training.data.additions import sort_sources
from convserve.training.data.dataset import gather
from convserve.training.data.split import split
from convserve.training.options import Options
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from rich.console import Console
from support import SAMPLES, SEVEN, WALKING, encoded, eventually, free_ports, metrics_of, running

import convserve
from benchmarks.synthetic import publish
from convserve.errors import InputError
from convserve.reading.datasets.clutter import is_clutter
from convserve.reading.datasets.kept import folder_name
from convserve.server.watching.keeping import BLOCK, Allowance
from convserve.store.manifest import ONNX
from convserve.store.versions import Store

HOSTILE = ("../../up", ".hidden", "a/b\0" + "é" * 200)


def tone(pitch, seed):
    wave = np.sin(pitch * np.arange(800)) / 2 + np.random.default_rng(seed).normal(0, 0.05, 800)
    soundfile.write(file := io.BytesIO(), wave, 8000, format="WAV")
    return file.getvalue()


@pytest.fixture(scope="module")
def home(store, tmp_path_factory, log_text):
    """It has old data of each form, and a server that is unsure of all but a certainty."""
    home = tmp_path_factory.mktemp("keeping")
    shutil.copytree(store, home / "store")
    (home / "log.csv").write_text(log_text(1200).replace("label", "doing"))
    for take in range(6):
        for word, pitch in [("yes", 0.3), ("no", 1.1)]:
            (home / "clips" / word).mkdir(parents=True, exist_ok=True)
            (home / f"clips/{word}/{take}.wav").write_bytes(tone(pitch, take))
    convserve.training.train(home / "clips", "words", arch="spectrum", store=home / "store", runs=home, quiet=True)
    plain = publish(home / "store", "plain")
    Store(home / "store").publish(
        "hostile", plain.manifest.model_copy(update={"labels": HOSTILE}), {ONNX: plain.read(ONNX)}
    )
    return home


@pytest.fixture(scope="module")
def keeping(home):
    flags = ["--keep-unsure", home / "kept", "--unsure-below", 1]
    with running("serve", "--store", home / "store", "--workers", 1, *flags) as server:
        yield server


def send(server, model, body):
    assert requests.post(f"{server.url}/predictions/{model}", data=body).ok


def kept(home, model, count):
    def files():
        found = sorted((home / "kept" / model).glob("unreviewed/*/*"))
        return len(found) >= count and found

    return eventually(files)


def gathered(sources, model, **options):
    first, additions = sort_sources(sources, model)
    console = Console(file=(said := io.StringIO()), soft_wrap=True)
    return gather(first, Options.checked(options), console, additions=additions), said.getvalue()


@pytest.mark.parametrize("model", ["digits", "motion", "shakes", "words"])
def test_what_is_kept_trains_beside_old_data_of_any_form(home, keeping, log_text, model):
    old, options, body, suffix = {
        "digits": (SAMPLES, {"handwriting": True}, encoded(Image.open(SEVEN).rotate(40), "JPEG"), "jpeg"),
        "motion": (SAMPLES / "BasicMotions_TRAIN.ts", {}, WALKING.read_bytes(), "json"),
        "shakes": (home / "log.csv", {"window": 30, "stride": 15, "label": "doing"}, log_text(60).encode(), "json"),
        "words": (home / "clips", {}, tone(0.7, 0), "wav"),
    }[model]
    send(keeping, model, body)
    predictor = convserve.load(model, home / "store")
    [sent] = predictor.prepare([predictor.read(body)])
    files = kept(home, model, len(sent))
    assert len(files) == len(sent) and {file.suffix for file in files} == {f".{suffix}"}
    assert all(file.parent.name == next(iter(predictor.predict(file))) for file in files)

    with pytest.raises(InputError, match="no reviewed file"):
        gathered([old, home / "kept"], model, **options)
    label = next(label for label in predictor.labels if label != files[0].parent.name)
    files[0].rename(home / "kept" / model / "reviewed" / label / files[0].name)
    data, said = gathered([home / "kept", old], model, **options)
    assert data.kept == 1 and data.items[-1].label == label and data.labels == predictor.labels
    assert any(np.allclose(data.samples[len(data.items) - 1], item.value, atol=1e-6) for item in sent)
    assert ("2 that nobody has reviewed" in said) == (model == "shakes")
    assert not split(data, None).is_judged[-1] and len(data.items) - 1 in split(data, None).training


def test_labels_stay_text_and_an_input_is_kept_once(home, keeping, tmp_path):
    for body in (SEVEN.read_bytes(), SEVEN.read_bytes(), str([[1] * 8] * 8), str([[0.001] * 8] * 8)):
        send(keeping, "hostile", body)
    files = kept(home, "hostile", 3)
    assert metrics_of(keeping, "convserve_unsure_inputs_total", "outcome", "hostile") == {"kept": 3, "repeated": 1}
    assert sorted(file.suffix for file in files) == [".json", ".png", ".png"]  # A PNG would round the dim one to black.
    assert SEVEN.read_bytes() in [file.read_bytes() for file in files] and not (home / "up").exists()

    np.savez(tmp_path / "old.npz", x=np.zeros((30, 8, 8), np.uint8), y=[*HOSTILE] * 10)
    for sources in (["kept/hostile/unreviewed"], ["kept/hostile/*/*/*.png"]):
        with pytest.raises(InputError, match="own guess"):
            gathered([tmp_path / "old.npz", *(home / source for source in sources)], "hostile")
    for file, label in zip(files, HOSTILE, strict=True):
        file.rename(home / "kept/hostile/reviewed" / folder_name(label) / file.name)
    data, _ = gathered([tmp_path / "old.npz", home / "kept/hostile/reviewed"], "other")
    assert data.kept == 3 and set(data.labels) == set(HOSTILE)


def test_nothing_is_kept_unless_it_is_asked_for(server):
    send(server, "digits", SEVEN.read_bytes())
    assert not metrics_of(server, "convserve_unsure_inputs_total", "outcome", "digits")


def test_a_folder_that_cannot_be_written_stops_the_start(cli, tmp_path):
    (tmp_path / "file").touch()
    assert "--keep-unsure cannot write" in cli("serve", "--keep-unsure", "file/kept", "--port", free_ports())[2]


def test_the_cap_holds_across_workers_and_restarts(tmp_path):
    def fill(worker):
        allowance = Allowance(tmp_path, 10 * BLOCK)
        return sum(allowance.write(tmp_path / f"m/unreviewed/a/{worker}-{n}", b"x") for n in range(20))

    with ThreadPoolExecutor(4) as workers:
        assert sum(workers.map(fill, range(4))) == 10
    (tmp_path / ".usage").unlink()
    assert fill(4) == 0
    next(tmp_path.glob("m/unreviewed/a/*")).unlink()
    assert fill(5) == 1 and len(list(tmp_path.glob("m/unreviewed/a/*"))) == 10


@given(st.lists(st.text("./%2F~$a\0é", max_size=4) | st.text("/é", min_size=90), unique=True))
def test_every_label_has_a_plain_folder_of_its_own(labels):
    names = list(map(folder_name, labels))
    assert len(set(names)) == len(labels)
    assert all(0 < len(name.encode()) < 256 and not {"/", "\0"} & set(name) for name in names)
    assert not any(is_clutter(name, is_folder=True) for name in names)
