"""What a run shows while it goes: a progress bar, curves, and TensorBoard logs."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from rich.console import Console
from rich.progress import Progress
from torch.utils.tensorboard import SummaryWriter

from convserve.reports.page import AT_EPOCHS
from convserve.reports.pictures import feature_maps, picture

from ..networks.layers import ACTIVATIONS
from ..networks.network import Network
from .loop import Inputs, Trainer, logits_of

CURVE_POINTS = 60


def watch(
    trainer: Trainer,
    network: Network,
    validation: tuple[Inputs, torch.Tensor],
    curves: dict[str, list[float]],
    folder: Path,
    console: Console,
) -> Iterator[None]:
    """Run the trainer, filling in `curves`. Yields after each epoch."""
    x, y = validation
    step = trainer.epoch * trainer.batches
    recent = []
    with (
        Progress(console=console, transient=True, disable=not console.is_terminal) as progress,
        SummaryWriter(str(folder), purge_step=step + 1) as board,
    ):
        task = progress.add_task("Training")

        def record(name: str, value: float) -> None:
            curves.setdefault(name, []).append(round(value, 4))
            curves.setdefault(name + AT_EPOCHS, []).append(round(step / trainer.batches, 4))
            board.add_scalar(name, value, step)

        steps_per_point = max(1, trainer.epochs * trainer.batches // CURVE_POINTS)
        for step, result in enumerate(trainer.run(), step + 1):  # noqa: B020
            progress.update(task, completed=step, total=trainer.epochs * trainer.batches)
            recent.append((result.loss, result.accuracy))
            if len(recent) == steps_per_point or trainer.epoch == trainer.epochs:
                loss, accuracy = np.mean(recent, axis=0).tolist()
                record("training_loss", loss)
                record("training_accuracy", accuracy)
                recent.clear()
            if result.ends_epoch:
                remaining = trainer.epochs - trainer.epoch
                measured, measure_every = "", math.ceil(trainer.epochs / 20)
                print_every = 5 * measure_every if trainer.epochs > 8 else 1
                if len(y) and remaining % measure_every == 0:
                    record("validation_accuracy", (logits_of(network, x).argmax(1) == y).float().mean().item())
                    measured = f"  validation {curves['validation_accuracy'][-1]:.2%}"
                if remaining % print_every == 0:
                    loss = curves.get("training_loss", [result.loss])[-1]
                    console.print(f"  epoch {trainer.epoch}/{trainer.epochs}  loss {loss:.4f}{measured}")
                yield


@torch.no_grad()
def log_images(network: Network, x: torch.Tensor, folder: Path) -> None:
    """Log the samples, and what each activation makes of the first."""
    with SummaryWriter(str(folder), filename_suffix=".images") as board:
        inputs = np.hstack([np.asarray(picture(sample)) for sample in x.cpu().numpy()])
        board.add_image("inputs", inputs, 0, dataformats="HWC")
        maps = x[:1]
        for index, (name, module) in enumerate(network.parts):
            maps = module(maps)
            if name in ACTIVATIONS:
                sheet = np.asarray(feature_maps(maps[0].cpu().numpy(), 640))
                board.add_image(f"activations/{index:02}_{name}", sheet, 0, dataformats="HWC")
