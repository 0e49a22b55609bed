"""Test accuracy and wall time of `convserve train` with default settings, over several seeds.

    python -m benchmarks.accuracy DATA [--seeds 0 1 2] [--only mnist ucr/Coffee ...] [--flags='--arch lenet']

DATA holds any of mnist/, fashion-mnist/, cifar10/{train,test}/CLASS/, ucr/SET/, uea/SET/,
photos/SET/{train,test}/CLASS/ and recordings/{spoken-digits,bearings,watch}/{train,test}/. Photos and recordings also
get a simple baseline.
"""

import argparse
import json
import math
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import convserve
from convserve.predictor import Predictor
from convserve.store.versions import Store

from . import frozen_features

CONVSERVE = [sys.executable, "-m", "convserve"]
RECORDINGS: dict[str, dict[str, Any]] = {
    "recordings/spoken-digits": {"label": r"^(\d)_"},
    "recordings/bearings": {"label": r"^(.+)_\d", "window": 1024},
    "recordings/watch": {"label": "1", "id": "0", "window": 100},
}


def measure(data: Path, seed: int, flags: list[str], label: list[str]) -> tuple[dict[str, float], float]:
    """The time is the whole command's: start-up, reading, training and export."""
    with tempfile.TemporaryDirectory() as home:
        start = time.perf_counter()
        train = [*CONVSERVE, "train", data, "--name", "m", "--seed", str(seed), *flags]
        subprocess.run(train, cwd=home, check=True, stdout=subprocess.DEVNULL)
        seconds = time.perf_counter() - start
        evaluate = [*CONVSERVE, "evaluate", "m:1", data, "--json", *label]
        result = json.loads(subprocess.check_output(evaluate, cwd=home))
        result |= Store(Path(home, "model_store")).open("m", "1").manifest.metrics
        if data.parent.name == "photos":
            result |= milliseconds(Path(home, "model_store"), sorted(data.glob("test/*/*"))[::4])
        return result, seconds


def baseline(data: Path, options: dict[str, Any]) -> str:
    command = [sys.executable, "-m", "benchmarks.signal_baseline", str(data), json.dumps(options)]
    return subprocess.check_output(command, text=True).strip()


def milliseconds(store: Path, files: list[Path]) -> dict[str, float]:
    """Take the median for one picture at a time on one core: of the model alone, and with decoding and resizing."""
    predictor = Predictor(convserve.load("m", store).bundle, device="cpu", threads=1)
    sample = predictor.bundle.manifest.probe.inputs(predictor.contract.shape, 1)
    times = []
    for content in map(Path.read_bytes, files):
        start = time.perf_counter()
        predictor.engine(sample)
        middle = time.perf_counter()
        predictor.predict(content)
        times.append((middle - start, time.perf_counter() - middle))
    model, whole = (1000 * statistics.median(column) for column in zip(*times, strict=True))
    return {"model_ms": model, "whole_ms": whole}


def photo_table(sets: list[Path], seeds: list[int], flags: list[str]) -> None:
    print("| Photos | Accuracy, % | By seed | Baseline, % | Seconds | ms an image | With decoding | Foretold |")
    print("|---|---|---|---|---|---|---|---|")
    for data in sets:
        results, seconds = zip(*(measure(data, seed, flags, []) for seed in seeds), strict=True)
        scores = [100 * result["accuracy"] for result in results]
        cells = [data.name, spread(scores), " ".join(f"{score:.2f}" for score in scores)]
        cells += [f"{100 * frozen_features.accuracy(data):.2f}", " ".join(f"{each:.0f}" for each in seconds)]
        cells += [f"{statistics.median(result[key] for result in results):.1f}" for key in ("model_ms", "whole_ms")]
        print(f"| {' | '.join(cells)} | {foretold(results)} |", flush=True)


def foretold(results: Sequence[dict[str, float]]) -> str:
    """Give each run's validation accuracy and interval, which it printed without a look at the test part."""
    names = ("validation_accuracy", "validation_accuracy_low", "validation_accuracy_high")
    return ", ".join(
        "{:.1f} ({:.1f} to {:.1f})".format(*(100 * result.get(name, math.nan) for name in names)) for result in results
    )


def spread(values: list[float]) -> str:
    return f"{statistics.mean(values):.2f} ± {statistics.stdev(values) if len(values) > 1 else 0:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--only", nargs="+", default=[""], help="prefixes of the sets to run")
    parser.add_argument("--flags", default="", help="passed on to convserve train")
    arguments = parser.parse_args()
    root = arguments.data.absolute()
    sets = [root / name for name in ("mnist", "fashion-mnist", "cifar10", *RECORDINGS)] + sorted(
        root.glob("u[ce][ra]/*")
    )
    photos = [data for data in root.glob("photos/*/") if f"photos/{data.name}".startswith(tuple(arguments.only))]
    if photos:
        photo_table(sorted(photos), arguments.seeds, shlex.split(arguments.flags))
        if all(prefix.startswith("photos") for prefix in arguments.only):
            return
    archives: dict[str, list[list[float]]] = {}
    print("| Set | Accuracy, % | By seed | Calibration error, % | Longest run, s | Baseline, % | Foretold |")
    print("|---|---|---|---|---|---|---|")
    for data in sets:
        name = data.relative_to(root).as_posix()
        if data.is_dir() and name.startswith(tuple(arguments.only)):
            options = RECORDINGS.get(name, {})
            flags = [f"--{flag}={value}" for flag, value in options.items()] + shlex.split(arguments.flags)
            label = [flag for flag in flags if flag.startswith("--label=")]
            runs = [measure(data, seed, flags, label) for seed in arguments.seeds]
            scores = [100 * result["accuracy"] for result, _ in runs]
            error = 100 * statistics.mean(result["calibration_error"] for result, _ in runs)
            each = " ".join(f"{score:.2f}" for score in scores)
            longest, simple = max(seconds for _, seconds in runs), baseline(data, options) if options else ""
            cells = [name, spread(scores), each, f"{error:.1f}", f"{longest:.0f}", simple]
            print(f"| {' | '.join(cells)} | {foretold([result for result, _ in runs])} |", flush=True)
            if name.startswith(("ucr/", "uea/")):
                archives.setdefault(data.parent.name, []).append(scores)
    for archive, table in archives.items():
        means = [statistics.mean(seed) for seed in zip(*table, strict=True)]
        print(
            f"| mean of {len(table)} in {archive} | {spread(means)} | {' '.join(f'{m:.2f}' for m in means)} | | | | |"
        )


if __name__ == "__main__":
    main()
