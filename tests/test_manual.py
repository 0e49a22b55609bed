"""The manual's commands, run as they are written, in a folder that has the files which they name."""

import csv
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import torch
from convserve.training.exporting import torchscript
from support import (
    SAMPLES,
    SEVEN,
    assert_same,
    encoded,
    eventually,
    free_ports,
    republish,
    require,
    rows_of,
    running,
    started,
)
from torch import nn

import convserve

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
GUIDES = ("docs/guides/photos.md", "docs/guides/recordings.md")
WALKED_ELSEWHERE = ("docs/moving-from-torchserve.md", *GUIDES, "docs/torchserve.md", "docs/next-version.md")
NOT_RUN_HERE = {
    r"python3\.14 -m venv |pip |make |\.ci/run|python -m benchmarks|tensorboard ": "is another program",
    r"(\w+=\S+ )*(docker|kubectl) |curl .*Bearer secret": "needs containers",
    r".* mnist |.* --one-class": "downloads",
    r".* --ray |convserve torchserve|convserve import (?!lenet)": "has tests of its own",
}


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", (ROOT / page).read_text())


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [line for line in lines if line and not any(re.match(pattern, line) for pattern in NOT_RUN_HERE)]


@pytest.fixture
def home(tmp_path, log_text):
    random = np.random.default_rng(0)
    for folder, count in [("photos", 12), ("test-photos", 4), ("test", 50)]:
        for label, tint in [("cat", (150, 0, 0)), ("dog", (0, 0, 150))]:
            (tmp_path / folder / label).mkdir(parents=True)
            for index in range(count):
                pixels = (random.integers(0, 100, (24, 32, 3)) + tint).astype(np.uint8)
                (tmp_path / folder / label / f"{index}.jpg").write_bytes(encoded(pixels, "JPEG"))
    shutil.copy(tmp_path / "test/cat/0.jpg", tmp_path / "cat.jpg")
    shutil.copy(SEVEN, tmp_path / "digit.png")
    header, *steps = log_text(300).splitlines()
    lines = [f"s{subject},d{subject},{step}" for subject in range(6) for step in steps]
    (tmp_path / "log.csv").write_text("\n".join([f"subject,device,{header}", *lines]))
    (tmp_path / "bearings").mkdir()
    for take in range(3):
        for fault, pitch in [("ball", 0.3), ("race", 1.1)]:
            wave = np.sin(pitch * np.arange(3000)) / 2 + random.normal(0, 0.05, 3000)
            scipy.io.savemat(tmp_path / f"bearings/{fault}_{take}.mat", {f"X{take}_DE_time": wave})
    shutil.copy(tmp_path / "bearings/ball_0.mat", tmp_path / "monday.mat")
    convolutions = [nn.Conv2d(1, 20, 5), nn.Conv2d(20, 50, 5)]
    torch.save(
        nn.Sequential(*convolutions, nn.Linear(800, 500), nn.Linear(500, 10)).state_dict(), tmp_path / "lenet.pt"
    )
    return tmp_path


