"""Throughput and latency beside other servers, on loopback.

    python -m benchmarks.serving [--rounds 3] [--seconds 2] [--models lenet small] [--only mosec] [--chart FILE.png]

Each server is pinned to one core and wrk to another. Rounds alternate between the servers, and ratios are
taken within a round. Needs Linux, two cores, wrk, Java and the bench extra.
"""

import argparse
import base64
import json
import shutil
import tempfile
import zipfile
from collections import defaultdict
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np

import convserve

from .chart import draw
from .servers import HERE, PORTS, post, signal_all, started, torchserve_arguments, wrk
from .workloads import STORE, made, models, payloads, print_table, spread

WORK = {
    "lenet": "Classic LeNet, 28x28 PNG",
    "small": "Two-convolution 1D-CNN, 140 JSON floats",
    "imported": "Imported LeNet, 28x28 PNG",
    "cnn1d": "Default cnn1d, 140 JSON floats",
    "backbone": "Default photo model, 2-megapixel JPEG",
    "sound": "Default spectrogram model, one second of WAV",
}
ON_EVERY_SERVER = ("lenet", "small")  # The other models run on the fastest peer alone.
OURS, INT8 = "convserve", "convserve, int8"
BATCHES = {"mosec": (1, 32, 64), "mosec-tuned": (1, 32, 64), "fastapi": (1,), "litserve": (1, 32)}
HEAVY_BATCHES = {"backbone": (1, 8), "sound": (1, 32)}
NAMES = {"mosec-tuned": "mosec, on our graph", "fastapi": "FastAPI", "litserve": "LitServe"}
CHECKED = 10
TOLERANCE, LOOSE_TOLERANCE = 1e-4, 0.05  # The second is for int8, and for photos that are shrunk in another way.


class Target(NamedTuple):
    model: str
    name: str
    url: str
    waits: bool = False  # It waits for a batch to fill, and the same server has a setting that does not.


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


def torchserve(home: Path, model: str, is_tuned: bool):
    port, folder, targets = next(PORTS), Path(tempfile.mkdtemp(dir=home)), []
    for batch in (1, 32) if is_tuned else (None,):
        write_archive(folder / f"{model}{batch}.mar", model, batch)
        url = f"http://127.0.0.1:{port}/predictions/{model}{batch}"
        targets.append(Target(model, f"TorchServe, {'bare handler' if is_tuned else 'stock'}", url, batch == 32))
    return torchserve_arguments(folder, port, ["disable_system_metrics=true"] * is_tuned, is_tuned), folder, targets


def ours(home: Path, model: str, name: str, command: str):
    port, folder = next(PORTS), Path(tempfile.mkdtemp(dir=home))
    shutil.copytree(STORE / model, folder / "model_store" / model)
    targets = [Target(model, name, f"http://127.0.0.1:{port}/predictions/{model}")]
    if name == OURS and model == "lenet":
        targets.append(Target(model, INT8, f"{targets[0].url}/2"))
    return ["-m", "convserve", command, "--port", port, "--device", "cpu"], folder, targets


def servers(home: Path, model: str):
    """Yield each one's command, its folder, and a target for each of its settings."""
    yield ours(home, model, OURS, "serve")
    if model in ON_EVERY_SERVER:
        yield ours(home, model, "TorchServe, our handler", "torchserve")
        yield torchserve(home, model, is_tuned=True)
    if model == "lenet":
        yield torchserve(home, model, is_tuned=False)
    for peer, batches in BATCHES.items():
        if peer.startswith("mosec") or model in ON_EVERY_SERVER:
            for batch in HEAVY_BATCHES.get(model, batches):
                port = next(PORTS)
                command = [HERE / "peers.py", peer, STORE / model / "1", batch, "--port", port]
                command += ["--address", "127.0.0.1", "--log-level", "error", "--path", home / f"mosec{port}"]
                command += ["--timeout", 600_000]  # Its clock runs on while it is frozen.
                url = f"http://127.0.0.1:{port}/inference"
                yield command, home, [Target(model, NAMES.get(peer, peer), url, batch > 1)]


