"""What a run shows while it goes: a progress bar, curves, and TensorBoard logs."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from rich.console import Console
from rich.progress import Progress
from torch import nn
from torch.utils.tensorboard import SummaryWriter

from convserve.reports.pictures import feature_maps, picture

from .loop import Trainer, logits_of
from .networks.layers import Activation, Layer

CURVE_POINTS = 60


def watch(
    trainer: Trainer,
    network: nn.Module,
    validation: tuple[torch.Tensor, torch.Tensor],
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
                measured = ""
                if len(y) and remaining % -(-trainer.epochs // 20) == 0:
                    record("validation_accuracy", (logits_of(network, x).argmax(1) == y).float().mean().item())
                    measured = f"  validation {curves['validation_accuracy'][-1]:.2%}"
                if remaining % (5 * -(-trainer.epochs // 20) if trainer.epochs > 8 else 1) == 0:
                    loss = curves.get("training_loss", [result.loss])[-1]
                    console.print(f"  epoch {trainer.epoch}/{trainer.epochs}  loss {loss:.4f}{measured}")
                yield


@torch.no_grad()
def log_images(network: nn.Sequential, layers: tuple[Layer, ...], x: torch.Tensor, folder: Path) -> None:
    with SummaryWriter(str(folder), filename_suffix=".images") as board:
        chosen = x[torch.linspace(0, len(x) - 1, 8).long()]
        board.add_image(
            "inputs", np.hstack([np.asarray(picture(sample)) for sample in chosen.cpu().numpy()]), 0, dataformats="HWC"
        )
        maps = network[0](chosen[:1])
        for index, layer in enumerate(layers, 1):
            maps = network[index](maps)
            if isinstance(layer, Activation):
                sheet = np.asarray(feature_maps(maps[0].cpu().numpy(), 640))
                board.add_image(f"activations/{index:02}_{layer.name}", sheet, 0, dataformats="HWC")
