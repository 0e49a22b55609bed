"""Edits that give an imported ONNX graph the interface of ours: any float32 batch of [N,C,...] in, logits out."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper

from convserve.errors import InputError, some

from .feed import Feed

INPUT = "convserve_input"
OTHER_FLOATS = (TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)


class Steps:
    """A chain of new nodes, each of which reads the one before."""

    def __init__(self, graph: onnx.GraphProto, start: str, prefix: str) -> None:
        self.graph, self.last, self._prefix = graph, start, f"convserve_{prefix}"
        self.nodes: list[onnx.NodeProto] = []

    def add(self, operator: str, *operands: Any, **attributes: Any) -> str:
        """An operand is a value's name, or a constant."""
        name, inputs = f"{self._prefix}_{len(self.nodes)}", [self.last]
        for operand in operands:
            if not isinstance(operand, str):
                self.graph.initializer.append(numpy_helper.from_array(np.asarray(operand), f"{name}_constant"))
            inputs.append(operand if isinstance(operand, str) else f"{name}_constant")
        self.nodes.append(helper.make_node(operator, inputs, [name], **attributes))
        self.last = name
        return name


def only_input(model: onnx.ModelProto) -> onnx.ValueInfoProto:
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs: list[onnx.ValueInfoProto] = [value for value in model.graph.input if value.name not in weights]
    if len(inputs) != 1:
        raise InputError(f"The graph must have one input, and it has {some([value.name for value in inputs]) or 0}.")
    return inputs[0]


def producers(graph: onnx.GraphProto) -> dict[str, onnx.NodeProto]:
    return {output: node for node in graph.node for output in node.output}


def constants(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    of_nodes = {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    found = {tensor.name: tensor for tensor in graph.initializer} | of_nodes
    return {name: tensor for name, tensor in found.items() if tensor.data_type}


def with_outputs(original: onnx.ModelProto, names: list[str]) -> onnx.ModelProto:
    """Keep only the nodes that these values need."""
    model = copy.deepcopy(original)
    graph, needed = model.graph, set(names)
    for index in reversed(range(len(graph.node))):
        if needed.isdisjoint(graph.node[index].output):
            del graph.node[index]
        else:
            needed.update(name for node in _with_inner_nodes(graph.node[index]) for name in node.input)
    del graph.output[:]
    graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    return model


def in_float32(original: onnx.ModelProto) -> onnx.ModelProto:
    """CPUs round float16 each in their own way, and ONNX Runtime has few operators for doubles."""
    model = copy.deepcopy(original)
    nodes = [inner for node in model.graph.node for inner in _with_inner_nodes(node)]
    attributes = [(node.op_type, attribute) for node in nodes for attribute in node.attribute]
    graphs = [model.graph, *(attribute.g for _, attribute in attributes if attribute.HasField("g"))]
    tensors = [tensor for graph in graphs for tensor in graph.initializer]
    for operator, attribute in attributes:
        if operator in ("Constant", "ConstantOfShape") and attribute.HasField("t"):
            tensors.append(attribute.t)
        if operator == "Cast" and attribute.name == "to" and attribute.i in OTHER_FLOATS:
            attribute.i = TensorProto.FLOAT
    for tensor in tensors:
        if tensor.data_type in OTHER_FLOATS:
            with np.errstate(over="ignore"):  # The largest double becomes infinity, which bounds as well.
                tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for graph in graphs:
        for value in (*graph.input, *graph.output, *graph.value_info):
            if value.type.tensor_type.elem_type in OTHER_FLOATS:
                value.type.tensor_type.elem_type = TensorProto.FLOAT
    return model


def fed_by(original: onnx.ModelProto, feed: Feed) -> onnx.ModelProto:
    model = copy.deepcopy(original)
    graph, entry = model.graph, only_input(model)
    steps = Steps(graph, INPUT, "feed")
    if feed.bgr:
        steps.add("Gather", [2, 1, 0], axis=1)
    steps.add("Sub", feed.mean.numpy())
    steps.add("Div", feed.std.numpy())
    if feed.axes:
        steps.add("Transpose", perm=feed.axes)
    if feed.reshaped:
        steps.add("Reshape", [0, *feed.reshaped])
    if not feed.dtype.is_floating_point:
        steps.add("Add", np.float32(0.5))
        steps.add("Floor")
        steps.add("Max", np.float32(torch.iinfo(feed.dtype).min))
        steps.add("Min", np.float32(torch.iinfo(feed.dtype).max))
        steps.add("Cast", to=entry.type.tensor_type.elem_type)
    steps.nodes[-1].output[0] = entry.name
    for position, node in enumerate(steps.nodes):
        graph.node.insert(position, node)
    del graph.input[:], graph.value_info[:]
    graph.input.append(helper.make_tensor_value_info(INPUT, TensorProto.FLOAT, ["batch", *feed.shape]))
    model.ir_version = max(model.ir_version, 4)  # Before 4, every weight had to be listed as an input.
    return model


def with_free_batch(original: onnx.ModelProto, frozen: int) -> onnx.ModelProto:
    """Make each reshape to [frozen, ...] keep its input's first axis. The caller must prove the result."""
    model = copy.deepcopy(original)
    graph, known = model.graph, constants(model.graph)
    for index, node in enumerate(graph.node):
        if node.op_type == "Reshape" and node.input[1] in known and node.input[0] not in known:
            target = numpy_helper.to_array(known[node.input[1]]).tolist()
            if target[:1] == [frozen]:
                node.input[1] = f"convserve_reshape_{index}"
                graph.initializer.append(numpy_helper.from_array(np.array([0, *target[1:]]), node.input[1]))
                del node.attribute[:]  # allowzero would turn "keep" into "empty"
    return model


def own_scaling(model: onnx.ModelProto) -> tuple[float, float]:
    """Return the gain and offset that the graph applies to its input before anything else, averaged over channels."""
    known, value, gain, offset = constants(model.graph), only_input(model).name, 1.0, 0.0
    while True:
        readers = [node for node in model.graph.node if value in node.input and node.op_type != "Shape"]
        if len(readers) != 1:
            return gain, offset
        [node] = readers
        if node.op_type in ("Add", "Sub", "Mul", "Div"):
            other = node.input[1] if node.input[0] == value or node.op_type in ("Sub", "Div") else node.input[0]
            if other not in known:
                return gain, offset
            number = float(numpy_helper.to_array(known[other]).mean())
            if node.op_type in ("Add", "Sub"):
                offset += number if node.op_type == "Add" else -number
            elif number:
                factor = number if node.op_type == "Mul" else 1 / number
                gain, offset = gain * factor, offset * factor
        elif node.op_type not in ("Cast", "Identity", "Transpose", "Reshape", "Flatten"):
            return gain, offset
        value = node.output[0]


def _with_inner_nodes(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    yield node
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _with_inner_nodes(inner)
