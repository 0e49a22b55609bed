import functools
import gzip
import http.server
import re
import struct
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from convserve.training import checkpoint, export, train
from convserve.training.data import named
from convserve.training.exporting.bundles import prove
from convserve.training.learning import descent
from convserve.training.learning.calibration import best_temperature
from convserve.training.learning.loop import Trainer
from support import SAMPLES, free_ports
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import convserve
from convserve.errors import ConvserveError
from convserve.reports.evaluation import evaluate

MOTION = SAMPLES / "BasicMotions_TRAIN.ts"


@pytest.fixture
def trained(tmp_path):
    return functools.partial(train, name="m", store=tmp_path / "store", runs=tmp_path / "runs", quiet=True)


def weights(result):
    return result.publication.bundle.read("weights.safetensors")


@pytest.mark.parametrize(
    ("data", "options"), [(MOTION, {"epochs": 8}), (SAMPLES, {"epochs": 3, "widths": "4,4", "strides": "2,1"})]
)
def test_a_resumed_run_equals_an_unbroken_one(trained, tmp_path, monkeypatch, data, options):
    unbroken = trained(data, **options)
    step, epochs = Trainer._step, []

    def interrupt(self, batch, epoch):
        if epoch > 2.5:
            raise KeyboardInterrupt
        return step(self, batch, epoch)

    monkeypatch.setattr(descent, "SAVE_EVERY_SECONDS", 0)
    monkeypatch.setattr(Trainer, "_step", interrupt)
    with pytest.raises(KeyboardInterrupt):
        trained(data, **options)
    (unfinished,) = set((tmp_path / "runs/m").iterdir()) - {unbroken.checkpoint}
    with pytest.raises(ConvserveError, match="unfinished"):
        export(unfinished, "m", tmp_path / "store")
    monkeypatch.setattr(Trainer, "_step", lambda self, batch, epoch: epochs.append(epoch) or step(self, batch, epoch))
    resumed = trained(data, **options)
    assert epochs[0] > 2 and resumed.checkpoint == unfinished and weights(resumed) == weights(unbroken)


def test_a_run_in_progress_is_not_resumed_by_an_identical_one(trained, monkeypatch):
    save, others = checkpoint.save, []

    def save_and_start_another(*arguments):
        save(*arguments)
        monkeypatch.setattr(checkpoint, "save", save)
        others.append(trained(MOTION, epochs=2, arch="cnn1d"))

    monkeypatch.setattr(checkpoint, "save", save_and_start_another)
    first = trained(MOTION, epochs=2, arch="cnn1d")
    assert first.checkpoint != others[0].checkpoint and weights(first) == weights(others[0])


def test_smooth_spectra_are_proved_on_samples_like_them(trained, tmp_path):
    random, labels, wavelength = np.random.default_rng(0), np.arange(60) % 3, np.linspace(0, 1, 601)
    peaks = 0.002 * np.exp(-(((wavelength - 0.3 - 0.2 * labels[:, None]) / 0.15) ** 2))
    np.savez(tmp_path / "d.npz", x=random.uniform(0.2, 1, (60, 1)) + 0.1 * wavelength + peaks, y=labels)
    result = trained(tmp_path / "d.npz", arch="cnn1d", epochs=15)
    export(result.checkpoint, "again", tmp_path / "store")
    for format in ("onnx", "torchscript"):
        assert convserve.load("again:1", tmp_path / "store", format=format).labels == ("0", "1", "2")


def test_a_store_that_cannot_be_written_is_found_before_training(trained, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ConvserveError):
        trained(MOTION, store=tmp_path / "file/store")
    assert not (tmp_path / "runs").exists()


def test_the_seed_matters(trained):
    assert weights(trained(MOTION, epochs=1, seed=1)) != weights(trained(MOTION, epochs=1, seed=2))


@pytest.mark.parametrize("rate", [30, 1e9])
def test_a_diverged_run_publishes_nothing(trained, tmp_path, rate):
    with pytest.raises(ConvserveError, match="diverged"):
        trained(MOTION, arch="textbook", optimizer="sgd", lr=rate, epochs=10)
    assert not list((tmp_path / "store").iterdir())


def waves(path, counts, seed=0):
    random, labels = np.random.default_rng(seed), np.repeat(range(len(counts)), counts)
    signals = np.sin(np.arange(40) * (0.3 + 0.5 * labels[:, None]) + random.uniform(0, 6, (len(labels), 1)))
    np.savez(path, x=1000 + signals + random.normal(0, 0.2, signals.shape), y=labels)
    return path


