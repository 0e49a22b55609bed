"""The runtime's only use of TorchScript, which is deprecated upstream."""

import io
import warnings

import numpy as np
import torch
from numpy.typing import NDArray

from convserve.errors import ConvserveError


def torch_device(device: str) -> torch.device:
    if device != "cpu":
        if not torch.cuda.is_available():
            raise ConvserveError("CUDA was asked for, but torch finds no GPU. Use --device cpu or auto.")
        # TF32 keeps three digits, so answers would differ from the CPU's.
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    return torch.device(device)


class TorchScriptEngine:
    def __init__(self, model: bytes, device: str, threads: int) -> None:
        self._device = torch_device(device)
        torch.set_num_threads(threads)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*torch.jit.*deprecated")
            self._module = torch.jit.load(io.BytesIO(model), map_location=self._device).eval()  # type: ignore[no-untyped-call]
        self.description = f"TorchScript on {device}"

    def __call__(self, batch: NDArray[np.float32]) -> NDArray[np.float32]:
        with torch.inference_mode():
            logits: NDArray[np.float32] = self._module(torch.from_numpy(batch).to(self._device)).cpu().numpy()
        return logits
