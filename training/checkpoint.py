"""A run on disk: versioned JSON beside safetensors. Nothing here unpickles."""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

import safetensors.torch
import torch
from pydantic import Field, JsonValue

from convserve.errors import BundleError
from convserve.store.contract import Contract, Stored, omitted_if
from convserve.store.manifest import checksum, read_stored
from convserve.store.storage import write_durably

from .networks.backbones import Backbone, features_of
from .networks.familiarity import Familiarity, Knowledge
from .networks.layers import Layer, build
from .networks.network import Network

DESCRIPTION = "checkpoint.json"
PROOF_SAMPLES = "samples.npy"  # It lies apart, so that the checkpoint can be handed on without it.
FAMILIARITY = "familiarity."
Tensors = dict[str, torch.Tensor]


class Progress(Stored):
    """This is where an unfinished run stands."""

    job: str  # a hash of the data and the options
    epoch: int
    epochs: int


class Checkpoint(Stored):
    format_version: Literal[1] = 1
    input: Contract
    labels: tuple[str, ...]
    layers: tuple[Layer, ...] = ()
    backbone: Backbone | None = None  # in place of the layers
    familiarity: Knowledge | None = omitted_if(None)
    training: dict[str, JsonValue]
    metrics: dict[str, float] = Field(default_factory=dict)
    curves: dict[str, list[float]] = Field(default_factory=dict)
    progress: Progress | None = None
    tensors_checksum: str = Field(default="", pattern="^[0-9a-f]*$")

    @property
    def tensors_file(self) -> str:
        return f"{self.tensors_checksum[:12]}.safetensors"


def to_safetensors(tensors: Tensors) -> bytes:
    return safetensors.torch.save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()})


@contextmanager
def run_folder(parent: Path, job: str) -> Iterator[Path]:
    """Hold the folder of an interrupted run of this job, or else a new one. No other run can take it meanwhile."""
    for description in sorted(parent.glob(f"*/{DESCRIPTION}"), reverse=True):
        with ExitStack() as held:
            if (
                _is_unfinished(description, job)
                and _lock(description.parent, held)
                and _is_unfinished(description, job)
            ):
                yield description.parent
                return
    parent.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=f"{datetime.now(UTC):%Y%m%d-%H%M%S}-", dir=parent))
    folder.chmod(parent.stat().st_mode)
    with ExitStack() as held:
        _lock(folder, held)
        yield folder


def _is_unfinished(description: Path, job: str) -> bool:
    with suppress(BundleError):
        progress = read_stored(Checkpoint, description).progress
        return progress is not None and progress.job == job
    return False


def _lock(folder: Path, held: ExitStack) -> bool:
    descriptor = os.open(folder / ".lock", os.O_WRONLY | os.O_CREAT, 0o666)
    held.callback(os.close, descriptor)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def save(folder: Path, checkpoint: Checkpoint, network: Network, extras: Tensors) -> None:
    """The JSON names its tensors and is replaced last, so a kill at any moment leaves a whole checkpoint."""
    tensors = network.as_stored().state_dict(prefix="network.") | extras
    if network.familiarity is not None:
        tensors |= network.familiarity.state_dict(prefix=FAMILIARITY)
        checkpoint = checkpoint.model_copy(update={"familiarity": network.familiarity.knowledge})
    content = to_safetensors(tensors)
    backbone = features_of(network).backbone if network.is_pretrained else None
    checkpoint = checkpoint.model_copy(update={"tensors_checksum": checksum(content), "backbone": backbone})
    write_durably(folder / checkpoint.tensors_file, content)
    write_durably(folder / DESCRIPTION, checkpoint.model_dump_json(indent=2).encode())
    for file in folder.glob("?" * 12 + ".safetensors"):
        if file.name != checkpoint.tensors_file:
            file.unlink()


def load(path: Path) -> tuple[Checkpoint, Network, Tensors]:
    """`path` is a run's folder, or a file in it."""
    folder = path.parent if path.is_file() else path
    if not (folder / DESCRIPTION).is_file():
        raise BundleError(f"{path} is not a checkpoint. Give the folder that train printed: runs/NAME/RUN.")
    checkpoint = read_stored(Checkpoint, folder / DESCRIPTION)
    content = (folder / checkpoint.tensors_file).read_bytes()
    if checksum(content) != checkpoint.tensors_checksum:
        raise BundleError(f"{folder / checkpoint.tensors_file} does not match its checksum.")
    tensors = safetensors.torch.load(content)
    backbone = checkpoint.backbone
    network = backbone.build(len(checkpoint.labels)) if backbone else build(checkpoint.layers, checkpoint.input.shape)
    stored = network.as_stored()
    stored.load_state_dict({name: tensors.pop(f"network.{name}") for name in stored.state_dict()})
    if checkpoint.familiarity:
        own = {
            name.removeprefix(FAMILIARITY): tensors.pop(name) for name in list(tensors) if name.startswith(FAMILIARITY)
        }
        network.familiarity = Familiarity.restored(checkpoint.familiarity, own).eval()
    return checkpoint, network, tensors
