import base64

import numpy as np
import pytest
import requests
from convserve.training import train
from support import SEVEN, WALKING, assert_same, tensor

import convserve


@pytest.mark.parametrize(("shape", "feature"), [((1, 24, 24), np.s_[4:8, 15:19]), ((2, 96), np.s_[60:66])])
def test_a_planted_feature_is_found(shape, feature, tmp_path):
    samples, labels = np.random.default_rng(0).uniform(0, 0.4, (301, *shape)), np.arange(301) % 2
    samples[labels == 0, -1, *np.index_exp[feature]] += 0.6
    np.savez(tmp_path / "data.npz", x=samples[:300], y=labels[:300])
    train(tmp_path / "data.npz", "m", epochs=15, store=tmp_path, runs=tmp_path / "runs", quiet=True)
    explained = convserve.load("m", tmp_path).explain(samples[300])
    importance, planted = explained["importance"], np.zeros(shape[1:], bool)
    planted[feature] = True
    assert explained["label"] == "0" and importance.shape == shape[1:]
    assert planted.flat[importance.argmax()] and importance[planted].mean() > 5 * np.abs(importance[~planted]).mean()


@pytest.mark.parametrize(("name", "file"), [("digits", SEVEN), ("motion", WALKING)])
def test_both_servers_explain_as_python_does(either_server, store, name, file):
    predictor = convserve.load(name, store)
    expected = predictor.explain(file)
    for path in (name, f"{name}/1"):
        reply = requests.post(f"{either_server.url}/explanations/{path}", file.read_bytes())
        assert_same(reply.json()["probabilities"], predictor.predict(file))
        assert np.array_equal(np.float32(reply.json()["input"]), tensor(file.read_bytes(), predictor.contract))
        assert np.allclose(reply.json()["importance"], expected["importance"], atol=0.01)
        assert reply.headers["x-model-version"] == "1"
    assert requests.post(f"{either_server.url}/explanations/{name}", b"nonsense").status_code == 400


def test_kserve_explains_each_instance_up_to_a_limit(server, keyed_server):
    instance, path = {"b64": base64.b64encode(SEVEN.read_bytes()).decode()}, "/v1/models/digits:explain"
    explained = requests.post(server.url + path, json={"instances": [instance] * 2}).json()["explanations"]
    assert [item["label"] for item in explained] == ["7", "7"]
    refused = requests.post(server.url + path, json={"instances": [instance] * 60})
    assert refused.status_code == 413 and "up to 59" in refused.json()["error"]
    for guarded in (path, "/explanations/digits", "/playground/digits"):
        assert requests.post(keyed_server.url + guarded, json={"instances": [instance]}).status_code == 401
