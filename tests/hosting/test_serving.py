"""One server with two HTTP workers and both keys, and archives whose handler needs no torch."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import psutil
import pytest
import requests
from mars import write_mar
from support import SEVEN, best, eventually, free_ports, running

KEYS = {"CONVSERVE_API_KEY": "sesame", "CONVSERVE_MANAGEMENT_KEY": "admin", "MY_SECRET": "1"}
KEY, ADMIN = ({"Authorization": f"Bearer {key}"} for key in ("sesame", "admin"))
FULL_BATCHES = "minWorkers: 1\nbatchSize: 4\nmaxBatchDelay: 20000\n"
PROPERTIES = """
# As a user has it
inference_address=http://0.0.0.0:8080
async_logging=true
blacklist_env_vars=MY_.*
default_workers_per_model=1
models={"versioned": {"2.0": {"defaultVersion": true, \\
    "minWorkers": 2, "maxWorkers": 2}}}
"""


@pytest.fixture(scope="module")
def host(store, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mar")
    write_mar(folder / "plain.mar", config="useVenv: true\n")
    write_mar(folder / "batched.mar", config=FULL_BATCHES)
    write_mar(folder / "hasty.mar", config="responseTimeout: 2\n")
    write_mar(folder / "v1.mar", modelName="versioned")
    write_mar(folder / "v2.mar", modelName="versioned", modelVersion="2.0")
    write_mar(folder / "llm.mar", config="continuousBatching: true\n")
    write_mar(folder / "broken.mar", "import no_such_package\n")
    write_mar(folder / "digits.mar")
    (folder / "config.properties").write_text(PROPERTIES)
    flags = ["--mar", folder, "--ts-config", folder / "config.properties", "--store", store, "--workers", 2]
    with running("serve", *flags, "--grpc-port", grpc_port := free_ports(1), env=KEYS) as server:
        server.folder, server.grpc_port = folder, grpc_port
        yield server


def ask(host, model, body, route="predictions"):
    return requests.post(f"{host.url}/{route}/{model}", json=body, headers=KEY)


def together(host, model, bodies):
    with ThreadPoolExecutor(len(bodies)) as threads:
        return list(threads.map(lambda body: ask(host, model, body), bodies))


def manage(host, method, path, headers=ADMIN):
    return requests.request(method, f"http://127.0.0.1:{host.port + 1}/models{path}", headers=headers)


def pids(host, model):
    return {worker["pid"] for worker in manage(host, "GET", f"/{model}").json()[0]["workers"]}


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_archives_serve_beside_the_store_and_what_does_not_is_named(host):
    assert best(requests.post(f"{host.url}/predictions/digits", SEVEN.read_bytes(), headers=KEY).json()) == "7"
    names = requests.get(f"{host.url}/v1/models", headers=KEY).json()["models"]
    assert names == ["batched", "digits", "hasty", "motion", "plain", "shakes", "versioned"]
    for path in ("/v2/health/ready", "/v1/models/plain", "/v2/models/versioned/versions/1.0/ready", "/v2/models/plain"):
        eventually(lambda: requests.get(host.url + path, headers=KEY).ok)  # noqa: B023
    for said in (
        "inference_address (use --host and --port)\n  async_logging\n",
        "Not honoured in plain.mar:\n  useVenv",
        "Not serving llm.mar: It sets continuousBatching, and convserve does not serve streaming.",
        "Not serving broken.mar: The handler did not load. ModuleNotFoundError: No module named 'no_such_package'",
        "Not serving digits.mar: The store has a model named digits too.",
    ):
        assert said in host.output()


def test_the_key_is_needed_and_no_handler_sees_it(host):
    assert requests.post(f"{host.url}/predictions/plain", json={}).status_code == 401
    seen = ask(host, "plain", {"report": 1}).json()
    assert seen["authorization"] is None
    assert not KEYS.keys() & set(seen["environment"])


def test_the_handler_knows_the_requests_id(host):
    reply = ask(host, "plain", {"report": 1})
    assert reply.json()["id"] == reply.headers["x-request-id"]


def test_workers_share_one_process_and_none_of_them_loads_torch(host):
    seen = [reply.json() for reply in together(host, "plain", [{"report": n} for n in range(16)])]
    assert [each["n"] for each in seen] == list(range(16))
    assert {each["pid"] for each in seen} == pids(host, "plain") == {seen[0]["pid"]}
    server = psutil.Process(host.process.pid)
    assert not any("libtorch" in area.path for each in [server, *server.children()] for area in each.memory_maps())


def test_a_batch_fills_from_every_worker_even_with_large_bodies(host):
    replies = together(host, "batched", [{"report": n, "padding": "x" * 200_000} for n in range(8)])
    assert [(reply.json()["n"], reply.json()["batch"]) for reply in replies] == [(n, 4) for n in range(8)]


def test_an_explanation_joins_no_batch(host):
    seen = ask(host, "batched", {"report": 1}, "explanations").json()
    assert (seen["batch"], seen["explain"]) == (1, "True")


@pytest.mark.parametrize(
    ("bad", "status"),
    [({"raise": "x"}, 503), ({"refuse": ["No", 422]}, 422), ({"give": "set"}, 503), ({"exit": 1}, 500)],
)
def test_one_bad_request_does_not_fail_its_batch_mates(host, bad, status):
    replies = together(host, "batched", [{"n": 0}, bad, {"n": 2}, {"n": 3}])
    assert [reply.status_code for reply in replies] == [200, status, 200, 200]
    assert [replies[n].json() for n in (0, 2, 3)] == [{"n": 0}, {"n": 2}, {"n": 3}]


def test_a_handler_that_hangs_is_replaced_with_what_it_started(host):
    child, [before] = ask(host, "hasty", {"child": 1}).json(), pids(host, "hasty")
    reply = ask(host, "hasty", {"sleep": 600})
    assert (reply.status_code, reply.json()["message"]) == (500, "Worker died.")
    assert ask(host, "hasty", {"report": 1}).json()["pid"] != before
    eventually(lambda: has_ended(before) and has_ended(child))


def test_a_request_that_hangs_does_not_fail_its_batch_mate(host):
    write_mar(host.folder / "pairs.mar", config=FULL_BATCHES.replace("Size: 4", "Size: 2") + "responseTimeout: 1\n")
    assert manage(host, "POST", "?url=pairs.mar").ok
    hung, mate = together(host, "pairs", [{"sleep": 600}, {"n": 1}])
    assert (hung.status_code, mate.json()) == (500, {"n": 1})


def test_a_handler_that_is_killed_while_idle_is_replaced(host):
    [before] = pids(host, "hasty")
    psutil.Process(before).kill()
    eventually(lambda: pids(host, "hasty") - {before})
    assert ask(host, "hasty", {"report": 1}).json()["pid"] != before


def test_a_handler_that_loads_too_slowly_is_refused(host):
    write_mar(host.folder / "slow.mar", config="secondsToLoad: 600\n")
    reply = manage(host, "POST", "?url=slow.mar&initial_workers=1&startup_timeout=1")
    assert (reply.status_code, "startupTimeout of 1 s" in reply.text) == (500, True)


def test_a_request_waits_no_longer_than_the_client_timeout(host):
    write_mar(host.folder / "impatient.mar", config="clientTimeoutInMills: 400\nminWorkers: 1\n")
    assert manage(host, "POST", "?url=impatient.mar").ok
    replies = together(host, "impatient", [{"sleep": 0.8}] * 3)
    assert any("clientTimeoutInMills" in reply.text for reply in replies if reply.status_code == 503)
    assert any(reply.ok for reply in replies)


@pytest.mark.parametrize(
    ("body", "status", "said"),
    [
        ({"stream": 1}, 501, "does not serve streaming"),
        ({"headers": {"x": "1\r\nset-cookie: a"}}, 500, "cannot carry"),
        ({"status": 101}, 500, "status 101"),
        ({"status": 204}, 204, ""),
        ({"headers": {"Content-Length": "1"}, "whole": 1}, 200, "whole"),
    ],
)
def test_a_handler_cannot_break_the_connection(host, body, status, said):
    with requests.Session() as session:
        reply = session.post(f"{host.url}/predictions/plain", json=body, headers=KEY)
        assert reply.status_code == status
        assert said in reply.text
        assert session.post(f"{host.url}/predictions/plain", json={"n": 1}, headers=KEY).json() == {"n": 1}


def test_what_an_archive_cannot_do_is_refused(host):
    assert "takes no 'top_k'" in ask(host, "plain?top_k=1", {}).json()["message"]
    assert ask(host, "plain/9", {}).json()["type"] == "ModelVersionNotFoundException"
    form = KEY | {"Content-Type": "multipart/form-data; boundary=b"}
    assert requests.post(f"{host.url}/predictions/plain", b"--b\r\ncut", headers=form).status_code == 400


def test_a_handlers_metrics_are_published(host):
    for amount in (2, 3):
        ask(host, "plain", {"measure": amount})

    def lines():
        return requests.get(f"http://127.0.0.1:{host.port + 2}/metrics").text.splitlines()

    def value(start, *parts):
        [line] = [line for line in lines() if line.startswith(start) and all(part in line for part in parts)]
        return float(line.split()[-1])

    assert value("Apples{", 'Sort="red, b:ig"', 'ModelName="plain"') == 5
    assert (value("Weight_bucket{", 'le="2.5"'), value("Weight_count{"), value("Weight_sum{")) == (1, 2, 5)
    assert value("PredictionTime{", '"plain"') >= 0
    assert value("convserve_model_ready{", '"plain"') == 1
    assert value("convserve_batch_size_count{", '"plain"') >= 2
    eventually(lambda: any(line.startswith("ts_inference_requests_total") and '"plain"' in line for line in lines()))


def test_versions(host):
    def version(model):
        return ask(host, model, {"report": 1}).json()["version"]

    assert (version("versioned"), version("versioned/1.0"), len(pids(host, "versioned"))) == ("2.0", "1.0", 2)
    assert manage(host, "DELETE", "/versioned/2.0").status_code == 403
    assert manage(host, "PUT", "/versioned/1.0/set-default").ok
    assert version("versioned") == "1.0"
    assert [each["isDefault"] for each in manage(host, "GET", "/versioned/all").json()] == [True, False]
    assert manage(host, "DELETE", "/versioned/2.0").ok
    assert ask(host, "versioned/2.0", {}).status_code == 404


def test_register_scale_and_unregister(host):
    write_mar(host.folder / "new.mar")
    assert manage(host, "POST", "?url=new.mar", KEY).status_code == 401
    assert (
        "0 initial workers" in manage(host, "POST", "?url=new.mar&model_name=late&batch_size=3&max_batch_delay=1").text
    )
    assert manage(host, "POST", "?url=new.mar&model_name=late").status_code == 409
    assert "has no worker" in ask(host, "late", {}).json()["message"]
    assert manage(host, "PUT", "/late?min_worker=2&synchronous=true").ok
    both = pids(host, "late")
    assert (len(both), manage(host, "GET", "/late").json()[0]["batchSize"]) == (2, 3)
    assert manage(host, "PUT", "/late?min_worker=1&synchronous=true").ok
    assert sorted(map(has_ended, both)) == [False, True]
    folder = Path(ask(host, "late", {"report": 1}).json()["folder"])
    assert manage(host, "DELETE", "/late").ok
    assert all(map(has_ended, both))
    assert (ask(host, "late", {}).status_code, folder.exists(), (host.folder / "new.mar").exists()) == (
        404,
        False,
        True,
    )


def test_only_the_folder_is_registered_from(host):
    outside = write_mar(host.folder.parent / "outside.mar")
    for url in ("../outside.mar", outside, outside.as_uri(), f"{host.url}/outside.mar", "config.properties"):
        assert manage(host, "POST", f"?url={url}").status_code == 404
    assert manage(host, "POST", "?url=plain.mar&model_name=other&handler=os:abort").status_code == 400
    assert "does not serve streaming" in manage(host, "POST", "?url=llm.mar").text
    assert "no_such_package" in manage(host, "POST", "?url=broken.mar&initial_workers=1").text
    assert manage(host, "GET", "/broken").status_code == 404


def test_a_full_queue_refuses_and_the_rest_are_answered(host):
    write_mar(host.folder / "narrow.mar", config="jobQueueSize: 1\nminWorkers: 1\n")
    assert manage(host, "POST", "?url=narrow.mar").ok
    with ThreadPoolExecutor(1) as thread:
        slow = thread.submit(together, host, "narrow", [{"sleep": 0.5}] * 6)
    assert {reply.status_code for reply in slow.result()} == {200, 503}


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_nothing_outlives_the_server(tmp_path, ending):
    archive = write_mar(tmp_path / "only.mar", config="minWorkers: 1\n")
    with running("serve", "--mar", archive, "--store", tmp_path / "none", "--workers", 1) as server:
        ask(server, "only", {"child": 1})
        folder = Path(ask(server, "only", {"report": 1}).json()["folder"])
        family = [member.pid for member in psutil.Process(server.process.pid).children(recursive=True)]
        with pytest.raises(requests.Timeout):  # The handler is busy when the end comes.
            requests.post(f"{server.url}/predictions/only", json={"sleep": 600}, timeout=0.2)
        server.process.send_signal(ending)
        eventually(lambda: all(map(has_ended, family)) and not folder.exists())


def test_the_properties_reach_the_handler(tmp_path):
    handler = """
