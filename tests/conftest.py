import os
import shutil

import buckets
import numpy as np
import pytest
from convserve.training import train
from filelock import FileLock
from hypothesis import HealthCheck, settings
from support import SAMPLES, require, running

import convserve
from convserve.cli import main

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
os.environ["JAVA_TOOL_OPTIONS"] = "-XX:TieredStopAtLevel=1"  # No JVM here lives long enough to repay its optimiser.


def pytest_collection_modifyitems(items):
    """One worker begins with a long file that needs no store, or it would wait while the other trains it."""
    items.sort(key=lambda item: item.path.name != "test_choices.py")


def sensor_log(rows=600, step=0.02, seed=0):
    """A CSV log whose label changes every 150 rows."""
    random = np.random.default_rng(seed)
    lines = ["time,x,y,z,label"]
    for row in range(rows):
        shaking = row // 150 % 2
        x, y, z = random.normal(0, 0.1, 3) + shaking * np.sin(row * 2.0) * np.array([2, 1, 0])
        lines.append(f"{row * step:.3f},{x:.4f},{y:.4f},{z:.4f},{'shake' if shaking else 'rest'}")
    return "\n".join(lines) + "\n"


@pytest.fixture(scope="session")
def store(tmp_path_factory, worker_id):
    """Real models: handwritten digits, six-channel motion, and a windowed log. Parallel workers share them."""
    own = tmp_path_factory.getbasetemp()
    home = (own if worker_id == "master" else own.parent) / "trained"
    home.mkdir(exist_ok=True)
    where = {"store": home / "store", "runs": home / "runs", "quiet": True, "device": "cpu"}
    (own / "log.csv").write_text(sensor_log(1200))
    recipes = {
        "digits": (SAMPLES, {"handwriting": True, "epochs": 5, "examples": True}),
        "motion": (SAMPLES / "BasicMotions_TRAIN.ts", {"epochs": 60, "examples": True}),
        "shakes": (own / "log.csv", {"window": 30, "stride": 15, "epochs": 30}),
    }
    for name in recipes:
        with FileLock(home / f"{name}.lock"):
            if not (home / "store" / name).exists():
                train(recipes[name][0], name, **recipes[name][1], **where)
    return home / "store"


@pytest.fixture
def own_store(store, tmp_path):
    return shutil.copytree(store, tmp_path / "store")


@pytest.fixture(scope="session")
def log_text():
    return sensor_log


@pytest.fixture(scope="session")
def digits(store):
    return convserve.load("digits", store)


@pytest.fixture(scope="session")
def motion(store):
    return convserve.load("motion", store)


@pytest.fixture(scope="session")
def server(store):
    with running("serve", "--store", store, "--workers", 1) as started:
        yield started


@pytest.fixture(scope="session")
def torchserve(store):
    require("java")
    with running("torchserve", "--store", store) as started:
        yield started


@pytest.fixture(scope="session")
def keyed_server(store):
    with running("serve", "--store", store, "--workers", 1, env={"CONVSERVE_API_KEY": "sesame"}) as started:
        yield started


@pytest.fixture(scope="session")
def s3_port(tmp_path_factory):
    with buckets.minio(tmp_path_factory.mktemp("minio")) as port:
        yield port


@pytest.fixture
def bucket(s3_port, monkeypatch, tmp_path):
    for name, value in (buckets.VARIABLES | {"XDG_CACHE_HOME": str(tmp_path / "cache")}).items():
        monkeypatch.setenv(name, value)
    return buckets.new_bucket(s3_port)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    require("chromium")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    devices = ["--host-resolver-rules=MAP *.test 127.0.0.1", "--no-proxy-server", "--use-fake-device-for-media-stream"]
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"), args=[*quiet, *devices])


@pytest.fixture(params=["server", "torchserve"])
def either_server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run a command in this process, in an empty folder. Returns its exit status, output and errors."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        status = 0
        try:
            main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        return (1, out, err + status) if isinstance(status, str) else (status or 0, out, err)

    return run
