"""The same archives and requests, in the real TorchServe and in `convserve serve --mar`."""

import base64
import io
import json
import shutil
import warnings
from contextlib import ExitStack, suppress

import numpy as np
import pytest
import requests
import torch
from convserve.handlers.archiving import write_archive
from mars import write_mar
from support import SEVEN, encoded, eventually, free_ports, require, running, started

from benchmarks.servers import torchserve_arguments
from convserve.store.versions import Store

PHOTO = encoded(np.random.default_rng(0).integers(0, 256, (40, 50, 3), np.uint8), "JPEG")
NETWORK = """
import torch

class Network(torch.nn.Conv2d):
    def __init__(self):
        super().__init__(3, 6, 1)

    def forward(self, images):
        maps = super().forward(images)
        return {}
"""
CLASSIFIES = "maps.mean((2, 3))"
SEGMENTS = "{'out': maps}"
DETECTS = "[{'boxes': m[:, 0, :4].abs() * 40, 'labels': torch.arange(6), 'scores': m[:, 1, 1].sigmoid()} for m in maps]"
CUSTOM_HANDLER = """
import torch
from ts.torch_handler.base_handler import BaseHandler

class Colours(BaseHandler):
    def preprocess(self, data):
        return torch.tensor([row.get("data") or row["body"] for row in data], dtype=torch.float32).view(-1, 3, 1, 1)

    def explain_handle(self, colours, data):
        return (colours.flatten(1) * self.model.weight[0].flatten()).tolist()

    def describe_handle(self):
        return {"classes": 6}
"""
OUR_SUBCLASS = """
from convserve.handlers.image import ImageHandler

class Best(ImageHandler):
    def postprocess(self, prepared, probabilities):
        return {"digit": self.predictor.labels[probabilities[0].argmax()]}
"""
V2_BODY = {"id": "7", "inputs": [{"name": "rgb", "shape": [3], "datatype": "FP32", "data": [1, 0.5, 0]}]}
CASES = {
    "classifier, a file": ("/predictions/classifier", {"data": PHOTO}, 200),
    "classifier, a form": ("/predictions/classifier/1.0", {"files": {"data": ("a.jpg", PHOTO, "image/jpeg")}}, 200),
    "classifier, base64": (
        "/predictions/classifier",
        {"data": base64.b64encode(PHOTO), "headers": {"Content-Type": "text/plain"}},
        200,
    ),
    "classifier, no image": ("/predictions/classifier", {"data": b"nothing"}, 503),
    "classifier, Captum": ("/explanations/classifier", {"json": np.eye(3).reshape(3, 3, 1).tolist()}, 200),
    "detector": ("/predictions/detector", {"data": PHOTO}, 200),
    "segmenter": ("/predictions/segmenter", {"data": PHOTO}, 200),
    "eager": ("/predictions/eager", {"json": [1, 0.5, 0]}, 200),
    "eager, explained": ("/explanations/eager", {"json": [1, 0.5, 0]}, 200),
    "eager, a wrong size": ("/predictions/eager", {"json": [1, 2]}, 503),
    "subclass": ("/predictions/digits", {"data": SEVEN.read_bytes()}, 200),
    "subclass, no image": ("/predictions/digits", {"data": b"\x89PNG\r\n"}, 400),
    "bytes": ("/predictions/puppet", {"data": b"\x00\xff", "headers": {"X-Colour": "red"}}, 200),
    "no body": ("/predictions/puppet", {}, 200),
    "text": (
        "/predictions/puppet",
        {"data": "é".encode(), "headers": {"Content-Type": "text/csv; charset=utf-8"}},
        200,
    ),
    "bad text": ("/predictions/puppet", {"data": b"\xf1", "headers": {"Content-Type": "text/plain"}}, 200),
    "bad JSON": ("/predictions/puppet", {"data": b'{"a', "headers": {"Content-Type": "application/json"}}, 200),
    "URL-encoded": ("/predictions/puppet", {"data": {"a b": "1 + é", "empty": "", "z": "2"}}, 200),
    "multipart": (
        "/predictions/puppet",
        {"data": {"plain": "1"}, "files": {"j": ("j", "[1]", "application/json"), "raw": ("r", b"\r\n--\r\n")}},
        200,
    ),
    "no envelope": ("/v1/models/puppet:explain", {"json": [1]}, 200),
    "JSON out": ("/v2/models/puppet/infer", {"json": {"é": [1.5, None]}}, 200),
    "bytes out": ("/predictions/puppet", {"json": {"give": "bytes"}}, 200),
    "text out": ("/predictions/puppet", {"json": {"give": "text"}}, 200),
    "its own settings": ("/predictions/puppet", {"json": {"give": "yaml"}}, 200),
    "not JSON out": ("/predictions/puppet", {"json": {"give": "set"}}, 503),
    "status": (
        "/predictions/puppet",
        {"json": {"status": 499, "headers": {"X-Mine": "1", "content-type": "a/b"}}},
        499,
    ),
    "raises": ("/predictions/puppet", {"json": {"raise": "oops"}}, 503),
    "out of memory": ("/predictions/puppet", {"json": {"raise": "CUDA out of memory"}}, 507),
    "refuses": ("/v1/models/puppet:predict", {"json": {"refuse": ['No "é"', 422]}}, 422),
    "too large": ("/predictions/puppet", {"json": {"refuse": ["Large", 413]}}, 507),
}
ENVELOPED = {
    "V1": ("kserve", "/v1/models/eager:predict", {"instances": [{"data": [1, 0.5, 0]}, {"data": [0, 0, 1]}]}, 200),
    "V1, explained": ("kserve", "/v1/models/eager:explain", {"instances": [{"data": [1, 0.5, 0]}]}, 200),
    "V1, no instances": ("kserve", "/v1/models/eager:predict", {"inputs": []}, 503),
    "V2": ("kservev2", "/v2/models/eager/infer", V2_BODY, 200),
    "V2, explained": ("kservev2", "/v2/models/eager/explain", V2_BODY, 200),
    "V2, on TorchServe's route": ("kservev2", "/predictions/eager", V2_BODY, 200),
    "V2, no inputs": ("kservev2", "/v2/models/eager/infer", {"id": "7"}, 503),
}


