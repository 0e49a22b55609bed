"""How often an imported hub model gives the label that its own library gives.

    python -m benchmarks.imports PHOTOS [--count 300] [--model ORG/NAME ...]

PHOTOS is any folder of photos. Each model is imported with no flag, and gets each file's bytes. Its library reads the
same file with its own preprocessing: timm with its evaluation transform, and Transformers with its pipeline.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
import transformers
from PIL import Image

import convserve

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


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--model", nargs="+", default=MODELS)
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # On a busy machine, more threads spend their time waiting for each other.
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