def requests_for(model: str, name: str) -> tuple[Path, dict]:
    if name != "LitServe":
        return payloads(model), {"Content-Type": "application/octet-stream"}

    def wrap(folder: Path) -> None:
        folder.mkdir()
        for file in payloads(model).iterdir():
            data = b'"%s"' % base64.b64encode(file.read_bytes()) if model == "lenet" else file.read_bytes()
            (folder / file.name).write_bytes(b'{"data": %s}' % data)

    return made(f"wrapped-{model}", wrap), {"Content-Type": "application/json"}


@cache
def expected_answers(model: str) -> list[tuple[str, float]]:
    reference = convserve.load(model, STORE, device="cpu")
    return [next(iter(reference.predict(payloads(model) / str(index)).items())) for index in range(CHECKED)]


def check_answers(target: Target) -> None:
    folder, headers = requests_for(target.model, target.name)
    tolerance = LOOSE_TOLERANCE if target.name == INT8 or target.model == "backbone" else TOLERANCE
    for index, (label, probability) in enumerate(expected_answers(target.model)):
        try:
            answer = json.loads(post(target.url, (folder / str(index)).read_bytes(), headers))
        except OSError as error:
            raise SystemExit(f"{target} failed: {error}") from None
        if abs(answer.get(label, -1) - probability) > tolerance:
            raise SystemExit(f"{target.name} gave a wrong answer: {answer}")


def load(target: Target, clients: int, seconds: int) -> dict[str, float]:
    if target.model == "backbone":  # The requests left in the queue at the end must not be a large share.
        clients, seconds = min(clients, 8), 2 * seconds
    return wrk(target.url, *requests_for(target.model, target.name), clients, seconds)


def measure(model: str, arguments) -> tuple[dict, dict]:
    """By server, a figure for each round: the best among that server's settings."""
    rates, delays = (defaultdict(lambda start=start: [start] * arguments.rounds) for start in (0, np.inf))
    with tempfile.TemporaryDirectory() as home, ExitStack() as running:
        entries = []
        for command, folder, targets in servers(Path(home), model):
            if targets[0].name.startswith((OURS, *arguments.only)):
                family = running.enter_context(started(command, folder))
                for target in targets:
                    check_answers(target)
                if targets[0].name.startswith("TorchServe"):
                    load(targets[0], 64, 25)  # The JVM compiles as it runs.
                # An idle peer is frozen, since some poll and would take time from the one being measured.
                frozen = [] if targets[0].name == OURS else family()
                signal_all(frozen, "suspend")
                entries += [(target, frozen) for target in targets]
        for turn in range(arguments.rounds):
            for target, frozen in entries:
                name = target.name
                signal_all(frozen, "resume")
                check_answers(target)
                rates[name][turn] = max(rates[name][turn], load(target, 64, arguments.seconds)["per_second"])
                if not target.waits:
                    delays[name][turn] = load(target, 1, 1)["median_ms"]
                signal_all(frozen, "suspend")
    return rates, delays


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=2)
    parser.add_argument("--models", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--only", nargs="+", default=[""], help="how the names of the peers to run begin")
    parser.add_argument("--chart", type=Path)
    arguments = parser.parse_args()
    models()
    panels = {}
    for model in arguments.models:
        rates, delays = measure(model, arguments)
        names, rows = sorted(rates, key=lambda name: -median(rates[name])), []
        for name in names:
            speed, delay = (median(np.divide(figures[OURS], figures[name])) for figures in (rates, delays))
            rows.append([name, spread(rates[name], 0), f"{speed:.2f}", spread(delays[name], 2), f"{delay:.2f}"])
        header = ["Server", "Requests/s, 64 clients", "Ours / theirs", "Median ms, 1 client", "Ours / theirs"]
        print_table(WORK[model], header, rows)
        panels[WORK[model]] = {name: (median(rates[name]), median(delays[name])) for name in names}
    if arguments.chart:
        draw(dict(list(panels.items())[:2]), arguments.chart)


if __name__ == "__main__":
    main()
