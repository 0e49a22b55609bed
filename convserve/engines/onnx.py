"""ONNX Runtime as an engine, on the CPU."""

from collections.abc import Sequence
from functools import cache

import onnxruntime

from convserve.engines import LOGITS
from convserve.items import Array


@cache
def _share_one_arena() -> None:
    """A session's own arena keeps the peak of its activations for good, and that adds up over many models."""
    cpu = onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    )
    onnxruntime.create_and_register_allocator(cpu, onnxruntime.OrtArenaCfg({}))


class OnnxEngine:
    description = "ONNX Runtime on cpu"
    device = "cpu"

    def __init__(self, model: bytes, threads: int, more_outputs: Sequence[str] = (), *, is_small: bool = True) -> None:
        options = onnxruntime.SessionOptions()
        # Left unset, the pool is sized and pinned by the host's cores, whatever the container's share.
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.enable_mem_pattern = is_small  # It saves microseconds in a call, and nearly doubles the arena.
        _share_one_arena()
        options.add_session_config_entry("session.use_env_allocators", "1")
        options.log_severity_level = 4  # errors are raised, so logging them would only repeat them
        self._session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        self._session.disable_fallback()
        self._session._model_bytes = None  # Only a fallback to another provider needs this copy of the weights.
        self._input = self._session.get_inputs()[0].name
        self._outputs, self._names = [self._session.get_outputs()[0].name, *more_outputs], [LOGITS, *more_outputs]

    def __call__(self, batch: Array) -> dict[str, Array]:
        return dict(zip(self._names, self._session.run(self._outputs, {self._input: batch}), strict=True))
