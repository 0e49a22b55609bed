"""Training, export, import, quantisation and inspection. Each loads torch on first use, so the CLI starts quickly."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

from convserve.errors import missing_extra

if TYPE_CHECKING:
    from .exporting.bundles import export
    from .exporting.quantizing import quantize
    from .importing.bundles import import_model
    from .inspection import inspect
    from .run import train

__all__ = ["export", "import_model", "inspect", "quantize", "train"]
_MODULES = {
    "export": ".exporting.bundles",
    "import_model": ".importing.bundles",
    "inspect": ".inspection",
    "quantize": ".exporting.quantizing",
    "train": ".run",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if not all(map(importlib.util.find_spec, ("torch", "onnx", "onnxscript", "safetensors", "tensorboard", "timm"))):
        raise missing_extra("Training, importing, quantising or inspecting", "train")
    return getattr(importlib.import_module(_MODULES[name], __name__), name)
