"""Training's only use of TorchScript, which is deprecated upstream."""

import io
import warnings
import zipfile
from typing import Any

import onnx
import torch
from torch import nn

jit: Any = torch.jit


def trace(network: nn.Module, example: torch.Tensor) -> bytes:
    with warnings.catch_warnings(action="ignore"):  # what a trace gets wrong, the proof against eager finds
        return _saved(jit.trace(network, example, check_trace=False))


def load(content: bytes) -> nn.Module:
    with warnings.catch_warnings(action="ignore"):
        module: nn.Module = jit.load(io.BytesIO(content), map_location="cpu").eval()
    return module


def to_onnx(module: nn.Module, example: torch.Tensor) -> onnx.ModelProto:
    """The exporter that traces is ten times as quick as the one built on torch.export, and alone reads TorchScript."""
    stream: Any = io.BytesIO()
    names: dict[str, Any] = {"input_names": ["input"], "output_names": ["logits"]}
    free_axes = {"input": {0: "batch"}, "logits": {0: "batch"}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (example,), stream, dynamo=False, dynamic_axes=free_axes, opset_version=18, **names)
    return onnx.load_from_string(stream.getvalue())


def _saved(module: nn.Module) -> bytes:
    """Leave out the debug records, which hold stack traces with paths of the training machine."""
    whole, stripped = io.BytesIO(), io.BytesIO()
    jit.save(module, whole)
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(stripped, "w") as target:
        for name in source.namelist():
            if not name.endswith(".debug_pkl"):
                target.writestr(zipfile.ZipInfo(name), source.read(name))
    return stripped.getvalue()
