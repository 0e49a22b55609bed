"""The runtime's only use of TorchScript, which is deprecated upstream."""

import io
import warnings
from contextlib import nullcontext, suppress
from typing import Any

import torch

from convserve.engines import LOGITS
from convserve.engines.cuda_graphs import SIZES, TURN, CudaGraphs
from convserve.errors import ConvserveError
from convserve.items import Array

ALLOW_TF32 = 12  # its place among a convolution's arguments


def torch_device(device: str) -> torch.device:
    if device != "cpu":
        if not torch.cuda.is_available():
            raise ConvserveError("CUDA was asked for, but torch finds no GPU. Use --device cpu or auto.")
        # TF32 keeps three digits, so answers would differ from the CPU's.
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    return torch.device(device)


def _without_tf32(module: Any) -> Any:
    """A trace records allow_tf32=True in each convolution, where it overrides torch's setting."""
    frozen = torch.jit.freeze(module)
    for node in frozen.graph.findAllNodes("aten::_convolution"):
        if node.inputsSize() > ALLOW_TF32:
            refusal = frozen.graph.insertConstant(False)
            refusal.node().moveBefore(node)
            node.replaceInput(ALLOW_TF32, refusal)
    return frozen


class TorchScriptEngine:
    def __init__(self, model: bytes, device: str, threads: int, shape: tuple[int, ...] | None = None) -> None:
        """On a GPU, a sample's `shape` lets the work be recorded as CUDA graphs."""
        self._device, self._graphs = torch_device(device), None
        torch.set_num_threads(threads)
        self.description, self.device = f"TorchScript on {device}", device
        with warnings.catch_warnings():
            warnings.filterwarnings(
                "ignore", message="`torch.jit.*(deprecated|not supported)|Synchronization debug mode"
            )
            loaded = torch.jit.load(io.BytesIO(model), map_location=self._device).eval()  # type: ignore[no-untyped-call]
            self._module = loaded if device == "cpu" else _without_tf32(loaded)
            if device != "cpu" and shape:
                with suppress(RuntimeError):
                    fused = torch.jit.optimize_for_inference(_without_tf32(loaded))
                    with torch.jit.optimized_execution(False):  # type: ignore[attr-defined]  # or it recompiles in mid-recording
                        self._graphs = CudaGraphs(fused, shape, self._device)
                self.description += ", with CUDA graphs" if self._graphs else ", without CUDA graphs"

    def __call__(self, batch: Array) -> dict[str, Array]:
        if self._graphs and len(batch) <= SIZES[-1]:
            return {LOGITS: self._graphs(batch)}
        with torch.inference_mode(), TURN if self._device.type == "cuda" else nullcontext():
            return {LOGITS: self._module(torch.from_numpy(batch).to(self._device)).cpu().numpy()}
