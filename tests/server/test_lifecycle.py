import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import requests
from PIL import Image
from support import SEVEN, WALKING, encoded, eventually, running

from convserve.bundle.store import Store


def republish(store, name="motion"):
    bundle = Store(store).open(name, "1")
    return (
        Store(store).publish(name, bundle.manifest, {file: bundle.read(file) for file in bundle.manifest.files}).bundle
    )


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
                b"PUT /predictions/digits HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: %d\r\n\r\n" % len(body)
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


def test_a_port_in_use_is_not_shared(server, cli):
    assert "Choose another --port" in cli("serve", "--port", server.port)[2]
