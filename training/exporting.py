"""A checkpoint to a published bundle. Both formats are proved against the eager network first."""

import io
import logging
import warnings
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import torch
from torch import nn

from convserve.bundle.manifest import ONNX, TORCHSCRIPT, WEIGHTS, Manifest, Probe, checksum
from convserve.bundle.store import Publication, Store, check_name
from convserve.engines import Engine
from convserve.engines.onnx import OnnxEngine
from convserve.engines.torchscript import TorchScriptEngine
from convserve.errors import ConvserveError
from convserve.inputs.raw import Array
from convserve.predictor import softmax

from . import checkpoint as checkpoints
from .layers import Normalise

TOLERANCE = 1e-4
PROVED_BATCHES = (1, 2, 7, 96)
PROBES = 3


def export(
    checkpoint: str | Path, name: str, store: str | Path = "model_store", *, promote: bool = True
) -> Publication:
    """Publish a checkpoint as the next version of `name`."""
    check_name(name)
    saved, network = checkpoints.load(Path(checkpoint))
    probe = _probe_range(network)
    inputs = probe.inputs(saved.input.shape, max(PROVED_BATCHES))
    example = torch.from_numpy(inputs[:2])  # torch.export would freeze a batch axis of size 1
    with torch.inference_mode():
        logits = network(torch.from_numpy(inputs)).numpy()
    files = {
        ONNX: _to_onnx(network, example),
        TORCHSCRIPT: _to_torchscript(network, example),
        WEIGHTS: checkpoints.weights_of(network),
    }
    threads = torch.get_num_threads()
    prove(OnnxEngine(files[ONNX], "cpu", threads), inputs, logits)
    prove(TorchScriptEngine(files[TORCHSCRIPT], "cpu", threads), inputs, logits)
    manifest = Manifest(
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        input=saved.input,
        labels=saved.labels,
        files={file: checksum(content) for file, content in files.items()},
        probe=Probe(low=probe.low, high=probe.high, logits=logits[:PROBES].tolist()),
        metrics=saved.metrics,
        training=saved.training,
    )
    return Store(store).publish(name, manifest, files, promote=promote)


def prove(engine: Engine, inputs: Array, logits: Array) -> None:
    together = engine(inputs)
    comparisons = [(f"at batch {size}", engine(inputs[:size]), logits[:size]) for size in PROVED_BATCHES]
    alone = np.concatenate([engine(inputs[index : index + 1]) for index in range(7)])
    comparisons.append(("for a sample alone and in a batch", alone, together[:7]))
    for case, got, expected in comparisons:
        # Logits are compared too, since probabilities near 0 and 1 would hide a difference.
        if got.shape != expected.shape or not (
            np.abs(softmax(got) - softmax(expected)).max() <= TOLERANCE
            and np.abs(got - expected).max() <= 5 * TOLERANCE * max(1, np.abs(expected).max())
        ):
            raise ConvserveError(f"{engine.description} gives other answers {case}, so nothing was published.")


def _probe_range(network: nn.Sequential) -> Probe:
    normalise = network[0]
    assert isinstance(normalise, Normalise)
    mean, std = normalise.mean.flatten(), normalise.std.flatten()
    return Probe(low=tuple((mean - std).tolist()), high=tuple((mean + std).tolist()))


def _to_onnx(network: nn.Module, example: torch.Tensor) -> bytes:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            network,
            (example,),
            dynamo=True,
            dynamic_shapes=({0: "batch"},),
            input_names=["input"],
            output_names=["logits"],
            opset_version=18,
            verbose=False,
        )
    assert program
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with paths of the training machine
    return bytes(model.SerializeToString())


def _to_torchscript(network: nn.Module, example: torch.Tensor) -> bytes:
    """Training's only use of TorchScript, which is deprecated upstream."""
    stream = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*torch.jit.*deprecated")
        torch.jit.save(torch.jit.trace(network, example), stream)  # type: ignore[no-untyped-call]
    return stream.getvalue()
