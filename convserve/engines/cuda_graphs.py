"""A module's GPU work, recorded for a few batch sizes. A small network's time is mostly the launching of kernels."""

import threading
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

SIZES = (1, 8, 32)
# Graphs of one stream share cuBLAS's scratch memory, and nothing else may use a stream while it records.
TURN = threading.Lock()


class Recording(NamedTuple):
    graph: Any
    inputs: NDArray[np.float32]  # both in pinned memory, which the graph copies from and to
    logits: NDArray[np.float32]


@cache
def _stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


class CudaGraphs:
    """Raises RuntimeError for a module that cannot be recorded, such as one that branches on its data."""

    def __init__(self, module: Callable[[torch.Tensor], torch.Tensor], shape: tuple[int, ...], device: torch.device):
        self._module, self._device, self._stream = module, device, _stream(device)
        self._recordings = [self._record((size, *shape)) for size in SIZES]

    def __call__(self, batch: NDArray[np.float32]) -> NDArray[np.float32]:
        count = len(batch)
        graph, inputs, logits = next(found for found in self._recordings if len(found.inputs) >= count)
        with TURN, torch.cuda.stream(self._stream):
            inputs[:count] = batch
            inputs[count:] = 0  # so that no request's input outlives it
            graph.replay()
            self._stream.synchronize()
            return logits[:count].copy()

    def _record(self, shape: tuple[int, ...]) -> Recording:
        inputs = torch.zeros(shape, pin_memory=True)

        def forward() -> torch.Tensor:
            return self._module(inputs.to(self._device, non_blocking=True))

        with TURN, torch.no_grad(), torch.cuda.stream(self._stream):
            logits = forward().cpu().pin_memory()  # the first run lets cuDNN choose its kernels
            # A failed recording leaves CUDA in a bad state, so whatever would fail one is tried beforehand.
            torch.cuda.set_sync_debug_mode("error")
            try:
                forward()
            finally:
                torch.cuda.set_sync_debug_mode("default")
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                logits.copy_(forward(), non_blocking=True)
            finally:
                graph.capture_end()
        return Recording(graph, inputs.numpy(), logits.numpy())
