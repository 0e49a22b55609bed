"""A model that was trained elsewhere to a published bundle, proved against the original."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import nn

from convserve.engines import LOGITS, InSmallBatches
from convserve.engines.onnx import OnnxEngine
from convserve.engines.torchscript import TorchScriptEngine
from convserve.errors import ConvserveError, InputError
from convserve.items import Array
from convserve.store.contract import ImageContract, ImageFit, SignalContract
from convserve.store.manifest import ONNX, TORCHSCRIPT
from convserve.store.versions import Publication, Store, check_name

from ..checkpoint import Checkpoint
from ..exporting import torchscript
from ..exporting.bundles import manifest_of, probe_around, prove, publish_network
from ..networks.modules import Normalise
from ..options import ActivationName, PoolName
from . import onnx_graphs
from .lenets import lenet
from .model_files import ModelFile, read_labels, read_model

Numbers = str | float | Sequence[float] | None
STOCK_HANDLER = "image_classifier"
STOCK_MEAN, STOCK_STD, STOCK_RESIZE, STOCK_CROP = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), 256, 224
PROVED_SAMPLES = 12


def import_model(
    file: str | Path,
    name: str | None = None,
    *,
    input_shape: Numbers = None,
    labels: str | Path | None = None,
    mean: Numbers = None,
    std: Numbers = None,
    resize: int | None = None,
    crop: int | None = None,
    fit: ImageFit | None = None,
    handwriting: bool = False,
    activation: ActivationName | None = None,
    pool: PoolName | None = None,
    store: str | Path = "model_store",
    promote: bool = True,
) -> Publication:
    """Publish ONNX, TorchScript, a LeNet's state_dict or a .mar. The keywords are the flags of `convserve import`."""
    found = read_model(Path(file))
    if not (name := name or found.name):
        raise InputError("Name the model with --name.")
    check_name(name)
    if labels:
        found.labels = read_labels(Path(labels))
    if found.handler == STOCK_HANDLER:
        mean, std = STOCK_MEAN if mean is None else mean, STOCK_STD if std is None else std
        if not input_shape:
            resize, crop = resize or STOCK_RESIZE, crop or STOCK_CROP
    hint = f" The archive's handler, {found.handler}, is never run, so say what it did." if found.handler else ""
    if not (input_shape or crop):
        raise InputError(f"Give --input-shape, as C,L for signals, or as C,H,W with --mean and --std for images.{hint}")
    contract = _contract(input_shape or f"3,{crop},{crop}", resize, crop, fit, handwriting)
    if contract.kind == "image" and (mean is None or std is None):
        raise InputError(
            "An image model needs --mean and --std: those that it was trained with, for pixels from 0 to 1. "
            f"For none, pass --mean 0 --std 1.{hint}"
        )
    normalise = Normalise(contract.shape)
    normalise.set(_per_channel("mean", mean, 0, contract.shape[0]), _per_channel("std", std, 1, contract.shape[0]))
    if not (normalise.std > 0).all():
        raise InputError("--std must be above 0.")
    origin = {"imported_from": Path(file).name}
    if isinstance(found.model, dict):
        layers, network = lenet(found.model, contract.shape, activation, pool)
        network.normalise.load_state_dict(normalise.state_dict())
        classes = network.head.out_features
        saved = Checkpoint(input=contract, labels=_labels(found, classes), layers=layers, training=dict(origin))
        return publish_network(network, saved, {}, name, Store(store), promote=promote, version=found.version)

    if activation or pool:
        raise InputError("--activation and --pool are for a state_dict. This file records its own.")
    probe = probe_around(normalise.mean.numpy(), normalise.std.numpy())
    if contract.kind == "image":
        probe = probe_around(np.array(0.5), np.array(0.5))
    inputs = probe.inputs(contract.shape, PROVED_SAMPLES)
    files, logits, batch_limit = _convert(found.model, normalise, inputs)
    described = {"input": contract, "labels": _labels(found, logits.shape[1]), "metrics": {}, "training": origin}
    manifest = manifest_of(files, probe, logits, batch_limit=batch_limit, **described)
    return Store(store).publish(name, manifest, files, promote=promote, version=found.version)


def _numbers(flag: str, given: Numbers) -> list[float]:
    with suppress(ValueError):
        values = np.array(given.replace("x", ",").split(",") if isinstance(given, str) else given, float).ravel()
        if np.isfinite(values).all():
            return list(values)
    raise InputError(f"--{flag} takes numbers separated by commas, not {given!r}.")


