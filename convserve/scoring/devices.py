"""Whether a job is done sooner on the GPU, which one process feeds, or on all the cores."""

import math
import pickle
import timeit
from collections.abc import Callable
from dataclasses import replace

from convserve.engines import choose_engine
from convserve.items import Item
from convserve.limits import MAX_BATCH
from convserve.scoring.listing import Listing
from convserve.scoring.scorer import Scorer
from convserve.scoring.work import Chunk

GPU_START_SECONDS = 4.0  # This is an allowance for importing torch, starting CUDA and recording its graphs.
TRIAL_SECONDS = 0.05
TRIAL_RUNS = 5


def faster_device(scorer: Scorer, listing: Listing, workers: int) -> str:
    """A file that is no image is taken to spend a byte on each value."""
    samples = listing.images + listing.other_bytes / math.prod(scorer.bundle.manifest.input.shape)

    def on_gpu() -> Scorer | None:
        format, device = choose_engine(scorer.bundle, scorer.format, "auto")
        return None if device == "cpu" else replace(scorer, format=format, device=device)

    return "cuda" if gpu_is_faster(replace(scorer, device="cpu"), on_gpu, samples, workers) else "cpu"


def gpu_is_faster(on_cpu: Scorer, start_gpu: Callable[[], Scorer | None], samples: float, workers: int) -> bool:
    """Time a batch on each. The GPU is not even started unless it could win with a model that took no time.

    Decoding is left out, since the same workers do it either way.
    """
    manifest, batches = on_cpu.bundle.manifest, samples / MAX_BATCH
    batch = [Item("trial", sample) for sample in manifest.probe.inputs(manifest.input.shape, MAX_BATCH)]
    on_all_cores = batches * _seconds(lambda: on_cpu.finish(Chunk([], 0), [batch])) / workers
    feeding = batches * _seconds(lambda: pickle.loads(pickle.dumps(batch, pickle.HIGHEST_PROTOCOL)))
    if on_all_cores <= GPU_START_SECONDS + feeding or not (on_gpu := start_gpu()):
        return False
    return feeding + batches * _seconds(lambda: on_gpu.finish(Chunk([], 0), [batch])) < on_all_cores


def _seconds(run: Callable[[], object]) -> float:
    run()  # This loads the model.
    times = [timeit.timeit(run, number=1)]
    while len(times) < TRIAL_RUNS and sum(times) < TRIAL_SECONDS:
        times.append(timeit.timeit(run, number=1))
    return min(times)
