"""Each flag of train, export, quantize and inspect, typed as the manual gives it, has its effect."""

import json

import numpy as np
import pytest
from PIL import Image, ImageOps
from support import SEVEN

import convserve
from convserve.store.versions import Store


@pytest.fixture(scope="module")
def data(tmp_path_factory, log_text):
    home, random = tmp_path_factory.mktemp("flags"), np.random.default_rng(0)
    for index in range(24):
        pixels = random.integers(200, 255, (30, 30), np.uint8)
        pixels[5:25, 8:11] = 0
        pixels[22:25, 8 : 8 + 12 * (index % 2)] = 0
        (home / "images" / str(index % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(home / "images" / str(index % 2) / f"w{index // 6}_{index}.png")
    (home / "log.csv").write_text(log_text())
    lines = [f"r{at // 20},{at % 20},{random.normal():.3f},{random.normal():.3f},{at // 20 % 2}" for at in range(400)]
    (home / "named.csv").write_text("\n".join(["run,tick,a,b,state", *lines]))
    rows = [",".join([*map(str, (random.normal(size=12) + 3 * (at % 2)).round(3)), "ab"[at % 2]]) for at in range(200)]
    header = ",".join(f"v{step}" for step in range(12))
    (home / "rows.csv").write_text("\n".join([f"{header},label", *rows]))
    (home / "renamed.csv").write_text("\n".join([f"{header},truth", *rows]))
    (home / "recipe.toml").write_text('arch = "lenet"\nwidths = [32, 64]\nactivation = "elu"\nlr = 0.001\nepochs = 10')
    return home


@pytest.fixture
def trained(cli, data):
    def run(source, flags, name="m"):
        status, _, err = cli("train", data / source, "--name", name, *f"--epochs 1 {flags}".format(data).split())
        assert status == 0, err
        return Store("model_store").open(name, Store("model_store").versions(name)[-1]).manifest

    return run


def of_layers(kind, field):
    return lambda manifest: [layer[field] for layer in manifest.layers if layer["kind"] == kind]


NAMED = "--label state --id run --time tick --rows steps"
EFFECTS = [
    ("images", "--arch LeNet", of_layers("conv", "width"), [20, 50]),
    ("images", "--widths 32,64", of_layers("conv", "width"), [32, 64]),
    ("images", "--kernels 5,3", of_layers("conv", "kernel"), [5, 3, 3, 3]),
    ("images", "--strides 2,1", of_layers("conv", "stride"), [2, 1, 1, 1]),
    ("images", "--padding 2,1", of_layers("conv", "padding"), [2, 1, 1, 1]),
    ("images", "--dense 0", of_layers("dense", "width"), [2]),
    ("images", "--activation leaky_relu", of_layers("activation", "name"), ["leaky_relu"] * 5),
    ("images", "--pool average", of_layers("pool", "name"), ["average"] * 3),
    ("images", "--recipe {}/recipe.toml --activation tanh", of_layers("activation", "name"), ["tanh"] * 3),
    ("images", "--recipe {}/recipe.toml", lambda m: m.training["epochs"], 1),
    ("images", "--size 48x64 --fit crop", lambda m: (m.input.shape, m.input.fit), ((1, 48, 64), "crop")),
    ("images", "--handwriting", lambda m: (m.input.shape, m.input.handwriting), ((1, 28, 28), True)),
    ("images", r"--group (w\d+)_", lambda m: (m.training["split_by"], m.training["validation_samples"]), ("group", 6)),
    ("images", "--examples", lambda m: "examples.json" in m.files, True),
    ("log.csv", "--window 128 --stride 64", lambda m: (m.input.shape, m.input.windows.stride), ((3, 128), 64)),
    ("named.csv", f"{NAMED} --channels b,a", lambda m: m.input.columns.features, ("b", "a")),
    ("named.csv", NAMED, lambda m: (m.input.columns.label, m.input.columns.ids), ("state", ("run",))),
    ("named.csv", NAMED, lambda m: (m.input.columns.time, m.input.columns.rows), ("tick", "steps")),
    ("rows.csv", "--length 16 --fit pad", lambda m: (m.input.shape, m.input.variable_length.fit), ((1, 16), "pad")),
]


@pytest.mark.parametrize(("source", "flags", "look", "expected"), EFFECTS, ids=[flags for _, flags, *_ in EFFECTS])
def test_a_flag_shows_in_the_manifest(trained, source, flags, look, expected):
    assert look(trained(source, flags)) == expected


def test_each_flag_of_the_recipe_changes_the_weights(trained):
    flags = ["", "--device cpu", "--optimizer sgd", "--optimiser adam", "--lr 0.01", "--batch-size 8", "--seed 1"]
    usual, on_the_cpu, *others = [
        trained("rows.csv", f"--arch linear {flag}").files["weights.safetensors"] for flag in [*flags, "--no-augment"]
    ]
    assert usual == on_the_cpu and len({usual, *others}) == 1 + len(others)


def test_flags_that_say_where_and_whether(cli, data, tmp_path):
    train = ["train", data / "rows.csv", "--name", "m", "--arch", "linear", "--store", "mine", "--runs", "logs"]
    assert "Test accuracy: 100.00% (200 of 200)" in cli(*train, "--epochs", 20, "--test", data / "rows.csv")[1]
    assert "promotion was turned off" in cli(*train, "--epochs", 1, "--no-promote")[1]
    run = min((tmp_path / "logs/m").iterdir(), key=lambda folder: folder.stat().st_mtime_ns)
    assert "promotion was turned off" in cli("export", run, "--name", "m", "--store", "mine", "--no-promote")[1]
    assert Store("mine").default("m").version == "1"
    assert "n:1" in cli("export", run, "--name", "n", "--store", "mine")[1]
    assert convserve.load("n", "mine").labels == ("a", "b")

    quantize = ["quantize", "m", "--store", "mine", "--data", data / "renamed.csv"]
    assert cli(*quantize, "--label", "v0")[0] == 1
    assert "On 150 samples" in cli(*quantize, "--label", "truth", "--rows", "samples")[1]
    assert json.loads((tmp_path / "mine/m/4/manifest.json").read_text())["precision"] == "int8"
    assert not (tmp_path / "model_store").exists() and not (tmp_path / "runs").exists()


def test_inspect_writes_where_it_is_told(cli, store, tmp_path):
    assert "Wrote seven.png" in cli("inspect", "digits", SEVEN, "--output", "seven.png", "--store", store)[1]
    assert [file.name for file in tmp_path.iterdir()] == ["seven.png"]


def test_inspect_draws_the_input_as_it_came(cli, store, tmp_path):
    with Image.open(SEVEN) as seven:
        ImageOps.colorize(seven.convert("L"), "yellow", "black").save(tmp_path / "on-yellow.png")
    assert cli("inspect", "digits", "on-yellow.png", "--store", store)[0] == 0
    with Image.open(tmp_path / "digits-inspect.png") as sheet:
        assert (np.asarray(sheet)[:300, :580] == (255, 255, 0)).all(axis=2).sum() > 10_000


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--arch lennet", "Did you mean 'lenet'?"),
        ("--activation relux", "Did you mean 'relu'?"),
        ("--widths 32,x", "widths"),
        ("--kernels 0", "kernels"),
        ("--size big", "HEIGHTxWIDTH"),
        ("--lr 0", "lr"),
        ("--dense 1000000000000", "not enough memory"),
    ],
)
def test_a_bad_value_gets_a_plain_message(cli, data, flags, message):
    status, out, err = cli("train", data / "images", "--name", "m", *flags.split())
    assert status == 1 and message in err and "pydantic" not in out + err and len(err.splitlines()) <= 3
