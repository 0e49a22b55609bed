"""Engines take a float32 batch and return logits."""

import importlib.util
from pathlib import Path
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from convserve.bundle.manifest import CPU_ONNX, ONNX, TORCHSCRIPT, Bundle
from convserve.errors import ConvserveError, missing_extra

Device = Literal["auto", "cpu", "cuda"]
Format = Literal["auto", "onnx", "torchscript"]


class Engine(Protocol):
    description: str

    def __call__(self, batch: NDArray[np.float32]) -> NDArray[np.float32]: ...


class InSmallBatches:
    def __init__(self, engine: Engine, size: int) -> None:
        self._engine, self._size, self.description = engine, size, engine.description

    def __call__(self, batch: NDArray[np.float32]) -> NDArray[np.float32]:
        return np.concatenate([self._engine(batch[at : at + self._size]) for at in range(0, len(batch), self._size)])


def resolve_device(device: str) -> str:
    if device != "auto":
        return device
    # The device file is checked first because importing torch takes seconds.
    if Path("/dev/nvidiactl").exists() and importlib.util.find_spec("torch"):
        import torch

        return "cuda" if torch.cuda.is_available() else "cpu"
    return "cpu"


def open_engine(bundle: Bundle, format: Format, device: str, threads: int) -> Engine:
    """`device` is auto, cpu, cuda or cuda:N. By default a CPU runs ONNX and a GPU runs TorchScript."""
    device = "cpu" if (format, device) == ("onnx", "auto") else resolve_device(device)
    if device.partition(":")[0] not in ("cpu", "cuda"):
        raise ConvserveError(f"Unknown device {device!r}. Use auto, cpu or cuda.")
    if format == "auto":
        format = "torchscript" if device != "cpu" and TORCHSCRIPT in bundle.manifest.files else "onnx"
    if format == "onnx":
        from convserve.engines.onnx import OnnxEngine

        file = CPU_ONNX if device == "cpu" and CPU_ONNX in bundle.manifest.files else ONNX
        return OnnxEngine(bundle.read(file), device, threads)
    if format != "torchscript":
        raise ConvserveError(f"Unknown format {format!r}. Use auto, onnx or torchscript.")
    if importlib.util.find_spec("torch") is None:
        raise missing_extra("Running TorchScript or using a GPU", "train")
    from convserve.engines.torchscript import TorchScriptEngine

    return TorchScriptEngine(bundle.read(TORCHSCRIPT), device, threads)
