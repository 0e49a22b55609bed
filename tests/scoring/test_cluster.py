"""A real Ray cluster of two nodes and an S3 server, all on loopback."""

import gzip
import json
import os
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from support import CONVSERVE, SAMPLES, SEVEN, eventually, rows_of, started

import convserve
from convserve.scoring.listing import CHUNK_BYTES
from convserve.scoring.ray_session import PRIVATE

IDX = SAMPLES / "train-images-idx3-ubyte.gz"
ON_LOOPBACK = PRIVATE | {"AWS_EC2_METADATA_DISABLED": "true", "RAY_USAGE_STATS_REPORT_URL": "nowhere"}
TWO_NODES = """
import os, pathlib, signal
from ray.cluster_utils import Cluster
cluster = Cluster()
for folder in (pathlib.Path.home(), "/"):
    os.chdir(folder)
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
            yield (
                eventually(lambda: address.exists() and address.read_text(), 120),
                named(process, "raylet/raylet"),
                home,
            )


def score(*arguments, cwd=None):
    command = [*CONVSERVE, "score", *map(str, arguments), "--max-errors", "9"]
    return subprocess.Popen(command, env=os.environ | ON_LOOPBACK, stderr=subprocess.PIPE, text=True, cwd=cwd)


def test_ray_gives_the_local_rows_though_a_worker_is_killed_and_the_store_is_gone(cluster, own_store, tmp_path):
    (address, nodes, _), source = cluster, tmp_path / "in"
    source.mkdir()
    shutil.copy(SEVEN, source)
    for part in "abc":
        (source / part).write_bytes(gzip.decompress(IDX.read_bytes()))  # It is large enough to be dealt out.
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


def test_a_node_that_does_not_see_a_table_is_sent_its_parts(cluster, flat_store, tmp_path):
    """Each node has its own working directory, so only the first finds a file under /proc/self/cwd."""
    address, _, home = cluster
    source, rows = Path(home, "in.csv"), np.random.default_rng(0).normal(size=(70_000, 12))
    np.savetxt(source, rows, "%.9f", ",", header=",".join(f"t{step}" for step in range(12)), comments="")
    convserve.score("flat", source, tmp_path / "local.csv", store=flat_store, workers=1)
    flags = "--output", tmp_path / "ray.csv", "--store", flat_store, "--ray", address
    with score("flat", "/proc/self/cwd/in.csv", *flags, cwd=home) as job:
        errors = job.stderr.read()
    assert job.returncode == 0, errors
    assert (tmp_path / "ray.csv").read_bytes() == (tmp_path / "local.csv").read_bytes()
    assert [row["id"] for row in rows_of(tmp_path / "ray.csv")] == [str(line) for line in range(2, 70_002)]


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
    # Each of these fills a chunk, and there are enough for several chunks to travel as one block.
    padded = [f"c/{index:02}.png" for index in range(17)]
    bucket.fill({f"in/{name}": SEVEN.read_bytes() + bytes(CHUNK_BYTES) for name in padded})
    arguments = "digits", bucket.uri("in"), "--output", bucket.uri("out/a.csv"), "--store", store
    with score(*arguments, "--ray", "local", "--workers", 1) as job:
        errors = job.stderr.read()
    assert job.returncode == 0, errors
    with score(*arguments) as job:
        assert job.stderr.read() == f"Error: s3://{bucket.name}/out/a.csv exists. Pass --overwrite to replace it.\n"
    (tmp_path / "a.csv").write_bytes(bucket.read("out/a.csv"))
    found = [(row["id"], row["label"]) for row in rows_of(tmp_path / "a.csv")]
    assert found == [(name, "7") for name in ["a/1.png", "b 2.png", *padded]]
