"""Throughput and latency against TorchServe and mosec, on loopback.

    python -m benchmarks.serving [--rounds 3] [--seconds 3] [--only convserve mosec]

Each server is pinned to one core and wrk to another. Rounds alternate between the servers, and ratios are
taken within a round. Needs Linux, two cores, wrk, Java and the bench extra.
"""

import argparse
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from statistics import median

import numpy as np
import psutil
from PIL import Image

import convserve
from convserve import samples
from convserve.inputs.datasets import read_idx

from .peers import write_stock_archive

HERE = Path(__file__).parent
PAYLOADS = 500
WORK = {
    "lenet": "classic LeNet, 28x28 PNG",
    "small": "two-convolution 1D-CNN, 140 JSON floats",
    "cnn1d": "default cnn1d, 140 JSON floats",
}
OURS = "convserve serve"


def prepare(home: Path) -> None:
    random = np.random.default_rng(0)
    labels = np.arange(PAYLOADS) % 5
    signals = np.sin(np.arange(140) * (1 + labels[:, None]) / 10) + random.normal(0, 0.3, (PAYLOADS, 140))
    np.savez(home / "signals.npz", x=signals, y=labels)
    digits = Path(samples.__file__).parent
    where = {"store": home / "store", "runs": home / "runs", "epochs": 2, "quiet": True, "device": "cpu"}
    convserve.training.train(digits, "lenet", arch="lenet", **where)
    convserve.training.train(home / "signals.npz", "cnn1d", **where)
    small = {"arch": "textbook", "widths": "16,32", "kernels": 5, "strides": 1, "padding": 2, "dense": 64}
    convserve.training.train(home / "signals.npz", "small", **small, **where)
    for name in WORK:
        (home / name).mkdir()
    for index, record in enumerate(list(read_idx(digits / "train-images-idx3-ubyte.gz"))[::9][:PAYLOADS]):
        Image.fromarray(record.read()).save(home / "lenet" / str(index), "PNG")
        for name in ("small", "cnn1d"):
            (home / name / str(index)).write_text(json.dumps(signals[index].round(6).tolist()))


def ports():
    """Runs of five free ports."""
    for port in range(21000, 30000, 5):
        with suppress(OSError):
            for offset in range(5):
                socket.create_server(("127.0.0.1", port + offset)).close()
            yield port


def servers(home: Path):
    """Each server's name, its command, and its URL for each model."""
    free, store = ports(), home / "store"
    for name, command in [(OURS, "serve"), ("TorchServe, our handler", "torchserve")]:
        port = next(free)
        urls = {model: f"http://127.0.0.1:{port}/predictions/{model}" for model in WORK}
        yield name, ["-m", "convserve", command, "--store", store, "--port", port, "--device", "cpu"], urls
    port = next(free)
    write_stock_archive(store / "lenet/1", home / "lenet.mar")
    lines = [
        f"{api}_address=http://127.0.0.1:{port + i}" for i, api in enumerate(["inference", "management", "metrics"])
    ]
    lines += [f"grpc_inference_port={port + 3}", f"grpc_management_port={port + 4}", "number_of_gpu=0"]
    (home / "config.properties").write_text("\n".join(lines))
    stock = ["-m", "ts.model_server", "--start", "--foreground", "--ncs", "--disable-token-auth", "--model-store", home]
    yield (
        "TorchServe, stock",
        [*stock, "--models", "lenet.mar"],
        {"lenet": f"http://127.0.0.1:{port}/predictions/lenet"},
    )
    for model in WORK:
        for batch in (32, 1):
            port = next(free)
            command = [HERE / "peers.py", store / model / "1", batch, "--address", "127.0.0.1", "--port", port]
            command += ["--log-level", "error", "--path", home / f"mosec{port}"]
            yield f"mosec, batch {batch}", command, {model: f"http://127.0.0.1:{port}/inference"}


@contextmanager
def started(arguments, core: int, home: Path):
    command = ["taskset", "-c", str(core), sys.executable, *map(str, arguments)]
    env = os.environ | {"TMPDIR": str(home), "TEMP": str(home)}
    with subprocess.Popen(command, cwd=home, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            family = psutil.Process(process.pid).children(recursive=True)
            process.terminate()
            for survivor in psutil.wait_procs(family, timeout=2)[1]:
                survivor.kill()


def check_answers(url: str, model: str, home: Path) -> None:
    reference, deadline = convserve.load(model, home / "store", device="cpu"), time.monotonic() + 120
    for index in range(0, PAYLOADS, 25):
        body = (home / model / str(index)).read_bytes()
        request = urllib.request.Request(url, body, {"Content-Type": "application/octet-stream"})
        while True:
            try:
                with urllib.request.urlopen(request, timeout=120) as reply:
                    answer = json.load(reply)
                break
            except OSError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.5)
        label, probability = next(iter(reference.predict(body).items()))
        if abs(answer.get(label, -1) - probability) > 1e-4:
            raise SystemExit(f"{url} gave a wrong answer: {answer}")


def wrk(url: str, payloads: Path, clients: int, seconds: int, core: int) -> dict[str, float]:
    command = ["taskset", "-c", core, "wrk", "-t1", f"-c{clients}", f"-d{seconds}s", "--timeout", "10s"]
    command += ["-s", HERE / "load.lua", url, "--", payloads, PAYLOADS]
    result = json.loads(subprocess.check_output(list(map(str, command))).splitlines()[-1])
    if result["errors"]:
        raise SystemExit(f"{result['errors']} requests to {url} failed.")
    time.sleep(0.3)  # the server works off what wrk left behind
    return result


def summary(values, digits: int) -> str:
    return f"{median(values):,.{digits}f} ({min(values):,.{digits}f}-{max(values):,.{digits}f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=3)
    parser.add_argument("--only", nargs="+", default=[""], help="prefixes of the peers to run")
    arguments = parser.parse_args()
    if not shutil.which("wrk") or len(os.sched_getaffinity(0)) < 2:
        raise SystemExit("This needs wrk (apt install wrk) and two cores.")
    server_core, client_core = sorted(os.sched_getaffinity(0))[:2]
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as running:
        home, targets = Path(scratch), {}
        prepare(home)
        for name, command, urls in servers(home):
            if name.startswith((OURS, *arguments.only)):
                running.enter_context(started(command, server_core, home))
                for model, url in urls.items():
                    check_answers(url, model, home)
                    is_cold_jvm = name.startswith("TorchServe") and model == "lenet"
                    wrk(url, home / model, 64, 25 if is_cold_jvm else 1, client_core)
                    targets[model, name] = url
        rates, latencies = ({target: [] for target in targets} for _ in range(2))
        for _ in range(arguments.rounds):
            for (model, name), url in sorted(targets.items()):
                rates[model, name].append(wrk(url, home / model, 64, arguments.seconds, client_core)["per_second"])
                latencies[model, name].append(wrk(url, home / model, 1, 1, client_core)["median_ms"])
    for model, title in WORK.items():
        print(f"\n{title}\n\n| Server | Requests/s, 64 clients | Ours / theirs | Median ms, 1 client | Ours / theirs |")
        print("|---|---|---|---|---|")
        for target in (target for target in targets if target[0] == model):
            speed, delay = (np.divide(figures[model, OURS], figures[target]) for figures in (rates, latencies))
            cells = (
                summary(rates[target], 0),
                f"{median(speed):.2f}",
                summary(latencies[target], 2),
                f"{median(delay):.2f}",
            )
            print(f"| {target[1]} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
