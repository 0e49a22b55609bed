"""Writing an ONNX graph one operator at a time."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

INPUT, OUTPUT = "input", "logits"


class Graph:
    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Adds a node and returns its output's name. An input is such a name, or a constant."""
        name = f"{operator}_{len(self._nodes)}"
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        self._nodes.append(helper.make_node(operator, names, [name], name, **attributes))
        return name

    def finish(self, shape: tuple[int, ...], classes: int) -> bytes:
        """The last node gives the logits."""
        self._nodes[-1].output[0] = OUTPUT
        entry, logits = (
            helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", *sides])
            for name, sides in ((INPUT, shape), (OUTPUT, (classes,)))
        )
        graph = helper.make_graph(self._nodes, "rewritten", [entry], [logits], self._constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
        return bytes(model.SerializeToString())

    def _constant(self, value: Any) -> str:
        array = np.asarray(value)
        array = np.ascontiguousarray(array, np.float32 if array.dtype.kind == "f" else np.int64)
        self._constants.append(numpy_helper.from_array(array, f"constant_{len(self._constants)}"))
        return self._constants[-1].name
