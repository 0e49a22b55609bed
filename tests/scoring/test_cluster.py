"""A real Ray cluster of two nodes and an S3 server, all on loopback."""

import json
import os
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from support import CONVSERVE, SAMPLES, SEVEN, eventually, rows_of, started

import convserve
from convserve.scoring.ray_session import PRIVATE

IDX = SAMPLES / "train-images-idx3-ubyte.gz"
ON_LOOPBACK = PRIVATE | {"AWS_EC2_METADATA_DISABLED": "true", "RAY_USAGE_STATS_REPORT_URL": "nowhere"}
TWO_NODES = """
import pathlib, signal
from ray.cluster_utils import Cluster
cluster = Cluster()
for _ in range(2):
    cluster.add_node(num_cpus=1, object_store_memory=300_000_000, include_dashboard=False)
cluster.wait_for_nodes()
pathlib.Path.home().joinpath("address").write_text(cluster.address)
signal.pause()
"""


def named(process, word):
    found = []
    for child in process.children(recursive=True):
        with suppress(psutil.Error):
            found += [child] * (word in " ".join(child.cmdline()[:1]))
    return found


@pytest.fixture(scope="module")
def cluster():
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:  # a short path, for sockets
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # or Ray would probe the clouds' metadata addresses
        with started("-c", TWO_NODES, HOME=home, RAY_TMPDIR=home, **ON_LOOPBACK) as process:
            address = Path(home, "address")
            yield eventually(lambda: address.exists() and address.read_text(), 120), named(process, "raylet/raylet")


def score(*arguments):
    command = [*CONVSERVE, "score", *map(str, arguments), "--max-errors", "9"]
    return subprocess.Popen(command, env=os.environ | ON_LOOPBACK, stderr=subprocess.PIPE, text=True)


def test_ray_gives_the_local_rows_though_a_worker_is_killed_and_the_store_is_gone(cluster, own_store, tmp_path):
    (address, nodes), source = cluster, tmp_path / "in"
    source.mkdir()
    shutil.copy(SEVEN, source)
    for part in "abc":
        (source / part).mkdir()
        shutil.copy(IDX, source / part)
    (source / "broken.png").write_bytes(b"no picture")
    convserve.score("digits", source, tmp_path / "local.csv", store=own_store)
    state = tmp_path / ".ray.csv.partial/state.json"
    with score("digits", source, "--output", tmp_path / "ray.csv", "--store", own_store, "--ray", address) as job:
        eventually(state.exists)
        shutil.rmtree(own_store)
        eventually(lambda: job.poll() is not None or json.loads(state.read_text())["chunks"], 180)
        actors = [eventually(lambda node=node: named(node, "_Scoring")) for node in nodes]
        assert job.poll() is None and len(actors) == 2
        actors[1][0].kill()
        assert job.wait() == 0, job.stderr.read()
    assert (tmp_path / "ray.csv").read_bytes() == (tmp_path / "local.csv").read_bytes()


def test_a_fault_of_the_input_comes_back_from_ray_in_plain_words(cluster, store, tmp_path):
    (tmp_path / "log.csv").write_text("time,x,y\n0,1,2\n1,2,3\n")
    with score(
        "shakes", tmp_path / "log.csv", "--output", tmp_path / "a.csv", "--store", store, "--ray", cluster[0]
    ) as job:
        errors = job.stderr.read()
    assert job.returncode == 1 and "these are missing: 'z'" in errors and "Traceback" not in errors


def test_an_object_store_is_read_and_written_from_a_ray_of_our_own(bucket, store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bucket.fill(dict.fromkeys(("in/a/1.png", "in/b 2.png", "in/.hidden", "elsewhere.png"), SEVEN.read_bytes()))
    arguments = "digits", bucket.uri("in"), "--output", bucket.uri("out/a.csv"), "--store", store
    with score(*arguments, "--ray", "local") as job:
        errors = job.stderr.read()
    assert job.returncode == 0, errors
    with score(*arguments) as job:
        assert job.stderr.read() == f"Error: s3://{bucket.name}/out/a.csv exists. Pass --overwrite to replace it.\n"
    (tmp_path / "a.csv").write_bytes(bucket.read("out/a.csv"))
    assert [(row["id"], row["label"]) for row in rows_of(tmp_path / "a.csv")] == [("a/1.png", "7"), ("b 2.png", "7")]
