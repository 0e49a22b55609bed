import asyncio
import gzip
import http.client
import json
import re
import socket
import time
import zlib
from contextlib import ExitStack
from unittest.mock import Mock

import numpy as np
import pytest
import requests
import uvloop
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image
from support import SEVEN, WALKING, best, encoded, eventually, running

from benchmarks import synthetic
from convserve.server.http.access import Access
from convserve.server.http.app import App
from convserve.server.http.clients import Clients
from convserve.server.http.connection import Connection
from convserve.server.http.listener import Listener
from convserve.server.http.replies import json_reply
from convserve.server.http.routes import Route
from convserve.server.settings import Settings
from convserve.server.telemetry import metrics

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


STAMP_NAMES = st.sampled_from([b"X-Request-ID", b"x-request-id", b"X-Forwarded-For", b"traceparent", b"Accept"])
STAMP_VALUES = st.lists(
    st.sampled_from([b"a", b"b", b" ", b"\t", b"\x80", b"\0", b"\n", b"\r\n", b"X-B: "]), max_size=4
)


@given(st.lists(st.tuples(STAMP_NAMES, STAMP_VALUES, STAMP_VALUES), max_size=3))
@example([(b"X-Request-ID", [b"a"], [b"b b"]), (b"traceparent", [b"b"], [b"a"])])
def test_a_head_with_other_stamps_reads_as_if_it_were_new(stamps):
    def last_of(*heads):
        seen, clients = [], Clients()
        app = App([Route("POST", "/", lambda _, request: seen.append(request.headers))], None, Settings(), Access(), "")
        for head in heads:
            seen.clear()
            connection = Connection(app, clients)
            connection.connection_made(Mock())
            connection.data_received(b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 1%s\r\n\r\n!" % head)
        metrics.requests.clear()
        return seen

    first, second = (b"".join(b"\r\n%s: %s" % (each[0], b"".join(each[at])) for each in stamps) for at in (1, 2))
    assert last_of(first, second) == last_of(second)


def test_a_repeated_head_meets_the_key_and_the_limits(store):
    env = {"CONVSERVE_API_KEY": "sesame", "CONVSERVE_MAX_PIXELS": "1000"}
    tall = encoded(np.zeros((40, 40), np.uint8)).ljust(len(PNG), b"\0")
    with running("serve", "--store", store, "--workers", 1, env=env) as server:
        for key, body, status in [("sesame", PNG, 200), ("sesamo", PNG, 401), ("sesame", tall, 413)] * 2:
            assert next(in_turn(server, message(body, headers=f"Authorization: Bearer {key}\r\n")))[0] == status


def test_an_image_that_takes_more_memory_has_a_lower_pixel_limit(store):
    sideways = Image.Exif()
    sideways[274] = 6
    cases = [
        ("RGB", "PNG", {}, 200),
        ("RGB", "JPEG", {"exif": sideways}, 200),
        ("RGB", "PNG", {"exif": sideways}, 413),
        ("RGB", "JPEG", {"progressive": True}, 413),
        ("RGBA", "PNG", {}, 413),
        ("RGB", "WEBP", {"method": 0}, 413),
    ]
    with running("serve", "--store", store, "--workers", 1, env={"CONVSERVE_MAX_PIXELS": "2000000"}) as server:
        for mode, format, options, status in cases:
            with Image.open(SEVEN) as seven:
                body = encoded(seven.convert(mode).resize((1200, 1200)), format, **options)
            reply = requests.post(f"{server.url}/predictions/digits", body)
            assert reply.status_code == status and (reply.ok or "CONVSERVE_MAX_PIXELS" in reply.text)


def test_http_as_the_rfcs_have_it(server):
    old = message(headers="Connection: keep-alive\r\nExpect: 100-continue\r\n").replace(b"HTTP/1.1", b"HTTP/1.0")
    assert [status for status, _ in in_turn(server, old, old)] == [200, 200]
    assert statuses(exchange(server, old)) == [200] and b"connection: keep-alive" in exchange(server, old + old)
    assert statuses(exchange(server, message().replace(b"Host: x\r\n", b""))) == [400]
    assert statuses(exchange(server, message(headers="Host: y\r\n"))) == [400]
    assert re.fullmatch(r"\w{3}, \d\d \w{3} \d{4} [\d:]{8} GMT", requests.get(f"{server.url}/ping").headers["date"])


def chunked(body, codings="chunked", trailers=b""):
    head = f"POST /predictions/digits HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: {codings}\r\n\r\n"
    return head.encode() + b"%x\r\n%s\r\n0\r\n%s\r\n" % (len(body), body, trailers)


def test_trailers_are_bounded_and_are_no_headers(server):
    assert statuses(exchange(server, chunked(PNG, trailers=b"Content-Encoding: br\r\n"))) == [200]
    assert statuses(exchange(server, chunked(PNG, trailers=b"X: %s\r\n" % (b"a" * 1000) * 2000))) == [413]


def test_gzip_bodies(server, guarded):
    def post(body, coding="gzip", to=server):
        headers = {"Content-Encoding": coding, "Authorization": "Bearer sesame"}
        return requests.post(f"{to.url}/predictions/digits", body, headers=headers)

    packed = gzip.compress(PNG)
    assert post(packed).json() == post(PNG, "identity").json()
    assert post(gzip.compress(PNG[:50]) + gzip.compress(PNG[50:])).ok
    repeated = message(packed, headers="Content-Encoding: gzip\r\n")
    assert [status for status, _ in in_turn(server, repeated, repeated, chunked(packed, "gzip, chunked"))] == [200] * 3
    assert [post(body).status_code for body in (PNG, packed[:-5], b"")] == [400] * 3
    assert [post(packed, coding).status_code for coding in ("br", "gzip, gzip")] == [415] * 2
    deflated = zlib.compress(PNG)
    assert post(deflated, "deflate").json() == post(packed).json()
    assert [post(body, "deflate").status_code for body in (packed, deflated[:-5], deflated * 2, b"")] == [400] * 4
    assert post(zlib.compress(bytes(500_000)), "deflate", guarded).status_code == 413
    assert statuses(exchange(server, chunked(PNG, "compress, chunked"))) == [501]
    bomb = post(gzip.compress(bytes(500_000)), to=guarded)
    assert bomb.status_code == 413 and "CONVSERVE_MAX_BODY_BYTES" in bomb.text


@pytest.mark.parametrize("path", ["/predictions/digits", "/nowhere"])
def test_a_callers_request_id_is_kept_if_it_is_plain(server, keyed_server, path):
    def id_for(given, to=server):
        return requests.post(to.url + path, PNG, headers={"X-Request-ID": given}).headers["x-request-id"]

    assert id_for("order 17/a") == id_for("order 17/a", keyed_server) == "order 17/a"
    eventually(lambda: '"request_id": "order 17/a"' in server.output())
    for given_id in ("first", "second"):  # The second has a head that is known.
        assert f"id: {given_id}\r".encode() in exchange(
            server, message(path=path, headers=f"X-Request-ID: {given_id}\r\n")
        )
    for unfit in ('a", "level": "b', "a\\", "é", "a" * 201, ""):
        assert re.fullmatch(r"[0-9a-f-]{36}", id_for(unfit))


def test_top_k_and_unknown_options(server, digits):
    def post(path, body=PNG):
        return requests.post(server.url + path, body)

    for body in (PNG, PNG + bytes(100_000)):
        for top_k in (1, 2, 5, 7, 99):
            assert list(post(f"/predictions/digits?top_k={top_k}", body).json()) == list(digits.predict(PNG, top_k))
    assert len(post("/v1/models/digits:predict?top_k=2").json()["predictions"][0]) == 2
    for query in ("top_k=0", "top_k=", "top_k=two", "topk=2", "verbose"):
        refusal = post(f"/predictions/digits?{query}")
        assert refusal.status_code == 400 and "top_k" in refusal.text
    assert post("/explanations/digits?top_k=2").status_code == 400
    assert requests.get(f"http://127.0.0.1:{server.port + 1}/models?limt=1").status_code == 400
    assert requests.get(f"{server.url}/ping?anything").ok


def test_a_keyless_port_answers_only_to_local_names(server, keyed_server):
    def by_port(to, host):
        headers = {"Host": host, "Authorization": "Bearer sesame"}
        paths = enumerate(["/playground/digits", "/models", "/metrics"])
        return [
            requests.get(f"http://127.0.0.1:{to.port + at}{path}", headers=headers).status_code for at, path in paths
        ]

    for host in ("localhost:1", "LOCALHOST.", "127.0.0.1", "[::1]:80", "app.localhost", "backend"):
        assert by_port(server, host) == [200] * 3
    for host in ("other.example", "localhost.other.example:8080", "127.0.0.1.other.example", "other.example."):
        assert by_port(server, host) == [403] * 3
    assert by_port(keyed_server, "other.example") == [200, 200, 403]


def test_a_client_that_half_closes_gets_its_answer(server):
    photo = encoded(np.kron(np.eye(2, dtype=np.uint8) * 255, np.ones((1000, 1000), np.uint8)), "JPEG")
    expected = requests.post(f"{server.url}/predictions/digits", photo).status_code
    assert [statuses(exchange(server, message(photo))) for _ in range(5)] == [[expected]] * 5 and expected != 503


def test_probes_take_no_upload_and_stalled_uploads_make_way(server):
    head = b"POST %s HTTP/1.1\r\nHost: x\r\nContent-Length: 60000000\r\n\r\n"
    assert statuses(exchange(server, head % b"/ping")) == [413] and statuses(exchange(server, head % b"/no")) == [404]
    with ExitStack() as stack:
        stalled = [stack.enter_context(socket.create_connection(("127.0.0.1", server.port), 20)) for _ in range(6)]
        for client in stalled:
            client.sendall(head % b"/predictions/digits" + bytes(55_000_000))
        assert requests.post(f"{server.url}/predictions/digits", PNG + bytes(50_000_000)).ok
        assert statuses(stalled[0].recv(1000)) == [503]


@pytest.fixture(scope="module")
def impatient(tmp_path_factory):
    store = tmp_path_factory.mktemp("impatient")
    synthetic.publish(store, "wide", (1, 4, 4), classes=1000)
    with running("serve", "--store", store, "--workers", 1, "--timeout", 0.4) as started:
        yield started


def tensors(count):
    tensor = {"name": "x", "datatype": "FP32", "shape": [count, 1, 4, 4], "data": [0.5] * 16 * count}
    return message(json.dumps({"inputs": [tensor]}).encode(), "/v2/models/wide/infer")


def test_a_stall_is_cut_off_however_much_was_sent(impatient):
    with socket.create_connection(("127.0.0.1", impatient.port), timeout=20) as client:
        client.sendall(message(bytes(10_000_000), "/predictions/wide")[:-1])
        assert client.recv(100) == b""


def test_a_slow_reader_gets_the_whole_reply(impatient):
    with socket.create_connection(("127.0.0.1", impatient.port), timeout=20) as client:
        client.sendall(tensors(800))
        reply, body = http.client.HTTPResponse(client), b""
        reply.begin()
        for _ in range(10):  # This lasts twice the idle timeout.
            body += reply.read(50_000)
            time.sleep(0.2)
        assert json.loads(body + reply.read())["outputs"][0]["shape"] == [800, 1000]


def test_replies_have_a_limit(impatient):
    [(status, body)] = in_turn(impatient, tensors(10_000))
    assert status == 413 and b"CONVSERVE_MAX_REPLY_BYTES" in body
    samples, url = [[0.5] * 16] * 3000, f"{impatient.url}/predictions/wide"
    assert requests.post(f"{url}?top_k=1000", json=samples).status_code == 413
    assert len(requests.post(url, json=samples).json()) == 3000


def test_a_queued_client_that_closed_is_told_from_one_that_half_closed():
    """The route never answers by itself, as when a queue is long."""

    async def scenario():
        held, listening = {}, socket.create_server(("127.0.0.1", 0))
        route = Route("GET", "/{name}", lambda _, request: held.update({request.call.name: request}))
        listener = Listener(App([route], None, Settings(), Access(), ""))
        await listener.start(listening)
        streams = {name: await asyncio.open_connection(*listening.getsockname()) for name in ("closed", "half")}
        for name, (_, writer) in streams.items():
            writer.write(f"GET /{name} HTTP/1.1\r\nHost: x\r\n\r\n".encode())
            writer.write_eof()
        streams["closed"][1].close()
        async with asyncio.timeout(20):
            while len(held) < 2 or not held["closed"].client.is_gone():
                await asyncio.sleep(0.05)
        assert not held["half"].client.is_gone()
        held["half"].respond(json_reply("late"))
        reply = await streams["half"][0].read()
        assert reply.startswith(b"HTTP/1.1 200 OK\r\n") and reply.endswith(b'"late"\n')
        streams["half"][1].close()
        await listener.drain()

    uvloop.run(scenario())
    metrics.requests.clear()
