"""Public data sets by name, downloaded once through torchvision and kept as .npz."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from convserve.errors import ConvserveError, missing_extra

CLASSES = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST", "cifar10": "CIFAR10"}
# torchvision lists plain-HTTP mirrors for these two. It checks each file's MD5 wherever it comes from.
MIRRORS = {
    "mnist": ["https://ossci-datasets.s3.amazonaws.com/mnist/"],
    "fashion-mnist": ["https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/"],
}


def locate(data: str | Path) -> str | Path:
    """A file or folder of that name comes first."""
    name = str(data).lower()
    if name not in CLASSES or Path(data).exists():
        return data
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "convserve"
    if not (cache / f"{name}.npz").exists():
        arrays = _download(name, cache)
        np.savez(cache / f".{name}.npz", **arrays)
        (cache / f".{name}.npz").replace(cache / f"{name}.npz")
    return cache / f"{name}.npz"


def _download(name: str, cache: Path) -> dict[str, Any]:
    try:
        from torchvision import datasets
    except ImportError:
        raise missing_extra("Downloading a data set", "train") from None
    source = type(CLASSES[name], (getattr(datasets, CLASSES[name]),), {"mirrors": MIRRORS.get(name)})
    arrays: dict[str, Any] = {}
    for split in ("train", "test"):
        try:
            found = source(cache, train=split == "train", download=True)
        except (OSError, RuntimeError) as error:
            raise ConvserveError(
                f"Cannot download {name}: {str(error).strip().splitlines()[-1]}. If this machine is offline, "
                "copy the data set here and give its path instead."
            ) from None
        labels = np.array([str(digit) for digit in range(10)] if name == "mnist" else found.classes)
        arrays |= {f"x_{split}": np.asarray(found.data), f"y_{split}": labels[np.asarray(found.targets)]}
    return arrays
