"""Throughput and latency beside other servers, on loopback.

    python -m benchmarks.serving [--rounds 3] [--seconds 3] [--only mosec] [--chart FILE.png]

Each server is pinned to one core and wrk to another. Rounds alternate between the servers, and ratios are
taken within a round. Needs Linux, two cores, wrk, Java and the bench extra.
"""

import argparse
import base64
import json
import tempfile
import zipfile
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import numpy as np

import convserve

from .chart import draw
from .servers import HERE, PORTS, post, signal_all, started, torchserve_arguments, wrk
from .workloads import PAYLOADS, STORE, made, models, payloads, print_table, spread

WORK = {
    "lenet": "Classic LeNet, 28x28 PNG",
    "small": "Two-convolution 1D-CNN, 140 JSON floats",
    "cnn1d": "Default cnn1d, 140 JSON floats",
}
OURS, INT8 = "convserve", "convserve, int8"
BATCHES = {"mosec": (1, 32, 64), "mosec-with-our-decoders": (32,), "fastapi": (1,), "litserve": (1, 32)}
NAMES = {"mosec-with-our-decoders": "mosec, with our decoders", "fastapi": "FastAPI", "litserve": "LitServe"}
# TorchServe's image classifier, with only the transform changed. The bundle's model normalises by itself.
STOCK_HANDLER = """
from torchvision import transforms
from ts.torch_handler.image_classifier import ImageClassifier

class Digits(ImageClassifier):
    image_processing = transforms.ToTensor()
"""


def write_archive(path: Path, model: str, batch: int | None) -> None:
    """The stock handler on TorchServe's defaults, or with a `batch` the tuned one."""
    bundle, described = STORE / model / "1", {"modelName": path.stem, "modelVersion": "1", "handler": "handler.py"}
    with zipfile.ZipFile(path, "w") as archive:
        for file in ("model.pt", "model.onnx", "manifest.json"):
            archive.write(bundle / file, file)
        if batch:
            archive.write(HERE / "peers.py", "handler.py")
            archive.writestr("config.yaml", f"batchSize: {batch}\nmaxBatchDelay: 1\njobQueueSize: 1024\n")
        else:
            archive.writestr("handler.py", STOCK_HANDLER)
            archive.writestr("index_to_name.json", json.dumps({digit: str(digit) for digit in range(10)}))
        described |= {"configFile": "config.yaml"} if batch else {"serializedFile": "model.pt"}
        archive.writestr("MAR-INF/MANIFEST.json", json.dumps({"runtime": "python", "model": described}))


def torchserve(home: Path, is_tuned: bool):
    port, folder, targets = next(PORTS), Path(tempfile.mkdtemp(dir=home)), []
    for model, batch in [(model, batch) for model in WORK for batch in (1, 32)] if is_tuned else [("lenet", None)]:
        write_archive(folder / f"{model}{batch}.mar", model, batch)
        url = f"http://127.0.0.1:{port}/predictions/{model}{batch}"
        targets.append((model, f"TorchServe, {'tuned' if is_tuned else 'stock'}", url))
    return torchserve_arguments(folder, port, ["disable_system_metrics=true"] * is_tuned, is_tuned), folder, targets


def servers(home: Path):
    """Each one's command, its folder, and for each of its settings the model, the server's name and the URL."""
    for name, command in [(OURS, "serve"), ("TorchServe, our handler", "torchserve")]:
        port = next(PORTS)
        targets = [(model, name, f"http://127.0.0.1:{port}/predictions/{model}") for model in WORK]
        targets += [("lenet", INT8, f"{targets[0][2]}/2")] * (name == OURS)
        arguments = ["-m", "convserve", command, "--store", STORE, "--port", port, "--device", "cpu"]
        yield arguments, tempfile.mkdtemp(dir=home), targets
    yield from (torchserve(home, is_tuned) for is_tuned in (False, True))
    for peer, batches in BATCHES.items():
        for model, batch in ((model, batch) for model in WORK for batch in batches):
            port = next(PORTS)
            command = [HERE / "peers.py", peer, STORE / model / "1", batch, "--port", port, "--address", "127.0.0.1"]
            command += ["--log-level", "error", "--path", home / f"mosec{port}"]
            yield command, home, [(model, NAMES.get(peer, peer), f"http://127.0.0.1:{port}/inference")]


