"""Input that is unlike the training data gets a flat answer and a mark, in every runtime."""

import json

import numpy as np
import onnxruntime
import pytest
import requests
import torch
from convserve.training import checkpoint, export, train
from convserve.training.exporting.bundles import prove
from convserve.training.networks.familiarity import SUREST_WHEN_UNFAMILIAR, Familiarity, Summary
from hypothesis import given
from hypothesis import strategies as st
from support import SAMPLES, SEVEN, WALKING, rows_of, tensor

import convserve
from convserve.engines import LOGITS, check_probe
from convserve.errors import BundleError, ConvserveError, InputError
from convserve.store.manifest import ONNX

RATE = 200


def hum(random, pitch=20, count=1):
    """A machine's vibration, which begins at any phase."""
    phase, gain = random.uniform(0, 7, (count, 1)), random.uniform(0.8, 1.2, (count, 1))
    return gain * np.sin(2 * np.pi * pitch * np.arange(256) / RATE + phase) + random.normal(0, 0.1, (count, 256))


def write_hums(folder, random, pitch, count):
    folder.mkdir(parents=True)
    for index, signal in enumerate(hum(random, pitch, count)):
        np.save(folder / f"{index}.npy", signal)


def in_folder(home):
    return {"store": home / "store", "runs": home / "runs", "quiet": True}


@pytest.fixture(scope="module")
def machines(tmp_path_factory):
    home, random = tmp_path_factory.mktemp("machines"), np.random.default_rng(0)
    x = np.concatenate([hum(random, pitch, 300) for pitch in (20, 35)])
    np.savez(home / "hums.npz", x=x, y=np.repeat(["pump", "fan"], 300))
    train(home / "hums.npz", "machines", arch="spectrum", **in_folder(home))
    return home


@given(st.integers(2, 12), st.floats(0, 1e30), st.floats(0.01, 200), st.integers(0, 100))
def test_fading_keeps_the_order_and_the_mark_means_unsure(classes, distance, sureness, seed):
    torch.manual_seed(seed)
    summary = Summary("features", torch.zeros(4), torch.eye(4), torch.zeros(1, 4))
    familiarity = Familiarity([summary], torch.tensor([1.0]), torch.tensor([0.3]), is_one_class=False)
    logits = sureness * torch.randperm(classes).float()[None]
    logits -= logits.mean()
    faded = familiarity(torch.zeros(0), torch.tensor([[distance, 0, 0, 0]]), logits)
    assert faded.isfinite().all() and torch.equal(faded.argsort(), logits.argsort())
    if distance > 1.01 * np.e:
        assert faded.sum() < 0 and faded.softmax(1).max() <= SUREST_WHEN_UNFAMILIAR
    elif distance < 0.99 * np.exp(0.7):
        assert faded.sum() > 0 and torch.allclose(faded.softmax(1), logits.softmax(1), atol=1e-4)


@pytest.mark.parametrize("format", ["onnx", "torchscript"])
def test_faults_of_a_sensor_are_unfamiliar_and_new_good_samples_are_not(machines, format):
    model, random = convserve.load("machines", machines / "store", format=format), np.random.default_rng(1)
    good = hum(random, count=1000)
    answers = model.predict(good, details=True)
    assert np.mean([answer["unfamiliar"] for answer in answers]) < 0.04
    assert np.mean([answer["probabilities"]["pump"] > 0.9 for answer in answers]) > 0.9
    dead, stuck, noise, other = np.zeros(256), np.ones(256), random.normal(0, 0.7, 256), hum(random, 60)[0]
    for signal in (dead, stuck, noise, other, good[0] * 9.81, good[0] / 9.81, good[0] * 1e14):
        answer = model.predict(signal, details=True)
        assert answer["unfamiliar"] is True and max(answer["probabilities"].values()) <= SUREST_WHEN_UNFAMILIAR


def test_the_plain_graph_flattens_in_a_runtime_that_knows_nothing_of_it(digits):
    session = onnxruntime.InferenceSession(digits.bundle.read(ONNX))
    noise = np.random.default_rng(0).random((20, 1, 28, 28), np.float32)
    [logits] = session.run(None, {"input": np.concatenate([[tensor(SEVEN.read_bytes(), digits.contract)], noise])})
    sureness = torch.from_numpy(logits).softmax(1).amax(1)
    assert sureness[0] > 0.9 and logits[0].sum() > 0
    assert (sureness[1:] < 0.5).all() and (logits[1:].sum(1) < 0).all()


def test_both_servers_flatten_and_mark(either_server, motion):
    walking = tensor(WALKING.read_bytes(), motion.contract)
    for signal, is_unfamiliar in [(walking, False), (1000 * walking, True)]:
        url = f"{either_server.url}/predictions/motion"
        assert (max(requests.post(url, json=signal.tolist()).json().values()) < 0.5) is is_unfamiliar


