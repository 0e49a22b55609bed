"""A model's layers as a table, and what each makes of one input as a picture."""

import math
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import safetensors.torch
import torch
from PIL import Image, ImageDraw, ImageFont
from pydantic import TypeAdapter
from torch import nn

from convserve.engines.onnx import OnnxEngine
from convserve.errors import InputError
from convserve.inputs.chunks import fit_chunks
from convserve.inputs.images import decode, upright_and_opaque
from convserve.inputs.raw import ImageFile, Raw, Series
from convserve.inputs.readers import read
from convserve.items import Array, Sample
from convserve.predictor import Predictor
from convserve.reports.pictures import feature_maps, picture
from convserve.store.manifest import ONNX, WEIGHTS, Bundle
from convserve.store.versions import Store

from .networks.layers import Activation, Layer, describe
from .networks.presets import build

COLUMN = 560
ONNX_ACTIVATIONS = {"Relu", "Clip", "LeakyRelu", "PRelu", "Elu", "Sigmoid", "Tanh", "HardSwish", "Gelu", "Softplus"}
Panel = tuple[str, Image.Image]


class Stage(NamedTuple):
    name: str
    output: Array
    parameters: int
    multiply_adds: int
    is_activation: bool = False
    projection: tuple[int, Array] | None = None  # a max-pool's strongest channel, carried back to the input


def inspect(
    name: str, file: str | Path | None = None, *, output: str | Path | None = None, store: str | Path = "model_store"
) -> str:
    """The table of layers. With a file, also write the picture."""
    predictor = Predictor(Store(store).find(name), device="cpu")
    bundle = predictor.bundle
    raw, sample = (
        _first_sample(predictor, Path(file)) if file else (None, np.zeros(predictor.contract.shape, np.float32))
    )
    stages = (_torch_stages if bundle.manifest.layers else _onnx_stages)(bundle, sample)
    rows = [("LAYER", "OUTPUT", "PARAMETERS", "MULTIPLY-ADDS"), ("input", str(list(sample.shape)), "", "")]
    rows += [
        (
            s.name,
            str(list(s.output.shape)),
            f"{s.parameters:,}" if s.parameters else "",
            f"{s.multiply_adds:,}" if s.multiply_adds else "",
        )
        for s in stages
    ]
    rows.append(("total", "", f"{sum(s.parameters for s in stages):,}", f"{sum(s.multiply_adds for s in stages):,}"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [f"{bundle} takes {predictor.contract.describe()}.", ""]
    lines += [
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, "<<>>", widths, strict=True)).rstrip()
        for row in rows
    ]
    if raw is not None:
        label, probability = next(iter(predictor.rank(predictor.probabilities([sample]))[0].items()))
        path = Path(output or f"{bundle.name}-inspect.png")
        _sheet(f"{bundle} says {label} ({probability:.1%})", _panels(raw, sample, stages)).save(path, "PNG")
        lines += ["", f"Predicted {label} ({probability:.1%}). Wrote {path}."]
    return "\n".join(lines)


def _first_sample(predictor: Predictor, file: Path) -> tuple[Raw, Sample]:
    record = next(read(file, predictor.reading()))
    sample = next(fit_chunks([record], predictor.contract))[0].sample
    if isinstance(sample, InputError):
        raise sample.at(record.id)
    return record.read(), sample


def _torch_stages(bundle: Bundle, sample: Sample) -> list[Stage]:
    layers = TypeAdapter(list[Layer]).validate_python(bundle.manifest.layers)
    network = build(layers, sample.shape)
    network.load_state_dict(safetensors.torch.load(bundle.read(WEIGHTS)))
    start = x = torch.tensor(sample[None], requires_grad=True)
    stages = []
    for layer, module in zip([None, *layers], network, strict=True):
        x = module(x)
        weights = sum(
            part.weight.numel() for part in module.modules() if isinstance(part, nn.Conv1d | nn.Conv2d | nn.Linear)
        )
        is_max_pool = isinstance(module, nn.MaxPool1d | nn.MaxPool2d | nn.AdaptiveMaxPool1d | nn.AdaptiveMaxPool2d)
        stages.append(
            Stage(
                describe(layer) if layer else "normalise",
                x[0].detach().numpy(),
                sum(parameter.numel() for parameter in module.parameters()),
                weights * math.prod(x.shape[2:]),
                isinstance(layer, Activation),
                project(x, start) if is_max_pool else None,
            )
        )
    return stages


