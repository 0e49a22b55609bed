"""The same archive in TorchServe and in `convserve serve --mar`, on one core: throughput, memory and start-up.

    python -m benchmarks.archives

TorchServe has its logs and system metrics off, which is its fastest. convserve has its defaults, and logs each request.
"""

import argparse
import io
import json
import multiprocessing
import tempfile
import time
import zipfile
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

from benchmarks.servers import PORTS, post, signal_all, started, torchserve_arguments, wrk
from benchmarks.serving import STOCK_HANDLER

THEIRS, OURS = "TorchServe", "convserve"
HEADERS = {"Content-Type": "application/octet-stream"}
CLIENTS = 32
FUNCTION_HANDLER = """
def handle(data, context):
    return data and [{"bytes": len(row["body"])} for row in data]
"""
WARM_UP_SECONDS = {"lenet": 15, "resnet18": 4, "function": 15}  # The JVM's compiler matters where the model is quick.


def write_archives(home: Path) -> None:
    """Each gets a folder, with its payloads. The weights are random, which costs what trained ones do."""
    import numpy as np
    import torch
    import torchvision
    from PIL import Image
    from torch import nn

    def saved(save, value) -> bytes:
        save(value, stream := io.BytesIO())
        return stream.getvalue()

    convolutions = [nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)]
    lenet = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(256, 120), nn.ReLU(), nn.Linear(120, 10))
    stock = {"handler": "handler.py", "serializedFile": "model.pt"}
    archives = {
        "lenet": (
            stock | {"configFile": "config.yaml"},
            {"handler.py": STOCK_HANDLER, "config.yaml": "batchSize: 16\nmaxBatchDelay: 1\n"},
            lenet,
        ),
        "resnet18": (stock | {"handler": "image_classifier"}, {}, torchvision.models.resnet18()),
        "function": ({"handler": "handler.py"}, {"handler.py": FUNCTION_HANDLER}, None),
    }
    for name, (described, files, network) in archives.items():
        (home / name / "store").mkdir(parents=True)
        (home / name / "payloads").mkdir()
        manifest = {"runtime": "python", "model": {"modelName": name, "modelVersion": "1"} | described}
        if network:
            files["model.pt"] = saved(torch.jit.save, torch.jit.script(network.eval()))
        with zipfile.ZipFile(home / name / "store" / f"{name}.mar", "w") as archive:
            for file, content in (files | {"MAR-INF/MANIFEST.json": json.dumps(manifest)}).items():
                archive.writestr(file, content)
        shape, kind = ((300, 400, 3), "JPEG") if name == "resnet18" else ((28, 28), "PNG")
        for index in range(16):
            pixels = np.random.default_rng(index).integers(0, 256, shape, np.uint8)
            Image.fromarray(pixels).save(home / name / "payloads" / str(index), kind)


@contextmanager
def answering(server: str, folder: Path, figures: dict):
    """Start a server and time its first answer. Yields its URL and a function that lists its processes."""
    port, store = next(PORTS), folder / "store"
    if server == OURS:
        arguments = ["-m", "convserve", "serve", "--mar", store, "--port", port, "--device", "cpu"]
    else:
        arguments = torchserve_arguments(store, port, ["disable_system_metrics=true"], is_quiet=True)
    url, began = f"http://127.0.0.1:{port}/predictions/{folder.name}", time.monotonic()
    with tempfile.TemporaryDirectory() as scratch, started(arguments, Path(scratch)) as family:
        answer = post(url, (folder / "payloads" / "0").read_bytes(), HEADERS, patience=300)
        figures[server, "start"].append(time.monotonic() - began)
        figures[server, "start, CPU"].append(cpu_seconds(family()))
        if figures.setdefault("answer", answer) != answer:
            raise SystemExit(f"The servers answer {folder.name} differently.")
        yield url, family


def cpu_seconds(processes) -> float:
    return sum(sum(process.cpu_times()[:4]) for process in processes)


def megabytes(processes) -> float:
    """Proportional set size, which counts a shared page once. No other server may be running, or it shares them."""
    return sum(process.memory_full_info().pss for process in processes) / 1e6


def measure(folder: Path, rounds: int, seconds: int) -> dict:
    figures = defaultdict(list)
    for _ in range(rounds - 1):
        for server in (THEIRS, OURS):
            with answering(server, folder, figures):
                pass
    load = folder / "payloads", HEADERS, CLIENTS
    with ExitStack() as ours, ExitStack() as theirs:
        up = {THEIRS: theirs.enter_context(answering(THEIRS, folder, figures))}
        wrk(up[THEIRS][0], *load, WARM_UP_SECONDS[folder.name])
        figures[THEIRS, "memory"].append(megabytes(up[THEIRS][1]()))
        signal_all(up[THEIRS][1](), "suspend")
        up[OURS] = ours.enter_context(answering(OURS, folder, figures))
        wrk(up[OURS][0], *load, 1)
        for _ in range(rounds):
            for server, (url, family) in up.items():
                signal_all(family(), "resume")
                before = cpu_seconds(family())
                rate = wrk(url, *load, seconds)["per_second"]
                post(url, (folder / "payloads" / "0").read_bytes(), HEADERS)  # It waits behind what wrk left.
                figures[server, "throughput"].append(rate)
                figures[server, "throughput, CPU"].append(rate * seconds / (cpu_seconds(family()) - before))
                if server == THEIRS:
                    signal_all(family(), "suspend")
        theirs.close()
        figures[OURS, "memory"].append(megabytes(up[OURS][1]()))
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archives", nargs="*", default=list(WARM_UP_SECONDS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=2)
    parser.add_argument("--cpu-time", action="store_true", help="Count CPU seconds, for a machine that is not idle.")
    arguments = parser.parse_args()
    suffix = ", CPU" * arguments.cpu_time
    rows = [("Requests a second", f"throughput{suffix}"), ("Memory, MB", "memory"), ("Start-up, s", f"start{suffix}")]
    with tempfile.TemporaryDirectory() as home:
        # In a process of its own, so that this one shares none of torch's pages with the servers.
        writer = multiprocessing.get_context("spawn").Process(target=write_archives, args=[Path(home)])
        writer.start()
        writer.join()
        print(f"| Archive | Figure | {THEIRS} | {OURS} | Ratio |\n|---|---|---|---|---|")
        for name in arguments.archives:
            figures = measure(Path(home, name), arguments.rounds, arguments.seconds)
            for title, key in rows:
                theirs, ours = (median(figures[server, key]) for server in (THEIRS, OURS))
                print(f"| {name} | {title} | {theirs:,.1f} | {ours:,.1f} | {ours / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    main()
