"""An engine maps a float32 batch to named outputs."""

import importlib.util
import math
from pathlib import Path
from typing import Literal, Protocol

import numpy as np

from convserve.errors import BundleError, ConvserveError, missing_extra
from convserve.items import Array
from convserve.limits import MAX_BATCH
from convserve.store.manifest import CPU_ONNX, ONNX, TORCHSCRIPT, Bundle

Device = Literal["auto", "cpu", "cuda"]
Format = Literal["auto", "onnx", "torchscript"]
SMALL_SAMPLE = 3 * 64 * 64  # values
VALUES_IN_CACHE = 25_600  # With more input at once, the activations fall out of a core's cache.
FEWEST_AT_ONCE, MOST_AT_ONCE = 4, 64  # With fewer samples, the weights are read too often.
GPU_DEVICE_FILE = Path("/dev/nvidiactl")  # checked first, since importing torch takes seconds
LOGITS = "logits"  # A model file's first output goes by this name, whatever the file calls it.
PROBE_TOLERANCE = {"float32": 1e-3, "int8": 2e-2}  # Another CPU may round an int8 value the other way.


class Engine(Protocol):
    description: str
    device: str

    def __call__(self, batch: Array) -> dict[str, Array]:
        """Return each output with a row per sample. The batch has the model's shape, so no input can fail it."""


class InSmallBatches:
    """Some imported graphs work at one batch size only."""

    def __init__(self, engine: Engine, size: int) -> None:
        self._engine, self._size = engine, size
        self.description, self.device = engine.description, engine.device

    def __call__(self, batch: Array) -> dict[str, Array]:
        return joined([self._engine(batch[at : at + self._size]) for at in range(0, len(batch), self._size)])


def joined(outputs: list[dict[str, Array]]) -> dict[str, Array]:
    return {name: np.concatenate([part[name] for part in outputs]) for name in outputs[0]}


def within_limit(engine: Engine, bundle: Bundle) -> Engine:
    return InSmallBatches(engine, bundle.manifest.batch_limit) if bundle.manifest.batch_limit else engine


def quickest_batch(engine: Engine, shape: tuple[int, ...], threads: int) -> int:
    """Return how many samples a forward pass should take."""
    if engine.device != "cpu":
        return MAX_BATCH
    return min(MOST_AT_ONCE, threads * max(FEWEST_AT_ONCE, VALUES_IN_CACHE // math.prod(shape)))


def check_probe(engine: Engine, bundle: Bundle) -> None:
    """Catch a wrong engine or device before it answers."""
    manifest, expected = bundle.manifest, np.array(bundle.manifest.probe.logits)
    logits = engine(manifest.probe.inputs(manifest.input.shape, len(expected)))[LOGITS]
    if logits.shape != (len(expected), len(manifest.labels)):
        raise BundleError(f"{bundle} lists {len(manifest.labels)} labels, but has {logits.shape[1]} outputs.")
    tolerance = PROBE_TOLERANCE[manifest.precision] * max(1, np.abs(expected).max())
    agrees = np.abs(logits - expected).max() <= tolerance
    if manifest.tells_unfamiliar:
        agrees &= have_the_same_shape(logits, expected, 10 * PROBE_TOLERANCE[manifest.precision])
    if not agrees:
        raise BundleError(
            f"{bundle} gives other answers with {engine.description} than when it was "
            "exported. Try another --format or --device, or export it again."
        )


def have_the_same_shape(logits: Array, expected: Array, share: float) -> bool:
    """Noise is unfamiliar, so its logits are nearly flat. Compared by their own spread, they can still differ."""
    got, wanted = (values - values.mean(axis=1, keepdims=True) for values in (logits, expected))
    rounding = 1e-5 * max(1, np.abs(expected).max())
    return bool(np.abs(got - wanted).max() <= share * np.abs(wanted).max() + rounding)


def has_a_gpu() -> bool:
    """This is quick, and does not say whether an engine can use it."""
    return GPU_DEVICE_FILE.exists()


def resolve_device(device: str) -> str:
    if device != "auto":
        return device
    if has_a_gpu() and importlib.util.find_spec("torch"):
        import torch

        return "cuda" if torch.cuda.is_available() else "cpu"
    return "cpu"


def can_use_a_gpu(bundle: Bundle, format: Format) -> bool:
    """Only TorchScript runs on one."""
    return format != "onnx" and TORCHSCRIPT in bundle.manifest.files and bundle.manifest.precision != "int8"


def choose_engine(bundle: Bundle, format: Format, device: str) -> tuple[Format, str]:
    """Neither is auto afterwards. By default a CPU runs ONNX, and a GPU runs TorchScript."""
    if device.partition(":")[0] not in ("auto", "cpu", "cuda"):
        raise ConvserveError(f"Unknown device {device!r}. Use auto, cpu or cuda.")
    if can_use_a_gpu(bundle, format):
        device = resolve_device(device)
    elif device.startswith("cuda"):
        raise ConvserveError(_why_not_on_a_gpu(bundle))
    else:
        device = "cpu"
    return format if format != "auto" else "onnx" if device == "cpu" else "torchscript", device


def _why_not_on_a_gpu(bundle: Bundle) -> str:
    if bundle.manifest.precision == "int8":
        return f"{bundle} is int8, which runs on CPUs only. Use a float32 version, or --device auto."
    if TORCHSCRIPT in bundle.manifest.files:
        return "ONNX runs on CPUs only, and CUDA was asked for. Leave out --format, or use --device auto."
    return (
        f"{bundle} holds only ONNX, which runs on CPUs only, and CUDA was asked for. "
        "Use --device auto, or import the PyTorch model that it was exported from."
    )


def open_engine(bundle: Bundle, format: Format, device: str, threads: int) -> Engine:
    """`device` is auto, cpu, cuda or cuda:N."""
    format, device = choose_engine(bundle, format, device)
    if format == "onnx":
        from convserve.engines.onnx import OnnxEngine

        graph = bundle.read(ONNX)  # even if it will not run, so that no damage goes unnoticed
        if CPU_ONNX in bundle.manifest.files:
            graph = bundle.read(CPU_ONNX)
        is_small = math.prod(bundle.manifest.input.shape) <= SMALL_SAMPLE
        return within_limit(OnnxEngine(graph, threads, is_small=is_small), bundle)
    if format != "torchscript":
        raise ConvserveError(f"Unknown format {format!r}. Use auto, onnx or torchscript.")
    if importlib.util.find_spec("torch") is None:
        raise missing_extra("Running TorchScript or using a GPU", "train")
    from convserve.engines.torchscript import TorchScriptEngine

    return within_limit(
        TorchScriptEngine(bundle.read(TORCHSCRIPT), device, threads, bundle.manifest.input.shape), bundle
    )
