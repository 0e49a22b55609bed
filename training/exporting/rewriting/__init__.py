"""A network as a second ONNX graph, which computes the same function with less work on a CPU."""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from convserve.items import Array

from ...networks.modules import Differences, GlobalAverage, Normalise, Parallel
from . import winograd
from .graph import INPUT, Graph
from .layouts import Filters, Planes, Rows, Sides

FEWEST_CHANNELS = 16  # with fewer, Winograd's transforms cost more than they save
LARGEST_MAP = 16_384  # values a sample; the tiles of a larger one fall out of the cache


class UnsupportedError(Exception):
    """The network has a layer that only the plain graph can express."""


def candidates(network: nn.Sequential, shape: tuple[int, ...]) -> list[bytes]:
    """With and without Winograd's convolution, where the network allows them and they differ."""
    graphs = []
    for use_winograd in (False, True):
        with suppress(UnsupportedError):
            graphs.append(rewritten(network, shape, use_winograd=use_winograd))
    return list(dict.fromkeys(graphs))


def rewritten(network: nn.Sequential, shape: tuple[int, ...], *, use_winograd: bool) -> bytes:
    graph, modules = Graph(), _reordered(network)
    entry = INPUT if len(shape) == 3 else graph("Unsqueeze", INPUT, [2])
    x: Planes | Rows = Planes(graph, entry, shape[0], _sides(shape[1:], 1))
    normalise = modules.pop(0) if len(shape) == 3 and getattr(modules[1], "padding", None) == (0, 0) else None
    while not isinstance(module := modules.pop(0), nn.Flatten | GlobalAverage):
        if isinstance(module, nn.Conv1d | nn.Conv2d | Parallel):
            branches = _filters(module, modules)
            if normalise:
                branches, normalise = [_after_normalising(branches[0], normalise)], None
            is_suited = isinstance(module, nn.Conv2d) and _suits_winograd(x, branches[0])
            if isinstance(x, Rows) and not is_suited:
                raise UnsupportedError
            x = (x.as_rows() if isinstance(x, Planes) and use_winograd and is_suited else x).convolve(branches)
        else:
            x = _apply(module, x)
    name, features = (x.pool(x.sides, is_max=False) if isinstance(module, GlobalAverage) else x).flatten()
    while modules:
        if isinstance(module := modules.pop(0), nn.Linear):
            weights, bias = _with_batch_norm(module, modules)
            name, features = graph("Gemm", name, weights[:, features], bias, transB=1), np.arange(len(bias))
        elif isinstance(module, nn.ReLU):
            name = graph("Relu", name)
        else:
            raise UnsupportedError
    return graph.finish(shape, len(features))


def _apply(module: nn.Module, x: Planes | Rows) -> Planes | Rows:
    graph = x.graph
    match module:
        case Normalise():
            mean, std = (_array(value).reshape(-1, 1, 1) for value in (module.mean, module.std))
            return replace(x, name=graph("Div", graph("Sub", x.name, mean), std))
        case Differences() if isinstance(x, Planes):
            slope = graph("Pad", _differences(graph, x.name), [1, 0], "", [3])
            curvature = graph("Pad", _differences(graph, slope), [0, 1], "", [3])
            return replace(x, name=graph("Concat", x.name, slope, curvature, axis=1), channels=3 * x.channels)
        case nn.BatchNorm1d() | nn.BatchNorm2d():
            return x.scale(*_factor_and_shift(module))
        case nn.ReLU():
            return x.relu()
        case nn.MaxPool1d() | nn.AvgPool1d():
            return x.pool((1, int(np.ravel(module.kernel_size)[0])), isinstance(module, nn.MaxPool1d))
        case nn.MaxPool2d() | nn.AvgPool2d():
            return x.pool(_sides(np.broadcast_to(module.kernel_size, 2), 1), isinstance(module, nn.MaxPool2d))
    raise UnsupportedError


def _reordered(network: nn.Sequential) -> list[nn.Module]:
    """Max pooling commutes with what keeps order: ReLU is cheaper after it, and a batch norm folds away before it."""
    modules = list(network)
    for at in range(len(modules) - 1):
        match modules[at : at + 2]:
            case [nn.ReLU() as relu, nn.MaxPool1d() | nn.MaxPool2d() as pool]:
                modules[at : at + 2] = pool, relu
            case [nn.MaxPool2d() as pool, nn.BatchNorm2d() as norm] if (norm.weight > 0).all():
                modules[at : at + 2] = norm, pool
    return modules


def _filters(module: nn.Module, later: list[nn.Module]) -> list[Filters]:
    branches: list[Any] = list(module) if isinstance(module, Parallel) else [module]
    weights, bias = _with_batch_norm(module, later)
    cuts = np.cumsum([branch.out_channels for branch in branches])[:-1]
    return [
        Filters(
            own.reshape(*own.shape[:2], *_sides(own.shape[2:], 1)),
            own_bias,
            _sides(branch.stride, 1),
            _sides(branch.padding, 0),
            _sides(branch.dilation, 1),
        )
        for branch, own, own_bias in zip(branches, np.split(weights, cuts), np.split(bias, cuts), strict=True)
    ]


def _after_normalising(filters: Filters, normalise: Any) -> Filters:
    """Exact only without padding. A signal is left out too: its mean may dwarf its spread, and cost digits."""
    weights = filters.weights / _array(normalise.std)
    return filters._replace(weights=weights, bias=filters.bias - (weights * _array(normalise.mean)).sum((1, 2, 3)))


def _with_batch_norm(module: nn.Module, later: list[nn.Module]) -> tuple[Array, Array]:
    """Weights and bias. A batch norm that comes next is folded in, and taken off the list."""
    branches: list[Any] = list(module) if isinstance(module, Parallel) else [module]
    weights = np.concatenate([_array(branch.weight) for branch in branches])
    bias = np.concatenate([np.zeros(len(b.weight)) if b.bias is None else _array(b.bias) for b in branches])
    if not (later and isinstance(later[0], nn.BatchNorm1d | nn.BatchNorm2d)):
        return weights, bias
    factor, shift = _factor_and_shift(later.pop(0))
    return (weights.T * factor).T, bias * factor + shift


def _factor_and_shift(norm: Any) -> tuple[Array, Array]:
    factor = _array(norm.weight) / np.sqrt(_array(norm.running_var) + norm.eps)
    return factor, _array(norm.bias) - factor * _array(norm.running_mean)


def _suits_winograd(x: Planes | Rows, filters: Filters) -> bool:
    is_worthwhile = x.channels >= FEWEST_CHANNELS and x.channels * math.prod(x.sides) <= LARGEST_MAP
    is_possible = filters.stride == filters.dilation == (1, 1) and filters.weights.shape[3] in winograd.KERNELS
    return is_possible and (is_worthwhile or isinstance(x, Rows))


def _differences(graph: Graph, name: str) -> str:
    return graph("Sub", graph("Slice", name, [1], [2**31], [3]), graph("Slice", name, [0], [-1], [3]))


def _sides(values: Iterable[int], missing_height: int) -> Sides:
    *_, height, width = missing_height, *map(int, values)
    return height, width


def _array(tensor: Any) -> Array:
    return np.asarray(tensor.detach(), np.float64)
