"""A checkpoint to a published bundle. Both formats are proved against the eager network first."""

import math
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import onnxscript.optimizer
import torch

from convserve.answers import softmax
from convserve.engines import LOGITS, Engine, have_the_same_shape
from convserve.engines.onnx import OnnxEngine
from convserve.engines.torchscript import TorchScriptEngine
from convserve.errors import ConvserveError
from convserve.items import Array
from convserve.store.manifest import (
    CPU_ONNX,
    EXAMPLES,
    FINGERPRINTS,
    ONNX,
    TORCHSCRIPT,
    WEIGHTS,
    Manifest,
    Probe,
    checksum,
)
from convserve.store.versions import Publication, Store, check_name

from .. import checkpoint as checkpoints
from ..checkpoint import Checkpoint
from ..gate import Gate
from ..networks.network import Network
from . import rewriting, torchscript
from .timing import time_graphs

TOLERANCE = 1e-4
PROVED_BATCHES = (1, 2, 7, 96)
LARGE_SAMPLE, LARGE_BATCH = 50_000, 8  # Samples of more values are proved in a batch of this size at most.
PROBES = 3
WORTH_A_FILE = 0.92


def export(
    checkpoint: str | Path,
    name: str,
    store: str | Path = "model_store",
    *,
    promote: bool = True,
    gate: Gate | None = None,
) -> Publication:
    """Publish a checkpoint as the next version of `name`."""
    check_name(name)
    saved, network, extras = checkpoints.load(Path(checkpoint))
    if saved.progress:
        raise ConvserveError(f"{checkpoint} is an unfinished run. Repeat its train command to resume it.")
    files = {FINGERPRINTS: extras["fingerprints"].numpy().tobytes()}
    folder = Path(checkpoint).parent if Path(checkpoint).is_file() else Path(checkpoint)
    if (examples := folder / EXAMPLES).is_file():
        files[EXAMPLES] = examples.read_bytes()
    samples = np.load(kept) if (kept := folder / checkpoints.PROOF_SAMPLES).is_file() else None
    return publish_network(network, saved, files, name, Store(store), promote=promote, samples=samples, gate=gate)


def publish_network(
    network: Network,
    saved: Checkpoint,
    files: dict[str, bytes],
    name: str,
    store: Store,
    *,
    promote: bool,
    samples: Array | None = None,
    gate: Gate | None = None,
) -> Publication:
    """Real `samples` make the fairer proof: on noise, a model of smooth data gives logits too large to round alike."""
    shape = saved.input.shape
    probe = probe_around(network.normalise.mean.numpy()[: shape[0]], network.normalise.std.numpy()[: shape[0]])
    count = proof_size(shape)
    inputs = probe.inputs(shape, count) if samples is None else np.resize(samples, (count, *shape))
    example = torch.from_numpy(inputs[:2])
    with torch.inference_mode():
        logits, probed = (network(torch.from_numpy(x)).numpy() for x in (inputs, probe.inputs(shape, PROBES)))
    files = files | {
        ONNX: onnxscript.optimizer.optimize(torchscript.to_onnx(network, example)).SerializeToString(),
        TORCHSCRIPT: torchscript.trace(network, example),
        WEIGHTS: checkpoints.to_safetensors(network.as_stored().state_dict()),
    }
    threads = torch.get_num_threads()
    prove(OnnxEngine(files[ONNX], threads), inputs, logits)
    prove(TorchScriptEngine(files[TORCHSCRIPT], "cpu", threads), inputs, logits)
    if faster := faster_graph(files[ONNX], inputs, logits):
        files[CPU_ONNX] = faster
    described = saved.model_dump(include={"input", "labels", "layers", "metrics", "training"}, mode="json")
    manifest = manifest_of(files, probe, probed, tells_unfamiliar=network.familiarity is not None, **described)
    return store.publish(name, manifest, files, promote=promote, judge=gate or Gate())


def proof_size(shape: tuple[int, ...]) -> int:
    return max(PROVED_BATCHES) if math.prod(shape) <= LARGE_SAMPLE else LARGE_BATCH


def manifest_of(files: dict[str, bytes], probe: Probe, logits: Array, **fields: Any) -> Manifest:
    return Manifest(
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        files={file: checksum(content) for file, content in files.items()},
        probe=Probe(low=probe.low, high=probe.high, logits=logits[:PROBES].tolist()),
        **fields,
    )


def prove(engine: Engine, inputs: Array, logits: Array) -> None:
    together = engine(inputs)[LOGITS]
    smaller = [size for size in PROVED_BATCHES if size < len(inputs)]
    comparisons = [(f"at batch {size}", engine(inputs[:size])[LOGITS], logits[:size]) for size in smaller]
    comparisons.append((f"at batch {len(inputs)}", together, logits))
    alone = np.concatenate([engine(inputs[index : index + 1])[LOGITS] for index in range(7)])
    comparisons.append(("for a sample alone and in a batch", alone, together[:7]))
    for case, got, expected in comparisons:
        if got.shape != expected.shape or not _agree(got, expected):
            raise ConvserveError(f"{engine.description} gives other answers {case}, so nothing was published.")


def _agree(logits: Array, expected: Array) -> bool:
    """Logits are compared too, since probabilities near 0 and 1 would hide a difference."""
    logits_agree = np.abs(logits - expected).max() <= 5 * TOLERANCE * max(1, np.abs(expected).max())
    logits_agree &= have_the_same_shape(logits, expected, 100 * TOLERANCE)
    return bool(logits_agree and np.abs(softmax(logits) - softmax(expected)).max() <= TOLERANCE)


def probe_around(mean: Array, std: Array) -> Probe:
    return Probe(low=tuple((mean - std).ravel().tolist()), high=tuple((mean + std).ravel().tolist()))


def faster_graph(plain: bytes, inputs: Array, logits: Array) -> bytes | None:
    """Return a rewritten graph, if one gives the same answers and is clearly faster on this machine."""
    proved = []
    for graph in rewriting.candidates(plain):
        with suppress(ConvserveError):
            prove(OnnxEngine(graph, 1), inputs, logits)
            proved.append(graph)
    if not proved:
        return None
    plain_cost, *costs = (speed.cost for speed in time_graphs([plain, *proved], inputs))
    return proved[int(np.argmin(costs))] if min(costs) < WORTH_A_FILE * plain_cost else None
