"""convserve score beside the usual scripts, start-up included.

    python -m benchmarks.scoring [png csv parquet jpeg tiny] [--rounds 3] [--driver [--ray] | --growth]

Rounds alternate, ratios are taken within a round, and the outputs are compared. A job takes a minute or two.
--driver gives the driver's share of the CPU time instead, as driver_share.py defines it. --growth scores ten times the
input, which needs 8 GB of disk.
"""

import argparse
import csv
import io
import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

import numpy as np
import psutil
import pyarrow
import pyarrow.csv
import pyarrow.parquet
from PIL import Image

import convserve

from .workloads import HOME, STORE, digits, made, models, photo, print_table, signals, spread

RIVALS = {"usual_scripts.py": "Usual script", "onnx_scripts.py": "ONNX Runtime script"}


def pngs(count: int) -> Path:
    def write(folder: Path) -> None:
        files = []
        for digit in digits():
            files.append(io.BytesIO())
            Image.fromarray(digit).save(files[-1], "PNG")
        for index in range(count):
            (folder / str(index % 10)).mkdir(parents=True, exist_ok=True)
            (folder / f"{index % 10}/{index:07}.png").write_bytes(files[index % len(files)].getvalue())

    return made(f"pngs-{count}", write)


def jpegs(count: int) -> Path:
    def write(folder: Path) -> None:
        (folder / "all").mkdir(parents=True)
        for index in range(count):
            photo(index).save(folder / f"all/{index:03}.jpg", quality=90)

    return made(f"jpegs-{count}", write)


def table(count: int, suffix: str) -> Path:
    def write(path: Path) -> None:
        values = signals(min(count, 100_000), seed=2)[0]
        part = pyarrow.table({"id": np.arange(len(values))} | {f"t{step}": values[:, step] for step in range(140)})
        opener = pyarrow.csv.CSVWriter if suffix == ".csv" else pyarrow.parquet.ParquetWriter
        with opener(str(path), part.schema) as writer:
            for start in range(0, count, len(values)):
                writer.write_table(part.set_column(0, "id", [np.arange(start, start + len(values))]))

    return made(f"table-{count}{suffix}", write)


def log(count: int) -> Path:
    def write(path: Path) -> None:
        steps, random = np.arange(count), np.random.default_rng(0)
        shaking = steps // 2000 % 2
        columns = {axis: (random.normal(0, 0.1, count) + shaking * np.sin(steps)).round(4) for axis in "xyz"}
        clock = np.datetime64("2026-01-01T00:00:00.000") + 20 * steps
        pyarrow.csv.write_csv(pyarrow.table({"time": clock, **columns, "label": shaking}), str(path))

    return made(f"log-{count}.csv", write)


def run(*command, watch_memory: bool = False) -> tuple[float, float]:
    """Seconds, and the peak of all the job's processes together in MB."""
    start, peak = time.perf_counter(), 0
    with subprocess.Popen([sys.executable, "-Wignore", *map(str, command)], stdout=subprocess.DEVNULL) as process:
        while watch_memory and process.poll() is None:
            with suppress(psutil.Error):
                parent = psutil.Process(process.pid)
                peak = max(peak, sum(member.memory_info().rss for member in [parent, *parent.children()]))
            time.sleep(0.1)
    if process.returncode:
        raise SystemExit(f"{command} failed.")
    return time.perf_counter() - start, peak / 1e6


def ours(model: str, source: Path, **watch) -> tuple[float, float]:
    flags = ["--output", HOME / "ours.csv", "--overwrite", "--store", STORE, "--device", "cpu"]
    return run("-m", "convserve", "score", model, source, *flags, **watch)


def check_outputs(tolerance: float) -> None:
    found = [list(csv.DictReader((HOME / name).read_text().splitlines())) for name in ("ours.csv", "usual.csv")]
    for mine, theirs in zip(*found, strict=True):
        if (
            not theirs["id"].endswith(mine["id"])
            or abs(float(mine["probability"]) - float(theirs["probability"])) > tolerance
        ):
            raise SystemExit(f"The outputs differ: {mine}, {theirs}")