@pytest.mark.parametrize(("counts", "epochs"), [((1, 1), 100), ((3, 3, 2), 100), ((400, 6), 10)])
def test_tiny_and_imbalanced_sets(trained, tmp_path, counts, epochs):
    test = waves(tmp_path / "test.npz", [20] * len(counts), seed=1)
    result = trained(waves(tmp_path / "train.npz", counts), test=test, epochs=epochs)
    assert result.test.metrics["worst_recall"] >= 0.8 and result.test.seen_in_training == 0


def test_evaluate_knows_training_data(motion, digits):
    assert "40 of these samples are training data" in evaluate(motion, MOTION).describe()
    assert "training data" not in evaluate(motion, SAMPLES / "BasicMotions_TEST.ts").describe()
    manifest = digits.bundle.manifest
    assert manifest.metrics["validation_calibration_error"] < 0.03 and "temperature" in manifest.training


def test_calibration_finds_the_temperature():
    torch.manual_seed(0)
    logits = 2 * torch.randn(5000, 5)
    targets = torch.multinomial((logits / 2).softmax(1), 1)[:, 0]
    assert best_temperature(logits, targets)[1] == pytest.approx(2, rel=0.1)


def test_export_refuses_an_engine_that_mixes_samples():
    inputs = np.random.default_rng(0).normal(size=(96, 4)).astype(np.float32)

    def engine(batch):
        return {"logits": batch - batch.mean(axis=0)}

    engine.description = "leaky"
    with pytest.raises(ConvserveError, match="nothing was published"):
        prove(engine, inputs, engine(inputs)["logits"])


def test_the_report_and_the_logs(trained, tmp_path, cli):
    hostile = "<script>alert(1)</script>"
    np.savez(tmp_path / "d.npz", x=np.random.default_rng(0).normal(size=(200, 30)), y=[hostile, "b"] * 100)
    result = trained(tmp_path / "d.npz", epochs=3)
    cli("evaluate", "m:1", "d.npz", "--store", "store", "--report", "again.html")
    for page in (result.checkpoint / "report.html", tmp_path / "again.html"):
        html = page.read_text()
        assert "<script" not in html and "&lt;script&gt;" in html and not re.search(r'src="(?!data:)', html)
        assert all(title in html for title in ("Confusion matrix", "Precision", "Worst mistakes", "Labelled samples"))
    assert "<polyline" in (result.checkpoint / "report.html").read_text()
    tags = EventAccumulator(str(result.checkpoint)).Reload().Tags()
    assert {"training_loss", "validation_accuracy"} <= set(tags["scalars"])
    assert "inputs" in tags["images"] and any(tag.startswith("activations/") for tag in tags["images"])


def test_a_bundle_holds_no_path_of_this_machine(store):
    with zipfile.ZipFile(store / "motion/1/model.pt") as script:
        contents = [
            *map(script.read, script.namelist()),
            *(file.read_bytes() for file in (store / "motion/1").iterdir()),
        ]
    for folder in (store.parent, Path(convserve.__file__).parent.parent, Path(torch.__file__).parent):
        assert not any(str(folder).encode() in content for content in contents)


def test_data_by_name(tmp_path, monkeypatch):
    from torchvision.datasets import MNIST

    assert all(url.startswith("https://") for urls in named.MIRRORS.values() for url in urls)
    for split in ("train", "t10k"):
        files = {"images-idx3": struct.pack(">4I", 0x803, 4, 2, 2) + bytes(range(16))}
        files["labels-idx1"] = struct.pack(">2I", 0x801, 4) + bytes([3, 1, 4, 1])
        for name, content in files.items():
            (tmp_path / f"{split}-{name}-ubyte.gz").write_bytes(gzip.compress(content))
    port = free_ports(1)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setitem(named.MIRRORS, "mnist", [f"http://127.0.0.1:{port}/"])
    monkeypatch.setattr(MNIST, "resources", [(name, None) for name, _ in MNIST.resources])
    with pytest.raises(ConvserveError, match=r"Cannot download mnist.*offline"):
        named.locate("mnist")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", port), handler) as mirror:
        threading.Thread(target=mirror.serve_forever).start()
        try:
            path = named.locate("mnist")
        finally:
            mirror.shutdown()
    assert named.locate("MNIST") == path
    with np.load(path) as arrays:
        assert arrays["y_test"].tolist() == ["3", "1", "4", "1"] and arrays["x_train"].shape == (4, 2, 2)
