"""One training run, from files to a published bundle."""

import hashlib
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich.console import Console
from torch import nn

from convserve.engines import Device, resolve_device
from convserve.engines.torchscript import torch_device
from convserve.errors import ConvserveError, is_out_of_memory
from convserve.items import Array
from convserve.reading.sources import Source
from convserve.reports.evaluation import KEPT_MISTAKES, Doubts, Evaluation, Mistake
from convserve.reports.page import write_report
from convserve.store.contract import SignalContract
from convserve.store.manifest import EXAMPLES
from convserve.store.versions import Publication, Store, check_name

from . import checkpoint as checkpoints
from .checkpoint import Checkpoint, Progress
from .choice import Choice
from .data.augment import add_lead_ins
from .data.copies import copies
from .data.dataset import Dataset, check_test_data, gather
from .data.examples import examples_of
from .data.named import locate
from .data.split import split
from .exporting.bundles import export, proof_size
from .gate import Gate, HeldOut, LabelledData
from .learning.bandwidth import RESAMPLED, lowest_rate_share
from .learning.calibration import LEAST_SAMPLES, calibrate, scale_logits
from .learning.loop import Inputs, Trainer, diverged, image_lesson, logits_of, tune_process
from .learning.monitor import log_images, watch
from .learning.signals import fit_first_layers, nature_of, signal_trainer
from .learning.solving import Solver
from .learning.transfer import Transfer
from .networks.layers import build
from .networks.network import Network
from .networks.presets import SOLVED, design
from .options import Options

SAVE_EVERY_SECONDS = 2


@dataclass(frozen=True)
class Result:
    publication: Publication
    checkpoint: Path
    validation: Evaluation | None
    test: Evaluation | None


@contextmanager
def _explaining_lack_of_memory() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise ConvserveError(
            "There is not enough memory. Try a smaller --batch-size, --size, --window or network, or less data."
        ) from None


@_explaining_lack_of_memory()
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

    Path(runs).mkdir(parents=True, exist_ok=True)
    choice = Choice(settings, Store(store), name, console)
    dataset = gather(locate(data), choice.options, console, choice.settle, Path(runs))
    if test:
        check_test_data(locate(test), dataset, settings)
    run = Run(dataset, choice, target, console)
    with checkpoints.run_folder(Path(runs) / name, run.job) as folder:
        run.learn(folder)
        validation = run.validate()
        run.finish()
    if examples:
        (run.folder / EXAMPLES).write_bytes(examples_of(dataset))
    test_data = LabelledData("--test", locate(test), settings.table) if test else None
    publication = export(run.folder, name, store, promote=promote, gate=Gate(test_data, run.held_out))
    console.print(publication.describe())

    tested = None
    if test_data:
        tested = test_data.evaluation(publication.bundle)
        console.print(f"Test {tested.describe()}")
    run.report(str(publication.bundle), validation, tested)
    return Result(publication, run.folder, validation, tested)