JOBS = {
    "png": ("60,000 PNG files, LeNet", "lenet", lambda: pngs(60_000)),
    "csv": ("300,000 CSV rows, two-convolution 1D-CNN", "small", lambda: table(300_000, ".csv")),
    "parquet": ("300,000 Parquet rows, two-convolution 1D-CNN", "small", lambda: table(300_000, ".parquet")),
    "jpeg": ("100 JPEGs of 12 megapixels, `cnn2d`", "photos", lambda: jpegs(100)),
    "tiny": ("10 CSV rows", "small", lambda: table(10, ".csv")),
}


def theirs(script: str, model: str, source: Path) -> float:
    seconds, _ = run(Path(__file__).with_name(script), STORE / model / "1", source, HOME / "usual.csv")
    check_outputs(0.02 if model == "photos" else 1e-4)  # the script decodes a photo at full size
    return seconds


def compare(jobs: list[str], rounds: int) -> None:
    rows = []
    for title, model, make in map(JOBS.get, jobs):
        source = make()
        times = [[ours(model, source)[0], *(theirs(rival, model, source) for rival in RIVALS)] for _ in range(rounds)]
        mine, *others = np.transpose(times)
        rows.append([title, spread(mine, 2)])
        for other in others:
            rows[-1] += [spread(other, 2), f"{median(other / mine):.1f}"]
    rivals = [column for name in RIVALS.values() for column in (f"{name}, s", "Times as fast")]
    print_table("Batch scoring", ["Job", "convserve, s", *rivals], rows)


def driver_share(jobs: list[str], rounds: int, on_ray: bool) -> None:
    rows = []
    for title, model, make in map(JOBS.get, jobs):
        command = [sys.executable, "-m", "benchmarks.driver_share", STORE, model, make(), HOME / "ours.csv"]
        printed = [subprocess.check_output(command + ["ray"] * on_ray).splitlines()[-1] for _ in range(rounds)]
        driver, everyone = np.transpose([[seconds["driver"], seconds["all"]] for seconds in map(json.loads, printed)])
        rows.append([title, spread(driver, 2), spread(everyone, 2), f"{median(driver / everyone):.1%}"])
    title = f"The driver's share of the CPU time, {'on Ray' if on_ray else 'on one machine'}"
    print_table(title, ["Job", "Driver, s", "All processes, s", "Share"], rows)


def growth() -> None:
    if not (STORE / "log").exists():
        convserve.training.train(log(40_000), "log", window=128, epochs=3, quiet=True, store=STORE, runs=HOME / "runs")
    jobs = {
        "60,000 PNG files": ("lenet", pngs, 60_000),
        "300,000 CSV rows": ("small", lambda count: table(count, ".csv"), 300_000),
        "300,000 Parquet rows": ("small", lambda count: table(count, ".parquet"), 300_000),
        "A log of 1,000,000 dated steps": ("log", log, 1_000_000),
    }
    rows = []
    for title, (model, make, count) in jobs.items():
        (seconds, peak), large = (ours(model, source, watch_memory=True) for source in [make(count), make(10 * count)])
        rows.append([title, f"{seconds:.1f}", f"{peak:.0f}", f"{large[0] / seconds:.1f}", f"{large[1] / peak:.2f}"])
    print_table("Ten times the input", ["Job", "Seconds", "Peak MB", "Time, x", "Memory, x"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument("--driver", action="store_true")
    parser.add_argument("--ray", action="store_true")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--growth", action="store_true")
    arguments = parser.parse_args()
    if not set(arguments.jobs) <= set(JOBS):
        parser.error(f"The jobs are {', '.join(JOBS)}.")
    models()
    if arguments.growth:
        growth()
    elif arguments.driver or arguments.ray:
        driver_share(arguments.jobs, arguments.rounds, arguments.ray)
    else:
        compare(arguments.jobs, arguments.rounds)
