"""Training's only use of TorchScript, which is deprecated upstream."""

import io
import warnings
import zipfile
from typing import Any

import torch
from torch import nn

jit: Any = torch.jit


def trace(network: nn.Module, example: torch.Tensor) -> bytes:
    with warnings.catch_warnings(action="ignore"):  # what a trace gets wrong, the proof against eager finds
        return _saved(jit.trace(network, example))


def chain(*modules: nn.Module) -> bytes:
    """Scripted, which keeps the branches and loops of a loaded module."""
    with warnings.catch_warnings(action="ignore"):
        return _saved(jit.script(nn.Sequential(*modules).eval()))


def load(content: bytes) -> nn.Module:
    with warnings.catch_warnings(action="ignore"):
        module: nn.Module = jit.load(io.BytesIO(content), map_location="cpu").eval()
    return module


def to_onnx(module: nn.Module, example: torch.Tensor) -> bytes:
    """Only the older exporter reads TorchScript."""
    stream: Any = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module,
            (example,),
            stream,
            dynamo=False,
            input_names=["x"],
            dynamic_axes={"x": {0: "batch"}},
            opset_version=17,
        )
    return bytes(stream.getvalue())


def _saved(module: nn.Module) -> bytes:
    """Without the debug records, which hold stack traces with paths of the training machine."""
    whole, stripped = io.BytesIO(), io.BytesIO()
    jit.save(module, whole)
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(stripped, "w") as target:
        for name in source.namelist():
            if not name.endswith(".debug_pkl"):
                target.writestr(zipfile.ZipInfo(name), source.read(name))
    return stripped.getvalue()
