"""Batch scoring by someone who knows ONNX Runtime: onnx_scripts.py BUNDLE INPUT OUTPUT

Torch is never imported. A folder is shared among a process for each core, which decodes with Pillow. A table is read by
PyArrow on every core. Both run the plain ONNX file.
"""

import csv
import json
import multiprocessing
import os
import sys
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnxruntime

BATCH = 64
CORES = len(os.sched_getaffinity(0))


@cache
def session(bundle, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(bundle / "model.onnx", options)


def logits_of_images(bundle, shape, paths):
    from PIL import Image

    images = (Image.open(path).convert("L" if shape[0] == 1 else "RGB") for path in paths)
    pixels = np.array([image.resize(shape[:0:-1], Image.Resampling.BILINEAR) for image in images], np.float32)
    batch = pixels.reshape(-1, *shape[1:], shape[0]).transpose(0, 3, 1, 2) / np.float32(255)
    return session(bundle, 1).run(None, {"input": batch})[0]


def score_images(bundle, manifest, folder):
    paths = sorted(f"{parent}/{name}" for parent, _, names in os.walk(folder) for name in names)
    size = min(BATCH, -(-len(paths) // CORES))
    batches = [paths[start : start + size] for start in range(0, len(paths), size)]
    with multiprocessing.get_context("fork").Pool(CORES) as pool:
        return paths, pool.map(partial(logits_of_images, bundle, manifest["input"]["shape"]), batches)


def score_table(bundle, file):
    import pyarrow.csv
    import pyarrow.parquet

    table = pyarrow.parquet.read_table(file) if file.suffix == ".parquet" else pyarrow.csv.read_csv(file)
    signals = np.array([column.to_numpy() for column in table.drop_columns("id").columns], np.float32).T[:, None]
    batches = (signals[start : start + 4 * BATCH] for start in range(0, len(signals), 4 * BATCH))
    return table["id"].to_pylist(), [session(bundle, CORES).run(None, {"input": batch})[0] for batch in batches]


if __name__ == "__main__":
    bundle, source, output = map(Path, sys.argv[1:])
    manifest = json.loads((bundle / "manifest.json").read_text())
    ids, batches = score_images(bundle, manifest, source) if source.is_dir() else score_table(bundle, source)
    logits = np.concatenate(batches)
    best = 1 / np.exp(logits - logits.max(1, keepdims=True)).sum(1)
    with output.open("w", newline="") as file:
        labels = [manifest["labels"][index] for index in logits.argmax(1).tolist()]
        csv.writer(file).writerows([("id", "label", "probability"), *zip(ids, labels, best.tolist(), strict=True)])
