"""A single model file, told by its content. Python objects are unpickled only with --trust-code."""

import argparse
import io
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import nn

from convserve.errors import ConvserveError, InputError

from ...checkpoint import Tensors
from ...exporting import torchscript
from ..conversion import cause_of
from ..originals import TorchOriginal
from .found import Found
from .onnx_files import read_onnx
from .programs import is_program, read_program

# Checkpoints hold their best accuracy and their command line beside the weights.
HARMLESS: list[Any] = [
    argparse.Namespace,
    np.float64().__reduce__()[0],
    np.dtype,
    *(type(np.dtype(kind)) for kind in ("f4", "f8", "i8")),
]


def read_file(path: Path, trust_code: bool) -> Found:
    names = members(path)
    with path.open("rb") as file:
        start = file.read(9)
    try:
        if is_program(names):
            return Found(read_program(path, trust_code))
        if any(name.endswith("/constants.pkl") for name in names):
            return Found(TorchOriginal(torchscript.load(path.read_bytes())))
        if start[8:] == b"{":
            return Found(safetensors.torch.load(path.read_bytes()))
        if names or start.startswith(b"\x80\x02"):
            with torch.serialization.safe_globals(HARMLESS):
                loaded = torch.load(io.BytesIO(path.read_bytes()), map_location="cpu", weights_only=not trust_code)
            return Found(TorchOriginal(loaded) if isinstance(loaded, nn.Module) else _state_dict(loaded))
        return read_onnx(path)
    except ConvserveError:
        raise
    except Exception as error:  # Each loader has its own error types.
        if "Weights only load failed" in str(error):
            raise InputError(
                f"{path.name} holds pickled Python objects, and loading those can run code. If you trust it, pass "
                "--trust-code. Otherwise save it with torch.save(model.state_dict(), ...), or export it to ONNX."
            ) from None
        raise InputError(
            f"{path.name} is not ONNX, TorchScript, a .pt2, a state_dict or a .mar that loads here: {cause_of(error)}"
        ) from None


def members(path: Path) -> list[str]:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.namelist()
    except zipfile.BadZipFile:
        return []


def _state_dict(loaded: Any) -> Tensors:
    """Tutorials often save it inside a dict, beside the optimiser and the epoch."""
    for candidate in [loaded, *loaded.values()]:
        if isinstance(candidate, dict) and candidate and all(map(torch.is_tensor, candidate.values())):
            return candidate
    raise ValueError("it holds no tensors")
