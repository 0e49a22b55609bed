import json
import os
import shutil
import subprocess

import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families
from support import CONVSERVE, SEVEN, WALKING, eventually, republish, running

KEYS = {"CONVSERVE_API_KEY": "open", "CONVSERVE_MANAGEMENT_KEY": "sesame"}


@pytest.fixture(scope="module")
def managed(store, tmp_path_factory):
    home = shutil.copytree(store, tmp_path_factory.mktemp("managed") / "store")
    republish(home)
    with running("serve", "--store", home, "--workers", 2, env=KEYS) as server:
        server.store = home

        def call(method, path, key="sesame", **options):
            headers = {"Authorization": f"Bearer {key}"}
            return requests.request(
                method, f"http://127.0.0.1:{server.port + 1}/models{path}", headers=headers, **options
            )

        def predict(path, file=WALKING):  # on a new connection each time, so that every worker is asked
            return requests.post(
                f"{server.url}/predictions/{path}", file.read_bytes(), headers={"Authorization": "Bearer open"}
            )

        server.call, server.predict = call, predict
        yield server


def test_changes_are_off_without_a_management_key(server):
    url = f"http://127.0.0.1:{server.port + 1}/models"
    for method, path in [
        ("POST", "?url=motion"),
        ("DELETE", "/motion"),
        ("PUT", "/motion"),
        ("PUT", "/motion/1/set-default"),
    ]:
        reply = requests.request(method, url + path)
        assert reply.status_code == 405 and "CONVSERVE_MANAGEMENT_KEY" in reply.text


def test_keys(managed):
    assert [managed.call("GET", "", key).status_code for key in ("", "open", "sesame")] == [401, 200, 200]
    assert managed.call("DELETE", "/digits", "open").status_code == 401
    assert requests.options(managed.url).status_code == 401
    assert "paths" in requests.options(managed.url, headers={"Authorization": "Bearer open"}).json()
    for path, status in [("/v2/health/ready", 200), ("/docs", 200), ("/openapi.json", 401), ("/v1/models", 401)]:
        reply = requests.get(managed.url + path, headers={"Origin": "http://elsewhere.test"})
        assert reply.status_code == status and "access-control-allow-origin" not in reply.headers


def test_reading_calls_answer_as_torchserve_does(server, torchserve):
    for path in (
        "/models",
        "/models?limit=2",
        "/models?limit=2&next_page_token=2",
        "/models?limit=3",
        "/models?limit=x",
    ):
        ours, theirs = (requests.get(f"http://127.0.0.1:{each.port + 1}{path}").json() for each in (server, torchserve))
        assert ours.get("nextPageToken") == theirs.get("nextPageToken")
        assert [row["modelName"] for row in ours["models"]] == [row["modelName"] for row in theirs["models"]]
    for path in ("/models/digits", "/models/digits/1", "/models/digits/all", "/models/nope", "/models/digits/9"):
        ours, theirs = (requests.get(f"http://127.0.0.1:{each.port + 1}{path}") for each in (server, torchserve))
        assert ours.status_code == theirs.status_code
        if ours.ok:
            (mine,), (other,) = ours.json(), theirs.json()
            assert all(mine[field] == other[field] for field in ("modelName", "modelVersion", "runtime", "batchSize"))
            assert mine["workers"][0].keys() == other["workers"][0].keys() and mine["workers"][0]["status"] == "READY"
        else:
            assert ours.json()["type"] == theirs.json()["type"]


def test_set_default_reaches_every_worker_before_it_returns(managed):
    for version in "121":
        assert managed.call("PUT", f"/motion/{version}/set-default").ok
        assert {managed.predict("motion").headers["x-model-version"] for _ in range(12)} == {version}
    (republish(managed.store).folder / "model.onnx").write_bytes(b"half")
    refusal = managed.call("PUT", "/motion/3/set-default")
    assert refusal.status_code == 400 and "checksum" in refusal.text
    assert json.loads((managed.store / "motion/default.json").read_text()) == {"version": "1", "pinned": True}
    assert managed.call("DELETE", "/motion/1").status_code == 403