def shell(line, home, **env):
    done = subprocess.run(line, shell=True, cwd=home, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def follow(home, cli):
    """Run a page's commands, and return the replies to its curl lines. One server lasts for all pages."""
    require("curl")
    with ExitStack() as stack:
        server = cache(lambda: stack.enter_context(running("serve", "--workers", 1, cwd=home)))

        def follow(page):
            replies = []
            for line in commands(page):
                run = next(home.glob("runs/pets/*"), home).name
                words = shlex.split(line.replace("RUN", run), comments=True)
                if words == ["convserve", "serve"]:
                    server()
                elif words[0] == "convserve":
                    status, _, errors = cli(*words[1:], *["--epochs", "20"] * (words[1] == "train"))
                    assert status == 0 or "is not better" in errors, (line, errors)
                else:
                    assert words[0] == "curl", line
                    replies.append(json.loads(shell(line.replace(":8080", f":{server().port}"), home)))
                    assert "code" not in replies[-1], line
            return replies

        yield follow


def test_the_guide_for_photos(home, follow):
    shutil.copy(home / "cat.jpg", home / "new.jpg"), shutil.copy(SEVEN, home / "tree.jpg")
    plain, detailed = follow("docs/guides/photos.md")
    assert next(iter(plain)) == "cat" and detailed["unfamiliar"] is True
    assert detailed.keys() == json.loads(blocks("docs/guides/photos.md", "json")[-1]).keys()


def test_the_guide_for_recordings_gives_the_states_that_it_shows(home, follow):
    def accelerometer(split):
        recordings = defaultdict(list)
        for case in (SAMPLES / f"BasicMotions_{split}.ts").read_text().split("@data")[1].split():
            x, y, z, *_, label = case.split(":")
            recordings[label.lower()].append(np.array([axis.split(",") for axis in (x, y, z)], float).T)
        return recordings

    def save(path, steps):
        path.parent.mkdir(parents=True, exist_ok=True)
        table = np.column_stack([np.arange(len(steps)) / 10, steps])
        np.savetxt(path, table, "%.1f,%.3f,%.3f,%.3f", header="time,x,y,z", comments="")

    for label, recordings in accelerometer("TRAIN").items():
        for number, steps in enumerate(recordings, 1):
            save(home / f"recordings/{label}/{number:02}.csv", steps)
    new = accelerometer("TEST")
    day = [("standing", 1), ("walking", 1), ("walking", 2), ("running", 1), ("badminton", 1), ("walking", 3)]
    save(home / "monday.csv", np.concatenate([new[label][index] for label, index in day])[:566])
    [windows] = follow("docs/guides/recordings.md")
    shown = list(csv.DictReader(blocks("docs/guides/recordings.md", "csv")[0].splitlines()))
    written = rows_of(home / "states.csv")
    assert len(windows) == 28 and list(written[0]) == list(shown[0])
    assert [row["label"] for row in written] == [row["label"] for row in shown]


def test_every_command_of_the_manual(home, follow):
    order = ["README.md", *(f"docs/{name}.md" for name in ("training", "importing", "store", "scoring"))]
    rest = [str(page.relative_to(ROOT)) for page in PAGES]
    for page in order + [page for page in rest if page not in (*order, *WALKED_ELSEWHERE)]:
        if page == "docs/store.md":
            republish(home / "model_store", "pets"), republish(home / "model_store", "pets")
        follow(page)
    for example in blocks("docs/training.md", "python"):
        exec(example.replace("seed=1", "seed=1, epochs=20"), {})

    (home / "logs").mkdir(), (home / ".venv").symlink_to(sys.prefix)
    shell("cp log.csv logs/$(date -d yesterday +%F).csv", home)
    nightly = (
        blocks("docs/scoring.md", "cron")[0].split(maxsplit=5)[5].replace("\\%", "%").replace("/srv/activity", ".")
    )
    shell(nightly, home)
    assert {row["id"] for row in rows_of(next(home.glob("scores/*.csv")))} == {f"s{n}/d{n}" for n in range(6)}


def test_a_tutorials_lenet_5_reaches_a_torchserve_that_is_running(home, cli):
    require("java"), require("curl")
    layers = [
        nn.Conv2d(1, 6, 5, padding=2),
        nn.Tanh(),
        nn.AvgPool2d(2),
        nn.Conv2d(6, 16, 5),
        nn.Tanh(),
        nn.AvgPool2d(2),
    ]
    layers += [nn.Conv2d(16, 120, 5), nn.Tanh(), nn.Flatten(), nn.Linear(120, 84), nn.Tanh(), nn.Linear(84, 10)]
    network = nn.Sequential(*layers).eval()
    torch.save({"state_dict": network.state_dict(), "best": np.float64(0.9)}, home / "five.pt")
    (home / "whole.pt").write_bytes(torchscript.trace(network, torch.zeros(2, 1, 28, 28)))
    flags = ["--input-shape", "1,28,28", "--mean", "0.1307", "--std", "0.3081"]
    assert "--activation" in cli("import", "five.pt", "--name", "digits", *flags)[2]
    assert cli("import", "five.pt", "--name", "digits", *flags, "--activation", "tanh", "--pool", "average")[0] == 0
    assert cli("import", "whole.pt", "--name", "whole", *flags)[0] == 0

    port = free_ports(5)
    lines = [
        f"{api}_address=http://127.0.0.1:{port + i}" for i, api in enumerate(["inference", "management", "metrics"])
    ]
    lines += [f"grpc_inference_port={port + 3}", f"grpc_management_port={port + 4}"]
    (home / "config.properties").write_text("\n".join(lines))
    (home / "ts_store").mkdir()
    start = [
        "-m",
        "ts.model_server",
        "--start",
        "--foreground",
        "--ncs",
        "--enable-model-api",
        "--model-store",
        "ts_store",
    ]
    with started(*start, TMPDIR=str(home), TEMP=str(home)):
        eventually(lambda: subprocess.run(["curl", "-s", f"127.0.0.1:{port + 2}"], capture_output=True).returncode == 0)
        keys = {
            f"{api.upper()}_KEY": found["key"]
            for api, found in json.loads((home / "key_file.json").read_text()).items()
        }
        archive, *calls = commands("docs/torchserve.md")
        assert cli(*shlex.split(archive)[1:])[0] == 0
        replies = [
            shell(call.replace(":8080", f":{port}").replace(":8081", f":{port + 1}"), home, **keys) for call in calls
        ]
    assert_same(json.loads(replies[-1]), convserve.load("whole").predict(SEVEN))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", file.read_text())
            assert anchor in [re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings], anchor
