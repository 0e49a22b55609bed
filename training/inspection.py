"""A model's layers as a table, and what each makes of one input as a picture."""

import math
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import safetensors.torch
import torch
from PIL import Image, ImageDraw, ImageFont
from pydantic import TypeAdapter

from convserve.engines.onnx import OnnxEngine
from convserve.items import Array, Batch, Sample, Signal
from convserve.predictor import Predictor
from convserve.preprocessing.pixels import upright_and_opaque
from convserve.reading.images import ImageFile, decode
from convserve.reading.sources import read
from convserve.reports.pictures import feature_maps, picture
from convserve.store.manifest import ONNX, WEIGHTS, Bundle
from convserve.store.versions import Store

from .networks.layers import ACTIVATIONS, Layer, build
from .networks.spectral import LogPower

COLUMN = 560
ONNX_ACTIVATIONS = {"Relu", "Clip", "LeakyRelu", "PRelu", "Elu", "Sigmoid", "Tanh", "HardSwish", "Gelu", "Softplus"}
Panel = tuple[str, Image.Image]


class Stage(NamedTuple):
    name: str
    output: Array
    parameters: int
    multiply_adds: int
    projection: tuple[int, Array] | None = None  # a max-pool's strongest channel, carried back to the input


def inspect(
    name: str, file: str | Path | None = None, *, output: str | Path | None = None, store: str | Path = "model_store"
) -> str:
    """Return the table of layers. With a file, also write the picture."""
    predictor = Predictor(Store(store).find(name), device="cpu")
    bundle = predictor.bundle
    given, sample = _first_sample(predictor, file) if file else (None, np.zeros(predictor.contract.shape, np.float32))
    stages = (_torch_stages if bundle.manifest.layers else _onnx_stages)(bundle, sample)
    rows = [("LAYER", "OUTPUT", "PARAMETERS", "MULTIPLY-ADDS"), ("input", str(list(sample.shape)), "", "")]
    for stage in stages:
        parameters, work = (f"{count:,}" if count else "" for count in (stage.parameters, stage.multiply_adds))
        rows.append((stage.name, str(list(stage.output.shape)), parameters, work))
    rows.append(("total", "", f"{sum(s.parameters for s in stages):,}", f"{sum(s.multiply_adds for s in stages):,}"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [f"{bundle} takes {predictor.contract.describe()}.", ""]
    lines += [
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, "<<>>", widths, strict=True)).rstrip()
        for row in rows
    ]
    if given is not None:
        [answer] = predictor.run([sample])
        said = f"{answer.label} ({answer.probability:.1%}{', unfamiliar' if answer.unfamiliar else ''})"
        path = Path(output or f"{bundle.name}-inspect.png")
        _sheet(f"{bundle} says {said}", _panels(given, sample, stages)).save(path, "PNG")
        lines += ["", f"Predicted {said}. Wrote {path}."]
    return "\n".join(lines)


def _first_sample(predictor: Predictor, file: str | Path) -> tuple[Any, Sample]:
    item = next(read(file, predictor.options))
    prepared = predictor.preprocessor.prepare([item])[0][0]
    if prepared.error:
        raise prepared.error.at(prepared.id)
    return item.value.values[0] if type(item.value) is Batch else item.value, prepared.value


