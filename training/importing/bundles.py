"""A model that was trained elsewhere to a published bundle: read, feed, convert, try, publish."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from convserve.errors import InputError
from convserve.reading.options import TableFlags
from convserve.store.contract import ImageFit, Interpolation
from convserve.store.manifest import Bundle, Manifest
from convserve.store.versions import Publication, Store, check_name

from ..data.named import locate
from ..exporting.bundles import manifest_of, probe_around
from ..gate import Gate, LabelledData
from ..options import ActivationName, PoolName
from . import trials
from .conversion import convert, model_files
from .feed import Feed
from .originals import Original
from .outputs import Ending
from .preparation import Numbers, Preparation, as_flags, numbers
from .sources import read_source
from .sources.found import Found
from .sources.labels import distinct, read_labels
from .sources.lenets import as_lenet

PROVED_SAMPLES = 8
SMALLEST_SIDE = 16  # A graph's input with a shorter side may be a signal with a spare axis.


def import_model(
    file: str | Path,
    name: str | None = None,
    *,
    input_shape: Numbers = None,
    labels: str | Path | None = None,
    mean: Numbers = None,
    std: Numbers = None,
    resize: int | None = None,
    crop: int | None = None,
    fit: ImageFit | None = None,
    interpolation: Interpolation | None = None,
    bgr: bool | None = None,
    handwriting: bool = False,
    output: str | None = None,
    multi_label: bool = False,
    arch: str | None = None,
    activation: ActivationName | None = None,
    pool: PoolName | None = None,
    trust_code: bool = False,
    check: str | Path | None = None,
    store: str | Path = "model_store",
    promote: bool = True,
    **table: Any,
) -> Publication:
    """Publish a file, a folder or hf:ORG/NAME. The keywords are the flags of `convserve import`."""
    target, table_flags = Store(store), TableFlags(**table)
    found = read_source(str(file), arch, trust_code)
    if not (name := name or found.name):
        raise InputError("Name the model with --name.")
    check_name(name)
    names = read_labels(Path(labels)) if labels else found.labels

    flags = Preparation(
        shape=_shape(input_shape, crop, found.preparation),
        mean=numbers("mean", mean),
        std=numbers("std", std),
        bgr=bgr,
        resize=resize or (_resize_for(crop, found.preparation) if crop else None),
        fit="crop" if crop else fit,
        interpolation=interpolation,
        handwriting=handwriting or None,
    )
    preparation = _completed(flags, found)
    contract = preparation.contract()
    if not isinstance(found.model, Original):
        found = as_lenet(found, preparation, activation, pool)
    elif activation or pool:
        raise InputError("--activation and --pool are for a LeNet's state_dict. This model has its own.")
    original = found.model
    assert isinstance(original, Original)

    feed = Feed(preparation, original.shape, original.dtype)
    is_image = contract.kind == "image"
    probe = (
        probe_around(np.array(0.5), np.array(0.5)) if is_image else probe_around(feed.mean.numpy(), feed.std.numpy())
    )
    noise, tried = probe.inputs(contract.shape, PROVED_SAMPLES), trials.trial_inputs(feed)
    classes = max(2, len(names)) if names else None
    converted = convert(
        original, feed, np.concatenate([noise, tried]), output, classes, multi_label or found.multi_label
    )
    if not check:  # A measurement is better evidence than these.
        if is_image and (flags.mean or flags.std):
            trials.check_pixel_range(converted, feed, found.preparation, tried)
        trials.check_listens(converted.logits)

    files, batch_limit = model_files(original, feed, converted, noise)
    files |= found.files
    manifest = manifest_of(
        files,
        probe,
        converted.logits,
        input=contract,
        labels=_labels(names, converted.logits.shape[1], converted.ending),
        independent_labels=converted.ending.independent_labels,
        batch_limit=batch_limit,
        layers=found.layers,
        metrics={},
        training=found.origin | {"fed": as_flags(*preparation.normalisation()) + " --bgr" * feed.bgr},
    )
    test = LabelledData("--check", locate(check), table_flags) if check else None
    if test:
        result = test.evaluation(Bundle(name, "new", Path(), manifest, held=files))
        manifest = manifest.model_copy(update={"metrics": trials.measure(result, len(manifest.labels), test.source)})
    return target.publish(name, manifest, files, promote=promote, version=found.version, judge=Gate(test))


def summary(manifest: Manifest) -> str:
    """Say what import decided, since most of it may have come from the model's files."""
    contract, steps = manifest.input, []
    if contract.kind == "image":
        fitting = f"--resize {contract.resize}" if contract.resize else f"--fit {contract.fit}"
        steps = [fitting.replace(", ", ","), f"--interpolation {contract.interpolation}"]
    shape = ",".join(map(str, contract.shape))
    kind = "independent labels" if manifest.independent_labels else "labels"
    lines = [
        f"Input: --input-shape {shape} {' '.join([*steps, str(manifest.training['fed'])])}",
        f"Output: {len(manifest.labels):,} {kind}, from {manifest.labels[0]!r} to {manifest.labels[-1]!r}",
    ]
    if metrics := manifest.metrics:
        lines.append(f"Check: {metrics['check_accuracy']:.2%} right, of {metrics['check_samples']:,.0f} samples")
    return "\n".join(lines)


