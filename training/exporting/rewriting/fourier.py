"""A convolution whose filters are a windowed Fourier transform, as two small transforms in a seventh of the work.

With a frame of `rows` x `columns` steps, the first goes down each column, and the second along each row of the result.
Row r then holds the frequencies r, r + rows, r + 2 x rows and so on, as in Cooley and Tukey's algorithm.
A real signal needs only half of the rows, since the frequency f has the cosine of -f and the opposite of its sine.
"""

import math

import numpy as np
import onnx_ir as ir

from convserve.items import Array

from .graph import Graph
from .steps import Filters, UnsupportedError, read_filters, sample_shape, source

SHORTEST_FRAME = 128
COLUMNS = 16  # This is the width at which a matrix product is quickest.


def rewrite_transform(model: ir.Model) -> None:
    """Only the first convolution is looked at, since a front end comes before any other."""
    first = next((node for node in model.graph if node.op_type == "Conv"), None)
    if not first or (output := first.outputs[0]).is_graph_output() or len(sample_shape(output)) != 2:
        raise UnsupportedError
    graph, filters, times = Graph(model.graph, first), read_filters(first), sample_shape(output)[1]
    window = _window(filters)
    frames = _frames(graph, source(output), len(window), filters.stride[1], times)
    output.replace_all_uses_with(_spectra(graph, graph("Mul", frames, window), len(window), times))


def _waves(frequencies: Array, steps: Array, period: int) -> Array:
    waves: Array = np.exp(2j * np.pi * frequencies[..., None] * steps / period)
    return waves


def _window(filters: Filters) -> Array:
    """The filters must be a cosine for each frequency and then a sine for each, all under one window."""
    count, channels, height, frame = filters.weights.shape
    is_plain = filters.padding == (0, 0) and filters.dilation == (1, 1) and not filters.bias.any()
    if (count, channels, height) != (frame + 2, 1, 1) or frame < SHORTEST_FRAME or frame % COLUMNS or not is_plain:
        raise UnsupportedError
    window: Array = filters.weights[0, 0, 0]
    waves = _waves(np.arange(count // 2), np.arange(frame), frame) * window
    if np.abs(np.vstack([waves.real, waves.imag]) - filters.weights[:, 0, 0]).max() > 1e-6 * np.abs(window).max():
        raise UnsupportedError
    return window


def _frames(graph: Graph, signal: ir.Value, frame: int, hop: int, times: int) -> ir.Value:
    """Return [batch, time, step]. A frame is some hops side by side, so only long stretches are copied."""
    (*_, length), hops = sample_shape(signal), math.ceil(frame / hop)
    fitted = graph("Pad", signal, [0, (times + hops - 1) * hop - length], None, [2])  # A negative margin cuts.
    rows = graph("Reshape", fitted, [-1, times + hops - 1, hop])
    pieces = (graph("Slice", rows, [at, 0], [at + times, min(hop, frame - at * hop)], [1, 2]) for at in range(hops))
    return graph("Concat", *pieces, axis=2)


def _spectra(graph: Graph, frames: ir.Value, frame: int, times: int) -> ir.Value:
    """Return [batch, cosines and then sines, time]."""
    rows, columns = frame // COLUMNS, COLUMNS
    kept = rows // 2 + 1
    down = _waves(np.arange(kept), np.arange(rows), rows)
    down = np.stack([down.real, down.imag], axis=1).reshape(2 * kept, rows)
    frequencies = np.add.outer(np.arange(kept), rows * np.arange(columns))
    along = _waves(frequencies, np.arange(columns), frame).transpose(0, 2, 1)
    sign = np.where(frequencies > frame // 2, -1, 1)[:, None]
    along = np.block([[along.real, sign * along.imag], [-along.imag, sign * along.real]])

    value = graph("MatMul", down, graph("Reshape", frames, [-1, rows, columns]))
    value = graph("Transpose", graph("Reshape", value, [-1, times, kept, 2 * columns]), perm=[0, 2, 1, 3])
    value = graph("Transpose", graph("MatMul", value, along), perm=[0, 1, 3, 2])
    wanted = np.arange(frame // 2 + 1)
    place, row = np.divmod(np.where(wanted % rows < kept, wanted, frame - wanted), rows)
    cosines = row * 2 * columns + place
    by_frequency = graph("Reshape", value, [-1, kept * 2 * columns, times])
    return graph("Gather", by_frequency, np.concatenate([cosines, cosines + columns]), axis=1)
