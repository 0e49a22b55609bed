import http.client
import re
import socket
import time

import numpy as np
import pytest
import requests
from hypothesis import given
from hypothesis import strategies as st
from support import SEVEN, WALKING, best, encoded, running

PNG = SEVEN.read_bytes()


def message(body=PNG, path="/predictions/digits", headers=""):
    return f"POST {path} HTTP/1.1\r\nHost: x\r\n{headers}Content-Length: {len(body)}\r\n\r\n".encode() + body


def exchange(server, *pieces):
    with socket.create_connection(("127.0.0.1", server.port), timeout=20) as client:
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for piece in pieces:
            client.sendall(piece)
        client.shutdown(socket.SHUT_WR)
        return b"".join(iter(lambda: client.recv(65536), b""))


def statuses(replies):
    return [int(status) for status in re.findall(rb"HTTP/1.1 (\d+)", replies)]


@given(st.integers(1, 900))
def test_pipelined_replies_keep_their_order(server, size):
    stream = (
        message() + message(b"hello") + message(path="/nope") + message(WALKING.read_bytes(), "/predictions/motion")
    )
    replies = exchange(server, *(stream[at : at + size] for at in range(0, len(stream), size)))
    assert statuses(replies) == [200, 400, 404, 200] and replies.index(b'{"7"') < replies.index(b'{"Walking"')


def test_chunked_expect_and_upgrade(server):
    assert best(requests.post(f"{server.url}/predictions/digits", iter([PNG[:50], PNG[50:]])).json()) == "7"
    assert statuses(exchange(server, message(headers="Expect: 100-continue\r\n"))) == [100, 200]
    upgrade = message(headers="Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AA\r\n")
    assert statuses(exchange(server, upgrade[:-100], upgrade[-100:], message())) == [200, 200]


def test_large_bodies_with_an_upgrade_offer(server):
    offer = message(PNG + bytes(2_000_000), headers="Connection: Upgrade\r\nUpgrade: h2c\r\n")
    with socket.create_connection(("127.0.0.1", server.port), timeout=20) as client:
        for _ in range(3):
            client.sendall(offer)
            assert statuses(client.recv(65536)) == [200]


def test_methods(server):
    assert requests.get(f"{server.url}/predictions/digits").status_code == 405
    assert exchange(server, b"HEAD /ping HTTP/1.0\r\n\r\n").endswith(b"\r\n\r\n")


def test_oversized_heads_are_refused(server):
    assert statuses(exchange(server, message(headers=f"X: {'a' * 70_000}\r\n"))) == [413]
    assert statuses(exchange(server, b"GET / HTTP/1.1\r\nX: ", *[b"a" * 50_000] * 40)) == [413]


@given(st.integers(0, 120), st.integers(0, 20), st.binary(max_size=8))
def test_fuzzed_http_gets_no_500_and_no_hang(server, at, length, piece):
    assert 500 not in statuses(exchange(server, message()[:at] + piece + message()[at + length :]))
    assert statuses(exchange(server, message())) == [200]
    assert "Traceback" not in server.output()


@pytest.fixture(scope="module")
def guarded(store):
    env = {"CONVSERVE_API_KEY": "sesame", "CONVSERVE_MAX_BODY_BYTES": "1000", "CONVSERVE_TIMEOUT": "1"}
    with running("serve", "--store", store, "--workers", 1, env=env) as started:
        yield started


def test_the_api_key(guarded):
    for key, status in [(None, 401), ("Bearer wrong", 401), ("sesame", 401), ("Bearer sesame", 200)]:
        reply = requests.post(f"{guarded.url}/predictions/digits", PNG, headers={"Authorization": key})
        assert reply.status_code == status
    assert requests.get(f"{guarded.url}/ping").ok and "sesame" not in guarded.output()


@pytest.mark.parametrize("size", [1001, 20_000_000])
def test_the_body_limit_with_and_without_a_length(guarded, size):
    for body in (bytes(size), iter([bytes(size - 1), b"0"])):
        reply = requests.post(f"{guarded.url}/predictions/digits", body, headers={"Authorization": "Bearer sesame"})
        assert reply.status_code == 413 and "CONVSERVE_MAX_BODY_BYTES" in reply.text


def test_a_stalled_client_is_dropped(guarded):
    with socket.create_connection(("127.0.0.1", guarded.port), timeout=20) as client:
        client.sendall(message()[:30])
        assert client.recv(100) == b""


def in_turn(server, *messages):
    """Each waits for the reply before it, so that a repeated head takes the server's shortcut."""
    with socket.create_connection(("127.0.0.1", server.port), timeout=20) as client:
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for pieces in messages:
            for piece in pieces if isinstance(pieces, list) else [pieces]:
                client.sendall(piece)
                time.sleep(0.02)
            reply = http.client.HTTPResponse(client)
            reply.begin()
            yield reply.status, reply.read()


def test_a_repeated_head_changes_nothing(server):
    def counted():
        text = requests.get(f"http://127.0.0.1:{server.port + 2}/metrics").text
        return sum(map(float, re.findall(r"(?m)^ts_inference_requests_total\S+ (\S+)", text)))

    before, whole = counted(), message()
    chunked = whole.partition(b"Content-Length")[0] + b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n" % (
        len(PNG),
        PNG,
    )
    expecting, zeros = message(headers="Expect: 100-continue\r\n"), message(bytes(len(PNG)))
    split = [[whole[:at], whole[at:]] for at in (2, 2, len(whole) - len(PNG), len(whole) - 1)]
    replies = list(in_turn(server, whole, whole, zeros, chunked, chunked, expecting, expecting, *split, whole))
    assert replies.pop(2)[0] == 400 and set(replies) == {replies[0]} and replies[0][0] == 200
    assert counted() - before == 12
    assert statuses(exchange(server, whole + whole)) == [200, 200]
    assert next(in_turn(server, [b"PO", whole]))[0] == 400  # half a method, then a head that is known
    with socket.create_connection(("127.0.0.1", server.port)) as client:
        client.sendall(whole)  # and leaves
    assert next(in_turn(server, whole)) == replies[0]


def test_a_repeated_head_meets_the_key_and_the_limits(store):
    env = {"CONVSERVE_API_KEY": "sesame", "CONVSERVE_MAX_PIXELS": "1000"}
    tall = encoded(np.zeros((40, 40), np.uint8)).ljust(len(PNG), b"\0")
    with running("serve", "--store", store, "--workers", 1, env=env) as server:
        for key, body, status in [("sesame", PNG, 200), ("sesamo", PNG, 401), ("sesame", tall, 413)] * 2:
            assert next(in_turn(server, message(body, headers=f"Authorization: Bearer {key}\r\n")))[0] == status
