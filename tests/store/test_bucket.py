"""A store in a real S3 server on loopback."""

import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
import requests
from buckets import proxy
from support import SAMPLES, WALKING, assert_same, eventually, running

import convserve
from convserve.errors import BundleError, InputError, StoreWriteError
from convserve.store.s3 import S3, S3Error
from convserve.store.versions import Store


@pytest.fixture
def uri(bucket):
    return bucket.uri("models")


@pytest.fixture
def publish(store):
    bundle = Store(store).open("motion")
    files = {file: bundle.read(file) for file in bundle.manifest.files}
    return lambda uri: Store(uri).publish("motion", bundle.manifest, files)


def test_commands_use_the_bucket(cli, uri, bucket, publish, motion, monkeypatch):
    checkpoint = Path(__file__).parents[1] / "stored/format-1/runs/signal"
    status, out, _ = cli("export", checkpoint, "--name", "signal", "--store", uri)
    assert status == 0 and f"in {Store(uri)}/signal/1." in out and "hu/sh" not in out
    publish(uri), publish(uri)
    assert cli("promote", "motion:1", "--store", uri)[0] == 0
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{bucket.port}")
    monkeypatch.setenv("CONVSERVE_STORE", str(Store(uri)))
    listed = [line.split()[:2] for line in cli("models")[1].splitlines()[1:]]
    assert listed == [["motion:1", "pinned"], ["motion:2", "signal"], ["signal:1", "signal"]]
    assert cli("promote", "motion:2", "--share", "5%")[0] == 0 and Store(uri).default("motion").trial.share == 0.05
    assert cli("promote", "motion:2", "--shadow")[0] == 0 and Store(uri).default("motion").trial.share == 0
    assert "%" in cli("evaluate", "motion", SAMPLES / "BasicMotions_TEST.ts")[1] and cli("inspect", "motion")[0] == 0
    assert_same(json.loads(cli("predict", "motion", WALKING)[1])["probabilities"], motion.predict(WALKING))
    assert cli("score", "motion", WALKING, "--output", "scores.csv")[0] == cli("archive", "motion")[0] == 0
    assert {path.name for path in Path().iterdir()} == {"cache", "scores.csv", "motion.mar"}


def test_writers_at_once_get_a_number_each(uri, publish):
    with ThreadPoolExecutor(6) as pool:
        assert sorted(pool.map(lambda _: publish(uri).bundle.version, range(6))) == list("123456")
    assert Store(uri).open("motion").version == "6"


def test_each_task_needs_only_its_own_rights(bucket, publish, motion, monkeypatch):
    def allow(*actions):
        for name, value in bucket.variables_allowing(*actions).items():
            monkeypatch.setenv(name, value)

    uri = bucket.uri("models", keys="")
    allow("ListBucket", "GetObject", "PutObject")
    for _ in range(2):
        Store(uri).check_writable()
        publish(uri)
    Store(uri).promote(Store(uri).open("motion", "1"))
    assert [path for path in bucket.paths() if "motion" not in path] == ["models/.writable"]
    allow("ListBucket", "GetObject")
    assert_same(convserve.load("motion", uri).predict(WALKING), motion.predict(WALKING))
    with pytest.raises(StoreWriteError, match="AccessDenied"):
        Store(uri).check_writable()


def test_an_upload_that_breaks_off_publishes_nothing(uri, publish, monkeypatch):
    publish(uri)
    before, put = set(S3(uri).tags()), S3.put

    def failing(self, path, content, **condition):
        if path.endswith("manifest.json"):
            assert Store(uri).versions("motion") == ["1"]
            raise S3Error("the link is down.")
        put(self, path, content, **condition)

    monkeypatch.setattr(S3, "put", failing)
    with pytest.raises(StoreWriteError, match="the link is down"):
        publish(uri)
    assert set(S3(uri).tags()) == before and Store(uri).open("motion").version == "1"


def test_a_damaged_copy_is_fetched_again_in_any_process(uri, publish):
    bundle = publish(uri).bundle
    content = bundle.read("model.onnx")
    (bundle.folder / "model.onnx").write_bytes(b"half")
    assert pickle.loads(pickle.dumps(bundle)).read("model.onnx") == content


def test_a_server_follows_the_default_and_outlasts_an_outage(bucket, publish, motion):
    def version(server):
        reply = requests.post(f"{server.url}/predictions/motion", WALKING.read_bytes())
        assert_same(reply.json(), motion.predict(WALKING))
        return reply.headers["x-model-version"]

    with ExitStack() as link:
        uri = bucket.uri("models", link.enter_context(proxy(bucket.port, lambda method, target: None)))
        with running("serve", "--store", uri, "--workers", 1, env={"CONVSERVE_MANAGEMENT_KEY": "boss"}) as server:
            publish(uri)
            eventually(lambda: requests.post(f"{server.url}/predictions/motion", WALKING.read_bytes()).ok)
            assert version(server) == "1"
            publish(uri)
            eventually(lambda: version(server) == "2")
            for wanted in "12":  # The switch holds from the reply on.
                route = f"http://127.0.0.1:{server.port + 1}/models/motion/{wanted}/set-default"
                assert requests.put(route, headers={"Authorization": "Bearer boss"}).ok and version(server) == wanted
            Store(uri).start_trial(Store(uri).open("motion", "1"), 0.5)
            eventually(lambda: version(server) == "1")
            link.close()
            eventually(lambda: "local copy serves" in server.output())
            eventually(lambda: version(server) == "2")
            assert "hu/sh" not in server.output()
    with running("serve", "--store", uri, "--workers", 1) as restarted:
        eventually(lambda: version(restarted) == "2"), eventually(lambda: version(restarted) == "1")
    with pytest.raises(BundleError, match="Cannot read the store"):  # Only a server makes do with the copy.
        convserve.load("motion", uri)


def test_a_missing_bucket_is_found_before_training(cli, bucket):
    status, _, err = cli("train", WALKING, "--name", "m", "--store", bucket.uri("m").replace(bucket.name, "gone"))
    assert status == 1 and err == "Error: Cannot write to the store, s3://gone/m: S3 answered NoSuchBucket."


@pytest.mark.parametrize("place", ["gs://k:hush@b/m", Path("s3://k:hush@b/m"), "s3://b?secret=hush", "s3://k:hush"])
def test_other_uris_are_refused_without_their_keys(place):
    with pytest.raises(InputError, match="s3://") as refusal:
        Store(place)
    assert "hush" not in str(refusal.value)