def test_unregister_and_register(managed):
    assert managed.call("POST", "?url=digits").status_code == 409
    assert managed.call("DELETE", "/digits").json() == {"status": 'Model "digits" unregistered'}
    assert {managed.predict(path, SEVEN).status_code for path in ["digits", "digits/1"] * 6} == {404}
    assert "digits" not in managed.call("GET", "").text and (managed.store / "digits/1/model.onnx").exists()
    for url in ("../store/digits", "file:///digits.mar", "nope", ""):
        assert managed.call("POST", "", json={"url": url}).status_code == 404
    assert managed.call("POST", "").status_code == 400
    assert "Version: 1 registered" in managed.call("POST", "?url=digits.mar&initial_workers=1").json()["status"]
    assert all(managed.predict("digits", SEVEN).ok for _ in range(12))


def test_scale(managed):
    def workers():
        return [worker["status"] for worker in managed.call("GET", "/digits").json()[0]["workers"]]

    assert managed.call("PUT", "/digits?min_worker=3&synchronous=true").status_code == 200
    assert workers() == ["READY"] * 3
    assert managed.call("PUT", "/digits?min_worker=3&max_worker=2").status_code == 400
    assert managed.call("PUT", "/digits?min_worker=1").status_code == 202
    eventually(lambda: len(workers()) == 2)
    assert all(managed.predict("digits", SEVEN).ok for _ in range(12))


def test_metrics_are_summed_over_workers(managed):
    def totals():
        text = requests.get(f"http://127.0.0.1:{managed.port + 2}/metrics").text
        found = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
        assert "\nRequests2XX{" in text and "convserve_queue_depth 0" in text

        def total(name, **labels):
            return sum(s.value for s in found if s.name == name and labels.items() <= s.labels.items())

        return [
            total("ts_inference_requests_total", model_name="digits", model_version="default"),
            total("convserve_request_duration_seconds_bucket", model_name="digits", le="+Inf"),
            total("convserve_batch_size_sum", model_name="digits"),
            total("convserve_predictions_total", label="7"),
        ]

    before = totals()
    for file in [SEVEN] * 20 + [WALKING]:
        managed.predict("digits", file)
    assert [now - then for now, then in zip(totals(), before, strict=True)] == [21, 21, 20, 20]


def test_logs_have_request_ids_and_no_payload_or_key(managed):
    reply = requests.post(
        f"{managed.url}/predictions/digits?top_k=1234567", b"private words", headers={"Authorization": "Bearer open"}
    )
    eventually(lambda: reply.headers["x-request-id"] in managed.output())
    (line,) = (json.loads(line) for line in managed.output().splitlines() if reply.headers["x-request-id"] in line)
    assert (line["status"], line["model"], line["path"]) == (400, "digits:1", "/predictions/digits")
    assert "private" not in managed.output() and "=1234567" not in managed.output() and "sesame" not in managed.output()


def test_a_read_only_store_serves_and_refuses_set_default(own_store):
    # Root ignores permissions until it gives up that capability.
    unprivileged = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-all"] if os.geteuid() == 0 else []
    subprocess.run(["chmod", "-R", "a-w", own_store], check=True)
    try:
        env = {"CONVSERVE_MANAGEMENT_KEY": "k"}
        with running(
            "serve", "--store", own_store, "--workers", 1, program=unprivileged + CONVSERVE, env=env
        ) as server:
            assert requests.post(f"{server.url}/predictions/motion", WALKING.read_bytes()).ok
            url = f"http://127.0.0.1:{server.port + 1}/models/motion/1/set-default"
            refusal = requests.put(url, headers={"Authorization": "Bearer k"})
            assert refusal.status_code == 403 and "read-only" in refusal.text
    finally:
        subprocess.run(["chmod", "-R", "u+w", own_store], check=True)
