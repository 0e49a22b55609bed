"""A stored bundle as the batcher runs it. This is where the server calls the predictor."""

from typing import Any

from convserve.errors import InputError
from convserve.inputs.alike import fit_alike
from convserve.inputs.fitting import count_samples, samples_in, working_bytes
from convserve.items import Array
from convserve.limits import MAX_BATCH, MIB, MemoryBudget
from convserve.predictor import Predictor, Ranking
from convserve.server.batcher import Payload
from convserve.server.telemetry import metrics

QUICK_BATCH_SECONDS = 0.0125
SMALL_COST = MIB
PARSED_PER_BYTE = 10  # memory that a byte of JSON or CSV takes once parsed
_memory = MemoryBudget()


class Query(Payload):
    """A payload for a bundle. A protocol says how it is read and how its result is written, and nothing between."""

    items: Any = None

    def read(self, predictor: Predictor) -> Any:
        raise NotImplementedError

    def write(self, items: Any, rankings: list[Ranking], probabilities: Array) -> object:
        raise NotImplementedError


class BundleModel:
    def __init__(self, predictor: Predictor) -> None:
        self.predictor, self.bundle = predictor, predictor.bundle
        self.key = self.bundle.name, self.bundle.version
        self.is_quick = predictor.warm_up() <= QUICK_BATCH_SECONDS
        self.headers = f"x-model-version: {self.bundle.version}\r\n".encode()

    def prepare(self, query: Query) -> bool:
        items = query.items = query.read(self.predictor)
        contract = self.predictor.contract
        return working_bytes(items, contract) <= SMALL_COST and count_samples(items, contract) <= MAX_BATCH

    def run(self, queries: list[Query]) -> list[object]:
        if not queries[0].is_large:
            return self._run_together(queries)
        with _memory.hold(PARSED_PER_BYTE * queries[0].size):
            queries[0].items = queries[0].read(self.predictor)
        with _memory.hold(working_bytes(queries[0].items, self.predictor.contract)):
            return self._run_together(queries)

    def _run_together(self, queries: list[Query]) -> list[object]:
        predictor, raws = self.predictor, [query.items for query in queries]
        alike = fit_alike([raw[0] if type(raw) is list and len(raw) == 1 else raw for raw in raws], predictor.contract)
        prepared: list[Any] = []
        samples, ends = [], []
        for raw, sample in zip(raws, alike, strict=True):
            try:
                prepared.append(predictor.fit(raw) if sample is None else [sample] if type(raw) is list else sample)
                samples += samples_in(prepared[-1])
            except InputError as error:
                prepared.append(error)
            ends.append(len(samples))
        if not samples:
            return prepared
        probabilities = predictor.probabilities(samples)
        rankings = predictor.rank(probabilities)
        metrics.batches.append((self.key, [next(iter(ranking)) for ranking in rankings]))
        results, start = [], 0
        for query, items, end in zip(queries, prepared, ends, strict=True):
            is_bad = isinstance(items, InputError)
            results.append(items if is_bad else query.write(items, rankings[start:end], probabilities[start:end]))
            start = end
        return results
