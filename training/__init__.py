"""Training, export, import and inspection. Each function loads torch on first use, so listing commands stays quick."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

from convserve.errors import missing_extra

if TYPE_CHECKING:
    from .exporting import export
    from .importing import import_model
    from .inspection import inspect
    from .run import train

__all__ = ["export", "import_model", "inspect", "train"]
_MODULES = {"export": ".exporting", "import_model": ".importing", "inspect": ".inspection", "train": ".run"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if not all(map(importlib.util.find_spec, ("torch", "onnx", "onnxscript", "safetensors", "tensorboard"))):
        raise missing_extra("Training, importing or inspecting", "train")
    return getattr(importlib.import_module(_MODULES[name], __name__), name)
