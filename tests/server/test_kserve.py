import base64
import json

import numpy as np
import pytest
import requests
import tritonclient.http as triton
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support import SEVEN, WALKING, assert_same
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

SIGNAL = np.array(json.loads(WALKING.read_text()))
with Image.open(SEVEN) as seven:
    PIXELS = np.array(seven)[None, None]


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as connected:
        yield connected


def inputs(array, **options):
    tensor = triton.InferInput("input", list(array.shape), np_to_triton_dtype(array.dtype))
    return [tensor.set_data_from_numpy(array, **options)]


def test_metadata(client):
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("digits", "1")
    assert not client.is_model_ready("nope")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    metadata = client.get_model_metadata("motion")
    assert metadata["inputs"][0]["shape"] == [-1, 6, 100] and metadata["versions"] == ["1"]
    assert client.get_model_config("digits")["input"][0]["format"] == "FORMAT_NCHW"


@pytest.mark.parametrize("binary", [True, False])
def test_tensors_of_every_type(client, digits, binary):
    file = SEVEN.read_bytes() if binary else base64.b64encode(SEVEN.read_bytes())
    for array in (
        PIXELS,
        PIXELS.astype(np.uint16) * 257,
        PIXELS.astype(np.int32),
        np.float32(PIXELS / 255),
        np.array([file], object),
    ):
        result = client.infer("digits", inputs(np.concatenate([array] * 3), binary_data=binary), request_id="r1")
        assert result.get_response()["id"] == "r1" and result.as_numpy("label").tolist() == [b"7"] * 3
        ranked = sorted(zip(digits.labels, result.as_numpy("probabilities")[2], strict=True), key=lambda pair: -pair[1])
        assert_same(dict(ranked[:5]), digits.predict(SEVEN))


def test_requested_outputs_and_errors(client):
    result = client.infer(
        "motion", inputs(SIGNAL[None]), outputs=[triton.InferRequestedOutput("probabilities", class_count=2)]
    )
    assert result.as_numpy("label") is None and result.as_numpy("probabilities")[0, 0].endswith(b":3:Walking")
    as_json = [triton.InferRequestedOutput("label", binary_data=False)]
    assert client.infer("motion", inputs(SIGNAL[None]), outputs=as_json).as_numpy("label").tolist() == ["Walking"]
    with pytest.raises(InferenceServerException, match="6 channels of 100 steps"):
        client.infer("motion", inputs(SIGNAL[None, :, :50]))
    with pytest.raises(InferenceServerException, match="Model not found"):
        client.infer("nope", inputs(SIGNAL[None]))


@pytest.mark.parametrize("coding", ["gzip", "deflate"])
def test_compression_both_ways(client, server, coding):
    many = inputs(np.concatenate([PIXELS] * 50))
    result = client.infer("digits", many, request_compression_algorithm=coding, response_compression_algorithm=coding)
    assert result.as_numpy("label").tolist() == [b"7"] * 50
    body = {"inputs": [{"datatype": "FP32", "shape": [50, 6, 100], "data": [SIGNAL.tolist()] * 50}]}
    url = f"{server.url}/v2/models/motion/infer"
    asked, usual = requests.post(url, json=body, headers={"Accept-Encoding": coding}), requests.post(url, json=body)
    assert asked.headers["content-encoding"] == coding and "content-encoding" not in usual.headers
    assert asked.json() == usual.json()


def test_explain_gives_the_same_importance_as_a_tensor(server):
    body = {"inputs": [{"datatype": "FP32", "shape": [2, 6, 100], "data": [SIGNAL.tolist()] * 2}]}
    reply = requests.post(f"{server.url}/v2/models/motion/explain", json=body).json()
    outputs = {output["name"]: np.reshape(output["data"], output["shape"]) for output in reply["outputs"]}
    expected = requests.post(f"{server.url}/explanations/motion", WALKING.read_bytes()).json()
    assert outputs["label"].tolist() == ["Walking"] * 2 and outputs["input"].shape == (2, 6, 100)
    assert np.allclose(outputs["importance"], [expected["importance"]] * 2, atol=1e-3)


def test_the_index_and_statistics(client):
    index = client.get_model_repository_index()
    assert [(each["name"], each["version"], each["state"]) for each in index] == [
        (name, "1", "READY") for name in ("digits", "motion", "shakes")
    ]
    assert len(client.get_inference_statistics()["model_stats"]) == 3

    def counts():
        [model] = client.get_inference_statistics("motion", "1")["model_stats"]
        durations = model["inference_stats"]
        return np.array([model["inference_count"], durations["success"]["count"], durations["fail"]["count"]])

    before = counts()
    client.infer("motion", inputs(np.stack([SIGNAL] * 3)))
    with pytest.raises(InferenceServerException):
        client.infer("motion", inputs(SIGNAL[None, :, :50]))
    assert (counts() - before).tolist() == [3, 1, 1]
    with pytest.raises(InferenceServerException, match="does not exist"):
        client.get_inference_statistics("motion", "9")


def test_v1(server, motion):
    url = f"{server.url}/v1/models"
    assert requests.get(url).json() == {"models": ["digits", "motion", "shakes"]}
    assert requests.get(f"{url}/motion").json() == {"name": "motion", "ready": True}
    (answer,) = requests.post(f"{url}/motion:predict", json={"instances": [SIGNAL.tolist()]}).json()["predictions"]
    assert_same(answer, motion.predict(SIGNAL))
    refusal = requests.post(f"{url}/motion:predict", json={"instances": [[1]]})
    assert refusal.status_code == 400 and list(refusal.json()) == ["error"]


ANYTHING = st.sampled_from(
    [None, True, -1, 2**70, 1.5, "", "BYTES", "BOOL", "label", [], [None], [-1], [[1]], {}, [{}]]
)


@settings(max_examples=200)
@given(
    st.sampled_from(["id", "inputs", "outputs", "parameters", "shape", "data", "datatype"]),
    ANYTHING,
    st.binary(max_size=12),
)
def test_fuzzed_v2_gets_no_500(server, field, value, tail):
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 6, 100], "data": SIGNAL.tolist()}
    tensor |= {"parameters": {"binary_data_size": len(tail)}} if tail else {}
    head = json.dumps({"inputs": [tensor | {field: value}], field: value}).encode()
    headers = {"Inference-Header-Content-Length": str(len(head))}
    assert requests.post(f"{server.url}/v2/models/motion/infer", head + tail, headers=headers).status_code in (200, 400)
