"""The one path: unpack -> fit -> batch -> engine -> probabilities -> reply."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from convserve.cpus import cpu_budget
from convserve.engines import Format, open_engine, within_limit
from convserve.errors import BundleError, InputError
from convserve.explanation import Model, explanation
from convserve.inputs.chunks import Row, fit_chunks
from convserve.inputs.fitting import fit_request, samples_in
from convserve.inputs.payloads import Unpacker
from convserve.inputs.python_values import unpack_python
from convserve.inputs.raw import ColumnFlags, Fitted, Reading, Unpacked
from convserve.inputs.readers import read
from convserve.items import Sample
from convserve.limits import MAX_BATCH, Limits
from convserve.store.manifest import Bundle

TOP_K = 5
PROBE_TOLERANCE = {"float32": 1e-3, "int8": 2e-2}  # another CPU may round an int8 value the other way

Ranking: TypeAlias = dict[str, float]
Answer: TypeAlias = "Ranking | dict[str, str] | list[Answer]"


def softmax(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    exponentials: NDArray[np.float32] = np.exp(logits - logits.max(axis=1, keepdims=True))
    exponentials /= exponentials.sum(axis=1, keepdims=True)
    return exponentials


def best_first(probabilities: NDArray[np.float32], count: int) -> NDArray[np.intp]:
    """Each row's likeliest classes. Of equal ones, the earlier comes first."""
    return (-probabilities).argsort(axis=1, kind="stable")[:, :count]


class Predictor:
    """One version of a model, checked and ready. Threads may share it."""

    def __init__(
        self,
        bundle: Bundle,
        *,
        device: str = "auto",
        format: Format = "auto",
        threads: int | None = None,
        limits: Limits | None = None,
    ) -> None:
        self.bundle = bundle
        self.contract = bundle.manifest.input
        self.labels = bundle.manifest.labels
        self.limits = limits or Limits.for_own_files()
        self.engine = within_limit(open_engine(bundle, format, device, threads or min(cpu_budget(), 4)), bundle)
        self.unpack = Unpacker(self.reading())
        self._check_probe()

    def predict(self, x: Any, top_k: int = TOP_K) -> Any:
        """{label: probability}, best first, for a path, bytes, a PIL image, an array or a dict of columns.

        A list of those, a batch axis, several rows or a long log gives a list.
        """
        if top_k < 1:
            raise InputError("top_k must be at least 1.")
        fitted = self.fit(unpack_python(x, self.unpack))
        return self.reply(fitted, iter(self.rank(self.probabilities(samples_in(fitted)), top_k)))

    def explain(self, x: Any) -> Any:
        """As `predict`, but each answer is a dict of `label`, `probabilities`, `input` and `importance`."""
        fitted = self.fit(unpack_python(x, self.unpack))
        return self.explanations(fitted, self.probabilities(samples_in(fitted)), self.probabilities)

    def explanations(self, fitted: Fitted, probabilities: NDArray[np.float32], model: Model) -> Any:
        """`model` scores the copies of a sample that have a patch hidden."""
        explained = (
            {"label": next(iter(ranking)), "probabilities": ranking} | explanation(sample, row, model)
            for sample, row, ranking in zip(samples_in(fitted), probabilities, self.rank(probabilities), strict=True)
        )
        return self.reply(fitted, explained)

    def fit(self, unpacked: Unpacked) -> Fitted:
        return fit_request(unpacked, self.contract)

    def probabilities(self, samples: Sequence[Sample]) -> NDArray[np.float32]:
        """A row per sample, in the order of `labels`."""
        logits = [self.engine(np.array(samples[i : i + MAX_BATCH])) for i in range(0, len(samples), MAX_BATCH)]
        return softmax(logits[0] if len(logits) == 1 else np.concatenate(logits))

    def rank(self, probabilities: NDArray[np.float32], top_k: int = TOP_K) -> list[Ranking]:
        labels = self.labels
        best = best_first(probabilities, top_k).tolist()
        return [{labels[i]: row[i] for i in order} for order, row in zip(best, probabilities.tolist(), strict=True)]

    @classmethod
    def reply(cls, fitted: Fitted, rankings: Iterator[dict[str, Any]]) -> Answer:
        """Put the next rankings where a request's samples stood."""
        if isinstance(fitted, list):
            return [cls.reply(item, rankings) for item in fitted]
        return {"error": str(fitted)} if isinstance(fitted, InputError) else next(rankings)

    def reading(self, flags: ColumnFlags | None = None, labelled: bool = False) -> Reading:
        return Reading(self.contract, self.limits, self.labels, flags or ColumnFlags(), labelled)

    def stream(
        self, path: Path, flags: ColumnFlags | None = None, *, labelled: bool = False
    ) -> Iterator[tuple[Row, Ranking | InputError]]:
        """Every sample of a file or folder with its answer, a chunk at a time."""
        for chunk in fit_chunks(read(path, self.reading(flags, labelled)), self.contract):
            samples = [row.sample for row in chunk if not isinstance(row.sample, InputError)]
            rankings = iter(self.rank(self.probabilities(samples)) if samples else ())
            for row in chunk:
                yield row, row.sample if isinstance(row.sample, InputError) else next(rankings)

    def warm_up(self) -> float:
        """Run the batch sizes that engines optimise lazily. Returns the seconds that a full batch takes."""
        inputs = self.bundle.manifest.probe.inputs(self.contract.shape, MAX_BATCH)
        seconds = []
        for size in (1, 1, 1, 7, 7, MAX_BATCH, MAX_BATCH, MAX_BATCH):
            start = time.perf_counter()
            self.engine(inputs[:size])
            seconds.append(time.perf_counter() - start)
        return min(seconds[-3:])

    def _check_probe(self) -> None:
        probe = self.bundle.manifest.probe
        expected = np.array(probe.logits)
        logits = self.engine(probe.inputs(self.contract.shape, len(expected)))
        if logits.shape != (len(expected), len(self.labels)):
            raise BundleError(f"{self.bundle} lists {len(self.labels)} labels, but has {logits.shape[1]} outputs.")
        tolerance = PROBE_TOLERANCE[self.bundle.manifest.precision]
        if not np.abs(logits - expected).max() <= tolerance * max(1, np.abs(expected).max()):
            raise BundleError(
                f"{self.bundle} gives other answers with {self.engine.description} than when it was "
                "exported. Try another --format or --device, or export it again."
            )
