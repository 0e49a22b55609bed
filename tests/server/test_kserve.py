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
