"""Archives in a plain TorchServe, whose environment has no convserve."""

import os
import re
import subprocess
import sys
import sysconfig
import venv
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import requests
from support import SEVEN, WALKING, assert_same, eventually, free_ports, require

from convserve.cli import main

CUSTOM = """
from convserve.handlers.image import ImageHandler

class Counting(ImageHandler):
    def inference(self, samples):
        self.batch = len(samples)
        return super().inference(samples)

    def postprocess(self, fitted, probabilities):
        return {"digit": int(probabilities.argmax()), "batch": self.batch}
"""


@pytest.fixture(scope="module")
def plain(store, tmp_path_factory):
    require("java")
    home = tmp_path_factory.mktemp("ts")
    venv.create(home / "env")
    # The libraries come in by path, which leaves out the hook that makes convserve importable.
    next(home.glob("env/lib/*/site-packages")).joinpath("libraries.pth").write_text(sysconfig.get_path("purelib"))
    python = home / "env/bin/python"
    assert subprocess.run([python, "-c", "import convserve"], cwd=home, capture_output=True).returncode
    (home / "counting.py").write_text(CUSTOM)
    archives = {
        "digits": ["digits", "--format", "torchscript"],
        "motion": ["motion", "--format", "torchscript"],
        "custom": ["digits", "--format", "onnx", "--handler", home / "counting.py"],
    }
    for name, arguments in archives.items():
        main(list(map(str, ["archive", *arguments, "--store", store, "--output", home / f"{name}.mar"])))
    port = free_ports(5)
    (home / "config.properties").write_text(
        "".join(
            f"{api}_address=http://127.0.0.1:{port + i}\n"
            for i, api in enumerate(["inference", "management", "metrics"])
        )
        + f"grpc_inference_port={port + 3}\ngrpc_management_port={port + 4}\ndisable_system_metrics=true\n"
    )
    command = [python, "-m", "ts.model_server", "--start", "--foreground", "--ncs", "--disable-token-auth"]
    command += ["--model-store", home, "--models", *(f"{name}={name}.mar" for name in archives)]
    env = os.environ | {"TMPDIR": str(home), "TEMP": str(home)}
    with subprocess.Popen(command, cwd=home, env=env, stdout=subprocess.DEVNULL) as launcher:

        def answers():
            with suppress(requests.ConnectionError):
                return requests.get(f"http://127.0.0.1:{port}/ping").ok

        try:
            eventually(answers, 120)
            yield f"http://127.0.0.1:{port}/predictions"
        finally:
            for child in psutil.Process(launcher.pid).children():
                child.terminate()


def test_torchscript_archives_agree_with_python(plain, digits, motion):
    assert_same(requests.post(f"{plain}/digits", SEVEN.read_bytes()).json(), digits.predict(SEVEN))
    for content_type in ("application/json", "text/plain", None):  # this TorchServe decodes JSON and text itself
        reply = requests.post(f"{plain}/motion", WALKING.read_bytes(), headers={"Content-Type": content_type})
        assert_same(reply.json(), motion.predict(WALKING))


def test_overridden_steps_and_a_bad_batch_mate(plain):
    def burst():
        with ThreadPoolExecutor(32) as pool:
            bad, *good = pool.map(
                lambda body: requests.post(f"{plain}/custom", body), [b"hello"] + [SEVEN.read_bytes()] * 63
            )
        assert bad.status_code == 400 and {reply.json()["digit"] for reply in good} == {7}
        return max(reply.json()["batch"] for reply in good) > 1

    eventually(burst)


def test_the_stated_requirements_cover_the_imports(cli, store, tmp_path):
    cli("archive", "digits", "--store", store)
    with zipfile.ZipFile("digits.mar") as archive:
        archive.extractall("unpacked")
    stated = {re.split(r"[^\w-]", line)[0] for line in Path("unpacked/requirements.txt").read_text().split()}
    assert stated == {
        "numpy",
        "onnxruntime",
        "orjson",
        "pi-heif",
        "pillow",
        "pydantic",
        "pysimdjson",
        "python-dateutil",
    }
    script = "import sys, convserve.handlers.image as m; print(m.__file__, *sys.modules)"
    file, *modules = subprocess.check_output([sys.executable, "-c", script], cwd="unpacked", text=True).split()
    assert "unpacked" in file and not {"cyclopts", "rich", "uvloop", "httptools", "pyarrow", "torch"} & set(modules)


def test_the_launcher_is_closed_to_the_outside(torchserve):
    java = psutil.Process(torchserve.process.pid).children()[0]
    listening = {connection.laddr.ip for connection in java.net_connections() if connection.status == "LISTEN"}
    assert listening and all(address.endswith("127.0.0.1") for address in listening)
    management = f"http://127.0.0.1:{torchserve.port + 1}"
    assert requests.post(f"{management}/models", params={"url": f"{management}/other.mar"}).status_code == 405
