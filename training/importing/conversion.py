"""An imported model to a bundle's model files, which are proved to give the numbers that the original gives."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import numpy as np
import onnx
import torch
from torch import nn

from convserve.answers import probabilities_of
from convserve.engines import LOGITS, Engine, InSmallBatches
from convserve.engines.onnx import OnnxEngine
from convserve.engines.torchscript import TorchScriptEngine
from convserve.errors import ConvserveError, InputError
from convserve.items import Array
from convserve.store.manifest import CPU_ONNX, ONNX, TORCHSCRIPT

from ..exporting import torchscript
from ..exporting.bundles import faster_graph, prove
from . import onnx_graphs
from .feed import Feed
from .originals import IN_TRAINING_MODE, Original
from .outputs import Ending, ToLogits, choose_output, ending_in_logits, find_ending

TOLERANCE, HALF_PRECISION_TOLERANCE = 2e-3, 5e-2  # in a probability
LARGEST_REWRITTEN = 128 << 20  # Rewriting holds several copies of the weights.
LONGEST_CAUSE = 240


@dataclass(frozen=True)
class Converted:
    graph: onnx.ModelProto
    engine: Engine  # It runs that graph, on a sample at a time.
    output: str
    ending: Ending
    logits: Array
    own_scaling: tuple[float, float]


def convert(
    original: Original, feed: Feed, inputs: Array, output: str | None, classes: int | None, multi_label: bool
) -> Converted:
    fed = feed(torch.from_numpy(inputs))
    with _failing_as(f"The model does not run on a sample of shape {list(feed.shape)}"):
        outputs, again = original.outputs(fed), original.outputs(fed[:3])
    output = choose_output(outputs, output, classes)
    scores = outputs[output].reshape(len(inputs), -1).astype(np.float32)
    if not np.isfinite(scores).all():
        raise InputError("The model answers NaN or infinity. Check its weights, --mean and --std.")
    if not np.allclose(again[output], outputs[output][:3], rtol=1e-4, atol=1e-6):
        raise InputError(IN_TRAINING_MODE.format("dropout changes its answer from one call to the next"))

    tolerance = HALF_PRECISION_TOLERANCE if original.is_half_precision else TOLERANCE
    with _failing_as("The model cannot be converted to ONNX"):
        bare = onnx_graphs.in_float32(original.as_graph(output, torch.stack([fed[0]] * original.batch)))
        ending = find_ending(bare, scores, multi_label, tolerance / 2)
        graph = onnx_graphs.fed_by(bare, feed)
        if original.batch > 1:
            graph = onnx_graphs.with_free_batch(graph, original.batch)
        graph = ending_in_logits(graph, ending)
        engine = InSmallBatches(_engine(graph.SerializeToString()), 1)
    frozen = f"The model takes only batches of {original.batch}. Export it with a free batch axis, or a batch of 1"
    with _failing_as(frozen if original.batch > 1 else "The model does not run as ONNX"):
        logits = engine(inputs)[LOGITS]
    expected, got = ending.probabilities(scores), probabilities_of(logits, ending.independent_labels)
    if got.shape != expected.shape or not np.abs(got - expected).max() <= tolerance:
        raise ConvserveError("As ONNX, the model gives other answers than the original, so nothing was published.")
    return Converted(graph, engine, output, ending, logits, onnx_graphs.own_scaling(bare))


def model_files(
    original: Original, feed: Feed, converted: Converted, inputs: Array
) -> tuple[dict[str, bytes], int | None]:
    """Return the files, and any limit on the batch. The inputs are the first of those that `convert` was given."""
    logits, files = converted.logits[: len(inputs)], {}
    if module := original.as_module(converted.output):
        with suppress(ConvserveError, RuntimeError):  # ONNX then serves alone, as for a trace frozen at batch 1.
            whole = ToLogits(nn.Sequential(feed, module), converted.ending).eval()
            script = torchscript.trace(whole, torch.from_numpy(inputs[:2]))
            # The engine sets torch's threads, so it gets the caller's own number.
            prove(TorchScriptEngine(script, "cpu", torch.get_num_threads()), inputs, logits)
            files[TORCHSCRIPT] = script
    graph = _for_any_batch(converted.graph, inputs, logits)
    if graph is None:
        return files | {ONNX: converted.graph.SerializeToString()}, 1
    if len(graph) <= LARGEST_REWRITTEN:
        with suppress(Exception):  # The rewriter may fail on a graph of another plan, which loses only speed.
            if faster := faster_graph(graph, inputs, logits):
                files[CPU_ONNX] = faster
    return files | {ONNX: graph}, None


def _for_any_batch(model: onnx.ModelProto, inputs: Array, logits: Array) -> bytes | None:
    for is_freed in (False, True):
        graph: bytes = (onnx_graphs.with_free_batch(model, 1) if is_freed else model).SerializeToString()
        with suppress(Exception):  # ONNX Runtime has its own error types.
            prove(_engine(graph), inputs, logits)
            return graph
    return None


def _engine(graph: bytes) -> Engine:
    return OnnxEngine(graph, torch.get_num_threads())


@contextmanager
def _failing_as(problem: str) -> Iterator[None]:
    try:
        yield
    except ConvserveError:
        raise
    except Exception as error:  # Each runtime has its own error types.
        raise InputError(f"{problem}: {cause_of(error)}") from None


def cause_of(error: Exception) -> str:
    """A library's message may hold pages of a graph. TorchScript puts the cause last, and the others put it first."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    line = lines[-1] if "TorchScript interpreter" in lines[0] else " ".join(lines[:2])
    return line if len(line) <= LONGEST_CAUSE else line[:LONGEST_CAUSE] + "..."
