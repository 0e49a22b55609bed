"""gRPC on one core beside V2 over HTTP, with one digit a call: python -m benchmarks.grpc_calls [CALLS]"""

import json
import re
import shutil
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks import servers, workloads
from convserve.server.grpc.messages import MESSAGES

GRPC = ["-H", "content-type: application/grpc", "-H", "te: trailers"]
SEVEN = workloads.DIGITS / "seven.png"


def framed(message) -> bytes:
    content = message.SerializeToString()
    return struct.pack(">BI", 0, len(content)) + content


def cases(port: int) -> dict:
    """Each has a URL, a body and more of h2load's arguments."""
    pixels = np.float32(np.array(Image.open(SEVEN)) / 255).tobytes()
    tensor = {"name": "input", "datatype": "FP32", "shape": [1, 1, 28, 28]}
    head = json.dumps({"inputs": [tensor | {"parameters": {"binary_data_size": len(pixels)}}]}).encode()
    infer = MESSAGES["InferRequest"](name="lenet", inputs=[tensor], raw_input_contents=[pixels])
    prediction = MESSAGES["PredictionsRequest"](name="lenet", input=[{"key": "data", "value": SEVEN.read_bytes()}])
    grpc = f"http://127.0.0.1:{port + 3}"
    return {
        "V2 over HTTP": (
            f"http://127.0.0.1:{port}/v2/models/lenet/infer",
            head + pixels,
            ["--h1", "-H", f"inference-header-content-length: {len(head)}"],
        ),
        "ModelInfer": (f"{grpc}/inference.GRPCInferenceService/ModelInfer", framed(infer), GRPC),
        "Predictions": (
            f"{grpc}/org.pytorch.serve.grpc.inference.InferenceAPIsService/Predictions",
            framed(prediction),
            GRPC,
        ),
    }


def calls_a_second(url: str, body: Path, arguments: list, clients: int, calls: int) -> float:
    command = ["taskset", "-c", servers.CORES[-1], "h2load", "-n", calls, "-c", clients, "-d", body, *arguments, url]
    return float(re.search(r"([\d.]+) req/s", subprocess.check_output(list(map(str, command)), text=True))[1])


def answered(port: int) -> int:
    """A gRPC call that fails has HTTP's status 200 too, so the server's own count is checked."""
    reply = servers.post(f"http://127.0.0.1:{port}/v2/models/lenet/stats", None, {})
    return json.loads(reply)["model_stats"][0]["inference_stats"]["success"]["count"]


def main(calls: int = 30_000) -> None:
    if not shutil.which("h2load"):
        raise SystemExit("This needs h2load (apt install nghttp2-client).")
    port, store = next(servers.PORTS), workloads.models()
    arguments = ["-m", "convserve", "serve", "--store", store, "--port", port, "--grpc-port", port + 3]
    with tempfile.TemporaryDirectory() as folder, servers.started(arguments, Path(folder)) as family:
        print("| Call | Clients | Calls a second | Server's CPU a call, µs |\n|---|---|---|---|")
        for name, (url, content, extra) in cases(port).items():
            (body := Path(folder) / "body").write_bytes(content)
            for clients in (1, 64):
                before, cpu_before = answered(port), sum(sum(each.cpu_times()[:2]) for each in family())
                rate = calls_a_second(url, body, extra, clients, calls)
                cpu = sum(sum(each.cpu_times()[:2]) for each in family()) - cpu_before
                if answered(port) - before != calls:
                    raise SystemExit(f"Some {name} calls failed.")
                print(f"| {name} | {clients} | {rate:,.0f} | {cpu / calls * 1e6:.0f} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
