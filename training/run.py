"""One training run, from files to a published bundle."""

import hashlib
import math
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich.console import Console
from torch import nn

from convserve.engines import Device, resolve_device
from convserve.engines.torchscript import torch_device
from convserve.items import Array
from convserve.predictor import Predictor
from convserve.reading.sources import Source
from convserve.reports.evaluation import Evaluation, evaluate, fingerprint
from convserve.reports.page import write_report
from convserve.store.manifest import EXAMPLES
from convserve.store.versions import Publication, Store, check_name

from . import checkpoint as checkpoints
from .calibration import LEAST_SAMPLES, calibrate
from .checkpoint import Checkpoint, Progress
from .data.augment import add_lead_ins
from .data.dataset import Dataset, check_test_data, gather
from .data.examples import examples_of
from .data.named import locate
from .data.split import Split, split
from .exporting.bundles import export
from .loop import Trainer, diverged, logits_of, tune_process
from .monitor import log_images, watch
from .networks.layers import build
from .networks.network import Network
from .networks.presets import design
from .options import Options

SAVE_EVERY_SECONDS = 2


@dataclass(frozen=True)
class Result:
    publication: Publication
    checkpoint: Path
    validation: Evaluation | None
    test: Evaluation | None


def train(
    data: str | Path,
    name: str,
    *,
    test: str | Path | None = None,
    recipe: str | Path | None = None,
    store: str | Path = "model_store",
    runs: str | Path = "runs",
    device: Device = "auto",
    promote: bool = True,
    examples: bool = False,
    quiet: bool = False,
    **options: Any,
) -> Result:
    """Train on `data` and publish the next version of `name`. `options` are the flags of `convserve train`."""
    settings = Options.checked(options, recipe)
    check_name(name)
    Store(store).check_writable()
    if test:
        Source.named(locate(test))  # It fails now if there is no such file.
    console = Console(quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True)
    target = torch_device(resolve_device(device))
    tune_process()

    dataset = gather(locate(data), settings, console)
    if test:
        check_test_data(locate(test), dataset, settings)
    run = Run(dataset, settings, target, Path(runs) / name, console)
    run.learn()
    validation = run.validate()
    run.finish()
    if examples:
        (run.folder / EXAMPLES).write_bytes(examples_of(dataset))
    publication = export(run.folder, name, store, promote=promote)
    console.print(publication.describe())

    tested = None
    if test:
        tested = evaluate(Predictor(publication.bundle, device="cpu"), locate(test), settings.table)
        console.print(f"Test {tested.describe()}")
    run.report(str(publication.bundle), validation, tested)
    return Result(publication, run.folder, validation, tested)


