"""Models as timm, Transformers, torchvision and TorchServe save them give their own library's numbers."""

import importlib.util
import json
import zipfile
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from convserve.training import import_model
from convserve.training.importing.sources.processors import preparation_of
from convserve.training.importing.trials import PICTURES
from PIL import Image
from support import encoded, tensor
from torchvision import transforms

import convserve
from convserve.errors import ConvserveError, InputError

pytestmark = pytest.mark.filterwarnings("ignore")  # Making TorchScript is deprecated.
NAMES = ["ant", "bee", "cow"]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def photos():
    sizes = [(301, 200), (180, 263), (224, 224)]
    return [Image.open(path).convert("RGB").resize(size) for path, size in zip(PICTURES[2:], sizes, strict=False)]


def assert_serves(publication, photos, expected, tolerance=1e-5):
    model = convserve.load(str(publication.bundle))
    answers = model.predict(list(map(encoded, photos)), top_k=1000)
    got = [[answer[label] for label in model.labels] for answer in answers]
    np.testing.assert_allclose(got, expected.detach(), atol=tolerance)


def by_timm(network, photos):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    return network.eval()(torch.stack(list(map(transform, photos)))).softmax(1)


def timm_folder(folder="pets", classes=3, **config):
    network = timm.create_model("test_resnet", num_classes=classes, pretrained_cfg_overlay=config)
    timm.models.save_for_hf(network, folder, model_config={"label_names": NAMES}, safe_serialization=True)
    return network


@pytest.mark.parametrize("crop_mode", ["center", "squash"])
def test_a_timm_folder(photos, crop_mode):
    network = timm_folder(crop_mode=crop_mode, input_size=(3, 64, 64))
    publication = import_model("pets")
    assert_serves(publication, photos, by_timm(network, photos))
    assert (publication.bundle.name, list(publication.bundle.manifest.labels)) == ("pets", NAMES)


def test_resizing_that_we_lack_is_refused_until_a_flag_chooses():
    timm_folder(crop_mode="border", input_size=(3, 32, 32))
    with pytest.raises(InputError, match=r"border.*--fit"):
        import_model("pets")
    assert import_model("pets", fit="pad").bundle.manifest.input.fit == "pad"


def test_a_hub_model_records_its_revision(photos, monkeypatch, tmp_path):
    repository, revision = tmp_path / "cache/models--someone--pets", "ab" * 20
    network = timm_folder(repository / "snapshots" / revision, input_size=(3, 32, 32))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(revision)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    publication = import_model("hf:someone/pets")
    assert_serves(publication, photos, by_timm(network, photos))
    assert publication.bundle.manifest.training["revision"] == revision
    with pytest.raises(ConvserveError, match="Cannot download someone/other"):
        import_model("hf:someone/other")


def test_a_state_dict_of_timms(photos):
    network = timm.create_model("test_resnet", num_classes=3)
    torch.save({"state_dict": {f"module.{key}": value for key, value in network.state_dict().items()}}, "net.pth")
    assert_serves(import_model("net.pth", "m", arch="test_resnet"), photos, by_timm(network, photos))
    for arch, message in [(None, "--arch"), ("test_vit", "do not fit"), ("nothing", "no network")]:
        with pytest.raises(InputError, match=message):
            import_model("net.pth", "m", arch=arch)


def test_a_state_dict_of_torchvisions(photos):
    network = torchvision.models.squeezenet1_1(num_classes=3).eval()
    torch.save(network.state_dict(), "net.pth")
    transform = torchvision.models.SqueezeNet1_1_Weights.DEFAULT.transforms(crop_size=56, resize_size=64)
    expected = network(torch.stack(list(map(transform, photos)))).softmax(1)
    assert_serves(import_model("net.pth", "m", arch="squeezenet1_1", input_shape="3,56,56"), photos, expected)


def transformers_folder(kind=transformers.ViTForImageClassification, **options):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.ViTConfig(
        image_size=32, initializer_range=0.2, id2label=dict(enumerate(NAMES)), **sizes, **options
    )
    network, processor = kind(config).eval(), transformers.ViTImageProcessorPil(size={"height": 32, "width": 32})
    network.save_pretrained("pets"), processor.save_pretrained("pets")
    return lambda photos: network(**processor(photos, return_tensors="pt")).logits, network


@pytest.mark.parametrize("problem", [None, "multi_label_classification"])
def test_a_transformers_folder(photos, problem):
    logits = transformers_folder(problem_type=problem)[0](photos)
    assert_serves(import_model("pets"), photos, logits.sigmoid() if problem else logits.softmax(1))
    assert list(convserve.load("pets").labels) == NAMES


