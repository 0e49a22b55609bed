"""One training run, from files to a published bundle."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich.console import Console
from rich.progress import Progress

from convserve.bundle.store import Publication, check_name
from convserve.cpus import cpu_budget
from convserve.engines import Device, resolve_device
from convserve.engines.torchscript import torch_device
from convserve.errors import InputError
from convserve.evaluation import Evaluation, evaluate
from convserve.inputs.raw import Array
from convserve.predictor import Predictor

from . import checkpoint as checkpoints
from . import loop
from .augment import add_lead_ins
from .dataset import gather
from .exporting import export
from .layers import Normalise
from .networks import build, design
from .options import Options
from .split import split


@dataclass(frozen=True)
class Result:
    publication: Publication
    checkpoint: Path
    test: Evaluation | None


def train(
    data: str | Path,
    name: str,
    *,
    test: str | Path | None = None,
    store: str | Path = "model_store",
    runs: str | Path = "runs",
    device: Device = "auto",
    promote: bool = True,
    quiet: bool = False,
    **options: Any,
) -> Result:
    """Train on `data` and publish the next version of `name`. `options` are the flags of `convserve train`."""
    settings = Options.checked(options)
    check_name(name)
    if test and not Path(test).exists():
        raise InputError(f"{test}: No such file or folder.")
    console = Console(quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True)
    target = torch_device(resolve_device(device))
    torch.set_num_threads(min(cpu_budget(), 8))
    torch.manual_seed(settings.seed)

    dataset = gather(Path(data), settings, console)
    shape = dataset.contract.shape
    training, validation = split(dataset, settings.seed)
    arch, layers = design(settings.arch, shape, len(dataset.labels))
    network = build(layers, shape)
    if dataset.contract.kind == "signal":
        _fit_normalisation(network[0], dataset.samples[training])
    samples, targets = dataset.samples[training], dataset.targets[training]
    if settings.handwriting:
        samples, targets = add_lead_ins(samples, targets, settings.seed)
    x, y = torch.from_numpy(samples).to(target), torch.from_numpy(targets).to(target)
    plan = loop.plan(len(x), dataset.contract.kind == "image", settings.epochs)
    console.print(f"Training {arch} on {target} for {plan.epochs} epochs, with {len(validation):,} samples held out.")
    _train_with_progress(network.to(target), x, y, plan, console)

    metrics = {}
    if len(validation):
        metrics["validation_accuracy"] = loop.accuracy(
            network, *(torch.from_numpy(a[validation]).to(target) for a in (dataset.samples, dataset.targets))
        )
        console.print(f"Validation accuracy: {metrics['validation_accuracy']:.2%} of {len(validation):,}")
    folder = checkpoints.new_run_folder(Path(runs) / name)
    how: dict[str, Any] = {
        "arch": arch,
        "epochs": plan.epochs,
        "seed": settings.seed,
        "samples": len(training),
    }
    how |= {"validation_samples": len(validation), "torch": str(torch.__version__)}
    saved = checkpoints.Checkpoint(
        input=dataset.contract, labels=dataset.labels, layers=tuple(layers), metrics=metrics, training=how
    )
    checkpoints.save(folder, saved, network)
    console.print(f"Checkpoint: {folder}")

    publication = export(folder, name, store, promote=promote)
    console.print(publication.describe())
    result = None
    if test:
        result = evaluate(Predictor(publication.bundle, device="cpu"), Path(test), settings.column_flags)
        console.print(f"Test {result.describe()}")
    return Result(publication, folder, result)


def _fit_normalisation(layer: torch.nn.Module, signals: Array) -> None:
    assert isinstance(layer, Normalise)
    mean, std = signals.mean(axis=(0, 2), dtype=np.float64), signals.std(axis=(0, 2), dtype=np.float64)
    std[std <= np.maximum(1e-7 * np.abs(mean), 1e-15)] = 1  # a constant channel
    layer.mean[:, 0], layer.std[:, 0] = torch.from_numpy(mean), torch.from_numpy(std)


def _train_with_progress(
    network: torch.nn.Sequential, x: torch.Tensor, y: torch.Tensor, plan: loop.Plan, console: Console
) -> None:
    steps = plan.epochs * plan.batches
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Training", total=steps)
        losses = []
        for step, loss in enumerate(loop.fit(network, x, y, plan), 1):
            progress.advance(task)
            losses.append(loss)
            if step % (plan.batches * -(-plan.epochs // 5)) == 0 or step == steps:
                console.print(f"  epoch {step // plan.batches}/{plan.epochs}  loss {np.mean(losses):.4f}")
                losses.clear()
