"""The moving guide's commands, run as they are written."""

import io
import json
import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import torch
from mars import write_mar
from support import assert_same, encoded, require, running

GUIDE = (Path(__file__).parents[2] / "docs/moving-from-torchserve.md").read_text()
NETWORK = """
from torch import nn

class Network(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(3, 6, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
"""


def test_an_archive_answers_alike_as_it_is_and_imported(tmp_path, cli, monkeypatch):
    require("curl")
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    torch.save(torch.nn.Sequential(torch.nn.Conv2d(3, 6, 1)).state_dict(), weights := io.BytesIO())
    files = {"model.py": NETWORK, "weights.pth": weights.getvalue()}
    Path("ts_store").mkdir()
    archive = Path("ts_store/resnet-18.mar")
    write_mar(archive, "image_classifier", files=files, modelFile="model.py", serializedFile="weights.pth")
    properties = ["inference_address=:8080", "number_of_netty_threads=2", "default_workers_per_model=1"]
    Path("config.properties").write_text("\n".join(properties))
    Path("cat.jpg").write_bytes(encoded(np.random.default_rng(0).integers(0, 99, (40, 50, 3), np.uint8), "JPEG"))

    serve, ask_as_is, bring_in, ask_imported = "".join(re.findall(r"(?ms)^```sh\n(.*?)^```", GUIDE)).splitlines()
    with running(*shlex.split(serve)[1:], "--workers", 1) as server:

        def answer(line):
            return json.loads(subprocess.check_output(shlex.split(line.replace(":8080", f":{server.port}"))))

        greeting = server.output().replace(f":{server.port}", ":8080").splitlines()
        assert "\n".join(line for line in greeting if not line.startswith("{")) in GUIDE
        assert cli(*shlex.split(bring_in)[1:])[0] == 0
        assert_same(answer(ask_imported), answer(ask_as_is))
