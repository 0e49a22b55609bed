"""A feature map in the two layouts of a rewritten graph. A signal is an image of height 1."""

import math
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from convserve.items import Array

from . import winograd
from .graph import Graph
from .steps import Filters, Sides

VECTOR = 8  # ONNX Runtime keeps to its fast layout only if the channels fill whole vectors
LARGE_MATRIX = 256 * 256
SMALL_WINDOW = 8  # its reductions are slow over a few rows


@dataclass(frozen=True)
class Planes:
    """ONNX Runtime's own convolution takes [batch, channel, height, width]. `spare` more channels are zero."""

    graph: Graph
    value: ir.Value
    channels: int
    sides: Sides
    spare: int = 0

    def convolve(self, branches: list[Filters]) -> "Planes":
        missing = -(self.channels + self.spare) % VECTOR
        if self.channels > VECTOR and missing:
            padded = self.graph("Pad", self.value, [0, missing], None, [1])
            return replace(self, value=padded, spare=missing).convolve(branches)
        values, channels = [], sum(len(branch.bias) for branch in branches)
        spare = -channels % VECTOR
        for branch in branches:
            extra = spare if branch is branches[-1] else 0
            weights = np.pad(branch.weights, [(0, extra), (0, self.spare), (0, 0), (0, 0)])
            geometry = {"strides": branch.stride, "pads": 2 * branch.padding, "dilations": branch.dilation}
            values.append(self.graph("Conv", self.value, weights, np.pad(branch.bias, (0, extra)), **geometry))
        value = values[0] if len(values) == 1 else self.graph("Concat", *values, axis=1)
        return Planes(self.graph, value, channels, branches[0].output_sides(self.sides), spare)

    def pool(self, window: Sides, is_max: bool) -> "Planes":
        value = self.graph("MaxPool" if is_max else "AveragePool", self.value, kernel_shape=window, strides=window)
        return replace(self, value=value, sides=(self.sides[0] // window[0], self.sides[1] // window[1]))

    def scale(self, factor: Array, shift: Array) -> "Planes":
        factor, shift = (np.pad(values, (0, self.spare))[:, None, None] for values in (factor, shift))
        return replace(self, value=self.graph("Add", self.graph("Mul", self.value, factor), shift))

    def relu(self) -> "Planes":
        return replace(self, value=self.graph("Relu", self.value))

    def flatten(self) -> tuple[ir.Value, Array]:
        """Return [batch, features], and which of the original graph's features each one is."""
        return self.graph("Flatten", self._trimmed()), np.arange(self.channels * math.prod(self.sides))

    def as_matrix(self) -> "Matrix":
        positions = math.prod(self.sides)
        value = self.graph("Transpose", self.graph("Reshape", self._trimmed(), [-1, positions]), perm=[1, 0])
        return Matrix(self.graph, value, np.zeros(self.channels), np.arange(positions).reshape(self.sides), positions)

    def _trimmed(self) -> ir.Value:
        return self.graph("Slice", self.value, [0], [self.channels], [1]) if self.spare else self.value


@dataclass(frozen=True)
class Matrix:
    """Winograd takes [position, batch x channel]: tiles and windows are copies of rows, and the rest is MatMul."""

    graph: Graph
    value: ir.Value
    bias: Array  # not added yet, since pooling first leaves less to add it to
    row_of: Array  # [height, width]
    count: int

    @property
    def channels(self) -> int:
        return len(self.bias)

    @property
    def sides(self) -> Sides:
        return self.row_of.shape[0], self.row_of.shape[1]

    def convolve(self, branches: list[Filters]) -> "Matrix":
        (filters,), graph, value = branches, self.graph, self._biased()
        before, kernel, after = winograd.transforms(filters.weights.shape[3])
        size, sides = len(before), filters.output_sides(self.sides)
        # Positions in the padded input, as [y in a tile, x in a tile, tile's y, tile's x].
        down, across = (np.add.outer(np.arange(size), np.arange(0, side, winograd.TILE)) for side in sides)
        y, x = np.broadcast_arrays(down[:, None, :, None], across[None, :, None, :])
        rows = np.pad(self.row_of, [(pad, pad + size) for pad in filters.padding], constant_values=self.count)[y, x]
        if rows.max() == self.count:
            value = graph("Pad", value, [0, 0, 1, 0])  # one row of zeros stands for all padding

        def along_both_axes(transform: Array, tiles: ir.Value) -> ir.Value:
            tiles = graph("MatMul", transform, graph("Reshape", tiles, [size, -1]))
            return graph("MatMul", transform, graph("Reshape", tiles, [len(transform), size, -1]))

        value = along_both_axes(before, graph("Gather", value, rows))
        weights = (kernel @ filters.weights @ kernel.T).reshape(-1, self.channels, size * size).T
        products = self._products(graph("Reshape", value, [size * size, -1, self.channels]), weights)
        value = along_both_axes(after, products)
        y, x = (index[: winograd.TILE, : winograd.TILE] for index in (y, x))
        row_of = np.zeros((y.max() + 1, x.max() + 1), int)
        row_of[y, x] = np.arange(y.size).reshape(y.shape)
        return Matrix(
            graph, graph("Reshape", value, [y.size, -1]), filters.bias, row_of[: sides[0], : sides[1]], y.size
        )

    def pool(self, window: Sides, is_max: bool) -> "Matrix":
        height, width = self.sides[0] // window[0], self.sides[1] // window[1]
        covered = self.row_of[: height * window[0], : width * window[1]]
        windows = covered.reshape(height, window[0], width, window[1]).transpose(1, 3, 0, 2)
        offsets = windows.reshape(-1, height * width)
        if len(offsets) > SMALL_WINDOW:
            value = self.graph("ReduceMax" if is_max else "ReduceMean", self._gather(offsets), [0], keepdims=0)
        else:
            value = self.graph("Max" if is_max else "Mean", *map(self._gather, offsets))
        return replace(self, value=value, row_of=np.arange(height * width).reshape(height, width), count=height * width)

    def scale(self, factor: Array, shift: Array) -> "Matrix":
        return replace(self, value=self._per_channel("Mul", factor), bias=self.bias * factor + shift)

    def relu(self) -> "Matrix":
        return replace(self, value=self.graph("Relu", self._biased()), bias=np.zeros(self.channels))

    def flatten(self) -> tuple[ir.Value, Array]:
        positions, value = self.row_of.size, self._biased()
        if not np.array_equal(self.row_of.ravel(), np.arange(self.count)):
            value = self.graph("Gather", value, self.row_of.ravel())
        value = self.graph("Transpose", self.graph("Reshape", value, [positions, -1, self.channels]), perm=[1, 0, 2])
        return self.graph("Flatten", value), np.arange(self.channels * positions).reshape(-1, positions).T.ravel()

    def plus(self, other: "Matrix") -> "Matrix":
        rows = np.zeros(self.count, int)
        rows[self.row_of] = other.row_of
        is_aligned = self.count == other.count and np.array_equal(self.row_of, other.row_of)
        total = self.graph("Add", self.value, other.value if is_aligned else other._gather(rows))
        return replace(self, value=total, bias=self.bias + other.bias)

    def as_planes(self) -> ir.Value:
        by_channel = self.graph("Transpose", self.graph("Gather", self._biased(), self.row_of.ravel()), perm=[1, 0])
        return self.graph("Reshape", by_channel, [-1, self.channels, *self.sides])

    def _products(self, tiles: ir.Value, weights: Array) -> ir.Value:
        """ONNX Runtime lays out a lone matrix once, but a stack of them at every call, which large ones feel."""
        graph = self.graph
        if weights[0].size < LARGE_MATRIX:
            return graph("MatMul", tiles, weights)
        each = (graph("MatMul", graph("Gather", tiles, [point]), matrix) for point, matrix in enumerate(weights))
        return graph("Concat", *each, axis=0)

    def _gather(self, rows: Array) -> ir.Value:
        return self.graph("Gather", self.value, rows)

    def _biased(self) -> ir.Value:
        return self._per_channel("Add", self.bias) if self.bias.any() else self.value

    def _per_channel(self, operator: str, values: Array) -> ir.Value:
        # Repeated, since ONNX Runtime pays a fixed price for each stretch that it broadcasts over.
        repeated = np.tile(values, self.count)
        changed = self.graph(operator, self.graph("Reshape", self.value, [-1, len(repeated)]), repeated)
        return self.graph("Reshape", changed, [self.count, -1])
