"""How often an imported hub model gives the label that its own library gives.

    python -m benchmarks.imports PHOTOS [--count 300] [--model ORG/NAME ...]
    python -m benchmarks.imports --speed [--rounds 7]

PHOTOS is any folder of photos. Each model is imported with no flag, and gets each file's bytes. Its library reads the
same file with its own preprocessing: timm with its evaluation transform, and Transformers with its pipeline.

--speed times an imported ResNet-18 and LeNet on one core, as served and as plain ONNX Runtime, in alternating rounds.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
import timm
import torch
import transformers
from PIL import Image

import convserve
from convserve.engines import LOGITS
from convserve.predictor import Predictor

from .workloads import STORE, made, models, print_table, spread

MODELS = ["timm/resnet18.a1_in1k", "microsoft/resnet-50"]


def by_timm(name, photos):
    network = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    with torch.inference_mode():
        return [network(transform(Image.open(photo).convert("RGB"))[None])[0].softmax(0).numpy() for photo in photos]


def by_transformers(name, photos):
    classify = transformers.pipeline("image-classification", name, device="cpu")
    classes = classify.model.config.num_labels
    classify.model.config.id2label = {index: index for index in range(classes)}  # Some classes share a name.
    rankings = [classify(str(photo), top_k=classes) for photo in photos]
    return [[entry["score"] for entry in sorted(ranking, key=lambda entry: entry["label"])] for ranking in rankings]


def by_convserve(name, photos):
    with tempfile.TemporaryDirectory() as store:
        convserve.training.import_model(f"hf:{name}", "model", store=store)
        model = convserve.load("model", store, device="cpu")
        answers = [model.predict(photo.read_bytes(), top_k=len(model.labels)) for photo in photos]
    return [[answer[label] for label in model.labels] for answer in answers]


def milliseconds(run, batch) -> float:
    start, count = time.perf_counter(), 0
    while (spent := time.perf_counter() - start) < 0.3:
        run(batch)
        count += len(batch)
    return 1000 * spent / count


def speed_rows(title, bundle, rounds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(bundle.read("model.onnx"), options)
    served = Predictor(bundle, device="cpu", threads=1).engine
    runs = [lambda x: served(x)[LOGITS], lambda x: session.run(None, {session.get_inputs()[0].name: x})[0]]
    for size in (1, 32):
        batch = bundle.manifest.probe.inputs(bundle.manifest.input.shape, size)
        difference = np.abs(runs[0](batch) - runs[1](batch)).max()
        ours, plain = np.transpose([[milliseconds(run, batch) for run in runs] for _ in range(rounds)])
        yield [title, size, spread(ours, 3), spread(plain, 3), f"{np.median(plain / ours):.2f}", f"{difference:.0e}"]


def speed(rounds):
    resnet = made("resnet", lambda store: convserve.training.import_model(f"hf:{MODELS[0]}", "resnet", store=store))
    models()
    bundles = {"ResNet-18": convserve.load("resnet", resnet).bundle, "LeNet": convserve.load("imported", STORE).bundle}
    header = ["Model", "Batch", "As served, ms a sample", "Plain, ms", "Times as fast", "Largest difference in a logit"]
    rows = [row for title, bundle in bundles.items() for row in speed_rows(title, bundle, rounds)]
    print_table("Imported models on one core", header, rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path, nargs="?")
    parser.add_argument("--speed", action="store_true")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--model", nargs="+", default=MODELS)
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # On a busy machine, more threads spend their time waiting for each other.
    if arguments.speed:
        speed(arguments.rounds)
        return
    if not arguments.photos:
        parser.error("Give PHOTOS or --speed.")
    found = sorted(path for path in arguments.photos.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
    if not found:
        parser.error(f"{arguments.photos} holds no JPEG or PNG files.")
    photos = [found[index] for index in np.random.default_rng(0).permutation(len(found))[: arguments.count]]
    print("| Model | Same label | Largest difference in a probability |\n|---|---|---|")
    for name in arguments.model:
        by_library = by_timm if name.startswith("timm/") else by_transformers
        ours, theirs = np.array(by_convserve(name, photos)), np.array(by_library(name, photos))
        same = int((ours.argmax(axis=1) == theirs.argmax(axis=1)).sum())
        print(f"| {name} | {same} of {len(photos)} | {np.abs(ours - theirs).max():.1g} |", flush=True)


if __name__ == "__main__":
    main()