def write_archives(folder, store):
    torch.manual_seed(0)
    convolution, weights, script = torch.nn.Conv2d(3, 6, 1), io.BytesIO(), io.BytesIO()
    torch.save(convolution.state_dict(), weights)
    with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated, and it is what archives hold.
        layers = torch.nn.Sequential(convolution, torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
        torch.jit.save(torch.jit.script(layers), script)
    labels = {"index_to_name.json": json.dumps(dict(enumerate("abcdef")))}
    files = labels | {"model.pt": script.getvalue()}
    write_mar(folder / "classifier.mar", "image_classifier", files=files, serializedFile="model.pt")
    eager = [("detector", "object_detector", DETECTS), ("segmenter", "image_segmenter", SEGMENTS)]
    for name, handler, output in [*eager, ("eager", CUSTOM_HANDLER, CLASSIFIES)]:
        files = labels | {"model.py": NETWORK.format(output), "weights.pth": weights.getvalue()}
        write_mar(folder / f"{name}.mar", handler, files=files, modelFile="model.py", serializedFile="weights.pth")
    write_mar(folder / "puppet.mar", config="minWorkers: 1\nmaxWorkers: 1\nbatchSize: 4\nmaxBatchDelay: 5\nmine: [1]\n")
    (folder / "best.py").write_text(OUR_SUBCLASS)
    write_archive(Store(store).open("digits"), folder / "digits.mar", format="onnx", handler=folder / "best.py")


def is_loaded(port, name):
    with suppress(requests.ConnectionError, KeyError, IndexError):
        return requests.get(f"http://127.0.0.1:{port + 1}/models/{name}").json()[0]["workers"][0]["status"] == "READY"
    return False


@pytest.fixture(scope="module")
def ports(store, tmp_path_factory):
    """TorchServe's and ours, by envelope. An envelope is for a whole server, so each takes another pair."""
    require("java")
    folders = {envelope: tmp_path_factory.mktemp("mar") for envelope in ("", "kserve", "kservev2")}
    write_archives(folders[""], store)
    found, one_thread = {}, {"OMP_NUM_THREADS": "1"}
    with ExitStack() as servers:
        for envelope, folder in folders.items():
            properties = ["default_workers_per_model=1", "disable_system_metrics=true", "default_startup_timeout=600"]
            properties += ["vmargs=-XX:+UseSerialGC"]
            if envelope:
                shutil.copy(folders[""] / "eager.mar", folder)
                properties.append(f"service_envelope={envelope}")
            found[envelope] = [port := free_ports(5)]
            scratch = str(tmp_path_factory.mktemp("ts"))
            arguments = torchserve_arguments(folder, port, properties, is_quiet=True)
            servers.enter_context(started(*arguments, TEMP=scratch, TMPDIR=scratch, **one_thread))
        for envelope, folder in folders.items():
            flags = ["--mar", folder, "--ts-config", folder / "config.properties", "--store", folder / "empty"]
            found[envelope].append(servers.enter_context(running("serve", *flags, "--workers", 1, env=one_thread)).port)
        for envelope, folder in folders.items():
            for archive in folder.glob("*.mar"):
                eventually(lambda: is_loaded(found[envelope][0], archive.stem), 600)  # noqa: B023
        yield found


def assert_alike(ports, path, options, status):
    theirs, ours = (requests.post(f"http://127.0.0.1:{port}{path}", **options) for port in ports)
    assert (ours.status_code, theirs.status_code) == (status, status), ours.text
    assert ours.content == theirs.content
    assert len(ours.content) > len("[]") or "give" in options["json"]
    for header in ("content-type", "x-mine"):
        assert ours.headers.get(header) == theirs.headers.get(header)


@pytest.mark.parametrize("case", CASES)
def test_the_status_and_the_body_are_torchserves(ports, case):
    assert_alike(ports[""], *CASES[case])


@pytest.mark.parametrize("case", ENVELOPED)
def test_so_are_those_in_a_kserve_envelope(ports, case):
    envelope, path, body, status = ENVELOPED[case]
    assert_alike(ports[envelope], path, {"json": body}, status)


def test_management_lists_and_describes_the_same(ports):
    theirs, ours = (requests.get(f"http://127.0.0.1:{port + 1}/models").json() for port in ports[""])
    assert ours == theirs
    for path in ("puppet", "eager?customized=true"):
        [theirs], [ours] = (requests.get(f"http://127.0.0.1:{port + 1}/models/{path}").json() for port in ports[""])
        assert ours.keys() - theirs.keys() == {"isDefault"}
        shared = ours.keys() - {"isDefault", "workers", "jobQueueStatus", "startupTimeout"}
        assert {key: ours[key] for key in shared} == {key: theirs[key] for key in shared}
    assert ours["customizedMetadata"] == {"classes": 6}


def test_a_crash_is_answered_the_same(ports):
    assert_alike(ports[""], "/predictions/puppet", {"json": {"exit": 3}}, 500)