def _torch_stages(bundle: Bundle, sample: Sample) -> list[Stage]:
    layers = TypeAdapter(list[Layer]).validate_python(bundle.manifest.layers)
    network = build(layers, sample.shape)
    network.as_stored().load_state_dict(safetensors.torch.load(bundle.read(WEIGHTS)))
    start = x = torch.tensor(sample[None], requires_grad=True)
    stages = []
    for name, module in network.parts:
        x = module(x)
        parameters = sum(tensor.numel() for tensor in module.parameters())
        weights = sum(tensor.numel() for tensor in module.parameters() if tensor.ndim > 1)
        projection = project(x, start) if "max pool" in name else None
        work = module.multiply_adds(x.shape) if isinstance(module, LogPower) else weights * math.prod(x.shape[2:])
        stages.append(Stage(name, x[0].detach().numpy(), parameters, work, projection))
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
    """Run a graph that has no list of layers, and keep what each node gives."""
    model = onnx.load_from_string(bundle.read(ONNX))
    graph = model.graph
    weights = [tensor for tensor in graph.initializer if tensor.data_type == onnx.TensorProto.FLOAT]
    sizes = {tensor.name: math.prod(tensor.dims) for tensor in weights if not tensor.name.startswith("convserve_")}
    nodes = []
    for node in graph.node:
        if node.op_type == "Identity":
            sizes[node.output[0]] = sizes.get(node.input[0], 0)
        elif node.op_type != "Constant" and not node.output[0].startswith("convserve_"):
            nodes.append(node)
    names = [node.output[0] for node in nodes]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name != graph.output[0].name)
    found = OnnxEngine(model.SerializeToString(), 1, names)(sample[None])
    outputs = [found[name] for name in names]
    stages = []
    for node, output in zip(nodes, outputs, strict=True):
        is_feature_map = output.ndim > 1 and len(output) == 1 and output.dtype.kind == "f"
        if is_feature_map:
            multiplied = sizes.get(node.input[1], 0) if node.op_type in ("Conv", "Gemm", "MatMul") else 0
            parameters = sum(sizes.get(name, 0) for name in node.input)
            stages.append(Stage(node.op_type, output[0], parameters, multiplied * math.prod(output.shape[2:])))
    return stages


def _panels(given: Any, sample: Sample, stages: list[Stage]) -> list[list[Panel]]:
    seen = picture(sample, 200, COLUMN)
    rows = [
        [
            ("the input", _as_it_came(given, sample) or seen),
            (f"the tensor that the model sees {list(sample.shape)}", seen),
        ]
    ]
    for number, (before, stage) in enumerate(pairwise(stages), 2):
        if stage.name in ACTIVATIONS or stage.name in ONNX_ACTIVATIONS:
            limit = float(np.quantile(np.abs(before.output), 0.995))
            shape = list(stage.output.shape)
            rows.append([
                (f"layer {number}: before {stage.name} {shape}", feature_maps(before.output, COLUMN, limit)),
                (f"after {stage.name}", feature_maps(stage.output, COLUMN)),
            ])  # fmt: skip
        if "spectrum" in stage.name:
            rows.append([(f"layer {number}: {stage.name}", _spectral_map(stage.output))])
        if stage.projection:
            channel, projected = stage.projection
            pooled = stage.output[channel][None]
            projected = projected.sum(axis=0)[None] if sample.ndim == 3 else projected
            rows.append([
                (f"layer {number}: {stage.name}, channel {channel}", _single_map(pooled)),
                ("max-unpooled and projected onto the input", _single_map(projected)),
            ])  # fmt: skip
    return rows


def _as_it_came(given: Any, sample: Sample) -> Image.Image | None:
    """Draw the input before any preprocessing. An array of numbers has no picture but its tensor's."""
    if isinstance(given, ImageFile):
        image = upright_and_opaque(decode(given), "RGB", "white")
        image = picture(np.asarray(image)[None]) if image.mode == "F" else image
        scale = min(COLUMN / image.width, 200 / image.height)
        return image.resize((math.ceil(image.width * scale), math.ceil(image.height * scale)))
    if isinstance(given, Signal) and sample.ndim == 2:
        return picture(np.nan_to_num(np.asarray(given.values), posinf=0, neginf=0), 200, COLUMN)
    return None


def _spectral_map(powers: Array) -> Image.Image:
    """A spectrum is drawn as a line, and a spectrogram with its low bands at the bottom."""
    if powers.shape[2] == 1:
        return picture(powers[..., 0], 200, COLUMN)
    brightness = (powers - powers.min()) / (np.ptp(powers) or 1)
    return picture(np.hstack(list(brightness))[None, ::-1]).resize((COLUMN, 200), Image.Resampling.NEAREST)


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
