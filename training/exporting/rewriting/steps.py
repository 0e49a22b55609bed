"""The chain of convolutions that feeds a graph's first dense layer, read as steps and simplified."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from convserve.items import Array

Sides = tuple[int, int]


class UnsupportedError(Exception):
    """The graph has a part that only it can express."""


class Filters(NamedTuple):
    weights: Array  # [out, in, height, width]
    bias: Array
    stride: Sides
    padding: Sides
    dilation: Sides

    def output_sides(self, sides: Sides) -> Sides:
        reach = np.multiply(self.dilation, np.subtract(self.weights.shape[2:], 1))
        return as_sides((np.add(sides, np.multiply(2, self.padding)) - reach - 1) // self.stride + 1)


class Scale(NamedTuple):
    factor: Array
    shift: Array


class Pool(NamedTuple):
    window: Sides
    is_max: bool


# A list is a convolution, whose branches lie side by side. A string is "Relu".
Step = list[Filters] | Scale | Pool | str


def read_steps(value: ir.Value) -> tuple[ir.Value, list[Step]]:
    """Walk back from `value` while the operators are known. Return where that ends, and the steps from there."""
    steps: list[Step] = []
    while node := value.producer():
        try:
            if node.op_type != "Identity":
                steps.insert(0, read_step(node))
        except UnsupportedError:
            break
        value = source(source(value)) if node.op_type == "Concat" else source(value)
    return value, _simplified(steps)


def read_step(node: ir.Node) -> Step:
    match node.op_type:
        case "Relu":
            return "Relu"
        case "Conv":
            return [read_filters(node)]
        case "Concat" if node.attributes.get_int("axis") == 1:
            branches = [read_filters(value.producer()) for value in node.inputs if value]
            if len({source(value) for value in node.inputs if value}) == 1:
                return branches
        case "MaxPool" | "AveragePool":
            window = as_sides(node.attributes.get_ints("kernel_shape", ()))
            if _geometry(node) == (window, (0, 0), (1, 1)):
                return Pool(window, node.op_type == "MaxPool")
        case "BatchNormalization":
            weight, bias, mean, variance = map(constant, node.inputs[1:])
            factor = weight / np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
            return Scale(factor, bias - factor * mean)
        # Only an image's normalisation is taken in. A signal's mean may dwarf its spread, and cost digits.
        case "Sub" | "Div" if len(shape := sample_shape(node.outputs[0])) == 3:
            values = constant(node.inputs[1])
            if values.shape[-3:] == (shape[0], 1, 1):
                zeros, values = np.zeros(shape[0]), values.ravel()
                return Scale(zeros + 1, -values) if node.op_type == "Sub" else Scale(1 / values, zeros)
    raise UnsupportedError


def read_filters(node: ir.Node | None) -> Filters:
    if not node or node.op_type != "Conv" or node.attributes.get_int("group", 1) != 1:
        raise UnsupportedError
    weights = constant(node.inputs[1])
    bias = constant(node.inputs[2]) if len(node.inputs) > 2 else np.zeros(len(weights))
    return Filters(weights.reshape(*weights.shape[:2], *as_sides(weights.shape[2:])), bias, *_geometry(node))


def _geometry(node: ir.Node) -> tuple[Sides, Sides, Sides]:
    """Return the stride, the padding and the dilation."""
    strides, pads, dilations = (node.attributes.get_ints(name, ()) for name in ("strides", "pads", "dilations"))
    before, after = pads[: len(pads) // 2], pads[len(pads) // 2 :]
    has_implicit_pads = node.attributes.get_string("auto_pad", "NOTSET") != "NOTSET"
    if before != after or has_implicit_pads or node.attributes.get_int("ceil_mode"):
        raise UnsupportedError
    return as_sides(strides), as_sides(before, missing=0), as_sides(dilations)


def _simplified(steps: list[Step]) -> list[Step]:
    for at in range(len(steps) - 1):
        if simpler := _simpler(steps[at], steps[at + 1]):
            return _simplified([*steps[:at], *simpler, *steps[at + 2 :]])
    return steps


def _simpler(first: Step, second: Step) -> list[Step] | None:
    """Max pooling commutes with what keeps order: ReLU is cheaper after it, and a scale folds away before it."""
    match first, second:
        case "Relu", Pool(is_max=True):
            return [second, first]
        case Pool(is_max=True), Scale(factor) if (factor > 0).all():
            return [second, first]
        case Scale() as earlier, Scale(factor, shift):
            return [Scale(earlier.factor * factor, earlier.shift * factor + shift)]
        case Scale(factor, shift), list([Filters(weights, bias, padding=(0, 0)) as only]):
            bias = bias + weights.sum(axis=(2, 3)) @ shift
            return [[only._replace(weights=weights * factor[:, None, None], bias=bias)]]
        case list(branches), Scale(factor, shift):
            cuts = np.cumsum([len(branch.bias) for branch in branches])[:-1]
            shares = zip(branches, np.split(factor, cuts), np.split(shift, cuts), strict=True)
            return [[b._replace(weights=(b.weights.T * f).T, bias=b.bias * f + s) for b, f, s in shares]]
    return None


def source(value: ir.Value) -> ir.Value:
    """Return the first input of the operator that made `value`."""
    if not (node := value.producer()) or not node.inputs or not node.inputs[0]:
        raise UnsupportedError
    return node.inputs[0]


def constant(value: ir.Value | None) -> Array:
    if not value or (tensor := ir.convenience.get_const_tensor(value)) is None:
        raise UnsupportedError
    return tensor.numpy().astype(np.float64)


def sample_shape(value: ir.Value) -> list[int]:
    sides = list(value.shape or ())[1:]
    known = [side for side in sides if isinstance(side, int)]
    if known != sides or len(known) not in (2, 3) or value.dtype != ir.DataType.FLOAT:
        raise UnsupportedError
    return known


def as_sides(values: Iterable[int], missing: int = 1) -> Sides:
    """A signal is an image of height 1, so its sizes lack a height."""
    *_, height, width = missing, missing, *map(int, values)
    return height, width
