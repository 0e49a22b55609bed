import json
import zipfile

import numpy as np
import onnx
import pytest
import torch
from convserve.training.inspection import project
from PIL import Image
from support import SEVEN, WALKING, assert_same, encoded
from torch import nn
from torch.nn import functional
from torchvision import transforms

import convserve

pytestmark = pytest.mark.filterwarnings("ignore")  # making TorchScript is deprecated
FLAGS = ["--name", "m", "--input-shape", "1,28,28", "--mean", 0.13, "--std", 0.31]
EXAMPLE = torch.zeros(1, 1, 28, 28)


class Tutorial(nn.Module):
    def __init__(self, ending=None, rows=-1):
        super().__init__()
        torch.manual_seed(0)
        self.out, self.hidden = nn.Linear(500, 10), nn.Linear(800, 500)
        self.second, self.first = nn.Conv2d(20, 50, 5), nn.Conv2d(1, 20, 5)
        self.ending, self.rows = ending or nn.Identity(), rows
        self.eval()

    def forward(self, x):
        x = functional.max_pool2d(self.second(functional.max_pool2d(self.first(x).relu(), 2)).relu(), 2)
        return self.ending(self.out(self.hidden(x.reshape(self.rows, 800)).relu()))


def ranking(logits, labels="0123456789"):
    values, indices = logits.softmax(-1).flatten().topk(min(5, len(labels)))
    return {labels[index]: value for index, value in zip(indices.tolist(), values.tolist(), strict=True)}


def save_onnx(model, path, example=EXAMPLE):
    torch.onnx.export(model, (example,), path, dynamo=False)


def save_external(model, path):
    save_onnx(model, path)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights.bin")


class Squeezing(nn.Module):
    """No edit frees this batch axis."""

    def forward(self, x):
        return x[0][None]


WAYS = {
    "state_dict": (Tutorial, lambda model, path: torch.save(model.state_dict(), path)),
    "nested": (Tutorial, lambda model, path: torch.save({"epoch": 3, "net": model.state_dict()}, path)),
    "traced softmax": (lambda: Tutorial(nn.Softmax(1)), lambda model, path: torch.jit.trace(model, EXAMPLE).save(path)),
    "scripted": (lambda: Tutorial(nn.LogSoftmax(1)), lambda model, path: torch.jit.script(model).save(path)),
    "traced frozen": (lambda: Tutorial(rows=1), lambda model, path: torch.jit.trace(model, EXAMPLE).save(path)),
    "onnx frozen": (lambda: Tutorial(nn.Softmax(1), rows=1), save_onnx),
    "onnx external": (lambda: Tutorial(nn.LogSoftmax(1)), save_external),
    "onnx stuck": (lambda: Tutorial(Squeezing()), save_onnx),
}


@pytest.mark.parametrize("way", WAYS)
def test_an_import_answers_as_the_original(cli, way):
    make, save = WAYS[way]
    save(make(), "model.bin")
    assert cli("import", "model.bin", *FLAGS)[::2] == (0, "")
    with Image.open(SEVEN) as seven:
        images = [np.array(seven), np.array(seven).T, np.array(seven)[::-1]]
    expected = Tutorial()((torch.tensor(np.array(images))[:, None] / 255 - 0.13) / 0.31)
    files = convserve.load("m").bundle.manifest.files
    for format in ["onnx", "torchscript"][: 1 + ("model.pt" in files)]:
        for answer, logits in zip(convserve.load("m", format=format).predict(images), expected, strict=True):
            assert_same(answer, ranking(logits))
    assert (convserve.load("m").bundle.manifest.batch_limit == 1) == (way == "onnx stuck")
    assert cli("archive", "m")[0] == 0
    status, table, _ = cli("inspect", "m", SEVEN)
    assert status == 0 and "2,293,000" in table


