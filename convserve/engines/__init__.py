"""Engines take a float32 batch and return logits."""

import importlib.util
from pathlib import Path
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from convserve.errors import ConvserveError, missing_extra
from convserve.store.manifest import CPU_ONNX, ONNX, TORCHSCRIPT, Bundle

Device = Literal["auto", "cpu", "cuda"]
Format = Literal["auto", "onnx", "torchscript"]
GPU_DEVICE_FILE = Path("/dev/nvidiactl")  # checked first, since importing torch takes seconds


class Engine(Protocol):
    description: str

    def __call__(self, batch: NDArray[np.float32]) -> NDArray[np.float32]: ...


class InSmallBatches:
    def __init__(self, engine: Engine, size: int) -> None:
        self._engine, self._size, self.description = engine, size, engine.description

    def __call__(self, batch: NDArray[np.float32]) -> NDArray[np.float32]:
        return np.concatenate([self._engine(batch[at : at + self._size]) for at in range(0, len(batch), self._size)])


def within_limit(engine: Engine, bundle: Bundle) -> Engine:
    return InSmallBatches(engine, bundle.manifest.batch_limit) if bundle.manifest.batch_limit else engine


def resolve_device(device: str) -> str:
    if device != "auto":
        return device
    if GPU_DEVICE_FILE.exists() and importlib.util.find_spec("torch"):
        import torch

        return "cuda" if torch.cuda.is_available() else "cpu"
    return "cpu"


def choose_engine(bundle: Bundle, format: Format, device: str) -> tuple[Format, str]:
    """Neither is auto afterwards. By default a CPU runs ONNX, and a GPU runs TorchScript if the bundle has it."""
    if device.partition(":")[0] not in ("auto", "cpu", "cuda"):
        raise ConvserveError(f"Unknown device {device!r}. Use auto, cpu or cuda.")
    if bundle.manifest.precision == "int8":
        if device.startswith("cuda"):
            raise ConvserveError(f"{bundle} is int8, which runs on CPUs only. Use a float32 version, or --device auto.")
        device = "cpu"
    if format == "onnx" or (format == "auto" and TORCHSCRIPT not in bundle.manifest.files):
        return "onnx", device if device != "auto" else "cuda" if _onnx_has_a_gpu() else "cpu"
    device = resolve_device(device)
    return format if format != "auto" else "onnx" if device == "cpu" else "torchscript", device


def _onnx_has_a_gpu() -> bool:
    if not GPU_DEVICE_FILE.exists():
        return False
    from convserve.engines.onnx import can_use_cuda

    return can_use_cuda()


def open_engine(bundle: Bundle, format: Format, device: str, threads: int) -> Engine:
    """`device` is auto, cpu, cuda or cuda:N."""
    format, device = choose_engine(bundle, format, device)
    if format == "onnx":
        from convserve.engines.onnx import OnnxEngine

        graph = bundle.read(ONNX)  # even if it will not run, so that no damage goes unnoticed
        if device == "cpu" and CPU_ONNX in bundle.manifest.files:
            graph = bundle.read(CPU_ONNX)
        return OnnxEngine(graph, device, threads)
    if format != "torchscript":
        raise ConvserveError(f"Unknown format {format!r}. Use auto, onnx or torchscript.")
    if importlib.util.find_spec("torch") is None:
        raise missing_extra("Running TorchScript or using a GPU", "train")
    from convserve.engines.torchscript import TorchScriptEngine

    return TorchScriptEngine(bundle.read(TORCHSCRIPT), device, threads, bundle.manifest.input.shape)
