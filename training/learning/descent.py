"""Learning by gradient descent: one run that can be resumed, judged on a held-out fold or by shorter runs."""

import copy
import math
import time
from pathlib import Path

import numpy as np
import torch
from rich.console import Console
from torch import nn

from convserve.items import Array

from .. import checkpoint as checkpoints
from ..checkpoint import Checkpoint, Progress
from ..data.augment import add_lead_ins
from ..data.dataset import Dataset
from ..data.split import ENOUGH_SAMPLES, HELD_OUT, Split, spread
from ..networks.network import Network
from ..options import Options
from ..progress import tracked
from .calibration import best_temperature, scale_logits
from .familiarity import Evidence, unseen_distances
from .judgement import HELD_OUT_PART, SHORT_RUNS, Judgement, Learned
from .loop import Inputs, Trainer, diverged, image_lesson, logits_of, peak_rate
from .monitor import watch
from .optimisers import OPTIMISERS
from .signals import signal_trainer

SAVE_EVERY_SECONDS = 2
SHORT_RUNS_SHARE = 1 / 2  # Together they take this much of the main run's steps.
QUICK_VALUES = 32 * 32  # Steps on samples of this size are so quick that the short runs may outlast the main one.
CHECKED_SAMPLES = 512


class Descent:
    def __init__(
        self,
        data: Dataset,
        split: Split,
        state: Checkpoint,
        folder: Path,
        job: str,
        device: torch.device,
        console: Console,
    ) -> None:
        """`state` gets the curves, and is saved in `folder` as the progress of `job`."""
        self._data, self._split, self._device, self._console = data, split, device, console
        self._state, self._folder, self._job = state, folder, job
        self._all = np.arange(len(data.items))

    def learn(self, network: Network, options: Options) -> Learned:
        if not self._split.holds_out_enough:
            untrained, trainer = copy.deepcopy(network), self._trainer(network, self._all, options)
            if steps := self._short_steps(trainer, options):
                self._run(trainer, network, self._all[:0])
                self._check_it_learned(network)
                judged, unseen = self._short_runs(network, untrained, options, steps)
                return Learned(network, self._all, judged, trainer.epochs, Evidence(unseen_distances=unseen))
        epochs = self.train(network, options)
        self._check_it_learned(network)
        judgement = self._judge_on_held_out(network)
        distances = unseen_distances(network, self._data, self._split, HELD_OUT) if judgement else None
        if not self._split.holds_out_nothing_of_note:
            self._finish_on_all(network, options, epochs)
        if judgement and judgement.temperature:
            scale_logits(network.head, 1 / judgement.temperature)
        trained_on = self._split.training if self._split.holds_out_nothing_of_note else self._all
        return Learned(network, trained_on, judgement, epochs, Evidence(unseen_distances=distances))

    def train(self, network: Network, options: Options) -> int:
        """Train on all but the held-out fold, and return the number of epochs."""
        trainer = self._trainer(network, self._split.training, options)
        self._run(trainer, network, self._split.validation)
        return trainer.epochs

    def train_unwatched(self, network: Network, indices: Array, options: Options) -> None:
        for _ in self._trainer(network, indices, options).run():
            pass

    def _run(self, trainer: Trainer, network: Network, validation: Array) -> None:
        """Go on from where an interrupted run stopped, if the folder holds one."""
        if (self._folder / checkpoints.DESCRIPTION).exists():
            saved, trained, optimiser_state = checkpoints.load(self._folder)
            assert saved.progress
            network.load_state_dict(trained.state_dict())
            trainer.resume(saved.progress.epoch, saved.progress.epochs, optimiser_state)
            self._state.curves.update(saved.curves)
            self._console.print(f"Resuming {self._folder} after epoch {trainer.epoch}.")
        saved_at = -math.inf
        for _ in watch(trainer, network, self._tensors(validation), self._state.curves, self._folder, self._console):
            if time.monotonic() - saved_at > SAVE_EVERY_SECONDS:
                progress = Progress(job=self._job, epoch=trainer.epoch, epochs=trainer.epochs)
                unfinished = self._state.model_copy(update={"progress": progress})
                checkpoints.save(self._folder, unfinished, network, trainer.optimiser_state())
                saved_at = time.monotonic()

    def _short_steps(self, main: Trainer, options: Options) -> int | None:
        """Return the length of each fold's run, or None if cross-validation would not be cheap."""
        folds, steps = len(self._split.judged_folds), main.epochs * main.batches
        if not folds:
            return None
        short = max(round(SHORT_RUNS_SHARE * steps / folds), OPTIMISERS[options.optimizer].least_steps, main.batches)
        are_steps_quick = math.prod(self._data.contract.shape) <= QUICK_VALUES and not options.epochs
        return short if short * folds <= steps or (are_steps_quick and 2 * short <= steps) else None

    def _short_runs(
        self, network: Network, untrained: Network, options: Options, steps: int
    ) -> tuple[Judgement, torch.Tensor]:
        """Judge each fold by a shorter run on the others, and give `network` the temperature that they call for.

        Also return how far from the rest each run finds the samples that it has not seen.
        """
        folds, answers, distances = self._split.judged_folds, [], []
        self._console.print(f"Cross-validating with {len(folds)} shorter runs.")
        for fold in tracked(folds, len(folds), "Cross-validating", self._console):
            other, indices = copy.deepcopy(untrained), self._split.outside(fold)
            trainer = self._trainer(other, indices, options)
            trainer.limit_to(steps)
            for _ in trainer.run():
                pass
            answers.append(self._logits(other, self._split.judged_in(fold)))
            distances.append(unseen_distances(other, self._data, self._split, fold))
        judged, logits = np.concatenate([self._split.judged_in(fold) for fold in folds]), torch.cat(answers)
        _, temperature = best_temperature(logits, torch.from_numpy(self._data.targets[judged]))
        scale_logits(network.head, 1 / temperature)
        return Judgement(judged, logits / temperature, SHORT_RUNS, temperature), torch.cat(distances)

    def _judge_on_held_out(self, network: Network) -> Judgement | None:
        held = self._split.validation
        if not len(held):
            return None
        logits = self._logits(network, held)
        if len(held) < ENOUGH_SAMPLES:
            return Judgement(held, logits, HELD_OUT_PART, None)
        _, temperature = best_temperature(logits, torch.from_numpy(self._data.targets[held]))
        return Judgement(held, logits / temperature, HELD_OUT_PART, temperature)

    def _finish_on_all(self, network: Network, options: Options, epochs: int) -> None:
        """Many images that were held out one by one bring little that is new, so they get a brief and gentle stage."""
        self._console.print("Finishing on all the data.")
        is_more_of_the_same = self._split.grouping.kind == "sample" and self._split.holds_out_enough
        is_brief = is_more_of_the_same and self._data.contract.kind == "image"
        plan: dict[str, float] = {"epochs": math.ceil(epochs / (8 if is_brief else 3))}
        if is_brief:
            plan["lr"] = peak_rate(options) / 4
        self.train_unwatched(network, self._all, options.model_copy(update=plan))
        self._check_it_learned(network)

    def _tensors(self, indices: Array) -> tuple[Inputs, torch.Tensor]:
        targets = torch.from_numpy(self._data.targets[indices]).to(self._device)
        return Inputs(self._data.samples, indices, self._device), targets

    def _logits(self, network: Network, indices: Array) -> torch.Tensor:
        return logits_of(network, Inputs(self._data.samples, indices, self._device)).cpu()

    def _trainer(self, network: Network, indices: Array, options: Options) -> Trainer:
        if self._data.contract.kind == "signal":
            return signal_trainer(network, self._data, indices, options, self._device)
        if options.handwriting and options.augment:
            samples, targets = add_lead_ins(self._data.samples[indices], self._data.targets[indices], options.seed)
            x, y = Inputs(samples, np.arange(len(samples)), self._device), torch.from_numpy(targets).to(self._device)
        else:
            x, y = self._tensors(indices)
        return Trainer(network, x, y, options, image_lesson(network, x, options))

    def _check_it_learned(self, network: Network) -> None:
        """A run can blow up and stay finite: its loss ends far above guessing, or its outputs no longer vary."""
        checked = spread(self._split.training, CHECKED_SAMPLES)
        logits = self._logits(network, checked)
        loss = nn.functional.cross_entropy(logits, torch.from_numpy(self._data.targets[checked]))
        is_near_guessing_or_better = loss < 5 * math.log(len(self._data.labels))  # which NaN is not
        if not is_near_guessing_or_better or (logits == logits[0]).all():
            raise diverged()
