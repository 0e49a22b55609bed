"""A bundle is one immutable version of a model: a folder with a manifest and the files that it lists."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, JsonValue, PositiveInt, ValidationError

from convserve.errors import BundleError
from convserve.store.contract import Contract, Stored, omitted_if

MANIFEST = "manifest.json"
ONNX = "model.onnx"
CPU_ONNX = "model.cpu.onnx"  # the same function, rewritten for ONNX Runtime on a CPU
TORCHSCRIPT = "model.pt"
MODELS = (ONNX, CPU_ONNX, TORCHSCRIPT)
WEIGHTS = "weights.safetensors"
FINGERPRINTS = "fingerprints.bin"
EXAMPLES = "examples.json"
NORMAL, UNUSUAL = "normal", "unusual"  # the labels of a one-class model


class Probe(Stored):
    """Synthetic inputs, and the logits that the trained network gave for them."""

    low: tuple[float, ...]
    high: tuple[float, ...]
    logits: tuple[tuple[float, ...], ...] = ()

    def inputs(self, shape: tuple[int, ...], count: int) -> NDArray[np.float32]:
        """Noise between each channel's bounds. NumPy has frozen RandomState's stream for good."""
        low, high = (np.reshape(bound, (-1,) + (1,) * (len(shape) - 1)) for bound in (self.low, self.high))
        return np.random.RandomState(0).uniform(low, high, (count, *shape)).astype(np.float32)


class Manifest(Stored):
    format_version: Literal[1] = 1
    created: str
    precision: Literal["float32", "int8"] = "float32"
    input: Contract
    labels: Annotated[tuple[str, ...], Field(min_length=2)]
    independent_labels: bool = omitted_if(False)  # Each logit has its own sigmoid, so any number of labels may hold.
    tells_unfamiliar: bool = omitted_if(False)  # The logits of unfamiliar input, and of no other, sum to less than 0.
    files: dict[Annotated[str, Field(pattern=r"^\w[\w.-]*$")], str]  # name -> SHA-256
    probe: Probe
    batch_limit: PositiveInt | None = None  # for an imported graph that works at one batch size only
    layers: tuple[dict[str, JsonValue], ...] = ()  # the network that the weights belong to
    metrics: dict[str, float]
    training: dict[str, JsonValue]


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def read_stored[S: Stored](kind: type[S], path: Path) -> S:
    try:
        return parse_stored(kind, path.read_bytes(), str(path))
    except OSError as error:
        raise BundleError(f"Cannot read {path}: {error.strerror}.") from None


def parse_stored[S: Stored](kind: type[S], content: bytes, path: str) -> S:
    try:
        return kind.model_validate_json(content)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "content"
        raise BundleError(f"{path} is damaged or comes from a newer convserve ({place}: {first['msg']}).") from None


@dataclass(frozen=True)
class Bundle:
    name: str
    version: str
    folder: Path
    manifest: Manifest
    held: dict[str, bytes] = field(default_factory=dict, compare=False, repr=False)
    download: Callable[[str], bytes] | None = field(default=None, compare=False, repr=False)
    """Where the folder is only a local copy, this fetches a file that is missing or damaged there."""

    @classmethod
    def open(cls, name: str, version: str, folder: Path) -> "Bundle":
        return cls(name, version, folder, read_stored(Manifest, folder / MANIFEST))

    def __str__(self) -> str:
        return f"{self.name}:{self.version}"

    def in_memory(self) -> "Bundle":
        """With its model files, so that it can run where the store is not."""
        held = {file: self.read(file) for file in MODELS if file in self.manifest.files}
        return replace(self, held=held, download=None)

    def read(self, file: str) -> bytes:
        if file in self.held:
            return self.held[file]
        if file not in self.manifest.files:
            raise BundleError(f"{self} has no {file}.")
        try:
            content = (self.folder / file).read_bytes()
        except OSError as error:
            if not self.download:
                raise BundleError(f"Cannot read {file} of {self}: {error.strerror}.") from None
            content = b""
        if checksum(content) == self.manifest.files[file]:
            return content
        if self.download and checksum(content := self.download(file)) == self.manifest.files[file]:
            return content
        raise BundleError(f"{file} of {self} does not match its checksum. Copy or export it again.")
