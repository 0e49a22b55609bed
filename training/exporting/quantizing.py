"""A float32 version to a static int8 one, published only if it answers as the original does."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from convserve.engines import LOGITS, PROBE_TOLERANCE, InSmallBatches, within_limit
from convserve.engines.onnx import OnnxEngine
from convserve.errors import ConvserveError, InputError
from convserve.items import Array, Sample
from convserve.limits import MAX_BATCH
from convserve.predictor import Predictor
from convserve.reading.options import TableFlags
from convserve.reports.evaluation import NO_LABEL, fingerprint
from convserve.store.manifest import CPU_ONNX, EXAMPLES, FINGERPRINTS, ONNX, Bundle
from convserve.store.versions import Publication, Store

from ..data.named import locate
from .bundles import manifest_of
from .int8 import int8_graphs
from .timing import Speed, time_graphs

MOST_ACCURACY_LOST, LEAST_AGREEMENT = 0.002, 0.995
CALIBRATION_SAMPLES, LEAST_CHECKED = 512, 50


@dataclass(frozen=True)
class Quantized:
    publication: Publication
    samples: int
    accuracy: float
    float32_accuracy: float
    agreement: float
    speed: Speed
    float32_speed: Speed

    def describe(self) -> str:
        ours, theirs = self.speed.batched, self.float32_speed.batched
        return (
            f"On {self.samples:,} samples not used for calibration: accuracy {self.accuracy:.2%} against float32's "
            f"{self.float32_accuracy:.2%}, and {self.agreement:.2%} of labels agree.\n"
            f"On one core of this machine a sample takes {ours * 1e6:.0f} µs against {theirs * 1e6:.0f}, in batches"
            f"{'.' if ours < 0.95 * theirs else ', so int8 gains no speed here.'}\n{self.publication.describe()}"
        )


def quantize(name: str, data: str | Path, *, store: str | Path = "model_store", **table: Any) -> Quantized:
    """Calibrate on a part of the labelled `data`, check on the rest, and publish an int8 version."""
    bundle = Store(store).find(name)
    if bundle.manifest.precision != "float32":
        raise InputError(f"{bundle} is int8 already. Name a float32 version, as {bundle.name}:VERSION.")
    original = Predictor(bundle, device="cpu")
    path, flags = locate(data), TableFlags(**table)
    calibration = _calibration(original, path, flags)
    graphs = int8_graphs(bundle, np.array(list(calibration.values())))
    engines = [original.engine, *(within_limit(OnnxEngine(graph, 1), bundle) for graph in graphs)]
    checked, correct, agreed = 0, np.zeros(len(engines), int), np.zeros(len(engines), int)
    for samples, labels in _batches(original, path, flags, calibration):
        found = np.array([engine(samples)[LOGITS].argmax(axis=1) for engine in engines])
        checked += len(samples)
        correct += (found == labels).sum(axis=1)
        agreed += (found == found[0]).sum(axis=1)
    if checked < LEAST_CHECKED or not correct[0]:
        problem = "none of the model's labels" if checked and not correct[0] else f"only {checked} samples to check on"
        raise InputError(f"{data} has {problem}. Give labelled data like the model's, ideally 1,000 samples or more.")
    float32_accuracy, accuracy, agreement = correct[0] / checked, correct[1:] / checked, agreed[1:] / checked
    keeps_accuracy = correct[0] - correct[1:] <= MOST_ACCURACY_LOST * checked
    sound = np.flatnonzero(keeps_accuracy & (agreement >= LEAST_AGREEMENT))
    if not len(sound):
        raise ConvserveError(
            f"Nothing was published. In int8, accuracy goes from {float32_accuracy:.2%} to "
            f"{accuracy[agreement.argmax()]:.2%} and {agreement.max():.2%} of labels agree, on {checked:,} "
            f"samples. It may fall by {100 * MOST_ACCURACY_LOST:g} points, and {LEAST_AGREEMENT:.1%} must agree."
        )
    inputs = bundle.manifest.probe.inputs(original.contract.shape, bundle.manifest.batch_limit or MAX_BATCH)
    served = bundle.read(CPU_ONNX if CPU_ONNX in bundle.manifest.files else ONNX)
    before, *speeds = time_graphs([served, *graphs], inputs)
    best = min(sound, key=lambda index: speeds[index].batched)
    figures = {"accuracy": accuracy[best], "float32_accuracy": float32_accuracy, "agreement": agreement[best]}
    publication = _publish(bundle, graphs[best], figures, Store(store))
    return Quantized(publication, checked, speed=speeds[best], float32_speed=before, **figures)


def _labelled(predictor: Predictor, path: str | Path, flags: TableFlags) -> Iterator[tuple[Sample, str]]:
    problem, has_any = NO_LABEL, False
    for item in chain.from_iterable(predictor.samples(path, flags, labelled=True)):
        if item.error:
            problem = f"{item.id}: {item.error}"
        elif item.label:
            has_any = True
            yield item.value, item.label
    if not has_any:
        raise InputError(f"No sample of {path} can be used. {problem}")


def _calibration(predictor: Predictor, path: str | Path, flags: TableFlags) -> dict[bytes, Sample]:
    """Choose at most a quarter of the data. Hashes decide, so the order of the data does not matter."""
    count = 0

    def hashed() -> Iterator[tuple[bytes, Sample]]:
        nonlocal count
        for sample, _ in _labelled(predictor, path, flags):
            count += 1
            yield fingerprint(sample), sample

    chosen = heapq.nsmallest(CALIBRATION_SAMPLES, hashed(), key=lambda pair: pair[0])
    return dict(chosen[: max(1, count // 4)])


def _batches(
    predictor: Predictor, path: str | Path, flags: TableFlags, without: dict[bytes, Sample]
) -> Iterator[tuple[Array, Array]]:
    classes = {label: index for index, label in enumerate(predictor.labels)}
    rest = (pair for pair in _labelled(predictor, path, flags) if fingerprint(pair[0]) not in without)
    while batch := list(islice(rest, MAX_BATCH)):
        yield np.array([sample for sample, _ in batch]), np.array([classes.get(label, -1) for _, label in batch])


def _publish(original: Bundle, graph: bytes, figures: dict[str, float], store: Store) -> Publication:
    manifest, engine = original.manifest, within_limit(OnnxEngine(graph, 1), original)
    inputs = manifest.probe.inputs(manifest.input.shape, MAX_BATCH)
    logits, alone = engine(inputs)[LOGITS], InSmallBatches(engine, 1)(inputs)[LOGITS]
    if np.abs(logits - alone).max() > PROBE_TOLERANCE["int8"] * max(1, np.abs(logits).max()):
        raise ConvserveError("In int8, a sample's answer depends on its batch, so nothing was published.")
    kept = manifest.files.keys() & {FINGERPRINTS, EXAMPLES}
    files = {ONNX: graph} | {file: original.read(file) for file in kept}
    described = manifest.model_dump(
        include={"input", "labels", "independent_labels", "tells_unfamiliar", "batch_limit"}
    )
    metrics = {f"quantized_{name}": value for name, value in figures.items()}
    training = {"quantized_from": original.version}
    int8 = manifest_of(files, manifest.probe, logits, precision="int8", metrics=metrics, training=training, **described)
    return store.publish(original.name, int8, files)