def test_details_v2_and_score_give_the_mark(server, store, motion, tmp_path):
    walking = tensor(WALKING.read_bytes(), motion.contract)
    both = np.array([walking, 1000 * walking])
    details = requests.post(f"{server.url}/predictions/motion?details=true", json=both.tolist()).json()
    assert [answer["unfamiliar"] for answer in details] == [False, True]

    inputs = [{"name": "input", "datatype": "FP32", "shape": both.shape, "data": both.ravel().tolist()}]
    body = {"inputs": inputs, "outputs": [{"name": "unfamiliar"}]}
    [output] = requests.post(f"{server.url}/v2/models/motion/infer", json=body).json()["outputs"]
    assert (output["datatype"], output["data"]) == ("BOOL", [False, True])

    np.save(tmp_path / "both.npy", both)
    convserve.score("motion", tmp_path / "both.npy", tmp_path / "out.csv", store=store, workers=1)
    assert [row["unfamiliar"] for row in rows_of(tmp_path / "out.csv")] == ["false", "true"]


class Swapped:
    """An engine that confuses two classes. On noise, its logits are nearly those of a sound one."""

    description = "a faulty engine"

    def __init__(self, engine):
        self.engine = engine

    def __call__(self, batch):
        logits = self.engine(batch)[LOGITS]
        return {LOGITS: logits[:, np.roll(np.arange(logits.shape[1]), 1)]}


@pytest.mark.parametrize("name", ["digits", "motion", "shakes"])
def test_the_check_at_load_and_the_proof_can_still_fail_on_noise(store, name):
    model = convserve.load(name, store)
    with pytest.raises(BundleError, match="other answers"):
        check_probe(Swapped(model.engine), model.bundle)
    noise = model.bundle.manifest.probe.inputs(model.contract.shape, 8)
    with pytest.raises(ConvserveError, match="other answers"):
        prove(Swapped(model.engine), noise, model.engine(noise)[LOGITS])


def test_a_checkpoint_keeps_its_familiarity(machines, tmp_path):
    [run] = (machines / "runs/machines").iterdir()
    export(run, "again", tmp_path)
    signals = hum(np.random.default_rng(2), count=2) * [[1], [50]]
    answers = convserve.load("again:1", tmp_path).predict(signals, details=True)
    assert [answer["unfamiliar"] for answer in answers] == [False, True]


def test_a_class_of_one_sample_leaves_no_trace_in_the_summaries(tmp_path):
    random = np.random.default_rng(0)
    x = np.concatenate([hum(random, 20, 40), hum(random, 35, 40), hum(random, 60)])
    np.savez(tmp_path / "hums.npz", x=x, y=["pump"] * 40 + ["fan"] * 40 + ["rare"])
    train(tmp_path / "hums.npz", "m", arch="spectrum", **in_folder(tmp_path))
    _, network, _ = checkpoint.load(next((tmp_path / "runs/m").iterdir()))
    for summary in network.familiarity.summaries:
        assert len(summary.centres) == 3 and len(summary.centres[-1].unique()) == 1


def test_one_class_learns_from_healthy_machines_alone(cli, tmp_path):
    random = np.random.default_rng(0)
    write_hums(tmp_path / "train/healthy", random, 20, 150)
    write_hums(tmp_path / "test/healthy", random, 20, 60)
    write_hums(tmp_path / "test/worn", random, 23, 60)
    status, out, errors = cli("train", "train/healthy", "--name", "pump", "--one-class", "--test", "test")
    assert status == 0, errors
    assert "about 1% of new good samples" in out + errors

    model = convserve.load("pump", tmp_path / "model_store")
    good, worn = (model.predict(hum(random, pitch)[0], details=True) for pitch in (20, 23))
    assert (good["label"], good["unfamiliar"], worn["label"], worn["unfamiliar"]) == ("normal", False, "unusual", True)
    assert json.loads(cli("evaluate", "pump", "test", "--json")[1])["accuracy"] > 0.95

    with pytest.raises(InputError, match="Give the folder of the good ones"):
        train(tmp_path / "test", "mixed", one_class=True, **in_folder(tmp_path))


def test_one_class_obeys_the_labels_in_a_file(tmp_path, log_text):
    (tmp_path / "log.csv").write_text(log_text(1200))
    with pytest.raises(InputError, match="the labels 'rest', 'shake'"):
        train(tmp_path / "log.csv", "m", one_class=True, window=30, **in_folder(tmp_path))
    (tmp_path / "log.csv").write_text(log_text(1200).replace("shake", "rest"))
    with pytest.raises(InputError, match="give --one-class"):
        train(tmp_path / "log.csv", "m", window=30, **in_folder(tmp_path))
    train(tmp_path / "log.csv", "m", one_class=True, window=30, **in_folder(tmp_path))
    assert convserve.load("m", tmp_path / "store").bundle.manifest.training["normal_name"] == "rest"


@pytest.mark.parametrize(
    ("options", "cause"),
    [({}, "good samples alone"), ({"epochs": 3}, "--epochs does not apply"), ({"arch": "cnn1d"}, "not cnn1d")],
)
def test_one_class_refuses_what_it_cannot_use(options, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        train(SAMPLES / "BasicMotions_TRAIN.ts", "m", one_class=True, **options, **in_folder(tmp_path))
