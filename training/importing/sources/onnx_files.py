"""An ONNX file, and what its metadata says about its input and its labels."""

import ast
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner

from ..originals import OnnxOriginal
from ..preparation import Preparation, numbers
from .found import Found
from .labels import in_order

LABEL_KEYS = ("labels", "names", "classes", "class_names", "id2label")
# The mean and deviation that bring pixels from 0 to 1 into each range that ONNX names.
PIXEL_RANGES = {
    "nominalrange_0_255": (0, 1 / 255),
    "normalized_0_1": (0, 1),
    "normalized_1_1": (0.5, 0.5),
    "nominalrange_16_235": (-16 / 219, 1 / 219),
}


def read_onnx(path: Path) -> Found:
    model = onnx.load(path, format="protobuf")  # with any external weight files beside it
    if not model.graph.node:
        raise ValueError("it has no graph")
    metadata = {entry.key.lower(): entry.value for entry in model.metadata_props}
    original = OnnxOriginal(onnx.inliner.inline_local_functions(model) if model.functions else model)
    return Found(original, _preparation(metadata), _labels(metadata) or _class_labels(model))


def _preparation(metadata: dict[str, str]) -> Preparation:
    stated = Preparation(bgr=metadata.get("image.bitmappixelformat", "").lower().startswith("bgr") or None)
    if pixel_range := PIXEL_RANGES.get(metadata.get("image.nominalpixelrange", "").lower()):
        stated = replace(stated, mean=pixel_range[:1], std=pixel_range[1:])
    if metadata.get("author") == "Ultralytics" and metadata.get("task") == "classify":
        height, width = _literal(metadata["imgsz"])
        shape = (int(metadata.get("channels", 3)), height, width)
        stated = Preparation(shape, mean=(0,), std=(1,), resize=height if height == width else (height, width))
    for prefix in ("", "image_"):
        with suppress(KeyError, ValueError, TypeError):
            mean, std = (numbers(key, _literal(metadata[prefix + key])) for key in ("mean", "std"))
            stated = replace(stated, mean=mean, std=std)
    return stated


def _labels(metadata: dict[str, str]) -> list[str] | None:
    for key in LABEL_KEYS:
        with suppress(LookupError):
            if isinstance(found := _literal(metadata[key]), list | tuple | dict):
                return in_order(found)
            if len(names := metadata[key].strip().split("\n" if "\n" in metadata[key].strip() else ",")) > 1:
                return in_order(names)
    return None


def _class_labels(model: onnx.ModelProto) -> list[str] | None:
    """A classifier from scikit-learn keeps its labels in its nodes."""
    for node in reversed(model.graph.node):
        for attribute in node.attribute:
            if attribute.name.startswith("classlabels_"):
                return [*map(bytes.decode, attribute.strings), *map(str, attribute.ints)]
    return None


def _literal(text: str) -> Any:
    """Exporters write values as JSON or as Python prints them, and this reads both."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return text