def _shape(input_shape: Numbers, crop: int | None, stated: Preparation) -> tuple[int, ...] | None:
    if (sides := numbers("input-shape", input_shape)) is None:
        return ((stated.shape or (3,))[0], crop, crop) if crop else None
    shape = tuple(map(int, sides))
    if crop and shape[1:] != (crop, crop):
        raise InputError(f"--crop {crop} does not give the input shape {list(shape)}.")
    return shape


def _resize_for(crop: int, stated: Preparation) -> int | tuple[int, int] | None:
    """--crop alone changes the crop and keeps the model's own resize."""
    return stated.resize if stated.resize and np.min(stated.resize) >= crop else None


def _completed(flags: Preparation, found: Found) -> Preparation:
    if found.unknown_resizing and not (flags.resize or flags.fit):
        raise InputError(f"{found.unknown_resizing} Choose the nearest with --resize or --fit.")
    preparation = flags.over(found.preparation)
    if isinstance(found.model, Original):
        preparation = replace(preparation, shape=preparation.shape or _image_shape(found.model.shape))
    elif not preparation.shape:
        mend = "pass --trust-code to run the archive's model file, " * found.needs_code
        raise InputError(
            f"A state_dict does not record its network. So {mend}name one of timm's or torchvision's with --arch, or "
            f"for a LeNet, give --input-shape. {found.hint}".strip()
        )
    if not preparation.shape:
        advice = "Give --input-shape, as C,L for signals, or as C,H,W with --mean and --std for images."
        raise InputError(f"{advice} {found.hint}".strip())
    if len(preparation.shape) == 3 and not (preparation.mean and preparation.std):
        if isinstance(found.model, Original) and found.model.dtype == torch.uint8:
            return preparation.over(Preparation(mean=(0,), std=(1 / 255,)))
        raise InputError(
            "An image model needs --mean and --std: those that it was trained with, for pixels from 0 to 1. For none, "
            f"pass --mean 0 --std 1, or for pixels from 0 to 255, {as_flags([0], [1 / 255])}. {found.hint}".strip()
        )
    return preparation


def _image_shape(declared: tuple[int, ...]) -> tuple[int, ...] | None:
    for shape in (declared, declared[-1:] + declared[:-1]):
        if len(shape) == 3 and shape[0] in (1, 3) and min(shape[1:]) >= SMALLEST_SIDE:
            return shape
    return None


def _labels(names: list[str] | None, classes: int, ending: Ending) -> tuple[str, ...]:
    if ending.is_single and names and len(names) == 1:
        names = [f"not {names[0]}", names[0]]
    if ending.is_single and ending.scores == "logits" and not names:
        raise InputError(
            "The model gives one number for each sample, which may be a measurement. If it is the logit of the second "
            "of two classes, name both with --labels."
        )
    if names is not None and len(names) != classes:
        outputs = "one output, for two classes" if ending.is_single else f"{classes} outputs"
        raise InputError(f"There are {len(names)} labels, but the model has {outputs}.")
    return distinct(names or list(map(str, range(classes))))
