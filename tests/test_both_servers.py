"""What the built-in server and the real TorchServe must do alike."""

import base64
import gzip
import io
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import requests
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support import SEVEN, WALKING, assert_same, best, encoded, npy, require, sample_digits

DIGITS = [encoded(item.value) for item in sample_digits()[::500]]
SIGNAL = np.array(json.loads(WALKING.read_text()))


def curl(url, *arguments):
    require("curl")
    return json.loads(subprocess.run(["curl", "-sS", url, *map(str, arguments)], capture_output=True).stdout)


def test_servers_cli_and_python_agree(either_server, digits, motion, store, cli):
    for name, model, file in [("digits", digits, SEVEN), ("motion", motion, WALKING)]:
        expected = model.predict(file)
        for path, method in [(name, "POST"), (f"{name}/1", "PUT")]:
            reply = requests.request(method, f"{either_server.url}/predictions/{path}", data=file.read_bytes())
            assert (reply.headers["content-type"], reply.headers["x-model-version"]) == ("application/json", "1")
            assert_same(reply.json(), expected)
        for format in ("onnx", "torchscript"):
            line = cli("predict", name, file, "--store", store, "--format", format)[1]
            assert_same(json.loads(line)["probabilities"], expected)
    assert requests.get(f"{either_server.url}/ping").json() == {"status": "Healthy"}


@pytest.mark.parametrize("content_type", [None, "application/json", "text/plain", "image/jpeg", "application/x-npy"])
def test_content_decides_not_the_content_type(either_server, content_type):
    csv = "\n".join(",".join(map(str, row)) for row in SIGNAL.T).encode()
    wrapped = json.dumps({"data": base64.b64encode(SEVEN.read_bytes()).decode()}).encode()
    bodies = [("motion", WALKING.read_bytes()), ("motion", csv), ("motion", npy(SIGNAL))]
    for name, body in [*bodies, ("digits", SEVEN.read_bytes()), ("digits", wrapped)]:
        reply = requests.post(f"{either_server.url}/predictions/{name}", body, headers={"Content-Type": content_type})
        assert best(reply.json()) == {"motion": "Walking", "digits": "7"}[name]


def test_curl(either_server):
    url = f"{either_server.url}/predictions/motion"
    as_json = ["-H", "Content-Type: application/json", "-d", f"@{WALKING}"]
    for arguments in (
        ["-T", WALKING],
        ["-F", f"data=@{WALKING}", "-F", "note=hi"],
        ["-F", f"data=<{WALKING}"],
        as_json,
    ):
        assert best(curl(url, *arguments)) == "Walking"
    assert best(curl(url, "--data-urlencode", f"data@{WALKING}")) == "Walking"
    assert list(map(best, curl(url, "-F", f"a=@{WALKING}", "-F", f"b=@{WALKING}"))) == ["Walking"] * 2


def test_bodies_that_torchserves_front_end_destroys(server, torchserve):
    for name, arguments, advice in [
        ("motion", ["-d", f"@{WALKING}"], "curl -T"),
        ("digits", ["--data-binary", f"@{SEVEN}"], "curl -T"),
        ("digits", ["-F", f"data=@{SEVEN}"] * 2, "share a field name"),
    ]:
        assert "code" not in curl(f"{server.url}/predictions/{name}", *arguments)
        refusal = curl(f"{torchserve.url}/predictions/{name}", *arguments)
        assert refusal["code"] == 400 and advice in refusal["message"]


BAD = [b"hello", b"", DIGITS[0][:80], b"[1,2]", b'{"a', encoded(Image.new("L", (50, 50)))]
SEVERAL = [json.dumps([base64.b64encode(file).decode() for file in DIGITS[:count]]).encode() for count in (1, 2, 4)]


@settings(max_examples=15)
@given(bodies=st.lists(st.sampled_from(DIGITS + SEVERAL + BAD), min_size=2, max_size=40))
def test_any_mix_gives_each_good_request_its_solo_answer(either_server, digits, bodies):
    with ThreadPoolExecutor(20) as pool:
        replies = pool.map(lambda body: requests.post(f"{either_server.url}/predictions/digits", body), bodies)
    for body, reply in zip(bodies, replies, strict=True):
        assert reply.status_code == (400 if body in BAD else 200)
        if body in BAD:
            assert reply.json().keys() == {"code", "type", "message"}
        elif body in SEVERAL:
            for answer, expected in zip(reply.json(), digits.predict(body), strict=True):
                assert_same(answer, expected)
        else:
            assert_same(reply.json(), digits.predict(body))


def test_a_long_log(either_server, log_text):
    lines = log_text(300, seed=2).splitlines()
    lines[1] = "0.000,nan,0,0,rest"
    first, *rest = requests.post(f"{either_server.url}/predictions/shakes", "\n".join(lines)).json()
    assert "line 2, column 'x'" in first["error"] and (best(rest[0]), best(rest[-1]), len(rest)) == (
        "rest",
        "shake",
        18,
    )
    twice_as_fast = requests.post(f"{either_server.url}/predictions/shakes", log_text(300, step=0.01))
    assert len(twice_as_fast.json()) == 9
    refusal = requests.post(f"{either_server.url}/predictions/shakes", log_text(300, step=20))
    assert refusal.status_code == 400 and "sampling rate" in refusal.text


def test_large_inputs_and_limits(either_server):
    url = f"{either_server.url}/predictions"
    assert len(requests.post(f"{url}/motion", npy(np.float32([SIGNAL] * 3000))).json()) == 3000
    with Image.open(SEVEN) as seven:
        assert best(requests.post(f"{url}/digits", encoded(seven.resize((3000, 4000)), "JPEG")).json()) == "7"
    for body in (npy(np.zeros((10_001, 28, 28), np.uint8)), b"[" * 100_000, encoded(Image.new("1", (12000, 12000)))):
        reply = requests.post(f"{url}/digits", body)
        assert reply.status_code == 413 and "CONVSERVE_MAX_" in reply.json()["message"]


def test_unknown_models(either_server):
    for path, kind in [("nope", "ModelNotFoundException"), ("digits/9", "ModelVersionNotFoundException")]:
        reply = requests.post(f"{either_server.url}/predictions/{path}", b"x")
        assert (reply.status_code, reply.json()["type"]) == (404, kind)


def test_a_gzipped_body_and_a_sound(either_server, log_text):
    url, text = f"{either_server.url}/predictions/shakes", log_text(300)
    steps = np.loadtxt(io.StringIO(text), delimiter=",", skiprows=1, usecols=(1, 2, 3))
    soundfile.write(sound := io.BytesIO(), steps, 50, "FLOAT", format="WAV")
    expected = requests.post(url, text.encode()).json()
    assert requests.post(url, gzip.compress(text.encode()), headers={"Content-Encoding": "gzip"}).json() == expected
    assert requests.post(url, sound.getvalue()).json() == expected and len(expected) == 19
