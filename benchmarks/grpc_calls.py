"""gRPC on one core beside MLServer, with one digit a call as a tensor for LeNet.

    python -m benchmarks.grpc_calls [--rounds 3] [--seconds 3]

It needs h2load, and MLServer in an environment of its own: `make .tools/mlserver/.installed`.
"""

import argparse
import json
import re
import shutil
import struct
import subprocess
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import grpc
import numpy as np
from PIL import Image

import convserve
from convserve.server.grpc.messages import MESSAGES

from .servers import CORES, HERE, PORTS, post, started
from .workloads import DIGITS, STORE, models, print_table, spread

MLSERVER = HERE.parent / ".tools/mlserver/bin/python"
METHOD = "/inference.GRPCInferenceService/ModelInfer"
OURS = "convserve"


def ours(folder: Path, port: int):
    shutil.copytree(models() / "lenet", folder / "model_store/lenet")
    return started(["-m", "convserve", "serve", "--port", port, "--grpc-port", port + 3, "--device", "cpu"], folder)


def mlserver(folder: Path, port: int, batch: int):
    """It runs the model in its own process, which is its fastest setting on one core."""
    settings = {"host": "127.0.0.1", "http_port": port, "grpc_port": port + 3, "metrics_port": port + 2}
    settings |= {"parallel_workers": 0, "debug": False, "metrics_endpoint": None}
    model = {"name": "lenet", "implementation": "mlserver_peer.Classifier"}
    model |= {"parameters": {"uri": str(STORE / "lenet/1/model.onnx")}}
    model |= {"max_batch_size": batch, "max_batch_time": 0.001} if batch > 1 else {}
    (folder / "settings.json").write_text(json.dumps(settings))
    (folder / "model-settings.json").write_text(json.dumps(model))
    shutil.copy(HERE / "mlserver_peer.py", folder)
    return started([MLSERVER.with_name("mlserver"), "start", "."], folder, python=MLSERVER)


def check_answer(port: int, message: bytes, expected: float) -> None:
    post(f"http://127.0.0.1:{port}/v2/models/lenet/ready", None, {})
    with grpc.insecure_channel(f"127.0.0.1:{port + 3}") as channel:
        reply = channel.unary_unary(METHOD)(message, wait_for_ready=True, timeout=60)
    raw = MESSAGES["InferResponse"].FromString(reply).raw_output_contents[0]
    if abs(np.frombuffer(raw, np.float32).max() - expected) > 1e-4:
        raise SystemExit(f"The server on port {port} gave a wrong answer.")


def calls_a_second(port: int, body: Path, clients: int, seconds: int) -> float:
    command = ["taskset", "-c", CORES[-1], "h2load", "-D", seconds, "-c", clients, "-d", body]
    command += ["-H", "content-type: application/grpc", "-H", "te: trailers", f"http://127.0.0.1:{port + 3}{METHOD}"]
    output = subprocess.check_output(list(map(str, command)), text=True)
    # A call that fails has HTTP's status 200 too, but no message.
    answered, data_bytes = (int(re.search(found, output)[1]) for found in (r"(\d+) 2xx", r"\((\d+)\) data"))
    if data_bytes < 40 * (answered - clients):
        raise SystemExit(f"Calls to port {port + 3} failed.")
    return float(re.search(r"([\d.]+) req/s", output)[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=3)
    arguments = parser.parse_args()
    if not shutil.which("h2load") or not MLSERVER.exists():
        raise SystemExit("This needs h2load (apt install nghttp2-client) and make .tools/mlserver/.installed.")
    pixels = np.float32(np.array(Image.open(DIGITS / "seven.png")) / 255)
    tensor = {"name": "input", "datatype": "FP32", "shape": [1, 1, 28, 28]}
    message = MESSAGES["InferRequest"](name="lenet", inputs=[tensor], raw_input_contents=[pixels.tobytes()])
    content, expected = message.SerializeToString(), max(convserve.load("lenet", models()).predict(pixels).values())
    servers = {
        OURS: ours,
        "MLServer": lambda *at: mlserver(*at, 1),
        "MLServer, batch 32": lambda *at: mlserver(*at, 32),
    }
    rates, delays, ports = defaultdict(list), defaultdict(list), {name: next(PORTS) for name in servers}
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (home / "body").write_bytes(struct.pack(">BI", 0, len(content)) + content)
        for name, start in servers.items():
            stack.enter_context(start(Path(tempfile.mkdtemp(dir=home)), ports[name]))
        for port in ports.values():  # A server that is still starting would take time from the first round.
            check_answer(port, content, expected)
        for _ in range(arguments.rounds):
            for name, port in ports.items():
                check_answer(port, content, expected)
                rates[name].append(calls_a_second(port, home / "body", 64, arguments.seconds))
                delays[name].append(1000 / calls_a_second(port, home / "body", 1, 1))
    rows = []
    for name in servers:
        speed, delay = (median(np.divide(figures[OURS], figures[name])) for figures in (rates, delays))
        rows.append([name, spread(rates[name], 0), f"{speed:.2f}", spread(delays[name], 2), f"{delay:.2f}"])
    print_table("gRPC", ["Server", "Calls/s, 64 clients", "Ours / theirs", "Mean ms, 1 client", "Ours / theirs"], rows)


if __name__ == "__main__":
    main()
