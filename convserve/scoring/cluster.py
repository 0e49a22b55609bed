"""Scoring on Ray Data. One task on this node cuts the input, and actors anywhere read and score it, with no store."""

import logging
import pickle
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pyarrow
import ray
import ray.data

from convserve.engines import can_use_a_gpu
from convserve.errors import ConvserveError
from convserve.items import File
from convserve.reading.sources import Source
from convserve.reading.tables.parts import Part
from convserve.scoring.chunks import Chunker
from convserve.scoring.processes import started_ahead
from convserve.scoring.scorer import Scored, Scorer
from convserve.scoring.work import Chunk, is_within_reach

BUFFERED_BYTES = 256 << 20  # how far reading may run ahead
MOST_CHUNKS_IN_A_BLOCK, BLOCKS_PER_ACTOR = 16, 8
ACTORS_PER_SURVEY = 2  # One task that counts lines keeps this many actors busy, even from a bucket.
ACTORS_PER_GPU = 4  # each also decodes, which one core cannot do as fast as a GPU scores


class _OutOfReachError(ConvserveError):
    """A machine does not see the files on this one's disk."""


def score_on_ray(scorer: Scorer, chunker: Chunker, workers: int | None) -> Generator[Scored, None, None]:
    """If an actor turns out not to see the files, the job goes on from there with their bytes sent along."""
    done = chunker.skipped
    with suppress(_OutOfReachError):
        for scored in _scored(scorer, chunker, workers, sends_bytes=False):
            yield scored
            done += 1
        return
    yield from _scored(scorer, replace(chunker, skipped=done), workers, sends_bytes=True)


def _scored(scorer: Scorer, chunker: Chunker, workers: int | None, *, sends_bytes: bool) -> Iterator[Scored]:
    cpus, gpus = (int(ray.cluster_resources().get(kind, 0)) for kind in ("CPU", "GPU"))
    if scorer.device == "auto":
        scorer = replace(scorer, device="cuda" if gpus and can_use_a_gpu(scorer.bundle, scorer.format) else "cpu")
    if scorer.device == "cuda" and not gpus:
        raise ConvserveError("CUDA was asked for, but the Ray cluster has no GPU.")
    on_gpu = scorer.device == "cuda"
    actors = workers or max(1, min(cpus, ACTORS_PER_GPU * gpus) if on_gpu else cpus)
    context = ray.data.DataContext.get_current().copy()
    context.enable_progress_bars = context.print_on_execution_start = False
    context.target_max_block_size = 1  # a block for each row, or they would all go to one actor
    context.execution_options.preserve_order = True
    context.execution_options.resource_limits = ray.data.ExecutionResources.for_limits(
        object_store_memory=BUFFERED_BYTES
    )
    for handler in logging.getLogger("ray.data").handlers:
        handler.setLevel(logging.ERROR)
    with ray.data.DataContext.current(context):
        chunks = ray.data.read_datasource(
            _Chunks(chunker, actors, sends_bytes),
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
            if row["index"] != expected:
                raise ConvserveError("Ray lost or repeated a part of the input. The same command resumes the job.")
            for result in pickle.loads(row["work"]):
                if isinstance(result, Exception):
                    raise result
                yield result


class _Chunks(ray.data.Datasource):  # type: ignore[misc]
    def __init__(self, chunker: Chunker, actors: int, sends_bytes: bool) -> None:
        super().__init__()
        self._chunker, self._actors, self._sends_bytes = chunker, actors, sends_bytes
        self._source = chunker.listing.source

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[Any]:
        unknown = ray.data.block.BlockMetadata(num_rows=None, size_bytes=None, input_files=None, exec_stats=None)
        return [ray.data.ReadTask(self._blocks, unknown)]

    def _blocks(self) -> Iterator[Any]:
        """Each block costs Ray's driver milliseconds, so it takes as many chunks of images as the job can spare."""
        most = min(MOST_CHUNKS_IN_A_BLOCK, self._chunker.listing.groups // (BLOCKS_PER_ACTOR * self._actors))
        index, block = 0, []
        for work in self._work():
            block.append(work)
            is_light = isinstance(work, Chunk) and work.group and work.group.are_images
            if len(block) >= most or not is_light:
                yield pyarrow.table({"index": [index], "work": [pickle.dumps(block)]})
                index, block = index + 1, []
        if block:
            yield pyarrow.table({"index": [index], "work": [pickle.dumps(block)]})

    def _work(self) -> Iterator[Chunk | Exception]:
        try:
            for chunk in self._chunker.chunks(self._share_out):
                yield chunk.with_its_bytes(self._source, self._chunker.options) if self._sends_bytes else chunk
        except (ConvserveError, OSError) as error:  # It goes as a row, so that the user gets it without Ray's wrapping.
            yield error

    def _share_out(self, file: File, parts: Iterable[Part]) -> Iterator[Any]:
        if self._sends_bytes and not file.is_remote:
            yield from (part.read(file) for part in parts)
            return
        # The actors hold every CPU, and these tasks are brief.
        read = ray.remote(num_cpus=0, scheduling_strategy="SPREAD")(_read_part)
        tasks = (read.remote(part, file, self._source) for part in parts)
        for result in map(ray.get, started_ahead(tasks, 1 + self._actors // ACTORS_PER_SURVEY)):
            if isinstance(result, Exception):
                raise result
            yield result


def _read_part(part: Part, file: File, source: Source) -> Any:
    try:
        return part.read(file) if is_within_reach(file, source) else _OutOfReachError()
    except (ConvserveError, OSError) as error:
        return error


class _Scoring:
    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        return {"index": row["index"], "work": pickle.dumps(list(map(self._result, pickle.loads(row["work"]))))}

    def _result(self, work: Chunk | Exception) -> Scored | Exception:
        if isinstance(work, Exception):
            return work
        try:
            return self._scorer(work) if work.is_within_reach(self._scorer.source) else _OutOfReachError()
        except ConvserveError as error:
            return error
