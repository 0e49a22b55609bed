"""A model's folder as timm, Transformers or Optimum saves it, here or on the Hugging Face Hub."""

import importlib.util
import json
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import timm
import torch

from convserve.errors import ConvserveError, InputError, missing_extra, some

from ...hub import download_matching
from ..conversion import cause_of
from ..originals import Original, TorchOriginal
from .architectures import described_by_timm
from .files import read_file
from .found import HUB, Found
from .labels import config_labels
from .processors import preparation_of

CONFIG, PROCESSOR = "config.json", "preprocessor_config.json"
TORCH_WEIGHTS = ("*.safetensors", "pytorch_model*.bin")
ONNX_WEIGHTS = ("model.onnx*", "onnx/model.onnx*")


def read_hub(source: str, trust_code: bool) -> Found:
    repository, _, revision = source.removeprefix(HUB).partition("@")
    print(f"Fetching {repository} from the Hugging Face Hub.", file=sys.stderr)
    folder = download_matching(repository, revision or None, ["*.json", "*.py"] if trust_code else ["*.json"])
    _config(folder)  # Weights are of no use without it.
    # Many repositories hold the same weights in several formats, and one is enough.
    for pattern in (*TORCH_WEIGHTS, *ONNX_WEIGHTS):
        if any(download_matching(repository, folder.name, [pattern]).glob(pattern)):
            break
    origin: dict[str, Any] = {"imported_from": HUB + repository, "revision": folder.name}
    return replace(read_folder(folder, trust_code), name=repository.rpartition("/")[2], origin=origin)


def read_folder(folder: Path, trust_code: bool) -> Found:
    config = _config(folder)
    has_torch_weights = any(any(folder.glob(pattern)) for pattern in (*TORCH_WEIGHTS, "*.pth"))
    graph = None if has_torch_weights else read_file(_only_graph(folder), trust_code).model
    assert graph is None or isinstance(graph, Original)
    try:
        with warnings.catch_warnings(action="ignore"):
            is_timm = "architecture" in config
            found = _of_timm(folder, config, graph) if is_timm else _of_transformers(folder, config, graph, trust_code)
    except ConvserveError:
        raise
    except Exception as error:  # Each library has its own error types.
        raise InputError(f"Cannot load the model as an image classifier: {cause_of(error)}") from None
    multi_label = config.get("problem_type") == "multi_label_classification"
    return replace(found, multi_label=multi_label, name=folder.resolve().name)


def _config(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / CONFIG).read_bytes()))
    except FileNotFoundError:
        raise InputError(f"The folder has no {CONFIG} from timm or Transformers. Name the model's file.") from None
    except (ValueError, TypeError) as error:
        raise InputError(f"{CONFIG} is damaged: {error}") from None


def _only_graph(folder: Path) -> Path:
    graphs = sorted([*folder.glob("*.onnx"), *folder.glob("onnx/*.onnx")])
    graphs = [graph for graph in graphs if graph.name == "model.onnx"][:1] or graphs
    if len(graphs) != 1:
        raise InputError(f"The folder must hold model.safetensors or one ONNX file, and it has {len(graphs)} of those.")
    return graphs[0]


def _of_timm(folder: Path, config: dict[str, Any], model: Original | None) -> Found:
    if not model and config.get("model_type") == "timm_wrapper":  # Transformers saved it, under keys of its own.
        with _transformers() as transformers:
            model = _classifier(transformers, folder, trust_code=False)
    if model:
        described = (config.get("pretrained_cfg") or {}) | config
        return described_by_timm(model, described, described["num_classes"])
    network: Any = timm.create_model(f"local-dir:{folder}", pretrained=True)
    if not network.num_classes:
        raise InputError(_no_head("its config has no classes"))
    found = described_by_timm(TorchOriginal(network), network.pretrained_cfg, network.num_classes)
    return replace(found, labels=config_labels(config) or found.labels)


def _of_transformers(folder: Path, config: dict[str, Any], graph: Original | None, trust_code: bool) -> Found:
    if config.get("problem_type") == "regression":
        raise InputError("The model's config says that it measures a number. Only classifiers are served.")
    with _transformers() as transformers:
        if "auto_map" in config and config.get("model_type") not in transformers.CONFIG_MAPPING and not trust_code:
            raise InputError("The model comes with its own Python code. If you trust it, pass --trust-code.")
        model = graph or _classifier(transformers, folder, trust_code)
        labels = config_labels(config) or (None if graph else ["LABEL_0", "LABEL_1"])  # Defaults are not saved.
        if not any(folder.glob("*processor_config.json")):
            return Found(model, labels=labels, hint=f"The folder has no {PROCESSOR} to take them from.")
        processor = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=trust_code)
        preparation = preparation_of(processor, config.get("num_channels", 3))
    unknown = f"The way that the model's {type(processor).__name__} resizes is not one of convserve's."
    return Found(model, preparation, labels, unknown_resizing="" if preparation.resize else unknown)


def _classifier(transformers: Any, folder: Path, trust_code: bool) -> Original:
    network, loading = transformers.AutoModelForImageClassification.from_pretrained(
        folder, trust_remote_code=trust_code, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    # Transformers fills missing weights with random numbers.
    if missing := [key for key in sorted(loading["missing_keys"]) if not key.endswith("num_batches_tracked")]:
        raise InputError(_no_head(f"it lacks {some(missing)}"))
    network.config.return_dict = True
    return TorchOriginal(network)


def _no_head(reason: str) -> str:
    return (
        f"The model is not a trained classifier: {reason}. To train one on a timm backbone, use convserve train --arch."
    )


@contextmanager
def _transformers() -> Iterator[Any]:
    """Give the library with its advice and progress bars turned off."""
    if not importlib.util.find_spec("transformers"):
        raise missing_extra("Importing a Transformers model", "transformers")
    transformers = importlib.import_module("transformers")
    verbosity, has_bars = transformers.logging.get_verbosity(), transformers.logging.is_progress_bar_enabled()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield transformers
    finally:
        transformers.logging.set_verbosity(verbosity)
        if has_bars:
            transformers.logging.enable_progress_bar()
