import numpy as np
import onnx
import pytest
from convserve.training import quantize, train
from convserve.training.exporting import int8
from support import SAMPLES, SEVEN, best, rows_of, sample_digits

import convserve
from convserve import ConvserveError
from convserve.store.versions import Store


@pytest.fixture(scope="module")
def lenet(tmp_path_factory):
    home, records = tmp_path_factory.mktemp("int8"), sample_digits()
    np.savez(home / "digits.npz", x=[record.value for record in records], y=[record.label for record in records])
    train(home / "digits.npz", "lenet", arch="lenet", epochs=3, store=home / "store", runs=home, quiet=True)
    return home / "store", home / "digits.npz"


def test_an_int8_version_is_published_beside_the_default(lenet, cli, tmp_path):
    store, data = lenet
    status, out, _ = cli("quantize", "lenet", "--data", data, "--store", store)
    assert status == 0 and "On 4,487 samples not used for calibration" in out and "not the default: it is int8" in out
    assert Store(store).default("lenet").version == "1" and ", int8" in cli("models", "--store", store)[1]
    small = convserve.load("lenet:2", store)
    assert best(small.predict(SEVEN)) == "7" and small.bundle.manifest.metrics["quantized_agreement"] >= 0.995
    graph = onnx.load_from_string(small.bundle.read("model.onnx")).graph
    weights = [onnx.numpy_helper.to_array(t) for t in graph.initializer if t.data_type == onnx.TensorProto.INT8]
    assert sum(w.size for w in weights) >= 400_000
    assert max(np.abs(w).max() for w in weights) <= 64  # so that two products fit 16 bits without VNNI
    assert cli("score", "lenet:2", SEVEN, "--output", "out.csv", "--store", store)[0] == 0
    assert rows_of(tmp_path / "out.csv")[0]["label"] == "7"
    assert cli("inspect", "lenet:2", SEVEN, "--store", store)[0] == cli("archive", "lenet:2", "--store", store)[0] == 0
    assert "int8 already" in cli("quantize", "lenet:2", "--data", data, "--store", store)[2]
    assert "CPUs only" in cli("predict", "lenet:2", SEVEN, "--store", store, "--device", "cuda")[2]


def test_a_version_that_answers_otherwise_is_not_published(lenet, monkeypatch):
    (store, data), in_int8 = lenet, int8._in_int8
    before = Store(store).versions("lenet")
    monkeypatch.setattr(int8, "_in_int8", lambda model, nodes, samples, n: in_int8(model, nodes, samples * 300, n))
    with pytest.raises(ConvserveError, match=r"Nothing was published.*99\.5% must agree"):
        quantize("lenet", data, store=store)
    assert Store(store).versions("lenet") == before


def test_too_little_data_proves_nothing(own_store):
    with pytest.raises(ConvserveError, match="only 30 samples"):
        quantize("motion", SAMPLES / "BasicMotions_TEST.ts", store=own_store)
