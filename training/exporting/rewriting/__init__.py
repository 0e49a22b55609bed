"""An ONNX graph to others that compute the same function with less work on a CPU.

A plain chain of convolutions that leads to the first dense layer is replaced as a whole. So is a spectral front end,
by `fourier.py`. In any other graph, `residual.py` replaces the convolutions that gain from it. Everything else stays.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from . import winograd
from .fourier import rewrite_transform
from .graph import Graph
from .layouts import Matrix, Planes
from .residual import rewrite_convolutions
from .steps import Pool, Scale, Step, UnsupportedError, as_sides, constant, read_steps, sample_shape, source

FEWEST_CHANNELS = 16  # with fewer, Winograd's transforms cost more than they save
LARGEST_MAP = 16_384  # values a sample; the tiles of a larger one fall out of the cache


def candidates(plain: bytes) -> list[bytes]:
    """Rewrite with and without Winograd's convolution. A graph with nothing to gain has no candidates."""
    # ONNX raises RuntimeError for an operator that it cannot bring to a later opset.
    with suppress(RuntimeError):
        model = onnx.shape_inference.infer_shapes(in_opset(onnx.load_from_string(plain), 18))
        chains = [partial(_rewrite_chain, use_winograd=use_winograd) for use_winograd in (False, True)]
        return (
            _rewritten(model, *chains)
            or _rewritten(model, rewrite_transform)
            or _rewritten(model, rewrite_convolutions)
        )
    return []


def in_opset(model: onnx.ModelProto, least: int) -> onnx.ModelProto:
    version = next(opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx"))
    return model if version >= least else onnx.version_converter.convert_version(model, least)


def _rewritten(original: onnx.ModelProto, *rewrites: Callable[[ir.Model], None]) -> list[bytes]:
    """Make a graph with each rewrite, up to the first that does not apply."""
    graphs = []
    with suppress(UnsupportedError):
        for rewrite in rewrites:
            rewrite(model := ir.serde.deserialize_model(original))
            RemoveUnusedNodesPass()(model)
            graphs.append(bytes(ir.serde.serialize_model(model).SerializeToString()))
    return list(dict.fromkeys(graphs))


def _rewrite_chain(model: ir.Model, use_winograd: bool) -> None:
    dense = next((node for node in model.graph if node.op_type == "Gemm"), None)
    if not dense or not dense.inputs[0] or dense.attributes.get_int("transA"):
        raise UnsupportedError
    last_map, is_averaged = _before_flattening(dense.inputs[0])
    entry, steps = read_steps(last_map)
    convolutions = sum(len(step) for step in steps if isinstance(step, list))
    if not convolutions or convolutions != sum(node.op_type == "Conv" for node in model.graph):
        raise UnsupportedError

    graph, (channels, *sides) = Graph(model.graph, dense), sample_shape(entry)
    image = entry if len(sides) == 2 else graph("Unsqueeze", entry, [2])
    x: Planes | Matrix = Planes(graph, image, channels, as_sides(sides))
    for step in steps:
        x = _apply(step, x, use_winograd)
    flat, order = (x.pool(x.sides, is_max=False) if is_averaged else x).flatten()
    weights, feature_axis = constant(dense.inputs[1]), dense.attributes.get_int("transB", 0)
    if weights.shape[feature_axis] != len(order):
        raise UnsupportedError
    features = dense.inputs[0]
    dense.replace_input_with(0, flat)
    if features.uses():  # Something else reads the features too, and needs them in their first order.
        is_in_order = (order == np.arange(len(order))).all()
        features.replace_all_uses_with(flat if is_in_order else graph("Gather", flat, order.argsort(), axis=1))
    dense.replace_input_with(1, graph.constant(weights.take(order, feature_axis)))


def _before_flattening(value: ir.Value) -> tuple[ir.Value, bool]:
    """Return the last feature map, and whether it is averaged over its positions."""
    while (node := value.producer()) and node.op_type in ("Flatten", "Reshape"):
        value = source(value)
    if node and node.op_type == "ReduceMean":
        rank = 1 + len(sample_shape(source(value)))
        if sorted(constant(node.inputs[-1]) % rank) == list(range(2, rank)):
            return source(value), True
    return value, False


def _apply(step: Step, x: Planes | Matrix, use_winograd: bool) -> Planes | Matrix:
    if isinstance(step, Scale):
        return x.scale(*step)
    if isinstance(step, Pool):
        return x.pool(*step)
    if isinstance(step, str):
        return x.relu()
    is_worthwhile = x.channels >= FEWEST_CHANNELS and x.channels * math.prod(x.sides) <= LARGEST_MAP
    if isinstance(x, Planes) and use_winograd and is_worthwhile and winograd.suits(step):
        x = x.as_matrix()
    if isinstance(x, Matrix) and not winograd.suits(step):
        raise UnsupportedError
    return x.convolve(step)
