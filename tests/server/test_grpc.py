"""gRPC, called by Triton's client, by KServe's, and through TorchServe's own .proto file."""

import json
import re
import subprocess
import sys
import threading
import zipfile
from importlib import import_module, util
from pathlib import Path

import grpc
import numpy as np
import pytest
import requests
import tritonclient.grpc as triton
import trustme
from google.protobuf.empty_pb2 import Empty
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support import SEVEN, WALKING, assert_same, eventually, free_ports, require, running
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

KEY = {"authorization": "Bearer sesame"}
METADATA = tuple(KEY.items())
SIGNAL = np.array(json.loads(WALKING.read_text()), np.float32)
with Image.open(SEVEN) as seven:
    PIXELS = np.array(seven)[None, None]
KSERVE_PYTHON = Path(__file__).parents[2] / ".tools/kserve/bin/python"
KSERVE_CLIENT = """
import asyncio, json, sys
import numpy as np
from kserve import InferenceGRPCClient, InferenceRESTClient, InferInput, InferRequest, RESTConfig

async def main(address, url, authority, signal):
    signal, key, labels = np.float32([json.loads(signal)]), {"authorization": "Bearer sesame"}, []
    by_grpc = InferenceGRPCClient(address, use_ssl=True, root_certificates=authority)
    by_http = InferenceRESTClient(RESTConfig(protocol="v2", verify=authority))
    assert await by_grpc.is_server_live() and await by_grpc.is_server_ready()
    assert await by_grpc.is_model_ready("motion", headers=tuple(key.items()))
    for is_binary in (True, False):
        def request():
            tensor = InferInput("input", list(signal.shape), "FP32")
            tensor.set_data_from_numpy(signal, binary_data=is_binary)
            return InferRequest("motion", [tensor], request_id="k1")
        for reply in (
            await by_grpc.infer(request(), headers=tuple(key.items())),
            await by_http.infer(url, request(), "motion", headers=dict(key)),
        ):
            assert reply.id == "k1" and reply.get_output_by_name("probabilities").as_numpy().shape == (1, 4)
            [label] = reply.get_output_by_name("label").as_numpy().tolist()
            labels.append(label if isinstance(label, str) else label.decode())
    print(json.dumps(labels))

asyncio.run(main(*sys.argv[1:]))
"""


@pytest.fixture(scope="module")
def served(store, tmp_path_factory):
    """It has two workers, a key, TLS and a small limit."""
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    certificate.private_key_pem.write_to_path(folder / "key.pem")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    port = free_ports(1)
    flags = ["--tls-cert", folder / "cert.pem", "--tls-key", folder / "key.pem", "--workers", 2, "--grpc-port", port]
    env = {"CONVSERVE_API_KEY": "sesame", "CONVSERVE_MAX_BODY_BYTES": "1000000"}
    with running("serve", "--store", store, *flags, env=env) as server:
        server.address, server.authority = f"127.0.0.1:{port}", folder / "ca.pem"
        yield server


@pytest.fixture(scope="module")
def client(served):
    with triton.InferenceServerClient(served.address, ssl=True, root_certificates=served.authority) as connected:
        yield connected


def connect(served):
    credentials = grpc.ssl_channel_credentials(served.authority.read_bytes())
    return grpc.secure_channel(served.address, credentials, [("grpc.use_local_subchannel_pool", 1)])


@pytest.fixture(scope="module")
def channel(served):
    with connect(served) as connected:
        yield connected