def test_an_imported_graph_may_be_rewritten_for_speed(cli, monkeypatch):
    monkeypatch.setattr("convserve.training.exporting.bundles.WORTH_A_FILE", np.inf)  # whatever this machine's timing
    save_onnx(Tutorial(nn.Softmax(1)), "net.onnx")
    assert cli("import", "net.onnx", *FLAGS)[0] == 0
    assert "model.cpu.onnx" in convserve.load("m").bundle.manifest.files
    with Image.open(SEVEN) as seven:
        expected = Tutorial()((torch.tensor(np.array(seven))[None, None] / 255 - 0.13) / 0.31)
    assert_same(convserve.load("m").predict(SEVEN), ranking(expected))


def write_mar(handler):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 16, 16), nn.Flatten(), nn.Linear(784, 3)).eval()
    torch.jit.script(model).save("net.pt")
    described = {"modelName": "pets", "modelVersion": "2.1", "serializedFile": "net.pt", "handler": handler}
    with zipfile.ZipFile("pets.mar", "w") as archive:
        archive.write("net.pt")
        archive.writestr("MAR-INF/MANIFEST.json", json.dumps({"model": described}))
        archive.writestr("index_to_name.json", json.dumps({"2": ["n2", "crane"], "0": ["n0", "cat"], "1": "crane"}))
        archive.writestr("mine.py", "raise SystemExit('the handler ran')")
    return model


@pytest.mark.parametrize("size", [(300, 451), (640, 333), (224, 224)])
def test_a_mar_with_the_stock_handler(cli, size):
    model = write_mar("image_classifier")
    assert "pets:2.1" in cli("import", "pets.mar")[1]
    photo = Image.fromarray(np.random.default_rng(0).integers(0, 255, (30, 30, 3), np.uint8)).resize(size)
    stock = [transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor()]
    x = transforms.Compose([*stock, transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])])(photo)
    assert_same(
        convserve.load("pets").predict(encoded(photo)), ranking(model(x[None]), ["cat", "crane (1)", "crane (2)"])
    )
    assert "already" in cli("import", "pets.mar")[2]


def test_refusals(cli, tmp_path):
    write_mar("mine.py")
    torch.save(nn.Linear(2, 2), "whole.pt")
    torch.save(nn.Linear(2, 2).state_dict(), "other.pt")
    save_onnx(Tutorial(), "net.onnx")
    (tmp_path / "labels.txt").write_text("a\nb\n")
    for arguments, message in [
        (["pets.mar"], "never run"),
        (["whole.pt", *FLAGS], "can run code"),
        (["other.pt", *FLAGS], "not the classic LeNet"),
        (["labels.txt", *FLAGS], "is not ONNX"),
        (["net.onnx", *FLAGS[:4]], "--mean and --std"),
        (["net.onnx", *FLAGS, "--labels", "labels.txt"], "2 labels, but the model has 10"),
        (["net.onnx", *FLAGS[:3], "1,32,32", *FLAGS[4:]], "[1, 28, 28]"),
        (["net.pt", *FLAGS], "does not run"),
    ]:
        status, _, err = cli("import", *arguments)
        assert status == 1 and message in err
    assert not (tmp_path / "model_store").exists()


def test_inspect_draws_trained_models(cli, store):
    for name, file in [("digits", SEVEN), ("motion", WALKING)]:
        status, table, _ = cli("inspect", name, file, "--store", store)
        assert status == 0 and "MULTIPLY-ADDS" in table and "Predicted" in table
        with Image.open(f"{name}-inspect.png") as sheet:
            assert sheet.height > 600


@pytest.mark.parametrize("axes", [1, 2])
def test_the_projection_is_max_unpooling(axes):
    torch.manual_seed(0)
    x = torch.rand(1, 1, *[8] * axes, requires_grad=True)
    pooled, switches = getattr(functional, f"max_pool{axes}d")(x, 2, return_indices=True)
    peaks = (pooled - pooled.median()).clamp(min=0).detach()
    expected = getattr(functional, f"max_unpool{axes}d")(peaks, switches, 2)
    np.testing.assert_array_equal(project(pooled, x)[1], expected[0])