def project(pooled: torch.Tensor, start: torch.Tensor) -> tuple[int, Array]:
    """Carry the pooled map that varies most back to the input.

    A max-pool's backward pass is max-unpooling: each value returns to the place that won. A convolution's is
    the transposed convolution. So autograd makes the whole projection, in 1-D and 2-D alike.
    """
    channel = int(pooled[0].flatten(1).var(1, correction=0).argmax())
    peaks = (pooled[0, channel] - pooled[0, channel].median()).clamp(min=0).detach()
    (projected,) = torch.autograd.grad(pooled[0, channel], start, peaks, retain_graph=True)
    return channel, projected[0].numpy()


def _onnx_stages(bundle: Bundle, sample: Sample) -> list[Stage]:
    """An imported graph, node by node."""
    model = onnx.load_from_string(bundle.read(ONNX))
    graph = model.graph
    sizes = {
        t.name: math.prod(t.dims)
        for t in graph.initializer
        if t.data_type == onnx.TensorProto.FLOAT and not t.name.startswith("convserve_")
    }
    sizes |= {
        node.output[0]: sizes[node.input[0]]
        for node in graph.node
        if node.op_type == "Identity" and node.input[0] in sizes
    }
    nodes = [
        node
        for node in graph.node
        if node.op_type not in ("Constant", "Identity") and not node.output[0].startswith("convserve_")
    ]
    del graph.output[:]
    graph.output.extend(onnx.ValueInfoProto(name=node.output[0]) for node in nodes)
    outputs = OnnxEngine(model.SerializeToString(), "cpu", 1).all_outputs(sample[None])
    stages = []
    for node, output in zip(nodes, outputs, strict=True):
        if output.ndim > 1 and len(output) == 1 and output.dtype.kind == "f":
            weights = sizes.get(node.input[1], 0) if node.op_type in ("Conv", "Gemm", "MatMul") else 0
            parameters = sum(sizes.get(name, 0) for name in node.input)
            stages.append(
                Stage(
                    node.op_type,
                    output[0],
                    parameters,
                    weights * math.prod(output.shape[2:]),
                    node.op_type in ONNX_ACTIVATIONS,
                )
            )
    return stages


def _panels(raw: Raw, sample: Sample, stages: list[Stage]) -> list[list[Panel]]:
    seen = picture(sample, 200, COLUMN)
    given = seen
    if isinstance(raw, ImageFile):
        given = upright_and_opaque(decode(raw), "RGB", "white")
        given = picture(np.asarray(given)[None]) if given.mode == "F" else given
        scale = min(COLUMN / given.width, 200 / given.height)
        given = given.resize((math.ceil(given.width * scale), math.ceil(given.height * scale)))
    elif isinstance(raw, Series) and sample.ndim == 2:
        given = picture(np.nan_to_num(raw.values, posinf=0, neginf=0), 200, COLUMN)
    rows = [[("the input", given), (f"the tensor that the model sees {list(sample.shape)}", seen)]]
    for number, (before, stage) in enumerate(pairwise(stages), 2):
        if stage.is_activation:
            limit = float(np.quantile(np.abs(before.output), 0.995))
            shape = list(stage.output.shape)
            rows.append([
                (f"layer {number}: before {stage.name} {shape}", feature_maps(before.output, COLUMN, limit)),
                (f"after {stage.name}", feature_maps(stage.output, COLUMN)),
            ])  # fmt: skip
        if stage.projection:
            channel, projected = stage.projection
            pooled = stage.output[channel][None]
            projected = projected.sum(axis=0)[None] if sample.ndim == 3 else projected
            rows.append([
                (f"layer {number}: {stage.name}, channel {channel}", _single_map(pooled)),
                ("max-unpooled and projected onto the input", _single_map(projected)),
            ])  # fmt: skip
    return rows


def _single_map(values: Array) -> Image.Image:
    if values.ndim == 2:
        return picture(values, 100, COLUMN)
    tiles = feature_maps(values, 1400)
    return tiles.crop((0, 0, 140, tiles.height))


def _sheet(title: str, rows: list[list[Panel]]) -> Image.Image:
    margin, caption = 20, 24
    heights = [caption + max(image.height for _, image in row) + margin for row in rows]
    sheet = Image.new("RGB", (2 * COLUMN + 3 * margin, 60 + sum(heights)), "white")
    draw = ImageDraw.Draw(sheet)
    draw.text((margin, 16), title, "black", ImageFont.load_default(22))
    top = 60
    for row, height in zip(rows, heights, strict=True):
        for column, (words, image) in enumerate(row):
            left = margin + column * (COLUMN + margin)
            draw.text((left, top), words, "#334155", ImageFont.load_default(15))
            sheet.paste(image, (left, top + caption))
        top += height
    return sheet
