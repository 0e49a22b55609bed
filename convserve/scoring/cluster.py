"""Scoring on Ray Data. One task on this node reads; actors anywhere score, and need no store and no shared disk."""

import logging
import pickle
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pyarrow
import ray
import ray.data

from convserve.errors import ConvserveError
from convserve.scoring.chunks import Chunker
from convserve.scoring.scorer import Scored, Scorer
from convserve.store.manifest import TORCHSCRIPT

BUFFERED_BYTES = 256 << 20  # how far reading may run ahead
ACTORS_PER_GPU = 4  # each also decodes, which one core cannot do as fast as a GPU scores


def score_on_ray(scorer: Scorer, chunker: Chunker, workers: int | None) -> Iterator[Scored]:
    cpus, gpus = (int(ray.cluster_resources().get(kind, 0)) for kind in ("CPU", "GPU"))
    if scorer.device == "auto":
        can_use_gpu = gpus and scorer.format != "onnx" and TORCHSCRIPT in scorer.bundle.manifest.files
        scorer = replace(scorer, device="cuda" if can_use_gpu else "cpu")
    if scorer.device == "cuda" and not gpus:
        raise ConvserveError("CUDA was asked for, but the Ray cluster has no GPU.")
    on_gpu = scorer.device == "cuda"
    actors = workers or max(1, min(cpus, ACTORS_PER_GPU * gpus) if on_gpu else cpus)
    context = ray.data.DataContext.get_current().copy()
    context.enable_progress_bars = context.print_on_execution_start = False
    context.target_max_block_size = 1  # a block for each chunk, or they would all go to one actor
    context.execution_options.preserve_order = True
    context.execution_options.resource_limits = ray.data.ExecutionResources.for_limits(
        object_store_memory=BUFFERED_BYTES
    )
    for handler in logging.getLogger("ray.data").handlers:
        handler.setLevel(logging.ERROR)
    with ray.data.DataContext.current(context):
        chunks = ray.data.read_datasource(
            _Chunks(replace(chunker, workers_see_this_disk=False)),
            override_num_blocks=1,
            num_cpus=0,  # a head node often has none to give
            label_selector={"ray.io/node-id": ray.get_runtime_context().get_node_id()},
        )
        results = chunks.map(
            _Scoring,
            fn_constructor_args=(scorer,),
            compute=ray.data.ActorPoolStrategy(min_size=1, initial_size=actors, max_size=actors),
            num_cpus=1,
            num_gpus=on_gpu / ACTORS_PER_GPU,
        )
        for expected, row in enumerate(results.iter_rows()):
            if isinstance(result := pickle.loads(row["work"]), Exception):
                raise result
            if row["index"] != expected:
                raise ConvserveError("Ray lost or repeated a part of the input. The same command resumes the job.")
            yield result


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


class _Scoring:
    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        work = pickle.loads(row["work"])
        try:
            result = work if isinstance(work, Exception) else self._scorer(work)
        except ConvserveError as error:
            result = error
        return {"index": row["index"], "work": pickle.dumps(result)}
