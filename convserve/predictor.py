"""The one path: read -> items -> preprocess -> samples -> engine -> outputs -> answers."""

import timeit
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from convserve.answers import TOP_K, Answer, Answers, as_detailed_reply, as_reply
from convserve.cpus import cpu_budget
from convserve.engines import Format, check_probe, joined, open_engine, quickest_batch
from convserve.errors import InputError
from convserve.explanation import check_count, explanations
from convserve.items import Array, Item, Sample
from convserve.limits import MAX_BATCH, Limits
from convserve.preprocessing import preprocessor_for
from convserve.preprocessing.preprocessor import refusal
from convserve.reading.alike import read_alike
from convserve.reading.formats import read_item
from convserve.reading.options import ReadOptions, TableFlags
from convserve.reading.python_values import read_python
from convserve.reading.sources import read
from convserve.store.manifest import Bundle

SLOW_BATCH_SECONDS = 0.02


class Predictor:
    """One version of a model, checked and ready. Threads may share it. A server gives it the `limits` of a request."""

    def __init__(
        self,
        bundle: Bundle,
        *,
        device: str = "auto",
        format: Format = "auto",
        threads: int | None = None,
        limits: Limits | None = None,
    ) -> None:
        self.bundle, self.contract, self.labels = bundle, bundle.manifest.input, bundle.manifest.labels
        self.limits = limits or Limits.for_own_files()
        self.options = ReadOptions.for_model(self.contract, self.labels, limits=self.limits, is_request=bool(limits))
        self.preprocessor = preprocessor_for(self.contract)
        threads = threads or min(cpu_budget(), 4)
        self.engine = open_engine(bundle, format, device, threads)
        self.batch_size = quickest_batch(self.engine, self.contract.shape, threads)
        check_probe(self.engine, bundle)

    def predict(self, x: Any, top_k: int = TOP_K, *, details: bool = False) -> Any:
        """Return {label: probability}, best first, for a path, bytes, a PIL image, an array or a dict of columns.

        A list of those, a batch axis, several rows or a long log gives a list. With `details`, each answer is a dict
        of `label`, `probabilities`, `unfamiliar` and, for a window, its position.
        """
        if top_k < 1:
            raise InputError("top_k must be at least 1.")
        items, answers = self.answer(read_python(x, self.options))
        if details:
            return as_detailed_reply(items, answers.each(top_k))
        return as_reply(items, iter(answers.rankings(top_k)))

    def explain(self, x: Any) -> Any:
        """Answer as `predict` does, but with a dict of `label`, `probabilities`, `input` and `importance` each."""
        [items] = self.prepare([list(read_python(x, self.options))])
        if isinstance(items, InputError):
            raise items
        return as_reply(items, iter(self.explain_items(items)))

    def read(self, payload: Any) -> list[Item]:
        """Read a request's body, or a value from its JSON. No pixel is decoded, so the cost can be known first."""
        items, count = [], 0
        for item in read_item(Item("", payload), self.options):
            if item.error:
                raise refusal([item]) or item.error
            items.append(item)
            count += self.preprocessor.count(item)
            if count > self.limits.max_samples:
                self.limits.check("max_samples", count, "samples")
        return items

    def count(self, items: list[Item]) -> int:
        return sum(map(self.preprocessor.count, items))

    def cost(self, items: list[Item]) -> int:
        return sum(map(self.preprocessor.cost, items))

    def prepare(self, requests: list[list[Item]]) -> list[list[Item] | InputError]:
        """Prepare the items of several requests together. A bad sample fails only its own request."""
        prepared = iter(self.preprocessor.prepare([item for items in requests for item in items]))
        outcomes: list[list[Item] | InputError] = []
        for items in requests:
            results = next(prepared) if len(items) == 1 else [result for _ in items for result in next(prepared)]
            is_one_good_sample = len(results) == 1 and not results[0].error
            outcomes.append(results if is_one_good_sample else refusal(results) or results)
        return outcomes

    def alike(self, bodies: Sequence[bytes]) -> Array | None:
        """Read and prepare bodies that are each one sample of one plain form, as a block. Any doubt gives None."""
        values = read_alike(bodies, self.options)
        return None if values is None else self.preprocessor.stacked(values)

    def run(self, samples: Sequence[Sample] | Array) -> Answers:
        size = self.batch_size
        if not len(samples):
            return Answers.joined(self.bundle.manifest, [])
        if len(samples) <= size:
            return Answers.of_outputs(self.engine(np.ascontiguousarray(samples)), self.bundle.manifest)
        parts = [self.engine(np.ascontiguousarray(samples[at : at + size])) for at in range(0, len(samples), size)]
        return Answers.of_outputs(joined(parts), self.bundle.manifest)

    def answer(self, items: Iterable[Item]) -> tuple[list[Item], Answers]:
        """Answer one request of any size. Each chunk's samples are let go once it has run."""
        results, answers = [], []
        for chunk in self.preprocessor.stream(items):
            answers.append(self.run([item.value for item in chunk if not item.error]))
            for item in chunk:
                item.value = None
            results += chunk
        if error := refusal(results):
            raise error
        return results, answers[0] if len(answers) == 1 else Answers.joined(self.bundle.manifest, answers)

    def samples(
        self, source: str | Path, flags: TableFlags | None = None, *, labelled: bool = False
    ) -> Iterator[list[Item]]:
        """Read and prepare a file, folder, archive or URI, a chunk at a time."""
        options = replace(self.options, flags=flags or TableFlags(), labelled=labelled)
        return self.preprocessor.stream(read(source, options), cpu_budget())

    def stream(
        self, source: str | Path, flags: TableFlags | None = None, *, labelled: bool = False, top_k: int = TOP_K
    ) -> Iterator[tuple[Item, Answer | None]]:
        """Yield every sample of a source with its answer, or with None if it has an error."""
        for chunk in self.samples(source, flags, labelled=labelled):
            answers = self.run([item.value for item in chunk if not item.error]).each(top_k)
            for item in chunk:
                yield item, None if item.error else next(answers)

    def explain_items(
        self, items: list[Item], model: Callable[[list[Sample]], Array] | None = None
    ) -> list[dict[str, Any]]:
        """Explain each prepared sample. A TorchServe handler passes its own `model`, which gives probabilities."""
        model = model or (lambda samples: self.run(samples).probabilities)
        samples = [item.value for item in items if not item.error]
        if self.options.is_request:
            check_count(len(samples), self.contract.shape, self.limits)
        return explanations(samples, model, self.bundle.manifest)

    def warm_up(self) -> float:
        """Run the batch sizes that engines optimise lazily, and return the seconds that a full batch takes."""
        inputs = self.bundle.manifest.probe.inputs(self.contract.shape, MAX_BATCH)

        def seconds(size: int, runs: int) -> float:
            return min(timeit.repeat(lambda: self.run(inputs[:size]), number=1, repeat=runs))

        seconds(1, 3)
        estimate = seconds(4, 2) * MAX_BATCH / 4
        # ONNX Runtime on a CPU optimises nothing lazily, so full batches of a slow model would only delay the start.
        is_warm = estimate > SLOW_BATCH_SECONDS and self.engine.description == "ONNX Runtime on cpu"
        return estimate if is_warm else seconds(MAX_BATCH, 3)
