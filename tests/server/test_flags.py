"""Each flag of `serve`, by its effect. test_lifecycle.py has --max-queue and TLS, and test_http.py has --timeout."""

import resource
import secrets
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest
import requests
from support import CONVSERVE, SEVEN, WALKING, best, eventually, free_ports, running

from convserve.engines import GPU_DEVICE_FILE

PAGE = "https://app.example"


@pytest.fixture(scope="module")
def flagged(store):
    flags = ["--workers", 2, "--host", "127.0.0.2", "--no-auth", "--no-access-log", "--device", "cpu"]
    with running("serve", "--store", store, *flags, "--cors", PAGE, "--cors", "http://localhost:3000") as server:
        server.url = f"http://127.0.0.2:{server.port}"
        yield server


def predict(server, **headers):
    return requests.post(f"{server.url}/predictions/digits", SEVEN.read_bytes(), headers=headers)


def test_host_port_store_workers_and_device(flagged):
    assert best(predict(flagged).json()) == "7"
    [described] = requests.get(f"http://127.0.0.2:{flagged.port + 1}/models/motion").json()
    assert len(described["workers"]) == 2 and "ONNX Runtime on cpu" in flagged.output()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", flagged.port))
    env = {"CONVSERVE_HOST": "127.0.0.2", "CONVSERVE_PORT": str(flagged.port)}
    assert subprocess.run([sys.executable, "-m", "convserve.server.healthcheck"], env=env).returncode == 0


def test_no_auth(flagged, cli):
    assert predict(flagged, Host="other.example").ok
    assert "--no-auth" in cli("serve", "--host", "0.0.0.0")[2]


def test_no_access_log(flagged):
    with requests.Session() as session:  # One connection reaches one worker, which logs in order.
        good, bad = (session.post(f"{flagged.url}/predictions/digits", body) for body in (SEVEN.read_bytes(), b"?"))
    eventually(lambda: bad.headers["x-request-id"] in flagged.output())
    assert good.ok and good.headers["x-request-id"] not in flagged.output()


def test_cors(flagged, server, cli):
    for origin, allowed in [(PAGE, PAGE), ("http://localhost:3000",) * 2, ("https://other.example", None)] * 2:
        assert predict(flagged, Origin=origin).headers.get("access-control-allow-origin") == allowed
    asking = {"Origin": PAGE, "Access-Control-Request-Method": "POST"}
    preflight = requests.options(f"{flagged.url}/predictions/digits", headers=asking)
    assert preflight.ok and "POST" in preflight.headers["access-control-allow-methods"]
    for url in (f"{server.url}/predictions/digits", f"http://127.0.0.2:{flagged.port + 1}/models"):
        assert "access-control-allow-origin" not in requests.options(url, headers=asking).headers
    status, out, err = cli("serve", "--cors", f"{PAGE}/page")
    assert status and "no path" in " ".join((out + err).replace("│", " ").split())


def test_cors_with_a_key_in_a_browser(store, server, browser):
    script = """async ([url, key, body]) => {
        const headers = {Authorization: `Bearer ${key}`, "Content-Type": "application/json"};
        const reply = await fetch(url, {method: "POST", headers, body});
        return [reply.status, reply.headers.get("x-model-version")];
    }"""
    env = {"CONVSERVE_API_KEY": "sesame", "CONVSERVE_CORS": server.url}
    with running("serve", "--store", store, "--workers", 1, env=env) as api, browser.new_page() as page:
        page.goto(f"{server.url}/ping")
        for key, expected in [("sesame", [200, "1"]), ("wrong", [401, None])]:
            assert page.evaluate(script, [f"{api.url}/predictions/motion", key, WALKING.read_text()]) == expected


def test_format(store):
    with running("serve", "--store", store, "--workers", 1, "--format", "torchscript", "--device", "cpu") as server:
        assert requests.get(f"{server.url}/v2/models/digits").json()["platform"] == "pytorch_torchscript"
        assert best(predict(server).json()) == "7"


@pytest.mark.skipif(GPU_DEVICE_FILE.exists(), reason="this machine has a GPU")
def test_device_cuda_fails_rather_than_fall_back(store):
    flags = ["--store", str(store), "--port", str(free_ports()), "--device", "cuda", "--format", "onnx"]
    done = subprocess.run([*CONVSERVE, "serve", *flags], capture_output=True, text=True, timeout=100)
    assert done.returncode == 1 and "CUDA was asked for" in done.stderr


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="this machine has no IPv6")
def test_every_address_by_ipv6_keeps_labels_behind_the_key(store):
    env = {"CONVSERVE_HOST": "::", "CONVSERVE_API_KEY": secrets.token_hex()}
    with running("serve", "--store", store, "--workers", 1, env=env) as server:
        env["CONVSERVE_PORT"] = str(server.port)
        assert subprocess.run([sys.executable, "-m", "convserve.server.healthcheck"], env=env).returncode == 0
        key, metrics = f"Bearer {env['CONVSERVE_API_KEY']}", f"http://127.0.0.1:{server.port + 2}/metrics"
        assert predict(server, Authorization=key).ok
        assert 'label="7"' in requests.get(metrics, headers={"Authorization": key}).text
        keyless = requests.get(metrics).text
        assert "Requests2XX{" in keyless and "label=" not in keyless


def test_idle_connections_never_use_up_the_descriptors(store, log_text):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 300))

    with running("serve", "--store", store, "--workers", 1, preexec_fn=limit) as server, ExitStack() as stack:
        assert resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE) == (300, 300)
        for _ in range(400):
            newest = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), 20))
        assert requests.post(f"{server.url}/predictions/shakes", log_text(60), timeout=20).ok
        newest.sendall(b"GET /ping HTTP/1.0\r\n\r\n")
        assert b"200 OK" in newest.recv(100)
