"""One run of `convserve torchserve` with every flag, since each start takes seconds."""

import shutil
import socket
import sys
from pathlib import Path

import psutil
import pytest
import requests
import trustme
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, load_pem_private_key
from support import WALKING, assert_same, eventually, republish, require, running

KEYS = {"CONVSERVE_API_KEY": "sesame", "CONVSERVE_MANAGEMENT_KEY": "master"}


def bearer(key):
    return {"Authorization": f"Bearer {key}"} if key else {}


@pytest.fixture(scope="module")
def launched(store, tmp_path_factory):
    require("java")
    home = tmp_path_factory.mktemp("launcher")
    shutil.copytree(store / "motion", home / "store/motion")
    (republish(home / "store").folder / "model.pt").write_bytes(b"half")
    authority = trustme.CA(key_type=trustme.KeyType.RSA)
    issued = authority.issue_cert("127.0.0.1", key_type=trustme.KeyType.RSA)
    authority.cert_pem.write_to_path(home / "ca.pem")
    issued.cert_chain_pems[0].write_to_path(home / "cert.pem")
    key = load_pem_private_key(issued.private_key_pem.bytes(), None)
    (home / "key.pem").write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    flags = ["--store", "store", "--host", "127.0.0.1", "--workers", 2, "--device", "cpu", "--format", "torchscript"]
    with running("torchserve", *flags, "--tls-cert", "cert.pem", "--tls-key", "key.pem", env=KEYS, cwd=home) as server:
        server.authority, server.model = str(home / "ca.pem"), f"http://127.0.0.1:{server.port + 1}/models/motion"
        server.java = psutil.Process(server.process.pid).children()[0]
        yield server


def test_an_earlier_default_serves_over_tls_with_a_key(launched, motion):
    def predict(key):
        url = f"https://127.0.0.1:{launched.port}/predictions/motion"
        return requests.post(url, WALKING.read_bytes(), headers=bearer(key), verify=launched.authority)

    assert "Serving motion:1, an earlier default: model.pt of motion:2" in launched.output()
    assert_same(predict("sesame").json(), motion.predict(WALKING))
    assert predict(None).status_code == 401


def test_management_needs_its_key(launched):
    def workers():
        return requests.get(launched.model, headers=bearer("sesame")).json()[0]["minWorkers"]

    assert requests.get(launched.model).status_code == 401
    for key in (None, "wrong", "sesame"):
        assert requests.put(f"{launched.model}?min_worker=0", headers=bearer(key)).status_code == 401
    assert workers() == 2
    assert requests.put(f"{launched.model}?min_worker=1", headers=bearer("master")).status_code == 202
    assert workers() == 1


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux can close it.")
def test_grpc_management_takes_no_connection(launched):
    lines = Path(launched.java.cwd(), "config.properties").read_text().splitlines()
    properties = dict(line.split("=", 1) for line in lines)
    for address in ("127.0.0.1", properties["grpc_management_address"]):
        with pytest.raises(OSError, match=r"refused|unreachable"):
            socket.create_connection((address, int(properties["grpc_management_port"])), 5)


def test_java_ends_with_a_launcher_that_is_killed(launched):
    family, scratch = [launched.java, *launched.java.children()], Path(launched.java.cwd())
    launched.process.kill()

    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    eventually(lambda: all(map(has_ended, family)) and not scratch.exists())
