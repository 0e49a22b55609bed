"""The server as SageMaker and Vertex AI start and call it, and its traces as a collector gets them."""

import base64
import shutil
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

import buckets
import pytest
import requests
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from support import SEVEN, WALKING, assert_same, best, eventually, free_ports, started

from convserve.errors import ConvserveError
from convserve.server.platforms import platform_store, vertex_routes
from convserve.server.telemetry.tracing import tracing

PNG = SEVEN.read_bytes()
DEPLOYED = "/v1/endpoints/123/deployedModels/456"


@contextmanager
def container(port_variable, **env):
    """Nothing but `serve` is on its command line."""
    url = f"http://127.0.0.1:{(port := free_ports())}"

    def is_listening():
        with suppress(requests.ConnectionError):
            return requests.get(f"{url}/v2/health/live").ok

    with started("-m", "convserve", "serve", CONVSERVE_WORKERS="1", **{port_variable: str(port)}, **env):
        eventually(is_listening)
        yield url


@pytest.fixture(scope="module")
def collector():
    """Its `spans` are those that were posted to it by OTLP, each with the name of its service."""

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            request = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"])))
            for group in request.resource_spans:
                service = attributes(group.resource)["service.name"]
                server.spans += [(service, span) for scope in group.scope_spans for span in scope.spans]
            self.send_response_only(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.spans = []
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield server
        server.shutdown()


def attributes(holder):
    return {each.key: each.value.string_value or each.value.int_value for each in holder.attributes}


@pytest.fixture(scope="module")
def vertex(store, s3_port, collector):
    bucket = buckets.new_bucket(s3_port)
    files = [file for file in store.rglob("*") if file.is_file()]
    bucket.fill({f"artifacts/{file.relative_to(store)}": file.read_bytes() for file in files})
    env = {
        "AIP_PREDICT_ROUTE": f"{DEPLOYED}:predict",
        "AIP_HEALTH_ROUTE": DEPLOYED,
        "AIP_STORAGE_URI": bucket.uri("artifacts"),
        "CONVSERVE_MODEL": "digits:1",
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}",
        "OTEL_BSP_SCHEDULE_DELAY": "50",
    }
    with container("AIP_HTTP_PORT", **env, **buckets.VARIABLES) as url:
        yield url


def test_vertex_ai(vertex, digits):
    def predict(**body):
        instances = [{"b64": base64.b64encode(PNG).decode()}] * 2
        return requests.post(f"{vertex}{DEPLOYED}:predict", json={"instances": instances, **body})

    assert requests.get(vertex + DEPLOYED).status_code == 200
    for reply in (predict(), predict(parameters=None), predict(parameters={})):
        _, second = reply.json()["predictions"]
        assert_same(second, digits.predict(PNG))
    detailed = predict(parameters={"top_k": 2.0, "details": True}).json()["predictions"][0]
    assert detailed["label"] == "7" and len(detailed["probabilities"]) == 2
    assert [predict(parameters=wrong).status_code for wrong in ({"topk": 2}, {"top_k": 2.5}, [1])] == [400] * 3


def test_sagemaker_is_healthy_only_with_one_model_to_answer(store, tmp_path, digits):
    def invoke(body=PNG, attributes=None):
        return requests.post(f"{url}/invocations", body, headers={"X-Amzn-SageMaker-Custom-Attributes": attributes})

    def add(name):
        shutil.copytree(store / name, tmp_path / ".new").rename(tmp_path / name)

    with container("SAGEMAKER_BIND_TO_PORT", CONVSERVE_STORE=str(tmp_path)) as url:
        assert requests.get(f"{url}/ping").status_code == invoke().status_code == 503
        add("digits")
        eventually(lambda: requests.get(f"{url}/ping").ok)
        assert requests.get(f"{url}/ping").content == b""
        assert_same(invoke().json(), digits.predict(PNG))
        assert len(invoke(attributes="trace=c000b4f9&top_k=2").json()) == 2
        assert invoke(b"nonsense").status_code == 400
        # A batch job asks for these, which are optional, and sends its files in chunks.
        assert requests.get(f"{url}/execution-parameters").status_code == 404
        assert_same(invoke(iter([PNG[:50], PNG[50:]])).json(), digits.predict(PNG))
        add("motion")
        eventually(lambda: requests.get(f"{url}/ping").status_code == 503)
        assert "CONVSERVE_MODEL" in invoke().json()["message"]
        assert best(invoke(WALKING.read_bytes(), "model_name=motion").json()) == "Walking"


def test_invocations_take_torchserves_option(server):
    assert best(requests.post(f"{server.url}/invocations?model_name=digits", PNG).json()) == "7"
    assert requests.post(f"{server.url}/invocations?model_name=nope", PNG).status_code == 404


def test_a_platforms_store_and_routes(monkeypatch, bucket):
    def store_for(named="model_store"):
        with platform_store(named) as store:
            return store

    assert store_for() == "model_store"
    monkeypatch.setenv("AIP_STORAGE_URI", "/tmp_cpr_local_model")
    assert store_for() == "/tmp_cpr_local_model"
    monkeypatch.setenv("AIP_STORAGE_URI", bucket.uri("missing"))
    with pytest.raises(ConvserveError, match=r"Cannot copy AIP_STORAGE_URI, s3://\w+/missing"):
        store_for()
    monkeypatch.setenv("SAGEMAKER_BIND_TO_PORT", "8080")
    assert (store_for(), store_for("mine")) == ("/opt/ml/model", "mine")
    monkeypatch.setenv("AIP_PREDICT_ROUTE", "/predict/")
    assert vertex_routes() == ["/predict", ""]
    monkeypatch.setenv("AIP_HEALTH_ROUTE", "/{name}(")
    with pytest.raises(ConvserveError, match="AIP_HEALTH_ROUTE must be a plain path"):
        vertex_routes()


def test_a_request_joins_its_callers_trace(vertex, collector):
    def post(trace, flags, body=PNG):
        headers = {"traceparent": f"00-{trace * 32}-{'c' * 16}-{flags}", "x-request-id": "mine"}
        requests.post(f"{vertex}/predictions/digits", body, headers=headers)

    def spans(trace):
        return {span.name: (service, span) for service, span in collector.spans if span.trace_id.hex() == trace * 32}

    post("1", flags="00"), post("2", flags="01", body=b"nonsense"), post("3", flags="01")
    eventually(lambda: len(spans("3")) == 2)
    (service, request), (_, batch) = spans("3")["POST /predictions/{name}"], spans("3")["batch"]
    assert service == "convserve" and request.parent_span_id.hex() == "c" * 16
    assert batch.parent_span_id == request.span_id
    assert request.start_time_unix_nano <= batch.start_time_unix_nano < request.end_time_unix_nano
    expected = {"convserve.model.name": "digits", "convserve.request_id": "mine", "http.response.status_code": 200}
    assert attributes(request).items() >= expected.items()
    assert attributes(spans("2")["POST /predictions/{name}"][1])["error.type"] == "BadRequestException"
    assert not spans("1") and not any("health" in span.name for _, span in collector.spans)


@pytest.mark.parametrize(
    "env",
    [
        {},
        {"OTEL_TRACES_EXPORTER": "console", "OTEL_SDK_DISABLED": "true"},
        {"OTEL_TRACES_EXPORTER": "none", "OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1"},
        {"OTEL_TRACES_EXPORTER": "zipkin"},
    ],
)
def test_tracing_stays_off(env, monkeypatch):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    with tracing() as trace:
        assert trace is None
