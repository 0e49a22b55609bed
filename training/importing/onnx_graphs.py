"""Edits that give an imported ONNX graph the interface of ours: any batch of [N,C,...] in, logits out."""

import copy
import math

import numpy as np
import onnx
from onnx import helper, numpy_helper

from convserve.errors import InputError
from convserve.items import Array

SMALLEST_PROBABILITY = 1e-30


def only_input(model: onnx.ModelProto) -> onnx.ValueInfoProto:
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs: list[onnx.ValueInfoProto] = [value for value in model.graph.input if value.name not in weights]
    if len(inputs) != 1 or inputs[0].type.tensor_type.elem_type != onnx.TensorProto.FLOAT:
        raise InputError("The graph must have exactly one input, of float32.")
    return inputs[0]


def declared_shape(model: onnx.ModelProto) -> tuple[int, ...]:
    """Return the shape of one sample, in which a free axis is 0."""
    return tuple(max(0, axis.dim_value) for axis in only_input(model).type.tensor_type.shape.dim[1:])


def adapted(original: onnx.ModelProto, shape: tuple[int, ...], mean: Array, std: Array) -> onnx.ModelProto:
    """Normalise first, arrange the axes as the graph wants them, and keep only its first output."""
    model = copy.deepcopy(original)
    graph, entry, wanted = model.graph, only_input(model), declared_shape(model)
    constants = {"convserve_mean": mean, "convserve_std": std}

    def suits(candidate: tuple[int, ...]) -> bool:
        return len(candidate) == len(wanted) and all(w in (0, c) for w, c in zip(wanted, candidate, strict=True))

    ends = ["convserve_normalised"], [entry.name]
    if not wanted or suits(shape):
        arrange = helper.make_node("Identity", *ends)
    elif suits((*shape[1:], shape[0])):
        arrange = helper.make_node("Transpose", *ends, perm=[0, *range(2, len(shape) + 1), 1])
    elif shape[0] == 1 and wanted in (shape[1:], (math.prod(shape),)):
        constants["convserve_shape"] = np.array([0, *wanted])
        arrange = helper.make_node("Reshape", [*ends[0], "convserve_shape"], ends[1])
    else:
        raise InputError(f"--input-shape is {list(shape)}, but the graph takes samples of shape {list(wanted)}.")
    graph.node.insert(0, helper.make_node("Sub", ["convserve_input", "convserve_mean"], ["convserve_centred"]))
    graph.node.insert(1, helper.make_node("Div", ["convserve_centred", "convserve_std"], ends[0]))
    graph.node.insert(2, arrange)
    graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in constants.items())
    output = graph.output[0].name
    del graph.input[:], graph.output[:], graph.value_info[:]
    graph.input.append(helper.make_tensor_value_info("convserve_input", onnx.TensorProto.FLOAT, ["batch", *shape]))
    graph.output.append(helper.make_tensor_value_info(output, onnx.TensorProto.FLOAT, None))
    model.ir_version = max(model.ir_version, 4)  # before 4, every weight had to be listed as an input
    return model


def ending_in_logits(original: onnx.ModelProto, gives_probabilities: bool) -> onnx.ModelProto:
    """Log-probabilities serve as logits, so a log-softmax needs nothing and a softmax needs a logarithm."""
    model = copy.deepcopy(original)
    graph = model.graph
    graph.node.append(helper.make_node("Flatten", [graph.output[0].name], ["convserve_flat"]))
    graph.output[0].name = "convserve_flat"
    if gives_probabilities:
        graph.initializer.append(numpy_helper.from_array(np.array(SMALLEST_PROBABILITY, np.float32), "convserve_floor"))
        graph.node.append(helper.make_node("Add", ["convserve_flat", "convserve_floor"], ["convserve_positive"]))
        graph.node.append(helper.make_node("Log", ["convserve_positive"], ["convserve_logits"]))
        graph.output[0].name = "convserve_logits"
    return model


def with_free_batch(original: onnx.ModelProto) -> onnx.ModelProto:
    """Make each reshape to [1, ...] keep its input's first axis. The caller must prove the result."""
    model = copy.deepcopy(original)
    graph = model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    for index, node in enumerate(graph.node):
        if node.op_type == "Reshape" and node.input[1] in constants and node.input[0] not in constants:
            target = numpy_helper.to_array(constants[node.input[1]]).tolist()
            if target[:1] == [1]:
                node.input[1] = f"convserve_reshape_{index}"
                graph.initializer.append(numpy_helper.from_array(np.array([0, *target[1:]]), node.input[1]))
                del node.attribute[:]  # allowzero would turn "keep" into "empty"
    return model
