"""Train a LeNet or a 1D-CNN on your own files, then serve it."""

from __future__ import annotations

import importlib
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from convserve.errors import ConvserveError, InputError

if TYPE_CHECKING:
    from convserve.engines import Device, Format
    from convserve.predictor import Predictor

__all__ = ["ConvserveError", "InputError", "load"]


def load(
    name: str, store: str | Path = "model_store", *, device: Device = "auto", format: Format = "auto"
) -> Predictor:
    """Open `NAME` or `NAME:VERSION` from a store."""
    # Imported here so that commands which run no model start quickly.
    from convserve.bundle.store import Store
    from convserve.predictor import Predictor

    return Predictor(Store(store).find(name), device=device, format=format)


def __getattr__(name: str) -> ModuleType:
    """Let `convserve.training` work after a plain `import convserve`, without loading torch up front."""
    if name == "training":
        return importlib.import_module("convserve.training")
    raise AttributeError(f"module 'convserve' has no attribute {name!r}")
