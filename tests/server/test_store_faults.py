"""What is served is what is stored, and a fault of one model is that model's alone."""

import os
import shutil

import pytest
import requests
from support import eventually, running

import convserve
from benchmarks.synthetic import publish

PIXELS = [[0.5] * 8] * 8


def serving(store):
    return running("serve", "--store", store, "--workers", 1, env={"CONVSERVE_MANAGEMENT_KEY": "k"})


def post(server, path):
    return requests.post(f"{server.url}/predictions/{path}", json=PIXELS, timeout=30)


def is_ready(server):
    return requests.get(f"{server.url}/v2/health/ready").ok


def is_served(server, path, store):
    stored = convserve.load(path.replace("/", ":"), store).predict(PIXELS)
    return post(server, path).json() == pytest.approx(stored, abs=1e-6)


def test_replaced_and_deleted_versions(tmp_path):
    link, first, second = tmp_path / "store", tmp_path / "first", tmp_path / "second"
    for seed, store in enumerate([first, first, first, second, second]):
        publish(store, "a", seed=seed)
    publish(first, "b")
    link.symlink_to(first)
    with serving(link) as server:
        assert all(is_served(server, path, first) for path in ("a", "a/1", "a/2", "a/3", "b"))
        shutil.rmtree(first / "a/1")
        shutil.copytree(second / "a/2", first / "a/1")
        eventually(lambda: is_served(server, "a/1", first))
        shutil.rmtree(first / "a/3")
        eventually(lambda: post(server, "a/3").status_code == 404)
        eventually(lambda: post(server, "a").headers.get("x-model-version") == "2")
        (tmp_path / "new").symlink_to(second)
        (tmp_path / "new").replace(link)
        eventually(lambda: all(is_served(server, path, second) for path in ("a", "a/1", "a/2")))
        eventually(lambda: post(server, "b").status_code == 404 and is_ready(server))


def test_an_empty_mount_serves_on(tmp_path):
    store = tmp_path / "store"
    publish(store, "a")
    with serving(store) as server:
        store.rename(tmp_path / "away")
        store.mkdir()
        eventually(lambda: "mount" in server.output())
        assert post(server, "a").ok and is_ready(server) and requests.get(f"{server.url}/v2/models/a").ok
        (tmp_path / "away").replace(store)
        shutil.rmtree(store / "a")
        eventually(lambda: post(server, "a").status_code == 404)


def test_damage_at_the_start(tmp_path):
    publish(tmp_path, "a")
    publish(tmp_path, "a", seed=1, promote=False)
    publish(tmp_path, "unpromoted", promote=False)
    for name in "ab":
        (publish(tmp_path, name, seed=2).folder / "model.onnx").write_bytes(b"half")
    with serving(tmp_path) as server:
        assert post(server, "a").headers["x-model-version"] == "1" and post(server, "b").status_code == 503
        eventually(lambda: "serving an earlier default" in server.output())
        assert not is_ready(server)
        shutil.rmtree(tmp_path / "b")
        eventually(lambda: is_ready(server))


@pytest.mark.parametrize("file", ["1/model.onnx", "default.json"])
def test_a_file_that_blocks_affects_only_its_model(tmp_path, file):
    publish(tmp_path, "blocked")
    publish(tmp_path, "sound")
    (tmp_path / "blocked" / file).unlink()
    os.mkfifo(tmp_path / "blocked" / file)
    with serving(tmp_path) as server:
        management = f"http://127.0.0.1:{server.port + 1}/models"
        if file == "default.json":
            with pytest.raises(requests.Timeout):
                requests.get(f"{management}/blocked", timeout=0.2)
        assert post(server, "sound").ok and post(server, "nope").status_code == 404 and not is_ready(server)
        publish(tmp_path, "sound", seed=1)
        eventually(lambda: post(server, "sound").headers["x-model-version"] == "2")
        assert requests.put(f"{management}/sound/1/set-default", headers={"Authorization": "Bearer k"}, timeout=30).ok
        eventually(lambda: "blocked is still being read" in server.output())
        server.process.terminate()
        assert server.process.wait(20) == 0


def test_set_default_on_a_full_disk(tmp_path):
    for seed in (0, 1):
        publish(tmp_path, "a", seed=seed)
    (tmp_path / "a/.default.json.part").symlink_to("/dev/full")
    with serving(tmp_path) as server:
        url = f"http://127.0.0.1:{server.port + 1}/models/a/1/set-default"
        refusal = requests.put(url, headers={"Authorization": "Bearer k"})
        assert refusal.status_code == 503 and "No space left" in refusal.text
        assert post(server, "a").headers["x-model-version"] == "2"
