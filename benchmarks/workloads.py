"""The models and the data that the benchmarks share. They are made once, under runs/benchmarks/."""

import json
import os
import shutil
from pathlib import Path
from statistics import median

import numpy as np
import soundfile
from PIL import Image

import convserve
from convserve import samples
from convserve.reading.options import ReadOptions
from convserve.reading.sources import read
from convserve.store.versions import Store

HOME = Path(os.environ.get("BENCHMARK_HOME", "runs/benchmarks")).resolve()
STORE = HOME / "store"
DIGITS = Path(samples.__file__).parent
PAYLOADS, LARGE_PAYLOADS = 500, 20
SOUND_RATE = 16_000
SMALL = {"arch": "textbook", "widths": "16,32", "kernels": 5, "strides": 1, "padding": 2, "dense": 64}


def made(name: str, make) -> Path:
    """Calls `make` with a path, unless an earlier run has finished doing so."""
    path, staged = HOME / name, HOME / f"staged-{name}"
    if not path.exists():
        HOME.mkdir(parents=True, exist_ok=True)
        shutil.rmtree(staged, ignore_errors=True)
        make(staged)
        staged.rename(path)
    return path


def digits() -> list:
    return [item.value for item in read(DIGITS, ReadOptions(labelled=True, split="train"))]


def signals(count: int, seed: int = 0):
    labels = np.arange(count) % 5
    noise = np.random.default_rng(seed).normal(0, 0.3, (count, 140))
    return (np.sin(np.arange(140) * (1 + labels[:, None]) / 10) + noise).round(6), labels


def photo(seed: int, size=(4000, 3000)) -> Image.Image:
    """Smooth colours under grain, which compresses about as a phone's photo does."""
    random = np.random.default_rng(seed)
    scene = Image.fromarray(random.integers(0, 256, (6, 8, 3), np.uint8)).resize(size, Image.Resampling.BICUBIC)
    grain = random.integers(-9, 10, (size[1], size[0], 1), np.int16)
    return Image.fromarray((np.asarray(scene) + grain).clip(0, 255).astype(np.uint8))


def clips(count: int, seed: int = 0):
    """Seconds of a gliding tone under noise."""
    random, labels, seconds = np.random.default_rng(seed), np.arange(count) % 5, np.arange(SOUND_RATE) / SOUND_RATE
    pitch = (300 + 200 * labels[:, None]) * random.uniform(0.9, 1.1, (count, 1))
    return np.sin(2 * np.pi * pitch * seconds**1.5) / 4 + random.normal(0, 0.02, (count, SOUND_RATE)), labels


def _import_a_tutorials_lenet(store: Path) -> None:
    """Its weights are random, which costs the same."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    first, second = ([nn.Conv2d(*channels, 5), nn.ReLU(), nn.MaxPool2d(2)] for channels in [(1, 20), (20, 50)])
    network = nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(800, 500), nn.ReLU(), nn.Linear(500, 10))
    free_batch = {"input_names": ["input"], "dynamic_axes": {"input": {0: "batch"}}}
    torch.onnx.export(network.eval(), (torch.zeros(1, 1, 28, 28),), HOME / "lenet.onnx", dynamo=False, **free_batch)
    convserve.training.import_model(HOME / "lenet.onnx", "imported", mean=0, std=1, store=store)


def _train(store: Path) -> None:
    where = {"store": store, "runs": HOME / "runs", "epochs": 3, "quiet": True, "device": "cpu"}
    train = convserve.training.train
    x, y = signals(PAYLOADS)
    np.savez(HOME / "signals.npz", x=x, y=y)
    np.savez(HOME / "colours.npz", x=[photo(seed, (32, 32)) for seed in range(200)], y=np.arange(200) % 4)
    train(DIGITS, "lenet", arch="lenet", **where)
    train(DIGITS, "handwriting", handwriting=True, **where)
    train(HOME / "colours.npz", "photos", fit="stretch", **where)
    train(HOME / "signals.npz", "cnn1d", arch="cnn1d", **where)
    train(HOME / "signals.npz", "small", **SMALL, **where)
    for index, (clip, label) in enumerate(zip(*clips(60), strict=True)):
        for kind in ("clips", "pictures"):
            (HOME / kind / str(label)).mkdir(parents=True, exist_ok=True)
        soundfile.write(HOME / f"clips/{label}/{index}.wav", clip, SOUND_RATE)
        photo(index, (320, 240)).save(HOME / f"pictures/{label}/{index}.jpg")
    train(HOME / "clips", "sound", arch="spectrogram", **where)
    train(HOME / "pictures", "backbone", **where | {"epochs": None})
    _import_a_tutorials_lenet(store)
    for name in Store(store).names():  # Only their speed matters, so they serve whatever the gate found.
        Store(store).promote(Store(store).open(name, "1"))
    convserve.training.quantize("lenet", DIGITS / "train-images-idx3-ubyte.gz", store=store)


def models() -> Path:
    """lenet:2 is the int8 version of lenet:1."""
    return made("store", _train)


def payloads(model: str) -> Path:
    """A folder of request bodies, named from 0."""

    def write(folder: Path) -> None:
        folder.mkdir()
        if model == "backbone":
            for index in range(LARGE_PAYLOADS):
                photo(index, (1632, 1224)).save(folder / str(index), "JPEG", quality=90)
        elif model == "sound":
            for index, clip in enumerate(clips(LARGE_PAYLOADS, seed=1)[0]):
                soundfile.write(folder / str(index), clip, SOUND_RATE, format="WAV")
        elif model in ("lenet", "imported"):
            for index, digit in enumerate(digits()[::9][:PAYLOADS]):
                Image.fromarray(digit).save(folder / str(index), "PNG")
        else:
            for index, signal in enumerate(signals(PAYLOADS, seed=1)[0]):
                (folder / str(index)).write_text(json.dumps(signal.tolist()))

    return made(f"payloads-{model}", write)


def spread(values, digits: int) -> str:
    return f"{median(values):,.{digits}f} ({min(values):,.{digits}f}-{max(values):,.{digits}f})"


def print_table(title: str, header: list[str], rows) -> None:
    lines = [header, ["---"] * len(header), *rows]
    print(f"\n{title}\n", *(f"| {' | '.join(map(str, line))} |" for line in lines), sep="\n", flush=True)
