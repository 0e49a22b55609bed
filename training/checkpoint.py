"""A trained network on disk: versioned JSON beside safetensors. Nothing here unpickles."""

import tempfile
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

import safetensors
import safetensors.torch
from pydantic import JsonValue
from torch import nn

from convserve.bundle.contract import Contract, Stored
from convserve.bundle.manifest import WEIGHTS, checksum, read_stored
from convserve.errors import BundleError

from .layers import Layer
from .networks import build

DESCRIPTION = "checkpoint.json"


class Checkpoint(Stored):
    format_version: Literal[1] = 1
    input: Contract
    labels: tuple[str, ...]
    layers: tuple[Layer, ...]
    metrics: dict[str, float]
    training: dict[str, JsonValue]
    weights_checksum: str = ""


def weights_of(network: nn.Module) -> bytes:
    return safetensors.torch.save({name: value.cpu().contiguous() for name, value in network.state_dict().items()})


def new_run_folder(parent: Path) -> Path:
    parent.mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(prefix=f"{datetime.now(UTC):%Y%m%d-%H%M%S}-", dir=parent))


def save(folder: Path, checkpoint: Checkpoint, network: nn.Module) -> None:
    weights = weights_of(network)
    (folder / WEIGHTS).write_bytes(weights)
    checked = checkpoint.model_copy(update={"weights_checksum": checksum(weights)})
    (folder / DESCRIPTION).write_text(checked.model_dump_json(indent=2), encoding="utf-8")


def load(path: Path) -> tuple[Checkpoint, nn.Sequential]:
    """`path` is a run's folder, or either file in it."""
    folder = path.parent if path.name in (DESCRIPTION, WEIGHTS) else path
    if not (folder / DESCRIPTION).is_file():
        raise BundleError(f"{path} is not a checkpoint. Give the folder that train printed: runs/NAME/RUN.")
    checkpoint = read_stored(Checkpoint, folder / DESCRIPTION)
    weights = (folder / WEIGHTS).read_bytes()
    if checksum(weights) != checkpoint.weights_checksum:
        raise BundleError(f"{folder / WEIGHTS} does not match its checksum.")
    network = build(checkpoint.layers, checkpoint.input.shape)
    network.load_state_dict(safetensors.torch.load(weights))
    return checkpoint, network