def handle(data, context):
    if data:
        context.metrics.get_metric("Pears").add_or_update(2, ["green"])
        return [[type(data[0]["body"]).__name__, context.system_properties["limit_max_image_pixels"]]]
"""
    (tmp_path / "metrics.yaml").write_text(
        "dimensions: [Sort]\nmodel_metrics:\n  counter:\n    - {name: Pears, unit: count, dimensions: [Sort]}\n"
    )
    lines = ["load_models=renamed=chosen.mar", "decode_input_request=false", "limit_max_image_pixels=false"]
    (tmp_path / "config.properties").write_text("\n".join([*lines, "metrics_config=metrics.yaml"]))
    write_mar(tmp_path / "chosen.mar", handler, "minWorkers: 1\n")
    write_mar(tmp_path / "other.mar")
    with running("serve", "--mar", ".", "--ts-config", "config.properties", "--workers", 1, cwd=tmp_path) as server:
        assert requests.get(f"{server.url}/v1/models").json()["models"] == ["renamed"]
        assert ask(server, "renamed", {}).json() == ["bytearray", False]
        assert 'Sort="green"} 2' in requests.get(f"http://127.0.0.1:{server.port + 2}/metrics").text
        assert manage(server, "POST", "?url=other.mar").status_code == 405  # There is no management key.


def test_without_the_flag_no_archive_runs_even_from_the_store(tmp_path):
    archive = write_mar(tmp_path / "eager.mar", f"open({str(tmp_path / 'ran')!r}, 'w')\n")
    with running("serve", "--store", tmp_path, "--workers", 1, env=KEYS, cwd=tmp_path) as server:
        for url in (archive.name, archive):
            assert manage(server, "POST", f"?url={url}&initial_workers=1").status_code == 404
        assert ask(server, "eager", {}).status_code == 404
    assert not (tmp_path / "ran").exists()


def test_an_archive_answers_grpc_and_invocations(host):
    def field(number, content):
        return bytes([number << 3 | 2, len(content)]) + content

    with grpc.insecure_channel(f"127.0.0.1:{host.grpc_port}") as channel:
        predictions = channel.unary_unary("/org.pytorch.serve.grpc.inference.InferenceAPIsService/Predictions")
        inputs = b"".join(field(3, field(1, name) + field(2, b"1")) for name in (b"data", b"note"))
        metadata = [("authorization", KEY["Authorization"]), ("x-colour", "red")]
        reply = predictions(field(1, b"plain") + inputs, metadata=metadata)
    seen = json.loads(reply[reply.index(b"{\n") :])
    assert (sorted(seen["fields"]), seen["headers"][0]) == (["data", "note"], "red")
    assert seen["fields"]["data"] == ["bytearray", "bytearray(b'1')"]
    assert requests.post(f"{host.url}/invocations?model_name=plain", json={"n": 1}, headers=KEY).json() == {"n": 1}