class Run:
    def __init__(self, data: Dataset, options: Options, device: torch.device, parent: Path, console: Console) -> None:
        self._data, self._options, self._device, self._console = data, options, device, console
        self._split: Split = split(data, options.group)
        self._trained_on = self._split.training
        self._fingerprints = np.array([np.frombuffer(fingerprint(sample), np.uint8) for sample in data.samples])
        contract = data.contract.model_copy(update={"preprocessing": 1})  # its effect is in the fingerprints
        described = repr((options, contract, data.labels)).encode()
        self._job = hashlib.sha256(described + self._fingerprints.tobytes() + data.targets.tobytes()).hexdigest()
        self._optimiser_state: checkpoints.Tensors = {}
        if unfinished := checkpoints.unfinished_run(parent, self._job):
            self._state, self._network, self._optimiser_state = checkpoints.load(unfinished)
        else:
            self._state, self._network = self._begin()
        self._network.to(device)
        self.folder = unfinished or checkpoints.new_run_folder(parent)

    def _begin(self) -> tuple[Checkpoint, Network]:
        data = self._data
        torch.manual_seed(self._options.seed)
        arch, layers = design(self._options, data.contract.shape, len(data.labels))
        network = build(layers, data.contract.shape)
        if data.contract.kind == "signal":
            network.normalise.set(*_mean_and_std(data.samples[self._split.training]))
        # Only the recipe is recorded: column flags may be paths of this machine.
        how = self._options.model_dump(mode="json", exclude_none=True, exclude={"table", "group"})
        how |= {"arch": arch, "torch": str(torch.__version__), "split_by": self._split.by}
        return Checkpoint(input=data.contract, labels=data.labels, layers=tuple(layers), training=how), network

    def learn(self) -> None:
        trainer = self._trainer(self._split.training, self._options)
        if progress := self._state.progress:
            trainer.resume(progress.epoch, progress.epochs, self._optimiser_state)
            self._console.print(f"Resuming {self.folder} after epoch {progress.epoch}.")
        parameters = sum(parameter.numel() for parameter in self._network.parameters())
        self._console.print(
            f"Training {self._state.training['arch']} ({parameters:,} parameters) on {self._device}, with "
            f"{len(self._split.validation):,} samples held out by {self._split.by}."
        )
        saved_at = -math.inf
        validation = self._tensors(self._split.validation)
        for _ in watch(trainer, self._network, validation, self._state.curves, self.folder, self._console):
            if time.monotonic() - saved_at > SAVE_EVERY_SECONDS:
                progress = Progress(job=self._job, epoch=trainer.epoch, epochs=trainer.epochs)
                unfinished = self._state.model_copy(update={"progress": progress})
                checkpoints.save(self.folder, unfinished, self._network, trainer.optimiser_state())
                saved_at = time.monotonic()
        self._epochs = trainer.epochs
        self._check_it_learned()

    def validate(self) -> Evaluation | None:
        held = self._split.validation
        if not len(held):
            self._console.print("There are too few samples to hold any out, so the accuracy is unknown.")
            return None
        if len(held) >= LEAST_SAMPLES:
            x, y = self._tensors(held)
            self._state.training["temperature"] = calibrate(self._network.head, logits_of(self._network, x), y)
        result = self._measure(held)
        self._state.metrics.update({f"validation_{name}": value for name, value in result.metrics.items()})
        self._console.print(f"Validation {result.describe()}")
        return result

    def finish(self) -> None:
        """Held-out samples that are too few to calibrate on are worth more as training data."""
        if 0 < len(self._split.validation) < LEAST_SAMPLES:
            self._console.print("Too few samples were held out to calibrate on. Finishing on all the data.")
            self._trained_on = np.arange(len(self._data.items))
            shorter = self._options.model_copy(update={"epochs": math.ceil(self._epochs / 3)})
            for _ in self._trainer(self._trained_on, shorter).run():
                pass
            self._check_it_learned()
        counts = {"samples": len(self._trained_on), "validation_samples": len(self._split.validation)}
        self._state.training.update(counts, epochs=self._epochs)
        # Sorted, they say nothing of the samples' order or labels.
        seen = torch.from_numpy(np.unique(self._fingerprints[self._trained_on], axis=0))
        finished = self._state.model_copy(update={"progress": None})
        checkpoints.save(self.folder, finished, self._network, {"fingerprints": seen})
        log_images(self._network, self._spread(8)[0], self.folder)
        self._console.print(f"Checkpoint and TensorBoard logs: {self.folder}")

    def report(self, title: str, validation: Evaluation | None, test: Evaluation | None) -> None:
        result, kind = (test, "test") if test else (validation, "held-out")
        if result is None:
            result, kind = self._measure(self._trained_on), "training"
            result.seen_in_training = result.samples
        note = f"Measured on {result.samples:,} {kind} samples."
        write_report(self.folder / "report.html", title, note, result, self._state.curves)
        self._console.print(f"Report: {self.folder / 'report.html'}")

    def _tensors(self, indices: Array) -> tuple[torch.Tensor, torch.Tensor]:
        return self._on_device(self._data.samples[indices]), self._on_device(self._data.targets[indices])

    def _spread(self, most: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self._tensors(self._trained_on[:: math.ceil(len(self._trained_on) / most)])

    def _on_device(self, array: Array) -> torch.Tensor:
        return torch.from_numpy(array).to(self._device)

    def _trainer(self, indices: Array, options: Options) -> Trainer:
        samples, targets = self._data.samples[indices], self._data.targets[indices]
        if options.handwriting and options.augment:
            samples, targets = add_lead_ins(samples, targets, options.seed)
        return Trainer(self._network, self._on_device(samples), self._on_device(targets), options)

    def _measure(self, indices: Array) -> Evaluation:
        result = Evaluation()
        confidences, predicted = logits_of(self._network, self._tensors(indices)[0]).softmax(1).max(1)
        for index, target, confidence in zip(indices, predicted.tolist(), confidences.tolist(), strict=True):
            result.add(self._data.items[index], self._data.labels[target], confidence)
        return result

    def _check_it_learned(self) -> None:
        """A run can blow up and stay finite: its loss ends far above guessing, or its outputs no longer vary."""
        x, y = self._spread(512)
        logits = logits_of(self._network, x)
        loss = nn.functional.cross_entropy(logits, y)
        is_near_guessing_or_better = loss < 5 * math.log(len(self._data.labels))  # which NaN is not
        if not is_near_guessing_or_better or (logits == logits[0]).all():
            raise diverged()


def _mean_and_std(signals: Array) -> tuple[Array, Array]:
    mean, std = signals.mean(axis=(0, 2), dtype=np.float64), signals.std(axis=(0, 2), dtype=np.float64)
    std[std <= np.maximum(1e-7 * np.abs(mean), 1e-15)] = 1  # a constant channel
    return mean, std
