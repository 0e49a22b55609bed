"""The same archive in TorchServe, in `convserve serve --mar` and imported, on one core. It takes under 4 minutes.

    python -m benchmarks.archives [--chart docs/images/archives.png]

TorchServe has its logs and system metrics off, which is its fastest. convserve has its defaults, and logs each request.
"""

import argparse
import io
import json
import re
import subprocess
import sys
import tempfile
import time
import warnings
import zipfile
from collections import Counter, defaultdict
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import NamedTuple

from matplotlib.figure import Figure

from .servers import PORTS, post, started, torchserve_arguments, wrk
from .serving import STOCK_HANDLER

THEIRS, AS_IS, IMPORTED = SERVERS = "TorchServe", "convserve, as is", "convserve, imported"
RATE, MEMORY, START = "Requests a second", "Memory, MB", "Start-up, s"
HEADERS = {"Content-Type": "application/octet-stream"}
FUNCTION_HANDLER = """
def handle(data, context):
    return data and [{"bytes": len(row["body"])} for row in data]
"""


class Case(NamedTuple):
    clients: int
    warm_up_seconds: int  # for the JVM's compiler, which matters where the model is quick
    import_flags: list[str] | None


CASES = {
    "resnet18": Case(4, 3, []),
    "lenet": Case(32, 12, ["--input-shape", "1,28,28", "--mean", "0", "--std", "1"]),
    "function": Case(32, 20, None),
}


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

    torch.manual_seed(0)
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
            with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated, and it is what archives hold.
                files["model.pt"] = saved(torch.jit.save, torch.jit.script(network.eval()))
        with zipfile.ZipFile(home / name / "store" / f"{name}.mar", "w") as archive:
            for file, content in (files | {"MAR-INF/MANIFEST.json": json.dumps(manifest)}).items():
                archive.writestr(file, content)
        shape, kind = ((300, 400, 3), "JPEG") if name == "resnet18" else ((28, 28), "PNG")
        for index in range(16):
            pixels = np.random.default_rng(index).integers(0, 256, shape, np.uint8)
            Image.fromarray(pixels).save(home / name / "payloads" / str(index), kind)


@contextmanager
def answering(server: str, folder: Path):
    """Start a server, and once it has answered yield its URL, a function that lists its processes, and the answer."""
    port = next(PORTS)
    serve = ["-m", "convserve", "serve", "--port", port, "--device", "cpu"]
    arguments = {
        THEIRS: torchserve_arguments(folder / "store", port, ["disable_system_metrics=true"], is_quiet=True),
        AS_IS: [*serve, "--mar", folder / "store"],
        IMPORTED: [*serve, "--store", folder / "imported"],
    }
    url = f"http://127.0.0.1:{port}/predictions/{folder.name}"
    with tempfile.TemporaryDirectory() as scratch, started(arguments[server], Path(scratch)) as family:
        yield url, family, ask(url, folder)


def ask(url: str, folder: Path) -> bytes:
    return post(url, (folder / "payloads" / "0").read_bytes(), HEADERS, patience=300)


def cpu_seconds(processes) -> float:
    return sum(sum(process.cpu_times()[:4]) for process in processes)


def megabytes(processes) -> float:
    """Resident memory, with each mapped file counted once. PSS would fall whenever another program maps torch."""
    files, own = Counter(), 0
    for process in processes:
        own += 1024 * int(re.search(r"Pss_Anon: *(\d+)", Path(f"/proc/{process.pid}/smaps_rollup").read_text())[1])
        files |= Counter({area.path: area.rss - area.anonymous for area in process.memory_maps()})
    return (own + files.total()) / 1e6


def measure(server: str, folder: Path, rounds: int, by_cpu_time: bool) -> tuple[dict[str, float], bytes]:
    """Return the better of two starts, the median rate, the memory after that load, and an answer."""
    case, starts, rates = CASES[folder.name], [], []
    for is_last in (False, True):
        began = time.monotonic()
        with answering(server, folder) as (url, family, answer):
            starts.append(cpu_seconds(family()) if by_cpu_time else time.monotonic() - began)
            if not is_last:
                continue
            for seconds in [case.warm_up_seconds if server == THEIRS else 1, *[2] * rounds]:
                before = cpu_seconds(family())
                rate = wrk(url, folder / "payloads", HEADERS, case.clients, seconds)["per_second"]
                rates.append(rate * seconds / (cpu_seconds(family()) - before) if by_cpu_time else rate)
                ask(url, folder)  # It waits behind what wrk left.
            memory = megabytes(family())
    return {RATE: median(rates[1:]), MEMORY: memory, START: min(starts)}, answer


def compare(folder: Path, rounds: int, by_cpu_time: bool) -> dict[str, dict[str, float]]:
    """Return each figure of each server."""
    flags = CASES[folder.name].import_flags
    if flags is not None:
        command = ["import", folder / "store" / f"{folder.name}.mar", "--store", folder / "imported", *flags]
        subprocess.run([sys.executable, "-m", "convserve", *command], check=True, stdout=subprocess.DEVNULL)
    table, answers = defaultdict(dict), {}
    for server in (THEIRS, AS_IS) if flags is None else SERVERS:
        figures, answers[server] = measure(server, folder, rounds, by_cpu_time)
        for title, figure in figures.items():
            table[title][server] = figure
    best = {next(iter(json.loads(answer))) for answer in answers.values()}
    if answers[AS_IS] != answers[THEIRS] or len(best) > 1:
        raise SystemExit(f"The servers answer {folder.name} differently: {answers}")
    return table


def draw_memory(tables: dict[str, dict[str, dict[str, float]]], path: Path) -> None:
    figure = Figure((10, 2), layout="constrained")
    panels = figure.subplots(1, len(tables), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (name, table) in zip(panels, tables.items(), strict=True):
        colours = ["#94a3b8" if server == THEIRS else "#2563eb" for server in table[MEMORY]]
        bars = axes.barh(list(table[MEMORY]), list(table[MEMORY].values()), color=colours)
        axes.bar_label(bars, fmt="{:,.0f} MB", padding=3)
        axes.set(xticks=[], xmargin=0.3)
        axes.set_title(name, loc="left", fontweight="bold")
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    panels[0].invert_yaxis()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archives", nargs="*", default=list(CASES), help=f"Some of {', '.join(CASES)}.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="Count CPU seconds, for a machine that is not idle.")
    parser.add_argument("--chart", type=Path, help="Draw the memory in this file.")
    arguments, tables = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as home:
        write_archives(Path(home))
        print(f"| Archive | Figure | {' | '.join(SERVERS)} |\n|---|---|---|---|---|")
        for name in arguments.archives:
            tables[name] = compare(Path(home, name), arguments.rounds, arguments.cpu_time)
            for title, figures in tables[name].items():
                shown = {server: f"{figure:,.{int(figure < 100)}f}" for server, figure in figures.items()}
                ours = [f"{shown[s]} ({figures[s] / figures[THEIRS]:.2f}x)" if s in shown else "" for s in SERVERS[1:]]
                print(f"| {name} | {title} | {shown[THEIRS]} | {' | '.join(ours)} |", flush=True)
    if arguments.chart:
        draw_memory(tables, arguments.chart)


if __name__ == "__main__":
    main()
