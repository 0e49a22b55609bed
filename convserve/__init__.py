"""Train a LeNet or a 1D-CNN on your own files, then serve it."""

from __future__ import annotations

import importlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from convserve.errors import ConvserveError, InputError

if TYPE_CHECKING:
    from convserve.engines import Device, Format
    from convserve.predictor import Predictor
    from convserve.scoring.job import score

__all__ = ["ConvserveError", "InputError", "load", "score"]

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime would store a device id and report its use


def load(
    name: str, store: str | Path = "model_store", *, device: Device = "auto", format: Format = "auto"
) -> Predictor:
    """Open `NAME` or `NAME:VERSION` from a store."""
    # Imported here so that commands which run no model start quickly.
    from convserve.predictor import Predictor
    from convserve.store.versions import Store

    return Predictor(Store(store).find(name), device=device, format=format)


def __getattr__(name: str) -> Any:
    """`convserve.training` and `convserve.score` load when they are first used."""
    if name == "training":
        return importlib.import_module("convserve.training")
    if name == "score":
        return importlib.import_module("convserve.scoring.job").score
    raise AttributeError(f"module 'convserve' has no attribute {name!r}")
