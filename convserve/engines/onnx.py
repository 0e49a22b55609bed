"""ONNX Runtime as an engine."""

from collections.abc import Sequence
from functools import cache

import onnxruntime

from convserve.engines import LOGITS
from convserve.errors import ConvserveError
from convserve.items import Array

CUDA = "CUDAExecutionProvider"


def can_use_cuda() -> bool:
    return CUDA in onnxruntime.get_available_providers()


@cache
def _share_one_arena() -> None:
    """A session's own arena keeps the peak of its activations for good, and that adds up over many models."""
    cpu = onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    )
    onnxruntime.create_and_register_allocator(cpu, onnxruntime.OrtArenaCfg({}))


class OnnxEngine:
    def __init__(
        self, model: bytes, device: str, threads: int, more_outputs: Sequence[str] = (), *, is_small: bool = True
    ) -> None:
        options = onnxruntime.SessionOptions()
        # Left unset, the pool is sized and pinned by the host's cores, whatever the container's share.
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.enable_mem_pattern = is_small  # It saves microseconds in a call, and nearly doubles the arena.
        _share_one_arena()
        options.add_session_config_entry("session.use_env_allocators", "1")
        options.log_severity_level = 4  # errors are raised, so logging them would only repeat them
        providers: list[object] = ["CPUExecutionProvider"]
        if device != "cpu" and can_use_cuda():
            onnxruntime.preload_dlls()  # CUDA's libraries, where pip has installed them
            index = device.partition(":")[2] or "0"
            providers = [(CUDA, {"device_id": index, "use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"})]
        self._session = onnxruntime.InferenceSession(model, options, providers=providers)
        if device != "cpu" and CUDA not in self._session.get_providers():
            raise ConvserveError(
                "ONNX Runtime cannot use CUDA here. Install onnxruntime-gpu, or use --format torchscript "
                "or --device cpu."
            )
        self._session.disable_fallback()  # or an error on the GPU would quietly move the model to the CPU
        self._session._model_bytes = None  # Only that fallback needs this second copy of the weights.
        self._input = self._session.get_inputs()[0].name
        self._outputs, self._names = [self._session.get_outputs()[0].name, *more_outputs], [LOGITS, *more_outputs]
        self.description = f"ONNX Runtime on {device}"

    def __call__(self, batch: Array) -> dict[str, Array]:
        return dict(zip(self._names, self._session.run(self._outputs, {self._input: batch}), strict=True))
