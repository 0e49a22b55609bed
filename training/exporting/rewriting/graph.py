"""Adding operators to an ONNX graph, one at a time."""

from typing import Any

import numpy as np
import onnx_ir as ir


class Graph:
    """Calling it adds an operator ahead of `successor`. An input is an earlier result, a constant or None."""

    def __init__(self, graph: ir.Graph, successor: ir.Node) -> None:
        self._graph, self.successor = graph, successor

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> ir.Value:
        values = [value if isinstance(value, ir.Value | None) else self.constant(value) for value in inputs]
        node = ir.node(operator, values, attributes)
        node.outputs[0].name = f"rewritten_{len(self._graph)}"
        self._graph.insert_before(self.successor, node)
        return node.outputs[0]

    def constant(self, numbers: Any) -> ir.Value:
        array = np.asarray(numbers)
        tensor = ir.tensor(np.ascontiguousarray(array, np.float32 if array.dtype.kind == "f" else np.int64))
        value = ir.Value(name=f"rewritten_constant_{len(self._graph.initializers)}", const_value=tensor)
        self._graph.register_initializer(value)
        return value
