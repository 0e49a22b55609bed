"""Which of several graphs is fastest on this machine."""

import math
import time
from typing import NamedTuple

import numpy as np

from convserve.engines import quickest_batch
from convserve.engines.onnx import OnnxEngine
from convserve.items import Array
from convserve.limits import MAX_BATCH

ROUNDS = 15
PATIENCE_SECONDS = 1


class Speed(NamedTuple):
    """Both figures are seconds a sample, on one core."""

    alone: float
    batched: float

    @property
    def cost(self) -> float:
        """A batch counts twice, since the model is about twice the share of a request's time there as alone."""
        return math.cbrt(self.alone * self.batched**2)


def time_graphs(graphs: list[bytes], inputs: Array) -> list[Speed]:
    """Keep the best of alternating rounds, which a busy machine disturbs least."""
    engines, best = [OnnxEngine(graph, 1) for graph in graphs], np.full((len(graphs), 2), np.inf)
    size = min(MAX_BATCH, quickest_batch(engines[0], inputs.shape[1:], 1))  # A server takes no more at once.
    deadline = time.perf_counter() + PATIENCE_SECONDS
    for done in range(ROUNDS):
        if done > 1 and time.perf_counter() > deadline:
            break
        for row, engine in enumerate(engines):
            for column, batch in [(1, inputs[:size]), (0, inputs[:1]), (0, inputs[:1])]:
                start = time.perf_counter()
                engine(batch)
                best[row, column] = min(best[row, column], (time.perf_counter() - start) / len(batch))
    return [Speed(*row) for row in best.tolist()]