def _contract(
    input_shape: Numbers, resize: int | None, crop: int | None, fit: ImageFit | None, handwriting: bool
) -> ImageContract | SignalContract:
    shape = [int(side) for side in _numbers("input-shape", input_shape)]
    if len(shape) == 2 and min(shape) > 0:
        if resize or crop or fit or handwriting:
            raise InputError(f"The shape {shape} is a signal's. For an image, give C,H,W.")
        return SignalContract.model_validate({"shape": shape})
    if len(shape) != 3 or shape[0] not in (1, 3) or min(shape) < 1:
        raise InputError(f"--input-shape is {shape}. Give C,H,W with 1 or 3 channels, or C,L, and no batch axis.")
    if crop and [crop, crop] != shape[1:]:
        raise InputError(f"--crop {crop} does not give the input shape {shape}.")
    if resize is not None and resize < max(shape[1:]):
        raise InputError(f"--resize {resize} is smaller than the input shape {shape}.")
    if handwriting and shape[0] != 1:
        raise InputError("--handwriting needs a model with one channel.")
    fit = "crop" if resize or crop else fit or "stretch"
    background = "white" if handwriting or shape[0] == 3 else "black"
    fields = {"shape": shape, "fit": fit, "resize": resize, "background": background, "handwriting": handwriting}
    return ImageContract.model_validate(fields)


def _per_channel(flag: str, given: Numbers, default: float, channels: int) -> list[float]:
    values = _numbers(flag, default if given is None else given)
    if len(values) not in (1, channels):
        raise InputError(f"--{flag} has {len(values)} numbers for {channels} channels.")
    return values


def _labels(found: ModelFile, classes: int) -> tuple[str, ...]:
    if classes < 2:
        raise InputError("The model gives one number per sample. It must give one per class.")
    if found.labels is not None and len(found.labels) != classes:
        raise InputError(f"There are {len(found.labels)} labels, but the model has {classes} outputs.")
    return tuple(found.labels or map(str, range(classes)))


class _Logits(nn.Module):
    def __init__(self, gives_probabilities: bool) -> None:
        super().__init__()
        self.floor = onnx_graphs.SMALLEST_PROBABILITY if gives_probabilities else 0.0

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (x.flatten(1) + self.floor).log() if self.floor > 0 else x.flatten(1)


def _convert(
    model: onnx.ModelProto | nn.Module, normalise: Normalise, inputs: Array
) -> tuple[dict[str, bytes], Array, int | None]:
    """Return the bundle's model files, the original's logits for each input alone, and any limit on the batch."""
    shape = inputs.shape[1:]
    try:
        source = (
            model if isinstance(model, onnx.ModelProto) else torchscript.to_onnx(model, torch.from_numpy(inputs[:1]))
        )
        graph = onnx_graphs.adapted(source, shape, normalise.mean.numpy(), normalise.std.numpy())
        original = (
            OnnxEngine(graph.SerializeToString(), "cpu", 1)
            if source is model
            else TorchScriptEngine(torchscript.chain(normalise, model), "cpu", 1)
        )
        outputs = InSmallBatches(original, 1)(inputs)[LOGITS].reshape(len(inputs), -1)
    except InputError:
        raise
    except Exception as error:  # each runtime has its own error types
        raise InputError(
            f"The model does not run on a sample of shape {list(shape)}: {str(error).strip().splitlines()[-1]}"
        ) from None
    gives_probabilities = bool((outputs >= 0).all() and np.allclose(outputs.sum(axis=1), 1, atol=1e-3))
    logits = _Logits(gives_probabilities)(torch.from_numpy(outputs)).numpy()
    graph = onnx_graphs.ending_in_logits(graph, gives_probabilities)

    files = {}
    if isinstance(model, nn.Module):
        script = torchscript.chain(normalise, model, _Logits(gives_probabilities))
        with suppress(ConvserveError, RuntimeError):  # a trace frozen at batch 1 is served as ONNX alone
            prove(TorchScriptEngine(script, "cpu", 1), inputs, logits)
            files[TORCHSCRIPT] = script
    for candidate in (graph, onnx_graphs.with_free_batch(graph)):
        with suppress(Exception):
            prove(OnnxEngine(candidate.SerializeToString(), "cpu", 1), inputs, logits)
            return files | {ONNX: candidate.SerializeToString()}, logits, None
    prove(InSmallBatches(OnnxEngine(graph.SerializeToString(), "cpu", 1), 1), inputs, logits)
    return files | {ONNX: graph.SerializeToString()}, logits, 1