class Run:
    def __init__(self, data: Dataset, choice: Choice, device: torch.device, console: Console) -> None:
        self._split = split(data, choice.options.group)
        choice.settle_front_end(data, self._split)
        self._data, self._options, self._device, self._console = data, choice.options, device, console
        self._trained_on, self._epochs, self._temperature = self._split.training, 0, 1.0
        self.held_out: HeldOut | None = None
        self._state, self._network = self._begin(choice)
        self._network.to(device)
        self._transfer = Transfer(data, self._split, choice.options, device, console) if choice.pretrained else None
        self._solver = Solver(data, self._split, choice.options) if choice.options.arch in SOLVED else None
        contract = data.contract.model_copy(update={"preprocessing": 1})  # its effect is in the fingerprints
        described = repr((choice.options, contract, data.labels, self._state.training.get("backbone"))).encode()
        self.job = hashlib.sha256(described + b"".join(data.fingerprints) + data.targets.tobytes()).hexdigest()

    def _begin(self, choice: Choice) -> tuple[Checkpoint, Network]:
        data = self._data
        torch.manual_seed(self._options.seed)
        # Only the recipe is recorded: column flags may be paths of this machine.
        how = self._options.model_dump(mode="json", exclude_none=True, exclude={"table", "group"})
        how |= {"torch": str(torch.__version__), "split_by": self._split.by}
        if pretrained := choice.pretrained:
            network = pretrained.build(choice.backbone_sides, len(data.labels))
            how |= {"arch": pretrained.origin.get("folder", how["arch"]), "backbone": pretrained.origin}
            return Checkpoint(input=data.contract, labels=data.labels, training=how), network
        how["arch"], layers = design(self._options, data.contract.shape, len(data.labels), nature_of(data))
        network = build(layers, data.contract.shape)
        if data.contract.kind == "signal":
            fit_first_layers(network, data.samples[self._split.training])
        return Checkpoint(input=data.contract, labels=data.labels, layers=tuple(layers), training=how), network

    def learn(self, folder: Path) -> None:
        self.folder = folder
        parameters = sum(parameter.numel() for parameter in self._network.parameters())
        self._console.print(
            f"Training {self._state.training['arch']} ({parameters:,} parameters) on {self._device}, with "
            f"{len(self._split.validation):,} samples held out by {self._split.by}."
        )
        if self._transfer:
            self._network = self._transfer.learn(self._network, self._descend)
            self._state.training["fine_tuned"] = self._transfer.is_fine_tuned
            if not self._transfer.is_fine_tuned:
                self._state.curves.clear()  # They are those of the copy that was dropped.
        elif self._solver:
            self._solver.learn(self._network)
        else:
            self._descend(self._network, self._options)
            self._check_it_learned()

    def _descend(self, network: Network, options: Options) -> None:
        """Train by gradient descent, from where an interrupted run stopped if the folder holds one."""
        trainer = self._trainer(network, self._split.training, options)
        if (self.folder / checkpoints.DESCRIPTION).exists():
            saved, trained, optimiser_state = checkpoints.load(self.folder)
            assert saved.progress
            network.load_state_dict(trained.state_dict())
            trainer.resume(saved.progress.epoch, saved.progress.epochs, optimiser_state)
            self._state.curves.update(saved.curves)
            self._console.print(f"Resuming {self.folder} after epoch {trainer.epoch}.")
        saved_at = -math.inf
        validation = self._tensors(self._split.validation)
        for _ in watch(trainer, network, validation, self._state.curves, self.folder, self._console):
            if time.monotonic() - saved_at > SAVE_EVERY_SECONDS:
                progress = Progress(job=self.job, epoch=trainer.epoch, epochs=trainer.epochs)
                unfinished = self._state.model_copy(update={"progress": progress})
                checkpoints.save(self.folder, unfinished, network, trainer.optimiser_state())
                saved_at = time.monotonic()
        self._epochs = trainer.epochs

    def validate(self) -> Evaluation | None:
        held = self._split.validation
        if not len(held):
            self._console.print("There are too few samples to hold any out, so the accuracy is unknown.")
            return None
        if len(held) >= LEAST_SAMPLES:
            x, y = self._tensors(held)
            self._temperature = calibrate(self._network.head, logits_of(self._network, x), y)
            self._state.training["temperature"] = self._temperature
        result, predicted = self._measure(held)
        self.held_out = HeldOut(self._data, held, predicted, groups=np.arange(len(self._data.items)))
        self._state.metrics.update({f"validation_{name}": value for name, value in result.metrics.items()})
        self._console.print(f"Validation {result.describe()}")
        return result

    def finish(self) -> None:
        """Held-out samples are worth more as training data if they are few, or may be whole recordings or people."""
        contract, held = self._data.contract, len(self._split.validation)
        is_fine_tuned = self._transfer and self._transfer.is_fine_tuned  # A second round would add a third to its time.
        if 0 < held < LEAST_SAMPLES and not is_fine_tuned:
            self._console.print("Too few samples were held out to calibrate on. Finishing on all the data.")
            self._finish_on_all()
        elif held and isinstance(contract, SignalContract):
            self._console.print("Finishing on all the data, so that no recording is lost.")
            self._finish_on_all()
        if isinstance(contract, SignalContract) and (contract.rate or contract.time_step):
            share = lowest_rate_share(self._network, self._data.samples[self._spread(RESAMPLED)], self._device)
            self._state = self._state.model_copy(
                update={"input": contract.model_copy(update={"lowest_rate_share": share})}
            )
        counts = {"samples": len(self._trained_on), "validation_samples": len(self._split.validation)}
        self._state.training.update(counts, epochs=self._epochs)
        # Sorted, they say nothing of the samples' order or labels.
        seen = sorted({self._data.fingerprints[index] for index in self._trained_on})
        extras = {"fingerprints": torch.from_numpy(np.array([np.frombuffer(one, np.uint8) for one in seen]))}
        samples = self._data.samples[self._spread(proof_size(self._data.contract.shape))]
        np.save(self.folder / checkpoints.PROOF_SAMPLES, samples)
        checkpoints.save(self.folder, self._state, self._network, extras)
        log_images(self._network, torch.from_numpy(self._data.samples[self._spread(8)]).to(self._device), self.folder)
        self._console.print(f"Checkpoint and TensorBoard logs: {self.folder}")

    def _finish_on_all(self) -> None:
        """The temperature is taken out for this last stage, and put back after it."""
        self._trained_on = np.arange(len(self._data.items))
        scale_logits(self._network.head, self._temperature)
        if solved := self._transfer or self._solver:
            solved.finish_on_all(self._network)
        else:
            shorter = self._options.model_copy(update={"epochs": math.ceil(self._epochs / 3)})
            for _ in self._trainer(self._network, self._trained_on, shorter).run():
                pass
            self._check_it_learned()
        scale_logits(self._network.head, 1 / self._temperature)

    def report(self, title: str, validation: Evaluation | None, test: Evaluation | None) -> None:
        result, kind = (test, "test") if test else (validation, "held-out")
        if result is None:
            result, kind = self._measure(self._trained_on)[0], "training"
            result.seen_in_training = result.samples
        note = f"Measured on {result.samples:,} {kind} samples."
        doubts = Doubts([[self._data.items[index] for index in same] for same in copies(self._data)], self._suspects())
        write_report(self.folder / "report.html", title, note, result, self._state.curves, doubts)
        self._console.print(*doubts.describe(), f"Report: {self.folder / 'report.html'}", sep="\n")

    def _suspects(self) -> list[Mistake]:
        """These are the samples whose label a head that never saw them contradicts most surely."""
        if not self._transfer:
            return []
        confidences, predicted = self._transfer.out_of_fold.max(axis=1), self._transfer.out_of_fold.argmax(axis=1)
        doubted = np.flatnonzero((predicted != self._data.targets) & (confidences > 0.5))
        surest = doubted[np.argsort(-confidences[doubted])[:KEPT_MISTAKES]].tolist()
        return [Mistake(confidences[at], at, self._data.labels[predicted[at]], self._data.item(at)) for at in surest]

    def _tensors(self, indices: Array) -> tuple[Inputs, torch.Tensor]:
        targets = torch.from_numpy(self._data.targets[indices]).to(self._device)
        return Inputs(self._data.samples, indices, self._device), targets

    def _spread(self, most: int) -> Array:
        return self._trained_on[:: math.ceil(len(self._trained_on) / most)]

    def _trainer(self, network: Network, indices: Array, options: Options) -> Trainer:
        if self._data.contract.kind == "signal":
            return signal_trainer(network, self._data, indices, options, self._device)
        if options.handwriting and options.augment:
            samples, targets = add_lead_ins(self._data.samples[indices], self._data.targets[indices], options.seed)
            x, y = Inputs(samples, np.arange(len(samples)), self._device), torch.from_numpy(targets).to(self._device)
        else:
            x, y = self._tensors(indices)
        return Trainer(network, x, y, options, image_lesson(network, x, options))

    def _measure(self, indices: Array) -> tuple[Evaluation, Array]:
        result = Evaluation()
        confidences, predicted = logits_of(self._network, self._tensors(indices)[0]).softmax(1).max(1)
        for index, target, confidence in zip(indices.tolist(), predicted.tolist(), confidences.tolist(), strict=True):
            result.add(self._data.item(index), self._data.labels[target], confidence)
        return result, predicted.cpu().numpy()

    def _check_it_learned(self) -> None:
        """A run can blow up and stay finite: its loss ends far above guessing, or its outputs no longer vary."""
        x, y = self._tensors(self._spread(512))
        logits = logits_of(self._network, x)
        loss = nn.functional.cross_entropy(logits, y)
        is_near_guessing_or_better = loss < 5 * math.log(len(self._data.labels))  # which NaN is not
        if not is_near_guessing_or_better or (logits == logits[0]).all():
            raise diverged()
