"""An imported model in its author's own runtime, which is what a bundle is proved against."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import TensorProto
from torch import nn

from convserve.errors import InputError
from convserve.items import Array

from ..exporting import torchscript
from ..exporting.quiet import without_logged_advice
from . import onnx_graphs

INPUT_TYPES: dict[int, torch.dtype] = {
    TensorProto.FLOAT: torch.float32,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.DOUBLE: torch.float64,
    TensorProto.UINT8: torch.uint8,
    TensorProto.INT8: torch.int8,
    TensorProto.INT16: torch.int16,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
}
IN_TRAINING_MODE = "The model was saved in training mode, so {}. Call model.eval() before you trace or export it."
BATCH_STATISTICS = IN_TRAINING_MODE.format("its batch normalisation ignores what it learned")


class Original(ABC):
    """A model states what it can of its input: a sample's `shape`, where a free axis is 0, and a `batch` size."""

    shape: tuple[int, ...] = ()
    batch = 1
    dtype = torch.float32
    is_half_precision = False

    @abstractmethod
    def run(self, x: torch.Tensor) -> dict[str, Array]:
        """Return every output that holds fractions, by the name that `--output` takes."""

    @abstractmethod
    def as_graph(self, output: str, example: torch.Tensor) -> onnx.ModelProto:
        """Return the model with that output alone."""

    def as_module(self, output: str) -> nn.Module | None:
        """Return the same for TorchScript, if the model has such a form."""
        return None

    def outputs(self, inputs: torch.Tensor) -> dict[str, Array]:
        """Run each sample by itself, repeated to fill a fixed batch, and give each output a row per sample."""
        rows = [self.run(torch.stack([sample] * self.batch)) for sample in inputs]
        return {name: np.stack([row[name][0] if self.batch > 1 else row[name] for row in rows]) for name in rows[0]}


class OnnxOriginal(Original):
    def __init__(self, model: onnx.ModelProto) -> None:
        self.model, self._input = model, onnx_graphs.only_input(model)
        declared = self._input.type.tensor_type
        if declared.elem_type not in INPUT_TYPES:
            raise InputError(f"The graph's input is of type {TensorProto.DataType.Name(declared.elem_type)}.")
        batch, *sides = [max(0, axis.dim_value) for axis in declared.shape.dim] or [1]
        self.shape, self.batch, self.dtype = tuple(sides), batch or 1, INPUT_TYPES[declared.elem_type]
        self.is_half_precision = any(t.data_type == TensorProto.FLOAT16 for t in model.graph.initializer)
        if any(node.op_type == "BatchNormalization" and any(node.output[1:]) for node in model.graph.node):
            raise InputError(BATCH_STATISTICS)
        # These two repack scores, as a map for each sample or as bytes.
        repacked = {n.output[0]: n.input[0] for n in model.graph.node if n.op_type in ("ZipMap", "QuantizeLinear")}
        self._values = {value.name: repacked.get(value.name, value.name) for value in model.graph.output}

    def run(self, x: torch.Tensor) -> dict[str, Array]:
        if self._session.get_inputs()[0].type == "tensor(float)":
            x = x.float()
        results = self._session.run(list(self._values.values()), {self._input.name: x.numpy()})
        named = zip(self._values, results, strict=True)
        return {name: value for name, value in named if isinstance(value, np.ndarray) and value.dtype.kind == "f"}

    def as_graph(self, output: str, example: torch.Tensor) -> onnx.ModelProto:
        return onnx_graphs.with_outputs(self.model, [self._values[output]])

    @cached_property
    def _session(self) -> Any:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
        model = onnx_graphs.with_outputs(self.model, list(dict.fromkeys(self._values.values())))
        if self.dtype == torch.float64:
            model = onnx_graphs.in_float32(model)
        return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


class TorchOriginal(Original):
    def __init__(self, module: nn.Module) -> None:
        self.module = module.eval()
        self.dtype = next((weight.dtype for weight in module.parameters() if weight.is_floating_point()), self.dtype)
        self.is_half_precision = self.dtype.itemsize == 2
        if isinstance(module, torch.jit.ScriptModule) and _normalises_by_batch(module):
            raise InputError(BATCH_STATISTICS)

    def run(self, x: torch.Tensor) -> dict[str, Array]:
        with torch.no_grad():
            return {name: tensor.float().numpy() for name, tensor in _named_tensors(self.module(x)).items()}

    def as_module(self, output: str) -> nn.Module:
        return _OneOutput(self.module, output).eval()

    def as_graph(self, output: str, example: torch.Tensor) -> onnx.ModelProto:
        module = self.as_module(output)
        if isinstance(self.module, torch.jit.ScriptModule):  # The exporter takes a script only as a whole.
            module = torchscript.load(torchscript.trace(module, example))
        return torchscript.to_onnx(module, example)


class ProgramOriginal(Original):
    """A program from torch.export."""

    def __init__(self, program: torch.export.ExportedProgram) -> None:
        self._program, names = program, program.graph_signature.user_inputs
        if len(names) != 1:
            raise InputError(f"The program must have one input, and it has {len(names)}.")
        declared = next(node.meta["val"] for node in program.graph.nodes if node.name == names[0])
        batch, *sides = [side if isinstance(side, int) else 0 for side in declared.shape]
        self.shape, self.batch, self.dtype = tuple(sides), batch or 1, declared.dtype
        self.is_half_precision = self.dtype.is_floating_point and self.dtype.itemsize == 2
        for node in program.graph.nodes:
            if node.target == torch.ops.aten.batch_norm.default and node.args[3] is not None and node.args[5]:
                raise InputError(BATCH_STATISTICS)
        self._module = program.module(check_guards=False)

    def run(self, x: torch.Tensor) -> dict[str, Array]:
        with torch.no_grad():
            return {name: tensor.float().numpy() for name, tensor in _named_tensors(self._module(x)).items()}

    def as_graph(self, output: str, example: torch.Tensor) -> onnx.ModelProto:
        layout = self._program.call_spec.out_spec
        positions = _named_tensors(layout.unflatten(torch.arange(layout.num_leaves, dtype=torch.float32)))
        with without_logged_advice(), warnings.catch_warnings(action="ignore"):
            exported: Any = torch.onnx.export(self._program, (example,), dynamo=True, verbose=False)
        model = exported.model_proto
        return onnx_graphs.with_outputs(model, [model.graph.output[int(positions[output])].name])


class _OneOutput(nn.Module):
    def __init__(self, module: nn.Module, output: str) -> None:
        super().__init__()
        self.module, self.output = module, output

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return _named_tensors(self.module(x))[self.output]


def _named_tensors(result: Any, path: str = "") -> dict[str, torch.Tensor]:
    """Name each tensor of fractions by its key, or by its position from 0."""
    if isinstance(result, torch.Tensor):
        return {path or "0": result} if result.is_floating_point() else {}
    if isinstance(result, tuple | list):
        result = dict(zip(getattr(result, "_fields", range(len(result))), result, strict=True))
    named: dict[str, torch.Tensor] = {}
    for key, part in result.items() if isinstance(result, Mapping) else ():
        named |= _named_tensors(part, f"{path}.{key}" if path else str(key))
    return named


def _normalises_by_batch(script: Any) -> bool:
    """A trace keeps the mode that it was made in, and eval() cannot change that afterwards."""
    graph = script.inlined_graph  # Its nodes last only as long as it does.
    for node in graph.findAllNodes("aten::batch_norm"):
        running_mean, is_training = node.inputsAt(3), node.inputsAt(5)
        if running_mean.type().kind() != "NoneType" and is_training.toIValue() is True:
            return True
    return False
