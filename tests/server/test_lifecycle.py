import base64
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import requests
import trustme
from cryptography.hazmat.primitives import serialization
from PIL import Image
from support import SEVEN, WALKING, encoded, eventually, republish, require, running

from benchmarks import synthetic
from convserve.store.versions import Store


def workers(server):
    return [
        child for child in psutil.Process(server.process.pid).children() if "spawn_main" in " ".join(child.cmdline())
    ]


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def test_the_server_follows_the_store(own_store):
    with running("serve", "--store", own_store, "--workers", 1) as server:

        def version(path="motion"):
            return requests.post(f"{server.url}/predictions/{path}", WALKING.read_bytes()).headers["x-model-version"]

        republish(own_store)
        eventually(lambda: version() == "2")
        assert version("motion/1") == "1"
        (own_store / "motion/3").mkdir()
        (own_store / "motion/default.json").write_text('{"version": "3"}')
        eventually(lambda: "manifest.json" in server.output())
        assert version() == "2"
        workers(server)[0].kill()
        eventually(lambda: "starting another" in server.output())
        assert version() == "2"
        shutil.rmtree(own_store / "digits")
        eventually(lambda: "digits" not in requests.get(f"{server.url}/v1/models").text)
        Store(own_store).promote(Store(own_store).find("motion:1"))
        eventually(lambda: version() == "1")


def test_a_dead_worker_is_replaced_and_sigterm_drains(store):
    with running("serve", "--store", store, "--workers", 2) as server:
        workers(server)[0].kill()
        eventually(lambda: "starting another" in server.output())
        assert all(requests.get(f"{server.url}/ping").ok for _ in range(20))
        body = SEVEN.read_bytes()
        with socket.create_connection(("127.0.0.1", server.port), timeout=20) as client:
            client.sendall(
                b"PUT /predictions/digits HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\nContent-Length: %d\r\n\r\n"
                % len(body)
            )
            assert b"100 Continue" in client.recv(100)
            both = workers(server)
            server.process.terminate()
            eventually(lambda: not all(map(is_alive, both)))  # the idle one has drained
            client.sendall(body)
            assert b'{"7":' in client.recv(1000)
        assert server.process.wait(20) == 0


def test_overload_gets_503_with_retry_after(store):
    with Image.open(SEVEN) as seven:
        photo = encoded(seven.resize((4000, 4000)), "JPEG")
    with running("serve", "--store", store, "--workers", 1, "--max-queue", 2) as server, ThreadPoolExecutor(24) as pool:
        replies = list(pool.map(lambda _: requests.post(f"{server.url}/predictions/digits", photo), range(24)))
        assert {reply.status_code for reply in replies} == {200, 503}
        assert all(reply.ok or reply.headers["retry-after"] for reply in replies)
        assert requests.post(f"{server.url}/predictions/digits", photo).ok


def test_memory_follows_the_batch_and_not_the_request_or_the_number_of_batch_sizes(tmp_path):
    synthetic.publish(tmp_path, "photos", (3, 224, 224))
    image = base64.b64encode(encoded(Image.new("RGB", (8, 8)))).decode()
    with running("serve", "--store", tmp_path, "--workers", 1) as server:
        for count in [*range(1, 28), 1000]:  # The last one's tensors alone would take 600 MB.
            assert len(requests.post(f"{server.url}/predictions/photos", json=[image] * count).json()) == count
        status = Path(f"/proc/{workers(server)[0].pid}/status").read_text()
        assert int(status.split("VmHWM:")[1].split()[0]) < 450_000


def test_a_port_in_use_is_not_shared(server, cli):
    assert "Choose another --port" in cli("serve", "--port", server.port)[2]


def test_an_empty_store_is_alive_but_not_ready(store, tmp_path):
    with running("serve", "--store", tmp_path, "--workers", 1) as server:
        assert [requests.get(f"{server.url}/v2/health/{probe}").status_code for probe in ("live", "ready")] == [
            200,
            503,
        ]
        shutil.copytree(store / "motion", tmp_path / "motion")
        eventually(lambda: requests.get(f"{server.url}/v2/health/ready").ok)


def test_workers_do_not_outlive_the_supervisor(store):
    with running("serve", "--store", store, "--workers", 1) as server:
        (worker,) = workers(server)
        server.process.kill()
        eventually(lambda: not is_alive(worker))


@pytest.mark.parametrize("command", ["serve", "torchserve"])
def test_tls_and_the_api_key(store, tmp_path, command):
    if command == "torchserve":
        require("java")
    authority = trustme.CA(key_type=trustme.KeyType.RSA)
    certificate = authority.issue_cert("127.0.0.1", key_type=trustme.KeyType.RSA)
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    key = serialization.load_pem_private_key(certificate.private_key_pem.bytes(), None)
    pkcs8 = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    (tmp_path / "key.pem").write_bytes(pkcs8)
    shutil.copytree(store / "digits", tmp_path / "store/digits")
    flags = ["--tls-cert", tmp_path / "cert.pem", "--tls-key", tmp_path / "key.pem", "--workers", 1]
    with running(command, "--store", tmp_path / "store", *flags, env={"CONVSERVE_API_KEY": "sesame"}) as server:
        url = f"https://127.0.0.1:{server.port}/predictions/digits"
        for key, status in [("Bearer sesame", 200), ("Bearer wrong", 401), (None, 401)]:
            reply = requests.post(url, SEVEN.read_bytes(), headers={"authorization": key}, verify=tmp_path / "ca.pem")
            assert reply.status_code == status
