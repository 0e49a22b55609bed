"""convserve on a GPU: the engine and fine-tuning beside plain torch, and the device that scoring chooses.

    python -m benchmarks.gpu [engine] [tuning] [scoring]

Ours runs in float32. Plain torch may use TF32 in its convolutions, as it does by default.
Rounds alternate, and ratios are taken within a round.
"""

import os
import subprocess
import sys
import time
import warnings
from statistics import median

import numpy as np
import timm
import torch
from convserve.training.choice import DEFAULT_BACKBONE
from convserve.training.data.spool import Spool, SpooledSamples
from convserve.training.learning.loop import Inputs, Trainer, image_lesson, tune_process
from convserve.training.networks.backbones import features_of
from convserve.training.networks.pretrained import Pretrained
from convserve.training.options import Options
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

import convserve

from .workloads import HOME, STORE, digits, made, models, photo, print_table, spread

MODELS = {
    "lenet": "LeNet",
    "handwriting": "`cnn2d`",
    "small": "Two-convolution 1D-CNN",
    "cnn1d": "`cnn1d`",
    "sound": "`spectrogram`",
    "backbone": "The photo model",
}
ROUNDS, CALLS = 5, 100
PICTURES, CLASSES, SIDE, BATCH, EPOCHS = 1600, 4, 224, 16, 2


def seconds(run, *arguments) -> float:
    start = time.perf_counter()
    run(*arguments)
    return time.perf_counter() - start


def plain_torchscript(name: str):
    with warnings.catch_warnings(action="ignore"):
        module = torch.jit.load(STORE / name / "1/model.pt", "cuda").eval()

    @torch.inference_mode()
    def run(batch):
        return module(torch.from_numpy(batch).cuda()).cpu().numpy()

    return run


def engine() -> None:
    """A NumPy batch goes in, and NumPy logits come out."""
    rows = []
    for name, title in MODELS.items():
        ours, on_cpu = (convserve.load(name, STORE, device=device) for device in ("cuda", "cpu"))
        plain = plain_torchscript(name)
        for size in (1, 32):
            batches = list(np.random.default_rng(size).random((10, size, *ours.contract.shape), np.float32))
            for batch in batches:  # This also lets the JIT optimise.
                expected = on_cpu.engine(batch)["logits"]
                np.testing.assert_allclose(ours.engine(batch)["logits"], expected, atol=1e-3)
                np.testing.assert_allclose(plain(batch), expected, atol=0.1)
            batches *= CALLS // len(batches)
            runs = [ours.engine, plain] * ROUNDS
            medians = [1e6 * median(seconds(run, batch) for batch in batches) for run in runs]
            mine, theirs = np.array(medians[::2]), np.array(medians[1::2])
            rows.append([title, size, spread(mine, 0), spread(theirs, 0), f"{median(theirs / mine):.1f}"])
    print_table("The engine", ["Model", "Batch", "convserve, µs", "Plain TorchScript, µs", "Times as fast"], rows)


def pictures():
    def write(folder) -> None:
        for index in range(PICTURES):
            (folder / str(index % CLASSES)).mkdir(parents=True, exist_ok=True)
            photo(index, (320, 240)).save(folder / f"{index % CLASSES}/{index}.jpg")

    return made("tuning-pictures", write)


def our_tuning():
    """The pictures are decoded beforehand, as `train` does once for all its stages."""
    tune_process()
    frozen = Pretrained.named(DEFAULT_BACKBONE, print).build((SIDE, SIDE), CLASSES)
    backbone = features_of(frozen).backbone.model_copy(update={"has_grid": False, "evens_light": True})
    network, options = backbone.build(CLASSES).cuda(), Options(epochs=EPOCHS, batch_size=BATCH, lr=1e-3)

    samples, files = SpooledSamples((3, SIDE, SIDE), Spool(None)), ImageFolder(pictures()).samples
    for path, _ in files:
        samples.append(np.asarray(Image.open(path).resize((SIDE, SIDE))).transpose(2, 0, 1) / np.float32(255))
    x = Inputs(samples, np.arange(PICTURES), torch.device("cuda"))
    y = torch.tensor([label for _, label in files]).cuda()

    def run() -> None:
        torch.backends.cudnn.allow_tf32 = False
        list(Trainer(network, x, y, options, image_lesson(network, x, options)).run())

    return run


def plain_tuning():
    """The usual loop, whose loader has eight processes to decode ahead of it."""
    model = timm.create_model(DEFAULT_BACKBONE, num_classes=CLASSES).cuda()
    changes = transforms.Compose([transforms.RandomResizedCrop(SIDE, (0.8, 1)), transforms.ToTensor()])
    workers = {"num_workers": 8, "pin_memory": True, "persistent_workers": True}
    loader = DataLoader(ImageFolder(pictures(), changes), BATCH, shuffle=True, **workers)
    optimiser = torch.optim.AdamW(model.parameters(), 1e-3)

    def run() -> None:
        torch.backends.cudnn.allow_tf32 = True
        for _ in range(EPOCHS):
            for x, y in loader:
                optimiser.zero_grad()
                logits = model(x.cuda(non_blocking=True))
                torch.nn.functional.cross_entropy(logits, y.cuda(non_blocking=True)).backward()
                optimiser.step()
        torch.cuda.synchronize()

    return run


def tuning() -> None:
    """Only the steps are timed, after a round that warms cuDNN. A command also reads, cross-validates and exports."""
    runs = our_tuning(), plain_tuning()
    mine, theirs = np.transpose([list(map(seconds, runs)) for _ in range(4)][1:])
    rates = [spread(PICTURES * EPOCHS / taken, 0) for taken in (mine, theirs)]
    header = ["convserve, pictures/s", "Plain torch, pictures/s", "Times as fast"]
    print_table("Fine-tuning", header, [[*rates, f"{median(theirs / mine):.1f}"]])


def scoring() -> None:
    def write_digits(folder) -> None:
        folder.mkdir()
        np.save(folder / "digits.npy", np.resize(np.array(digits()), (400_000, 28, 28)))

    def link_pictures(folder) -> None:
        folder.mkdir()
        for index, path in enumerate(sorted(pictures().rglob("*.jpg")) * 10):
            os.link(path, folder / f"{index}.jpg")

    jobs = {
        "400,000 images in an array, LeNet": ("lenet", made("many-digits", write_digits) / "digits.npy"),
        f"{10 * PICTURES:,} small JPEGs, the photo model": ("backbone", made("many-pictures", link_pictures)),
    }
    for title, (name, source) in jobs.items():
        command = [sys.executable, "-m", "convserve", "score", name, source, "--store", STORE, "--overwrite"]
        command += ["--output", HOME / "scores.csv", "--device"]
        times, chosen = {"cpu": [], "cuda": [], "auto": []}, set()
        for device in [*times] * 2:
            start = time.perf_counter()
            said = subprocess.run([*command, device], check=True, capture_output=True, text=True).stderr
            times[device].append(time.perf_counter() - start)
            if device == "auto":
                chosen.add("cuda" if "Scoring on cuda" in said else "cpu")
        row = [title, *(spread(taken, 1) for taken in times.values()), ", ".join(sorted(chosen))]
        print_table(
            f"Scoring, with {os.cpu_count()} cores", ["Job", "`cpu`, s", "`cuda`, s", "`auto`, s", "It chose"], [row]
        )


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("torch finds no GPU.")
    models()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    parts = {"engine": engine, "tuning": tuning, "scoring": scoring}
    for name in sys.argv[1:] or parts:
        parts[name]()


if __name__ == "__main__":
    main()
