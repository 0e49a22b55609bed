"""Everything that needs a GPU. `make gpu` runs these after the GPU benchmark."""

import os
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import requests
import soundfile
import torch
from convserve.training import import_model, train
from PIL import Image
from support import SAMPLES, SEVEN, WALKING, assert_same, best, eventually, republish, require, rows_of, running

import convserve

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
FILES = {"digits": SEVEN, "motion": WALKING}


def noise(predictor, count, seed=0):
    return list(np.random.default_rng(seed).random((count, *predictor.contract.shape), np.float32))


def test_every_batch_size_agrees_with_the_cpu_from_many_threads(own_store, tmp_path):
    train(
        SAMPLES, "lenet", arch="lenet", epochs=1, store=own_store, runs=tmp_path, quiet=True
    )  # cuDNN gives it TF32 if it may
    pairs = [
        [convserve.load(name, own_store, device=device) for device in ("auto", "cpu")] for name in [*FILES, "lenet"]
    ]
    assert {gpu.engine.description for gpu, _ in pairs} == {"TorchScript on cuda, with CUDA graphs"}

    def difference(count):
        gpu, cpu = pairs[count % 3]
        batch = np.array(noise(gpu, count, count))
        found, expected = gpu.engine(batch)["logits"], cpu.engine(batch)["logits"]
        return np.abs(found - expected).max() / np.abs(expected).max()

    with ThreadPoolExecutor(4) as pool:
        assert max(pool.map(difference, [*range(1, 70)] * 3)) < 2e-5  # TF32 gives about 1e-4


class Branching(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = torch.nn.Linear(8, 3)

    def forward(self, x):
        if bool(x.abs().max() > 1e6):
            x = x * 0
        return self.dense(x.flatten(1))


def test_a_model_that_cannot_be_recorded_still_runs_and_says_so(store, tmp_path):
    with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated.
        torch.jit.script(Branching().eval()).save(tmp_path / "m.pt")
    import_model(tmp_path / "m.pt", "m", input_shape="1,8", store=tmp_path)
    gpu, cpu = (convserve.load("m", tmp_path, device=device) for device in ("cuda", "cpu"))
    assert gpu.engine.description.endswith("without CUDA graphs")
    assert_same(gpu.predict(np.ones(8)), cpu.predict(np.ones(8)))
    assert convserve.load("digits", store).engine.description.endswith("with CUDA graphs")
    assert torch.rand(3, device="cuda").isfinite().all()


def test_onnx_stays_on_the_cpu(store):
    assert convserve.load("digits", store, format="onnx").engine.description == "ONNX Runtime on cpu"


@pytest.mark.parametrize("command", ["serve", "torchserve"])
def test_both_servers(command, own_store):
    if command == "torchserve":
        require("java")
    with running(command, "--store", own_store, "--device", "cuda", "--workers", 1) as server:
        for name, file in FILES.items():
            expected = convserve.load(name, own_store, device="cpu").predict(file)
            assert_same(requests.post(f"{server.url}/predictions/{name}", file.read_bytes()).json(), expected)
            assert_same(
                requests.post(f"{server.url}/explanations/{name}", file.read_bytes()).json()["probabilities"], expected
            )
            assert requests.get(f"http://127.0.0.1:{server.port + 1}/models/{name}").json()[0]["workers"][0]["gpu"]
        if command == "serve":  # a new version is recorded while the old one answers
            republish(own_store, "motion")

            def is_new():
                reply = requests.post(f"{server.url}/predictions/motion", WALKING.read_bytes())
                assert_same(reply.json(), expected)
                return reply.headers["x-model-version"] == "2"

            eventually(is_new)


def test_scoring(store, tmp_path, capsys):
    for device in ("cuda", "auto", "cpu"):
        source, workers = SAMPLES / "train-images-idx3-ubyte.gz", min(4, os.cpu_count())
        convserve.score("digits", source, tmp_path / f"{device}.csv", store=store, device=device, workers=workers)
    assert capsys.readouterr().err.count("Scoring on cuda") == 1  # The cores finish before the GPU could start.
    for gpu, cpu in zip(rows_of(tmp_path / "cuda.csv"), rows_of(tmp_path / "cpu.csv"), strict=True):
        assert float(gpu.pop("probability") or 0) == pytest.approx(float(cpu.pop("probability") or 0), abs=1e-4)
        assert gpu == cpu


def clips(folder):
    for index in range(60):
        (folder / str(index % 2)).mkdir(parents=True, exist_ok=True)
        tone = np.sin(np.arange(8000) * (0.2 + index % 2 * 0.3 + index / 1000))
        soundfile.write(
            folder / f"{index % 2}/{index}.wav", tone / 4 + np.random.default_rng(index).normal(0, 0.02, 8000), 8000
        )
    return folder


def photos(folder):
    for index in range(160):
        (folder / str(index % 2)).mkdir(parents=True, exist_ok=True)
        stripes = np.random.default_rng(index).integers(0, 256, (1, 20, 3) if index % 2 else (20, 1, 3), np.uint8)
        Image.fromarray(stripes).resize((240, 240)).save(folder / f"{index % 2}/{index}.jpg")
    return folder


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (SAMPLES / "BasicMotions_TRAIN.ts", {}),
        (SAMPLES / "BasicMotions_TRAIN.ts", {"arch": "spectrum"}),
        (SAMPLES / "BasicMotions_TRAIN.ts", {"arch": "cnn1d", "optimizer": "lbfgs"}),
        (SAMPLES, {}),
        (SAMPLES, {"handwriting": True, "arch": "lenet"}),
        (clips, {}),
        (clips, {"arch": "spectrogram", "epochs": 40}),
        (photos, {}),
    ],
)
def test_training(data, options, tmp_path):
    data = data(tmp_path / "data") if callable(data) else data
    result = train(data, "m", device="cuda", store=tmp_path / "store", runs=tmp_path / "runs", quiet=True, **options)
    assert result.validation.accuracy > 0.7
    gpu, cpu = (convserve.load("m", tmp_path / "store", device=device) for device in ("cuda", "cpu"))
    assert gpu.engine.description.endswith("with CUDA graphs")
    batch = np.array(noise(gpu, 5))
    np.testing.assert_allclose(gpu.engine(batch)["logits"], cpu.engine(batch)["logits"], atol=1e-3, rtol=1e-3)


def test_one_class(tmp_path):
    train(photos(tmp_path / "data") / "0", "m", one_class=True, device="cuda", store=tmp_path, runs=tmp_path / "runs")
    model = convserve.load("m", tmp_path, device="cuda")
    assert [best(model.predict(tmp_path / f"data/{file}")) for file in ("0/0.jpg", "1/1.jpg")] == ["normal", "unusual"]
