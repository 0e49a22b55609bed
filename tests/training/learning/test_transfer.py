"""Photos on a pretrained backbone. All but one test run offline, with a small untrained backbone in its place."""

import functools
import os
import shutil
import tracemalloc
import zipfile

import huggingface_hub
import numpy as np
import pytest
import requests
import timm
import torch
from convserve.training import export, train
from convserve.training.choice import DEFAULT_BACKBONE
from convserve.training.data.dataset import gather
from convserve.training.hub import UnreachableError
from convserve.training.learning import descent, transfer
from convserve.training.learning.loop import Trainer
from convserve.training.options import Options
from PIL import Image
from rich.console import Console
from support import SAMPLES, assert_same, best, encoded, require, rows_of, running

import convserve
from convserve.errors import InputError
from convserve.predictor import Predictor

REVISION = "0123456789abcdef" * 2 + "01234567"


def stripes(kind, random, size=(80, 64), light=1.0):
    """Stripes that run across or down, under noise."""
    y, x = np.indices(size[::-1])
    wave = np.sin((y if kind == "across" else x) * random.uniform(0.4, 0.7) + random.uniform(0, 6))
    pixels = light * (128 + 60 * wave[..., None] + random.normal(0, 12, (*wave.shape, 3)))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def write_photos(folder, count, make=stripes, kinds=("across", "down"), seed=0):
    random = np.random.default_rng(seed)
    for kind in kinds:
        (folder / kind).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            make(kind, random).save(folder / kind / f"{index}.jpg", quality=92)
    return folder


def save_backbone(folder, architecture="test_resnet"):
    torch.manual_seed(0)
    model = timm.create_model(architecture)
    for name, weight in model.named_parameters():
        if weight.ndim == 1 and name.endswith("weight"):
            weight.data.fill_(1)  # timm starts each residual branch at zero
    model.pretrained_cfg["input_size"] = (3, 64, 64)
    timm.models.save_for_hf(model, str(folder), safe_serialization=True)
    return folder


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    return save_backbone(tmp_path_factory.mktemp("backbones") / "mine")


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"), 20)


@pytest.fixture(scope="module")
def many_photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("many"), 125)