def requests_for(model: str, name: str) -> tuple[Path, dict]:
    if name != "LitServe":
        return payloads(model), {"Content-Type": "application/octet-stream"}

    def wrap(folder: Path) -> None:
        folder.mkdir()
        for file in payloads(model).iterdir():
            data = b'"%s"' % base64.b64encode(file.read_bytes()) if model == "lenet" else file.read_bytes()
            (folder / file.name).write_bytes(b'{"data": %s}' % data)

    return made(f"wrapped-{model}", wrap), {"Content-Type": "application/json"}


def check_answers(model: str, name: str, url: str) -> None:
    reference, (folder, headers) = (
        convserve.load(model, STORE, format="torchscript", device="cpu"),
        requests_for(model, name),
    )
    for index in map(str, range(0, PAYLOADS, 10)):
        answer = json.loads(post(url, (folder / index).read_bytes(), headers))
        label, probability = next(iter(reference.predict((payloads(model) / index).read_bytes()).items()))
        if abs(answer.get(label, -1) - probability) > (0.05 if name == INT8 else 1e-4):
            raise SystemExit(f"{name} gave a wrong answer: {answer}")


def measure(arguments) -> tuple[dict, dict]:
    """By model and server, a figure for each round: the best among that server's settings."""
    rates, delays = (defaultdict(lambda start=start: [start] * arguments.rounds) for start in (0, np.inf))
    with tempfile.TemporaryDirectory() as home, ExitStack() as running:
        entries = []
        for command, folder, targets in servers(Path(home)):
            if targets[0][1].startswith((OURS, *arguments.only)):
                family = running.enter_context(started(command, folder))
                for model, name, url in targets:
                    check_answers(model, name, url)
                    is_cold_jvm = name.startswith("TorchServe") and model == "lenet"
                    wrk(url, *requests_for(model, name), 64, 25 if is_cold_jvm else 1)
                # An idle peer is frozen, since some poll and would take time from the one being measured.
                frozen = [] if targets[0][1] == OURS else family()
                signal_all(frozen, "suspend")
                entries += [(*target, frozen) for target in targets]
        for turn in range(arguments.rounds):
            for model, name, url, frozen in sorted(entries, key=lambda entry: entry[0]):
                signal_all(frozen, "resume")
                check_answers(model, name, url)
                rate = wrk(url, *requests_for(model, name), 64, arguments.seconds)["per_second"]
                delay = wrk(url, *requests_for(model, name), 1, 1)["median_ms"]
                signal_all(frozen, "suspend")
                rates[model, name][turn] = max(rates[model, name][turn], rate)
                delays[model, name][turn] = min(delays[model, name][turn], delay)
    return rates, delays


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=3)
    parser.add_argument("--only", nargs="+", default=[""], help="how the names of the peers to run begin")
    parser.add_argument("--chart", type=Path)
    arguments = parser.parse_args()
    models()
    rates, delays = measure(arguments)
    panels = {}
    for model, title in WORK.items():
        keys = sorted((key for key in rates if key[0] == model), key=lambda key: -median(rates[key]))
        rows = []
        for key in keys:
            speed, delay = (median(np.divide(figures[model, OURS], figures[key])) for figures in (rates, delays))
            rows.append([key[1], spread(rates[key], 0), f"{speed:.2f}", spread(delays[key], 2), f"{delay:.2f}"])
        print_table(
            title, ["Server", "Requests/s, 64 clients", "Ours / theirs", "Median ms, 1 client", "Ours / theirs"], rows
        )
        panels[title] = {key[1]: (median(rates[key]), median(delays[key])) for key in keys}
    if arguments.chart:
        draw(dict(list(panels.items())[:2]), arguments.chart)


if __name__ == "__main__":
    main()
