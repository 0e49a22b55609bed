"""Reading models that were made elsewhere, without running their handlers or unpickling their objects."""

import io
import json
import tempfile
import zipfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import safetensors.torch
import torch
from torch import nn

from convserve.errors import InputError
from convserve.store.manifest import MANIFEST

from ..checkpoint import Tensors
from ..exporting import torchscript

LARGEST_ARCHIVE = 2 << 30  # unpacked; also the most that one ONNX file can hold
# Tutorials save their best accuracy beside the weights.
NUMPY_NUMBERS: list[Any] = [
    np.float64().__reduce__()[0],
    np.dtype,
    *(type(np.dtype(kind)) for kind in ("f4", "f8", "i8")),
]


@dataclass
class ModelFile:
    model: onnx.ModelProto | nn.Module | Tensors
    name: str | None = None
    version: str | None = None
    labels: list[str] | None = None
    handler: str | None = None


def read_model(path: Path) -> ModelFile:
    members = _members(path)
    if "MAR-INF/MANIFEST.json" in members:
        return _read_mar(path)
    content = path.read_bytes()
    try:
        if any(member.endswith("/constants.pkl") for member in members):
            return ModelFile(torchscript.load(content))
        if members or content.startswith(b"\x80\x02"):
            with torch.serialization.safe_globals(NUMPY_NUMBERS):
                return ModelFile(_state_dict(torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)))
        if content[8:9] == b"{":
            return ModelFile(safetensors.torch.load(content))
        model = onnx.load(path, format="protobuf")  # with any external weight files beside it
        if not model.graph.node:
            raise ValueError("it has no graph")
        return ModelFile(model)
    except Exception as error:  # each loader has its own error types
        if "Weights only load failed" in str(error):
            raise InputError(
                f"{path.name} holds pickled Python objects, and loading those can run code. Save it with "
                "torch.save(model.state_dict(), ...), or export it to ONNX."
            ) from None
        raise InputError(f"{path.name} is not ONNX, TorchScript, a state_dict or a .mar: {error}") from None


def read_labels(path: Path) -> list[str]:
    """A label per line, a JSON list, or TorchServe's {"0": name} and {"0": [id, name]}."""
    try:
        text = path.read_text("utf-8-sig")
        found: Any = json.loads(text) if text.lstrip()[:1] in ("[", "{") else list(filter(str.strip, text.splitlines()))
        if isinstance(found, dict):
            found = [found[str(index)] for index in range(len(found))]
        names = [str(name[-1] if isinstance(name, list) else name).strip() for name in found]
    except (ValueError, LookupError) as error:
        raise InputError(
            f"{path.name} is not a label per line, a JSON list, or a map from 0, 1, 2...: {error}"
        ) from None
    counts = Counter(names)  # ImageNet has two cranes, and a reply cannot have one key twice
    return [name if counts[name] == 1 else f"{name} ({index})" for index, name in enumerate(names)]


def _members(path: Path) -> list[str]:
    if not zipfile.is_zipfile(path):
        return []
    with zipfile.ZipFile(path) as archive:
        return archive.namelist()


def _state_dict(loaded: Any) -> Tensors:
    """Tutorials often save it inside a dict, beside the optimiser and the epoch."""
    for candidate in [loaded, *loaded.values()]:
        if isinstance(candidate, dict) and candidate and all(map(torch.is_tensor, candidate.values())):
            return candidate
    raise ValueError("it holds no tensors")


def _read_mar(path: Path) -> ModelFile:
    with zipfile.ZipFile(path) as archive, tempfile.TemporaryDirectory() as scratch:
        if sum(member.file_size for member in archive.infolist()) > LARGEST_ARCHIVE:
            raise InputError(f"{path.name} unpacks to more than 2 GiB.")
        try:
            described = json.loads(archive.read("MAR-INF/MANIFEST.json"))["model"]
            archive.extractall(scratch)
        except (ValueError, LookupError, TypeError, zipfile.BadZipFile) as error:
            raise InputError(f"{path.name} is damaged: {error}") from None
        weights, names = (
            Path(scratch) / Path(described.get("serializedFile") or "").name,
            Path(scratch) / "index_to_name.json",
        )
        if (Path(scratch) / "bundle" / MANIFEST).is_file():
            raise InputError(f"{path.name} was made by convserve. Unzip its bundle/ folder to STORE/NAME/VERSION.")
        if not weights.is_file() or "MAR-INF/MANIFEST.json" in _members(weights):
            raise InputError(
                f"{path.name} has no serialized model. Only its handler can load it, and that is never run."
            )
        return ModelFile(
            read_model(weights).model,
            described.get("modelName"),
            str(described.get("modelVersion", "1.0")),
            read_labels(names) if names.exists() else None,
            described.get("handler"),
        )