def test_a_timm_network_that_transformers_saved(photos):
    described = timm.get_pretrained_cfg("test_resnet").to_dict(remove_source=True) | {"input_size": (3, 32, 32)}
    config = transformers.TimmWrapperConfig(
        architecture="test_resnet", label_names=NAMES, pretrained_cfg=described, num_labels=3
    )
    network = transformers.TimmWrapperForImageClassification(config).eval()
    network.timm_model.load_state_dict(timm.create_model("test_resnet", num_classes=3).state_dict())
    network.save_pretrained("pets")
    transform = timm.data.create_transform(**timm.data.resolve_data_config(described))
    assert_serves(import_model("pets"), photos, network(torch.stack(list(map(transform, photos)))).logits.softmax(1))


def test_an_optimum_folder(photos):
    logits, network = transformers_folder()
    Path("pets/model.safetensors").unlink()
    torch.onnx.export(network, (torch.zeros(1, 3, 32, 32),), "pets/model.onnx", dynamo=False)
    assert_serves(import_model("pets"), photos, logits(photos).softmax(1))


def test_a_backbone_without_a_head_is_refused():
    transformers_folder(transformers.ViTModel)
    timm_folder("body", classes=0)
    for folder in ("pets", "body"):
        with pytest.raises(InputError, match="not a trained classifier"):
            import_model(folder)


def test_a_missing_extra_is_named(monkeypatch):
    transformers_folder()
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "transformers" else find_spec(name))
    with pytest.raises(ConvserveError, match="'transformers' extra"):
        import_model("pets")


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("ConvNext", {"size": {"shortest_edge": 224}}),
        ("ConvNext", {}),
        ("DeiT", {}),
        ("DeiT", {"size": {"height": 11, "width": 15}, "crop_size": {"height": 8, "width": 8}}),
        ("Bit", {}),
        ("EfficientNet", {"resample": 0, "rescale_offset": True}),
        ("Levit", {}),
        ("MobileNetV2", {}),
        ("MobileViT", {"size": {"shortest_edge": 288}}),
        ("PoolFormer", {}),
    ],
)
def test_each_family_of_processors_is_repeated(photos, family, options):
    processor = getattr(transformers, f"{family}ImageProcessorPil")(**options)
    preparation = preparation_of(processor, 3)
    mean, std = (np.reshape(values, (3, 1, 1)) for values in preparation.normalisation())
    for photo in photos:
        ours = tensor(encoded(photo), preparation.contract())
        theirs = np.asarray(processor(photo)["pixel_values"][0])
        np.testing.assert_allclose(((ours[::-1] if preparation.bgr else ours) - mean) / std, theirs, atol=1e-3)


MODEL_FILE = """
from pathlib import Path
from torch import nn
from parts import layers

Path("ran").touch()

class Net(nn.Sequential):
    def __init__(self):
        super().__init__(*layers())
"""
PARTS_FILE = """
from torch import nn

def layers():
    return nn.Conv2d(3, 4, 16, 16), nn.Dropout(), nn.Flatten(), nn.Linear(784, 3)
"""


def test_an_eager_mar_runs_only_when_trusted(photos):
    exec(PARTS_FILE, parts := {})
    network = torch.nn.Sequential(*parts["layers"]()).eval()
    torch.save(network.state_dict(), "net.pth")
    described = {
        "modelName": "pets",
        "serializedFile": "net.pth",
        "modelFile": "model.py",
        "handler": "image_classifier",
    }
    with zipfile.ZipFile("pets.mar", "w") as archive:
        archive.write("net.pth")
        archive.writestr("model.py", MODEL_FILE)
        archive.writestr("parts.py", PARTS_FILE)
        archive.writestr("MAR-INF/MANIFEST.json", json.dumps({"model": described}))
    with pytest.raises(InputError, match="--trust-code"):
        import_model("pets.mar")
    assert not Path("ran").exists()

    steps = [transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor()]
    stock = transforms.Compose([*steps, transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])])
    expected = network(torch.stack(list(map(stock, photos)))).softmax(1)
    assert_serves(import_model("pets.mar", trust_code=True), photos, expected)
    assert_serves(import_model("pets.mar", "shaped", trust_code=True, input_shape="3,224,224"), photos, expected)

    # Release 0.2.0 refuses a field that it does not know.
    written = Path("model_store/pets/1.0/manifest.json").read_text()
    assert not any(field in written for field in ("independent_labels", "odd_margin", '"interpolation"'))