@pytest.fixture(scope="module")
def torchserve_api(tmp_path_factory):
    """The messages and the stub, compiled from the file in TorchServe's own package."""
    folder = tmp_path_factory.mktemp("proto")
    [jar] = Path(util.find_spec("ts").origin).parent.glob("frontend/*.jar")
    with zipfile.ZipFile(jar) as files:
        (folder / "inference.proto").write_bytes(files.read("inference.proto"))
    includes = Path(util.find_spec("google.rpc.status_pb2").origin).parents[2]
    compiler = [sys.executable, "-m", "grpc_tools.protoc", "-I.", f"-I{includes}"]
    subprocess.run([*compiler, "--python_out=.", "--grpc_python_out=.", "inference.proto"], cwd=folder, check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        return import_module("inference_pb2"), import_module("inference_pb2_grpc").InferenceAPIsServiceStub


def inputs(array):
    return [triton.InferInput("input", list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)]


def refusal(call, *arguments, **options):
    with pytest.raises(grpc.RpcError) as raised:
        call(*arguments, **options)
    return raised.value.code().name, raised.value.details()


def test_metadata(client):
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("digits", "1", KEY)
    assert not client.is_model_ready("nope", "", KEY) and not client.is_model_ready("digits/versions/1", "", KEY)
    assert client.get_server_metadata(KEY).name == "convserve"
    metadata = client.get_model_metadata("motion", "", KEY)
    assert metadata.inputs[0].shape == [-1, 6, 100] and metadata.versions == ["1"]
    config = client.get_model_config("digits", "", KEY, as_json=True)["config"]
    assert config["input"][0]["format"] == "FORMAT_NCHW" and config["output"][1]["data_type"] == "TYPE_STRING"
    assert [model.name for model in client.get_model_repository_index(KEY).models] == ["digits", "motion", "shakes"]
    assert len(client.get_inference_statistics(headers=KEY).model_stats) == 3


@pytest.mark.parametrize("count", [1, 200])
def test_tensors_of_every_type(client, digits, count):
    for array in (PIXELS, np.float16(PIXELS / 255), np.float32(PIXELS / 255), np.array([SEVEN.read_bytes()], object)):
        batch = inputs(np.concatenate([array] * count))
        result = client.infer("digits", batch, request_id="r1", headers=KEY, compression_algorithm="gzip")
        assert result.get_response().id == "r1" and result.as_numpy("label").tolist() == [b"7"] * count
        ranked = sorted(
            zip(digits.labels, result.as_numpy("probabilities")[-1], strict=True), key=lambda pair: -pair[1]
        )
        assert dict(ranked[:5]) == pytest.approx(digits.predict(SEVEN), abs=1e-3)


def test_typed_contents_equal_raw_ones(channel):
    def outputs(datatype, shape, raw=(), **contents):
        tensor = {"name": "x", "datatype": datatype, "shape": shape, "contents": contents}
        request = service_pb2.ModelInferRequest(model_name="digits", inputs=[tensor], raw_input_contents=raw)
        return service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(request, metadata=METADATA)

    shape, values = PIXELS.shape, PIXELS.ravel().tolist()
    expected = outputs("UINT8", shape, [PIXELS.tobytes()])
    assert outputs("UINT8", shape, uint_contents=values) == expected
    assert outputs("INT64", shape, int64_contents=values) == outputs("INT64", shape, [np.int64(PIXELS).tobytes()])
    assert outputs("BYTES", [1], bytes_contents=[SEVEN.read_bytes()]).raw_output_contents[1].endswith(b"7")
    assert "does not fit" in refusal(outputs, "UINT8", shape, uint_contents=[256] * len(values))[1]
    assert "0 numbers" in refusal(outputs, "FP32", shape, uint_contents=values)[1]
    assert "once" in refusal(outputs, "UINT8", shape, [PIXELS.tobytes()], uint_contents=values)[1]


def test_requested_outputs_and_errors(client):
    best_two = [triton.InferRequestedOutput("probabilities", class_count=2)]
    result = client.infer("motion", inputs(SIGNAL[None]), outputs=best_two, headers=KEY)
    assert result.as_numpy("label") is None and result.as_numpy("probabilities")[0, 0].endswith(b":3:Walking")
    for name, array, headers, expected in [
        ("motion", SIGNAL[None, :, :50], KEY, "INVALID_ARGUMENT.*6 channels of 100 steps"),
        ("", SIGNAL[None], KEY, "INVALID_ARGUMENT.*names no model"),
        ("né" * 5000, SIGNAL[None], KEY, "NOT_FOUND.*Model not found"),
        ("motion", SIGNAL[None], None, "UNAUTHENTICATED"),
        ("motion", SIGNAL[None], {"authorization": "Bearer wrong"}, "UNAUTHENTICATED"),
        ("motion", np.stack([SIGNAL] * 500), KEY, "RESOURCE_EXHAUSTED"),
    ]:
        with pytest.raises(InferenceServerException, match=expected):
            client.infer(name, inputs(array), headers=headers)


def test_the_size_limit_holds_for_a_compressed_message(client):
    zeros = inputs(np.zeros((500, 6, 100), np.float32))
    with pytest.raises(InferenceServerException, match="RESOURCE_EXHAUSTED"):
        client.infer("motion", zeros, headers=KEY, compression_algorithm="gzip")


def test_a_message_that_never_comes_is_given_up(tmp_path):
    done, port = threading.Event(), free_ports(1)
    flags = ["--store", tmp_path, "--workers", 1, "--grpc-port", port, "--timeout", 0.3]
    with running("serve", *flags), grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        infer = channel.stream_unary("/inference.GRPCInferenceService/ModelInfer")
        try:
            code, details = refusal(infer, iter(done.wait, True), timeout=60, wait_for_ready=True)
        finally:
            done.set()
    assert code == "DEADLINE_EXCEEDED" and "--timeout" in details


def test_only_probes_need_no_key_and_none_works_without_tls(served, channel):
    stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
    for name in ("ServerMetadata", "ModelReady", "ModelMetadata", "ModelConfig", "ModelStatistics", "RepositoryIndex"):
        assert refusal(getattr(stub, name), getattr(service_pb2, f"{name}Request")())[0] == "UNAUTHENTICATED"
    with grpc.insecure_channel(served.address) as plain:
        live = service_pb2_grpc.GRPCInferenceServiceStub(plain).ServerLive
        assert refusal(live, service_pb2.ServerLiveRequest())[0] == "UNAVAILABLE"


def test_torchserves_calls(served, channel, torchserve_api, digits):
    messages, stub = torchserve_api[0], torchserve_api[1](channel)
    assert json.loads(stub.Ping(Empty()).health) == {"status": "Healthy"}
    request = messages.PredictionsRequest(model_name="digits", input={"data": SEVEN.read_bytes(), "note": b"x"})
    reply, call = stub.Predictions.with_call(
        request, metadata=(*METADATA, ("x-request-id", "mine"), ("a-bin", b"\xff"))
    )
    assert_same(json.loads(reply.prediction), digits.predict(SEVEN))
    assert dict(call.trailing_metadata()) == {"x-request-id": "mine", "x-model-version": "1"}
    eventually(lambda: re.search(r'"mine".*"method": "gRPC", "path": "/predictions/digits"', served.output()))
    assert refusal(stub.Predictions, request)[0] == "UNAUTHENTICATED"
    assert refusal(stub.Predictions, messages.PredictionsRequest(model_name="digits"), metadata=METADATA) == (
        "INVALID_ARGUMENT",
        "Send the sample as the input named 'data'.",
    )
    request.model_version = "9"
    assert refusal(stub.Predictions, request, metadata=METADATA)[0] == "NOT_FOUND"
    assert refusal(lambda: list(stub.StreamPredictions(request, metadata=METADATA)))[0] == "UNIMPLEMENTED"


def test_kserves_clients(served):
    require(KSERVE_PYTHON)
    arguments = [served.address, f"https://127.0.0.1:{served.port}", served.authority, WALKING.read_text()]
    run = subprocess.run([KSERVE_PYTHON, "-c", KSERVE_CLIENT, *arguments], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert json.loads(run.stdout.splitlines()[-1]) == ["Walking"] * 4


def test_calls_share_batches_and_are_counted_over_all_workers(served, client):
    def counts():
        [model] = client.get_inference_statistics("shakes", headers=KEY).model_stats
        return model.inference_stats.success.count, model.execution_count

    def request(index):
        tensor = {"datatype": "FP32", "shape": [1, 3, 30]}
        raw = [np.zeros(90, np.float32).tobytes()]
        return service_pb2.ModelInferRequest(
            model_name="shakes", id=str(index), inputs=[tensor], raw_input_contents=raw
        )

    for _ in range(6):
        with connect(served) as own:
            infer = service_pb2_grpc.GRPCInferenceServiceStub(own).ModelInfer
            calls = [infer.future(request(index), metadata=METADATA) for index in range(50)]
            assert [call.result().id for call in calls] == list(map(str, range(50)))
    eventually(lambda: counts()[0] == 300)
    assert counts()[1] < 300
    metrics = requests.get(f"https://127.0.0.1:{served.port + 2}/metrics", verify=served.authority).text
    assert re.search(r'ts_inference_requests_total\{.*"shakes".*\} 300', metrics)


@settings(max_examples=300)
@given(st.integers(0, 60), st.integers(0, 8), st.binary(max_size=8))
def test_a_fuzzed_message_is_never_the_servers_fault(channel, start, length, patch):
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 6, 100]}
    output = {"name": "label", "parameters": {"classification": {"int64_param": 2}}}
    fields = {"model_name": "motion", "inputs": [tensor], "outputs": [output], "raw_input_contents": [SIGNAL.tobytes()]}
    message = service_pb2.ModelInferRequest(**fields).SerializeToString()
    infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
    call = infer.future(message[:start] + patch + message[start + length :], metadata=METADATA)
    assert call.code().name in ("OK", "INVALID_ARGUMENT", "NOT_FOUND")


def test_a_port_that_is_taken_is_named(cli, served, store):
    port = free_ports()
    for grpc_port in (served.address.partition(":")[2], port + 1):
        status, _, err = cli("serve", "--store", store, "--port", port, "--grpc-port", grpc_port)
        assert status == 1 and err.endswith("Choose another --grpc-port.")
