"""Scoring on Ray Data. One task on this node reads; actors anywhere score, and need no store and no shared disk."""

import logging
import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from convserve.errors import ConvserveError, missing_extra
from convserve.scoring.chunks import Chunker
from convserve.scoring.scorer import Scored, Scorer

os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
try:
    import pyarrow
    import ray
    import ray.data
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ImportError:
    raise missing_extra("Scoring on Ray", "ray") from None

BUFFERED_BYTES = 256 << 20  # how far reading may run ahead


def score_on_ray(scorer: Scorer, chunker: Chunker, address: str, workers: int | None) -> Iterator[Scored]:
    with _connected(address):
        resources = ray.cluster_resources()
        if scorer.device == "cuda" and not resources.get("GPU"):
            raise ConvserveError("CUDA was asked for, but the Ray cluster has no GPU.")
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        dataset = ray.data.read_datasource(
            _Chunks(replace(chunker, workers_see_files=False)),
            override_num_blocks=1,
            ray_remote_args={"num_cpus": 0, "scheduling_strategy": here},
        )
        context = dataset.context
        context.execution_options.preserve_order = True
        context.execution_options.resource_limits = ray.data.ExecutionResources.for_limits(
            object_store_memory=BUFFERED_BYTES
        )
        uses_gpu = scorer.device == "cuda" or (
            scorer.device == "auto" and resources.get("GPU") and scorer.format == "torchscript"
        )
        if uses_gpu:
            dataset = dataset.map(_Step(scorer, "prepare").__call__)
        most = workers or int(resources.get("GPU" if uses_gpu else "CPU", 1))
        scorer = (
            replace(scorer, device="cuda")
            if uses_gpu
            else scorer
            if scorer.device == "cpu"
            else replace(scorer, device="cpu", format="auto")
        )
        dataset = dataset.map(
            _Step,
            fn_constructor_args=(scorer, "finish" if uses_gpu else "__call__"),
            compute=ray.data.ActorPoolStrategy(min_size=1, initial_size=most, max_size=most),
            **({"num_gpus": 1} if uses_gpu else {"num_cpus": 1}),
        )
        for expected, row in enumerate(dataset.iter_rows()):
            result = pickle.loads(row["work"])
            if isinstance(result, Exception):
                raise result
            if row["index"] != expected:
                raise ConvserveError("Ray lost or repeated a part of the input. The same command resumes the job.")
            yield result


@contextmanager
def _connected(address: str) -> Iterator[None]:
    """A caller's own connection is used, and left open."""
    is_ours = not ray.is_initialized()
    if address.startswith("ray://"):
        raise ConvserveError("Ray Data cannot run through ray://. Run this on a node of the cluster, with --ray auto.")
    try:
        if is_ours:
            options: dict[str, Any] = {"include_dashboard": False} if address == "local" else {}
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
        context = ray.data.DataContext.get_current().copy()
        context.enable_progress_bars = context.print_on_execution_start = False
        context.target_max_block_size = 1  # a block for each chunk, or they would all go to one actor
        with ray.data.DataContext.current(context):
            yield
    except (ConnectionError, ray.exceptions.RayError) as error:
        raise ConvserveError(f"Ray at {address} failed: {str(error).strip().splitlines()[-1]}") from error
    finally:
        if is_ours:
            ray.shutdown()


class _Chunks(ray.data.Datasource):  # type: ignore[misc]
    def __init__(self, chunker: Chunker) -> None:
        super().__init__()
        self._chunker = chunker

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[Any]:
        unknown = ray.data.block.BlockMetadata(num_rows=None, size_bytes=None, input_files=None, exec_stats=None)
        return [ray.data.ReadTask(self._blocks, unknown)]

    def _blocks(self) -> Iterator[Any]:
        index = 0
        try:
            for chunk in self._chunker:
                yield pyarrow.table({"index": [index], "work": [pickle.dumps(chunk)]})
                index += 1
        except (ConvserveError, OSError) as error:  # as a row, so that the user gets it without Ray's wrapping
            yield pyarrow.table({"index": [index], "work": [pickle.dumps(error)]})


class _Step:
    def __init__(self, scorer: Scorer, method: str) -> None:
        self._work = getattr(scorer, method)

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        work = pickle.loads(row["work"])
        try:
            result = work if isinstance(work, Exception) else self._work(work)
        except ConvserveError as error:
            result = error
        return {"index": row["index"], "work": pickle.dumps(result)}
