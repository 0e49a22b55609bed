"""A feature map in the two layouts of a rewritten graph. A signal is an image of height 1."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from convserve.items import Array

from . import winograd
from .graph import Graph

VECTOR = 8  # ONNX Runtime keeps to its fast layout only if the channels fill whole vectors
SMALL_WINDOW = 8  # its reductions are slow over a few rows

Sides = tuple[int, int]


class Filters(NamedTuple):
    weights: Array  # [out, in, height, width]
    bias: Array
    stride: Sides
    padding: Sides
    dilation: Sides

    def output_sides(self, sides: tuple[int, ...]) -> Sides:
        reach = np.multiply(self.dilation, np.subtract(self.weights.shape[2:], 1))
        height, width = (np.add(sides, np.multiply(2, self.padding)) - reach - 1) // self.stride + 1
        return int(height), int(width)


@dataclass(frozen=True)
class Planes:
    """[batch, channel, height, width], for ONNX Runtime's own convolution. `spare` more channels are zero."""

    graph: Graph
    name: str
    channels: int
    sides: Sides
    spare: int = 0

    def convolve(self, branches: list[Filters]) -> "Planes":
        if self.channels > VECTOR and (missing := -(self.channels + self.spare) % VECTOR):
            return replace(self, name=self.graph("Pad", self.name, [0, missing], "", [1]), spare=missing).convolve(
                branches
            )
        names, channels = [], sum(len(branch.bias) for branch in branches)
        spare = -channels % VECTOR
        for branch in branches:
            extra = spare if branch is branches[-1] else 0
            weights = np.pad(branch.weights, [(0, extra), (0, self.spare), (0, 0), (0, 0)])
            geometry = {"strides": branch.stride, "pads": 2 * branch.padding, "dilations": branch.dilation}
            names.append(self.graph("Conv", self.name, weights, np.pad(branch.bias, (0, extra)), **geometry))
        name = names[0] if len(names) == 1 else self.graph("Concat", *names, axis=1)
        return Planes(self.graph, name, channels, branches[0].output_sides(self.sides), spare)

    def pool(self, window: Sides, is_max: bool) -> "Planes":
        name = self.graph("MaxPool" if is_max else "AveragePool", self.name, kernel_shape=window, strides=window)
        return replace(self, name=name, sides=(self.sides[0] // window[0], self.sides[1] // window[1]))

    def scale(self, factor: Array, shift: Array) -> "Planes":
        factor, shift = (np.pad(values, (0, self.spare))[:, None, None] for values in (factor, shift))
        return replace(self, name=self.graph("Add", self.graph("Mul", self.name, factor), shift))

    def relu(self) -> "Planes":
        return replace(self, name=self.graph("Relu", self.name))

    def flatten(self) -> tuple[str, Array]:
        """[batch, features], and which of torch's features each one is."""
        return self.graph("Flatten", self._trimmed()), np.arange(self.channels * math.prod(self.sides))

    def as_rows(self) -> "Rows":
        positions = math.prod(self.sides)
        name = self.graph("Transpose", self.graph("Reshape", self._trimmed(), [-1, positions]), perm=[1, 0])
        return Rows(self.graph, name, np.zeros(self.channels), np.arange(positions).reshape(self.sides), positions)

    def _trimmed(self) -> str:
        return self.graph("Slice", self.name, [0], [self.channels], [1]) if self.spare else self.name


@dataclass(frozen=True)
class Rows:
    """[position, batch x channel], for Winograd: tiles and windows are copies of rows, and the rest is MatMul."""

    graph: Graph
    name: str
    bias: Array  # not added yet, since pooling first leaves less to add it to
    row_of: Array  # [height, width]
    count: int

    @property
    def channels(self) -> int:
        return len(self.bias)

    @property
    def sides(self) -> Sides:
        return self.row_of.shape[0], self.row_of.shape[1]

    def convolve(self, branches: list[Filters]) -> "Rows":
        (filters,), graph, name = branches, self.graph, self._biased()
        before, kernel, after = winograd.transforms(filters.weights.shape[3])
        size, sides = len(before), filters.output_sides(self.sides)
        # Positions in the padded input, as [y in a tile, x in a tile, tile's y, tile's x].
        down, across = (np.add.outer(np.arange(size), np.arange(0, side, winograd.TILE)) for side in sides)
        y, x = np.broadcast_arrays(down[:, None, :, None], across[None, :, None, :])
        rows = np.pad(self.row_of, [(pad, pad + size) for pad in filters.padding], constant_values=self.count)[y, x]
        if rows.max() == self.count:
            name = graph("Pad", name, [0, 0, 1, 0])  # one row of zeros stands for all padding

        def along_both_axes(transform: Array, tiles: str) -> str:
            tiles = graph("MatMul", transform, graph("Reshape", tiles, [size, -1]))
            return graph("MatMul", transform, graph("Reshape", tiles, [len(transform), size, -1]))

        name = along_both_axes(before, graph("Gather", name, rows))
        weights = (kernel @ filters.weights @ kernel.T).reshape(-1, self.channels, size * size).T
        name = along_both_axes(
            after, graph("MatMul", graph("Reshape", name, [size * size, -1, self.channels]), weights)
        )
        y, x = (index[: winograd.TILE, : winograd.TILE] for index in (y, x))
        row_of = np.zeros((y.max() + 1, x.max() + 1), int)
        row_of[y, x] = np.arange(y.size).reshape(y.shape)
        return Rows(graph, graph("Reshape", name, [y.size, -1]), filters.bias, row_of[: sides[0], : sides[1]], y.size)

    def pool(self, window: Sides, is_max: bool) -> "Rows":
        height, width = self.sides[0] // window[0], self.sides[1] // window[1]
        covered = self.row_of[: height * window[0], : width * window[1]]
        windows = covered.reshape(height, window[0], width, window[1]).transpose(1, 3, 0, 2)
        offsets = windows.reshape(-1, height * width)
        if len(offsets) > SMALL_WINDOW:
            name = self.graph("ReduceMax" if is_max else "ReduceMean", self._gather(offsets), [0], keepdims=0)
        else:
            name = self.graph("Max" if is_max else "Mean", *map(self._gather, offsets))
        return replace(self, name=name, row_of=np.arange(height * width).reshape(height, width), count=height * width)

    def scale(self, factor: Array, shift: Array) -> "Rows":
        return replace(self, name=self._per_channel("Mul", factor), bias=self.bias * factor + shift)

    def relu(self) -> "Rows":
        return replace(self, name=self.graph("Relu", self._biased()), bias=np.zeros(self.channels))

    def flatten(self) -> tuple[str, Array]:
        positions, name = self.row_of.size, self._biased()
        if not np.array_equal(self.row_of.ravel(), np.arange(self.count)):
            name = self.graph("Gather", name, self.row_of.ravel())
        name = self.graph("Transpose", self.graph("Reshape", name, [positions, -1, self.channels]), perm=[1, 0, 2])
        return self.graph("Flatten", name), np.arange(self.channels * positions).reshape(-1, positions).T.ravel()

    def _gather(self, rows: Array) -> str:
        return self.graph("Gather", self.name, rows)

    def _biased(self) -> str:
        return self._per_channel("Add", self.bias) if self.bias.any() else self.name

    def _per_channel(self, operator: str, values: Array) -> str:
        # Repeated, since ONNX Runtime pays a fixed price for each stretch that it broadcasts over.
        repeated = np.tile(values, self.count)
        changed = self.graph(operator, self.graph("Reshape", self.name, [-1, len(repeated)]), repeated)
        return self.graph("Reshape", changed, [self.count, -1])
