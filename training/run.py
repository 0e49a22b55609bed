"""One training run, from files to a published bundle."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich.console import Console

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
from .checkpoint import Checkpoint
from .choice import Choice
from .data.additions import sort_sources
from .data.copies import copies
from .data.dataset import Dataset, check_test_data, gather
from .data.examples import examples_of
from .data.named import locate
from .data.split import split, spread
from .exporting.bundles import export, proof_size
from .gate import Gate, HeldOut, LabelledData
from .learning.bandwidth import RESAMPLED, lowest_rate_share
from .learning.descent import Descent
from .learning.familiarity import Evidence, teach
from .learning.judgement import Learned
from .learning.loop import Inputs, logits_of, tune_process
from .learning.monitor import log_images
from .learning.signals import fit_first_layers, nature_of
from .learning.solving import solve
from .learning.transfer import Transfer
from .networks.layers import build
from .networks.network import Network
from .networks.presets import SOLVED, design
from .options import Options
from .validation import ONE_CLASS_HOLDS, Validation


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
    data: str | Path | Sequence[str | Path],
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
    first, additions = sort_sources(data, name)
    dataset = gather(first, choice.options, console, choice.settle, Path(runs), additions)
    if test:
        check_test_data(locate(test), dataset, settings)
    run = Run(dataset, choice, target, console)
    with checkpoints.run_folder(Path(runs) / name, run.job) as folder:
        run.learn(folder)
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
    run.report(str(publication.bundle), tested)
    return Result(publication, run.folder, run.validation.evaluation if run.validation else None, tested)


class Run:
    def __init__(self, data: Dataset, choice: Choice, device: torch.device, console: Console) -> None:
        self._split = split(data, choice.options.group)
        if self._split.grouping.kind != "sample":
            console.print(f"Related samples stay together: {self._split.grouping.describe()}. To choose, give --group.")
        choice.settle_front_end(data, self._split)
        self._data, self._options, self._device, self._console = data, choice.options, device, console
        self.validation: Validation | None = None
        self._state, self._network = self._begin(choice)
        self._network.to(device)
        self._transfer = Transfer(data, self._split, choice.options, device, console) if choice.pretrained else None
        contract = data.contract.model_copy(update={"preprocessing": 1})  # its effect is in the fingerprints
        described = repr((choice.options, contract, data.labels, self._state.training.get("backbone"))).encode()
        described += self._split.folds.tobytes()
        self.job = hashlib.sha256(described + b"".join(data.fingerprints) + data.targets.tobytes()).hexdigest()

    def _begin(self, choice: Choice) -> tuple[Checkpoint, Network]:
        data = self._data
        torch.manual_seed(self._options.seed)
        # Only the recipe is recorded: column flags may be paths of this machine.
        how = self._options.model_dump(mode="json", exclude_none=True, exclude={"table", "group"})
        how |= {"torch": str(torch.__version__), "split_by": self._split.grouping.kind}
        if data.normal_name:
            how["normal_name"] = data.normal_name
        if pretrained := choice.pretrained:
            network = pretrained.build(choice.backbone_sides, len(data.answers))
            how |= {"arch": pretrained.origin.get("folder", how["arch"]), "backbone": pretrained.origin}
            return Checkpoint(input=data.contract, labels=data.answers, training=how), network
        how["arch"], layers = design(self._options, data.contract.shape, len(data.answers), nature_of(data))
        network = build(layers, data.contract.shape)
        if data.contract.kind == "signal":
            fit_first_layers(network, data.samples[self._split.training])
        return Checkpoint(input=data.contract, labels=data.answers, layers=tuple(layers), training=how), network

    def learn(self, folder: Path) -> None:
        self.folder = folder
        parameters = sum(parameter.numel() for parameter in self._network.parameters())
        self._console.print(f"Training {self._state.training['arch']} ({parameters:,} parameters) on {self._device}.")
        self._network, self._trained_on, judgement, epochs, self._evidence = self._learned()
        counts = np.bincount(self._data.targets).tolist()
        label_counts: dict[str, Any] = dict(zip(self._data.labels, counts, strict=True))
        self._state.training.update(
            samples=len(self._trained_on), epochs=epochs, label_counts=label_counts, validation_samples=0
        )
        if self._options.one_class:
            self._console.print(ONE_CLASS_HOLDS)
            return
        if judgement is None:
            self._console.print("There is too little data to leave any out, so the accuracy is unknown.")
            return
        self.validation = Validation(self._data, self._split, judgement)
        self._state.metrics.update(self.validation.metrics)
        self._state.training.update(self.validation.facts)
        self._console.print(
            f"Validation {self.validation.evaluation.describe()}", *self.validation.sentences(), sep="\n  "
        )

    def _learned(self) -> Learned:
        if self._options.one_class:
            evidence = self._transfer.evidence_of(self._network) if self._transfer else Evidence()
            return Learned(self._network, np.arange(len(self._data.items)), None, evidence=evidence)
        if self._options.arch in SOLVED:
            return solve(self._network, self._data, self._split, self._options)
        descent = Descent(self._data, self._split, self._state, self.folder, self.job, self._device, self._console)
        if not self._transfer:
            return descent.learn(self._network, self._options)
        learned = self._transfer.learn(self._network, descent)
        self._state.training["fine_tuned"] = self._transfer.is_fine_tuned
        if not self._transfer.is_fine_tuned:
            self._state.curves.clear()  # They are those of the copy that was dropped.
        return learned

    @property
    def held_out(self) -> HeldOut | None:
        if not self.validation:
            return None
        return HeldOut(self._data, self.validation.indices, self.validation.predicted, self._split.groups)

    def finish(self) -> None:
        """Find out what else must be known of the final network, and save it."""
        teach(self._network, self._data, self._split, self._evidence)
        if self._network.familiarity is None:
            self._console.print(
                "There is too little data to learn what is familiar, so no input will be called unfamiliar."
            )
        contract = self._data.contract
        if isinstance(contract, SignalContract) and (contract.rate or contract.time_step):
            share = lowest_rate_share(self._network, self._some_samples(RESAMPLED), self._device)
            self._state = self._state.model_copy(
                update={"input": contract.model_copy(update={"lowest_rate_share": share})}
            )
        # Sorted, they say nothing of the samples' order or labels.
        seen = sorted({self._data.fingerprints[index] for index in self._trained_on})
        extras = {"fingerprints": torch.from_numpy(np.array([np.frombuffer(one, np.uint8) for one in seen]))}
        samples = self._some_samples(proof_size(contract.shape))
        np.save(self.folder / checkpoints.PROOF_SAMPLES, samples)
        checkpoints.save(self.folder, self._state, self._network, extras)
        log_images(self._network, torch.from_numpy(self._some_samples(8)).to(self._device), self.folder)
        self._console.print(f"Checkpoint and TensorBoard logs: {self.folder}")

    def report(self, title: str, test: Evaluation | None) -> None:
        validation = self.validation
        result = test or (validation.evaluation if validation else self._on_training_data())
        kind = "test" if test else "validation" if validation else "training"
        notes = [f"Measured on {result.samples:,} {kind} samples. The accuracy has a {result.describe_interval()}."]
        if test and validation:
            figure = validation.evaluation
            notes.append(f"Validation gave {figure.accuracy:.2%}, with a {figure.describe_interval()}.")
        note = " ".join(notes + (validation.sentences() if validation else []))
        doubts = Doubts([[self._data.items[index] for index in same] for same in copies(self._data)], self._suspects())
        write_report(self.folder / "report.html", title, note, result, self._state.curves, doubts)
        self._console.print(*doubts.describe(), f"Report: {self.folder / 'report.html'}", sep="\n")

    def _suspects(self) -> list[Mistake]:
        """These are the samples whose label a head that never saw them contradicts most surely."""
        if not self._transfer or self._transfer.out_of_fold is None:
            return []
        confidences, predicted = self._transfer.out_of_fold.max(axis=1), self._transfer.out_of_fold.argmax(axis=1)
        doubted = np.flatnonzero((predicted != self._data.targets) & (confidences > 0.5) & self._split.is_judged)
        surest = doubted[np.argsort(-confidences[doubted])[:KEPT_MISTAKES]].tolist()
        return [Mistake(confidences[at], at, self._data.labels[predicted[at]], self._data.item(at)) for at in surest]

    def _some_samples(self, most: int) -> Array:
        samples: Array = self._data.samples[spread(self._trained_on, most)]
        return samples

    def _on_training_data(self) -> Evaluation:
        result = Evaluation(seen_in_training=len(self._trained_on))
        logits = logits_of(self._network, Inputs(self._data.samples, self._trained_on, self._device))
        confidences, predicted = (values.tolist() for values in logits.softmax(1).max(1))
        for index, target, confidence in zip(self._trained_on.tolist(), predicted, confidences, strict=True):
            result.add(self._data.item(index), self._data.answers[target], confidence, index)
        return result
