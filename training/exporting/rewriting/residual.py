"""Winograd's convolution within a graph of any plan, such as a ResNet's. Every other operator stays where it is."""

import math
from contextlib import suppress

import onnx_ir as ir

from .graph import Graph
from .layouts import Matrix, Planes
from .steps import Scale, UnsupportedError, as_sides, read_step, sample_shape, source
from .winograd import TILE, suits

FEWEST_CHANNELS = 32
FEWEST_TILES = 4  # With fewer, reading the larger weights takes longer than the multiplications that they save.


def rewrite_convolutions(model: ir.Model) -> None:
    """Each result is also turned back into planes, and whichever form nothing uses is pruned afterwards."""
    matrices: dict[ir.Value, Matrix] = {}
    graph = Graph(model.graph, model.graph[0])
    for node in list(model.graph):
        graph.successor, output = node, node.outputs[0]
        with suppress(UnsupportedError):
            if len(sample_shape(output)) == 3 and not output.is_graph_output():
                matrix = _as_matrix(node, graph, matrices)
                planes = matrix.as_planes()
                planes.shape, planes.type = output.shape, output.type
                output.replace_all_uses_with(planes)
                matrices[planes] = matrix
    if not matrices:
        raise UnsupportedError


def _as_matrix(node: ir.Node, graph: Graph, matrices: dict[ir.Value, Matrix]) -> Matrix:
    def matrix_of(value: ir.Value) -> Matrix:
        channels, *sides = sample_shape(value)
        return matrices.get(value) or Planes(graph, value, channels, as_sides(sides)).as_matrix()

    output = node.outputs[0]
    if node.op_type == "Add":
        terms = [value for value in node.inputs if value and value.producer() and _is_alike(value, output)]
        if len(terms) == 2 and matrices.keys() & terms:
            first, second = sorted(terms, key=lambda value: value not in matrices)
            return matrices[first].plus(matrix_of(second))
        raise UnsupportedError
    step, value = read_step(node), source(output)
    if node.op_type == "Conv" and isinstance(step, list) and suits(step):
        tiles = math.prod(math.ceil(side / TILE) for side in sample_shape(output)[1:])
        if tiles >= FEWEST_TILES and min(step[0].weights.shape[:2]) >= FEWEST_CHANNELS:
            return matrix_of(value).convolve(step)
    if value in matrices and step == "Relu":
        return matrices[value].relu()
    if value in matrices and isinstance(step, Scale):
        return matrices[value].scale(*step)
    raise UnsupportedError


def _is_alike(term: ir.Value, total: ir.Value) -> bool:
    """A term that is broadcast has another shape, or a batch of 1."""
    return term.shape is not None and term.shape[0] != 1 and sample_shape(term) == sample_shape(total)
