"""Every architecture, activation, pool and optimiser trains and exports."""

from typing import get_args

import numpy as np
import onnx
import pytest
import torch
from convserve.training import train
from convserve.training.learning.optimisers import OPTIMISERS
from convserve.training.networks.layers import ACTIVATIONS, Pool, build
from convserve.training.networks.presets import PRESETS, design
from convserve.training.options import CHOICES, Options, PoolName, PresetName
from support import SAMPLES

import convserve
from convserve.errors import InputError


@pytest.fixture(scope="module")
def easy(tmp_path_factory):
    """Two classes, bright in different halves, as signals and as images. Odd sizes leave pools a remainder."""
    home, random = tmp_path_factory.mktemp("easy"), np.random.default_rng(0)
    labels = np.arange(80) % 2
    for kind, shape in {"signal": (2, 37), "image": (1, 21, 25)}.items():
        side = (np.arange(shape[-1]) < shape[-1] // 2) == labels.reshape(-1, *[1] * len(shape))
        np.savez(home / kind, x=random.uniform(0, 0.3, (80, *shape)) + 0.6 * side, y=labels)
    return home


CASES = [("signal", {"activation": name}) for name in ACTIVATIONS]
CASES += [("image", {"optimizer": name, "arch": "cnn2d", "widths": "12,12"}) for name in OPTIMISERS]
CASES += [(kind, {"pool": name}) for name in get_args(PoolName) for kind in ("signal", "image")]
CASES += [("image", {"arch": name}) for name in ("lenet", "cnn2d", "linear")]
CASES += [("signal", {"arch": name}) for name in ("cnn1d", "linear")]
CASES += [("image", {"widths": "4,6", "kernels": "5,3", "strides": "1,2", "padding": 2, "dense": 0})]


@pytest.mark.parametrize(("kind", "choice"), CASES, ids=str)
def test_each_choice_trains_and_exports(easy, tmp_path, kind, choice):
    data = easy / f"{kind}.npz"
    options = {"arch": "textbook", "epochs": 8 if choice.get("optimizer") == "lbfgs" else 25} | choice
    result = train(data, "m", test=data, store=tmp_path, runs=tmp_path / "runs", quiet=True, **options)
    assert result.test.accuracy >= 0.95
    assert convserve.load("m", tmp_path, format="torchscript").labels == ("0", "1")
    assert onnx.load(tmp_path / "m/1/model.onnx").graph.input[0].type.tensor_type.shape.dim[0].dim_param


def test_the_tables_cover_the_options():
    assert set(PRESETS) == set(get_args(PresetName))
    for table, option in [(ACTIVATIONS, "activation"), (OPTIMISERS, "optimizer")]:
        assert set(table) == set(get_args(CHOICES[option]))


@pytest.mark.parametrize("kind", ["max", "avg"])
@pytest.mark.parametrize("shape", [(2, 37), (2, 1), (3, 21, 25), (1, 8, 9)])
def test_adaptive_pools_are_those_of_torch(kind, shape):
    x = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
    pooled = Pool(name=f"adaptive_{kind.replace('avg', 'average')}", size=3).build(shape)(x)
    reference = getattr(torch.nn.functional, f"adaptive_{kind}_pool{len(shape) - 1}d")
    torch.testing.assert_close(pooled, reference(x, [max(1, side // 3) for side in shape[1:]]))


def network(shape, **options):
    return build(design(Options.checked(options), shape, 10)[1], shape)


def test_lenet_is_the_classic_one():
    lenet = network((1, 28, 28), arch="lenet")
    assert [type(module).__name__ for module in (*lenet.body, lenet.head)] == (
        ["Conv2d", "ReLU", "MaxPool2d"] * 2 + ["Flatten", "Linear", "ReLU", "Linear"]
    )
    shapes = [tuple(weight.shape) for weight in lenet.parameters()][::2]
    assert shapes == [(20, 1, 5, 5), (50, 20, 5, 5), (500, 800), (10, 500)]
    assert lenet.normalise(torch.tensor([0.0, 1.0])).flatten().tolist() == [-1, 1]


@pytest.mark.parametrize(
    "shape", [(1, 2), (1, 24), (12, 500), (1, 20000), (1, 2, 2), (1, 8, 8), (3, 64, 40), (3, 224, 224)]
)
def test_the_defaults_take_any_size(shape):
    default = network(shape)
    assert default(torch.zeros(2, *shape)).shape == (2, 10)
    assert sum(weight.numel() for weight in default.parameters()) < (100_000 if len(shape) == 2 else 700_000)


def test_a_small_input_is_explained_layer_by_layer():
    with pytest.raises(
        InputError, match=r"(?s)input: \[1, 12, 12\].*max pool 2: \[20, 4, 4\].*kernel 5.*nothing is left"
    ):
        network((1, 12, 12), arch="lenet")


@pytest.mark.parametrize(("given", "used"), [({}, "muon"), ({"lr": 0.01}, "adamw"), ({"optimizer": "adamw"}, "adamw")])
def test_cnn1d_takes_muon_unless_a_flag_was_meant_for_another(given, used, tmp_path):
    where = {"store": tmp_path, "runs": tmp_path / "runs", "quiet": True}
    result = train(SAMPLES / "BasicMotions_TRAIN.ts", "m", arch="cnn1d", epochs=2, **given, **where)
    assert result.publication.bundle.manifest.training["optimizer"] == used


def test_recipes(tmp_path):
    recipe = tmp_path / "recipe.toml"
    recipe.write_text('optimiser = "RMSprop"\nwidths = [8, 16]\nbatch-size = 8\nepochs = 3\nactivation = "LeakyReLU"')
    options = Options.checked({"epochs": 5}, recipe)
    assert options == Options(optimizer="rmsprop", widths="8,16", batch_size=8, epochs=5, activation="leaky_relu")
    for line, message in [
        ("epocs = 3", "Did you mean 'epochs'"),
        ('activation = "sofplus"', "Did you mean 'softplus'"),
        ('optimizer = "SparseAdam"', "dense"),
        ("epochs = ", "not valid TOML"),
    ]:
        recipe.write_text(line)
        with pytest.raises(InputError, match=message):
            Options.checked({}, recipe)