@pytest.fixture
def offline(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return tmp_path / "hub"


@pytest.fixture
def cached(offline, backbone):
    """The hub's cache, with the small backbone under the default one's name."""
    repository = offline / f"models--timm--{DEFAULT_BACKBONE}"
    shutil.copytree(backbone, repository / "snapshots" / REVISION)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(REVISION)


@pytest.fixture
def trained(tmp_path, offline):
    return functools.partial(train, name="m", store=tmp_path / "model_store", runs=tmp_path / "runs", quiet=True)


@pytest.fixture(scope="module")
def result(tmp_path_factory, photos, backbone):
    home = tmp_path_factory.mktemp("result")
    return train(photos, "m", arch=backbone, store=home / "store", runs=home / "runs", examples=True, quiet=True)


def manifest(result):
    return result.publication.bundle.manifest


def test_photos_take_the_default_backbone_and_bear_darkness(cached, trained, photos, tmp_path):
    dark = write_photos(tmp_path / "dark", 10, functools.partial(stripes, light=0.5), seed=1)
    result = trained(photos, test=dark)
    assert result.test.accuracy == 1 and manifest(result).training["arch"] == DEFAULT_BACKBONE
    assert manifest(result).training["backbone"] == {"hub": f"timm/{DEFAULT_BACKBONE}", "revision": REVISION}
    assert (manifest(result).input.shape, manifest(result).input.fit) == ((3, 64, 64), "stretch")


@pytest.mark.parametrize("options", [{"size": "48x64"}, {"widths": "4,4"}, {"arch": "linear", "lr": 1e-5}], ids=str)
def test_small_sizes_and_layer_flags_mean_from_scratch(cached, trained, photos, options):
    assert "backbone" not in manifest(trained(photos, epochs=1, **options)).training


def test_offline_the_default_says_so_and_a_named_backbone_fails(offline, cli, photos):
    status, _, err = cli("train", photos, "--name", "m", "--arch", "resnet18")
    assert status == 1 and "hf download timm/resnet18.a1_in1k" in err and "--arch FOLDER" in err
    status, out, _ = cli("train", photos, "--name", "m", "--epochs", 1)
    assert status == 0 and "from scratch instead" in out
    assert convserve.load("m").bundle.manifest.training["arch"] == "cnn2d"


def test_retraining_keeps_the_network_and_the_input(cached, trained, photos, backbone, tmp_path):
    first = trained(photos, arch="cnn2d", size="40x24", fit="crop", epochs=1)
    again = trained(photos, epochs=1)
    assert manifest(again).training["arch"] == "cnn2d" and manifest(again).input == manifest(first).input
    told = trained(photos, arch=DEFAULT_BACKBONE)
    assert "its input differs" in told.publication.held_back

    first = trained(photos, name="n")
    long = write_photos(tmp_path / "long", 5, functools.partial(stripes, size=(300, 40)))
    again = trained(long, name="n")
    assert manifest(again).input == manifest(first).input and "backbone" in manifest(again).training
    assert manifest(trained(long, name="new")).input.shape == (3, 32, 128)
    trained(photos, name="local", arch=backbone)
    with pytest.raises(InputError, match="from the folder mine"):
        trained(photos, name="local")


def test_a_blank_frame_is_unfamiliar_and_a_darker_photo_is_not(result):
    model, random = Predictor(result.publication.bundle), np.random.default_rng(1)
    blank = model.predict([Image.new("RGB", (80, 64), (grey,) * 3) for grey in (0, 128, 255)], details=True)
    assert all(answer["unfamiliar"] and max(answer["probabilities"].values()) < 0.6 for answer in blank)
    darker = model.predict([stripes("down", random, light=0.85) for _ in range(20)], details=True)
    assert np.mean([answer["unfamiliar"] for answer in darker]) < 0.25


def test_one_class_of_photos(trained, photos, cached):
    model, random = Predictor(trained(photos / "down", one_class=True).publication.bundle), np.random.default_rng(1)
    for kind, label in [("down", "normal"), ("across", "unusual")]:
        assert np.mean([best(model.predict(stripes(kind, random))) == label for _ in range(20)]) > 0.8


def test_retraining_keeps_windows(trained, log_text, tmp_path):
    (tmp_path / "log.csv").write_text(log_text())
    first = trained(tmp_path / "log.csv", window=30, stride=10, arch="textbook", epochs=20)
    again = trained(tmp_path / "log.csv", epochs=1)
    assert (manifest(again).input.shape, manifest(again).input.windows) == ((3, 30), manifest(first).input.windows)
    assert manifest(again).training["arch"] == "textbook"


def test_refusals(trained, photos, backbone, tmp_path):
    damaged = shutil.copytree(backbone, tmp_path / "damaged")
    (damaged / "model.safetensors").write_bytes(b"no")
    other = shutil.copytree(backbone, tmp_path / "other")
    (other / "config.json").write_text('{"model_type": "resnet"}')
    for data, options, message in [
        (photos, {"arch": "lennet"}, "Did you mean 'lenet'"),
        (photos, {"arch": "resnet18.a9_in1k"}, "Did you mean 'resnet18"),
        (photos, {"arch": tmp_path}, "not a folder with timm's"),
        (photos, {"arch": damaged}, "does not load"),
        (photos, {"arch": other}, "does not describe a timm model"),
        (photos, {"arch": backbone, "dense": 0}, "--dense shapes a network from scratch"),
        (SAMPLES / "BasicMotions_TRAIN.ts", {"arch": backbone}, "takes images"),
    ]:
        with pytest.raises(InputError, match=message):
            trained(data, **options)


@pytest.mark.parametrize("architecture", ["test_vit", "test_convnext", "test_efficientnet"])
def test_other_families_train_and_export(trained, photos, tmp_path, architecture):
    result = trained(photos, arch=save_backbone(tmp_path / architecture, architecture), test=photos)
    assert result.test.accuracy > 0.6


@pytest.mark.parametrize("count", [1, 6])
def test_small_grey_arrays_are_enlarged_inside_the_model(trained, backbone, tmp_path, count):
    random, labels = np.random.default_rng(0), ["across", "down"] * count
    x = np.array([stripes(kind, random, (28, 28)).convert("L") for kind in labels])
    np.savez(tmp_path / "d.npz", x=x, y=labels)
    assert manifest(trained(tmp_path / "d.npz", arch=backbone)).input.shape == (1, 28, 28)
    assert list(map(best, convserve.load("m", tmp_path / "model_store").predict(x))) == labels


def test_light_is_left_alone_where_it_is_the_class(cli, backbone, tmp_path):
    def lit(kind, random):
        return stripes(random.choice(["across", "down"]), random, light=float(kind))

    data = write_photos(tmp_path / "lit", 15, lit, kinds=("0.7", "0.8", "0.9"))
    assert "none are made" in cli("train", data, "--name", "m", "--arch", backbone)[1]


@pytest.mark.parametrize(("tie", "is_kept"), [(-np.inf, False), (np.inf, True)])
def test_the_held_out_loss_decides_on_fine_tuning(trained, many_photos, backbone, monkeypatch, tmp_path, tie, is_kept):
    monkeypatch.setattr(transfer, "TIE", tie)
    result = trained(many_photos, arch=backbone, epochs=3, augment=False)
    saved = convserve.training.checkpoint.load(result.checkpoint)[1].body[0].model.state_dict()
    original = timm.create_model(f"local-dir:{backbone}", pretrained=True).state_dict()
    changed = [name for name in saved if not torch.equal(saved[name], original[name])]
    assert manifest(result).training["fine_tuned"] == bool(changed) == is_kept and result.validation.accuracy == 1
    assert ("Training curves" in (result.checkpoint / "report.html").read_text()) == is_kept
    pictures = len(list(many_photos.glob("*/*")))
    assert manifest(result).training["samples"] == pictures and (result.validation.samples < pictures) == is_kept
    assert best(convserve.load("m", tmp_path / "model_store").predict(many_photos / "down/0.jpg")) == "down"


def test_resumed_fine_tuning_equals_unbroken(trained, many_photos, backbone, monkeypatch):
    monkeypatch.setattr(transfer, "TIE", np.inf)
    monkeypatch.setattr(descent, "SAVE_EVERY_SECONDS", 0)
    go, step, epochs = (
        functools.partial(trained, many_photos, arch=backbone, epochs=2, batch_size=64),
        Trainer._step,
        [],
    )
    unbroken = go(name="unbroken")

    def interrupt(self, batch, epoch):
        if epoch > 1.2:
            raise KeyboardInterrupt
        return step(self, batch, epoch)

    monkeypatch.setattr(Trainer, "_step", interrupt)
    with pytest.raises(KeyboardInterrupt):
        go()
    monkeypatch.setattr(Trainer, "_step", lambda self, batch, epoch: epochs.append(epoch) or step(self, batch, epoch))
    assert manifest(go()).files["weights.safetensors"] == manifest(unbroken).files["weights.safetensors"]
    assert epochs[0] > 1


def test_the_report_lists_doubts_with_whole_paths(trained, photos, backbone, tmp_path):
    data = shutil.copytree(photos, tmp_path / "a <long> folder name")
    shutil.copy(data / "across/0.jpg", data / "down/contradicts.jpg")
    with Image.open(data / "across/1.jpg") as image:
        shaded = Image.blend(image, Image.linear_gradient("L").rotate(20).resize(image.size).convert("RGB"), 0.3)
    shaded.save(data / "across/1.jpg", quality=95)
    shaded.save(data / "across/resaved.jpg", quality=85)
    (data / "down/2.jpg").rename(data / "across/mislabelled.jpg")
    page = (trained(data, arch=backbone).checkpoint / "report.html").read_text()
    sections = {part.partition("</h2>")[0]: part for part in page.split("<h2>")}
    root = str(data).replace("<", "&lt;").replace(">", "&gt;")
    assert f"{root}/across/0.jpg (across)<br>{root}/down/contradicts.jpg (down)" in sections["Contradictions"]
    assert f"{root}/across/resaved.jpg" in sections["Duplicates"] and sections["Duplicates"].count("<li>") == 1
    assert f"{root}/across/mislabelled.jpg" in sections["Likeliest wrong labels"]
    assert sections["Likeliest wrong labels"].count("<figure>") <= 2


def test_pictures_wait_on_disk_even_from_an_archive(tmp_path):
    random = np.random.default_rng(0)
    with zipfile.ZipFile(tmp_path / "d.zip", "w") as archive:
        for index in range(900):
            noise = random.integers(0, 255, (160, 160, 3), np.uint8)
            archive.writestr(f"{index % 2}/{index}.bmp", encoded(noise, "BMP"))
    tracemalloc.start()
    try:
        data = gather(tmp_path / "d.zip", Options(size="160"), Console(quiet=True), scratch=tmp_path)
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 5e6 and peak < 60e6 < 900 * noise.size
    assert np.array_equal(data.samples[899], noise.transpose(2, 0, 1) / np.float32(255))


def test_every_command_takes_such_a_model(result, photos, many_photos, cli, tmp_path):
    store, photo = result.publication.bundle.folder.parent.parent, photos / "down/0.jpg"
    expected = convserve.load("m", store).predict(photo)
    assert best(expected) == "down"
    assert_same(convserve.load("m", store, format="torchscript").predict(photo), expected)
    export(result.checkpoint, "m")
    assert_same(convserve.load("m").predict(photo), expected)
    assert cli("score", "m", photo, "--output", "out.csv")[0] == cli("archive", "m")[0] == 0
    assert rows_of(tmp_path / "out.csv")[0]["label"] == "down"
    assert "Predicted down" in cli("inspect", "m", photo)[1]
    assert convserve.load("m").explain(photo)["importance"].shape == (64, 64)
    assert "it is int8" in cli("quantize", "m", "--data", many_photos)[1]
    for file in (store / "m/1").iterdir():
        assert str(store.parent.parent).encode() not in file.read_bytes()


@pytest.mark.parametrize("command", ["serve", "torchserve"])
def test_both_servers_serve_it(result, photos, command):
    if command == "torchserve":
        require("java")
    store, photo = result.publication.bundle.folder.parent.parent, photos / "down/0.jpg"
    with running(command, "--store", store) as server:
        answer = requests.post(f"{server.url}/predictions/m", photo.read_bytes()).json()
    assert_same(answer, convserve.load("m", store).predict(photo))


def test_real_weights_download_by_name(photos, tmp_path):
    try:
        result = train(photos, "m", arch="mobilenetv3_small_100", store=tmp_path / "s", runs=tmp_path, quiet=True)
    except UnreachableError:
        if os.environ.get("CI"):
            raise
        pytest.skip("the hub cannot be reached")
    origin = manifest(result).training["backbone"]
    assert origin["hub"] == "timm/mobilenetv3_small_100.lamb_in1k" and len(origin["revision"]) == 40
    assert result.validation.accuracy == 1 and manifest(result).input.shape == (3, 224, 224)
