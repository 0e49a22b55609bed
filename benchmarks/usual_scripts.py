"""Batch scoring as it is usually written: usual_scripts.py BUNDLE INPUT OUTPUT

A folder goes through ImageFolder and DataLoader, and a table through pandas. Both run the TorchScript file.
"""

import csv
import json
import os
import sys
from pathlib import Path

import torch


def score_images(model, manifest, folder):
    from torchvision import datasets, transforms

    channels, *size = manifest["input"]["shape"]
    first = [transforms.Grayscale()] if channels == 1 else [transforms.Resize(size)]
    images = datasets.ImageFolder(folder, transforms.Compose([*first, transforms.ToTensor()]))
    loader = torch.utils.data.DataLoader(images, batch_size=256, num_workers=len(os.sched_getaffinity(0)))
    return [path for path, _ in images.samples], torch.cat([model(batch).softmax(1) for batch, _ in loader])


def score_table(model, file):
    import pandas

    table = pandas.read_parquet(file) if file.suffix == ".parquet" else pandas.read_csv(file)
    signals = torch.tensor(table.drop(columns="id").to_numpy("float32"))[:, None]
    return table["id"].tolist(), torch.cat([model(batch).softmax(1) for batch in signals.split(256)])


if __name__ == "__main__":
    bundle, source, output = map(Path, sys.argv[1:])
    model, manifest = torch.jit.load(bundle / "model.pt").eval(), json.loads((bundle / "manifest.json").read_text())
    with torch.inference_mode():
        ids, probabilities = score_images(model, manifest, source) if source.is_dir() else score_table(model, source)
    best, classes = probabilities.max(1)
    with output.open("w", newline="") as file:
        labels = [manifest["labels"][index] for index in classes.tolist()]
        csv.writer(file).writerows([("id", "label", "probability"), *zip(ids, labels, best.tolist(), strict=True)])
