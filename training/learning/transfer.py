"""Learning from a pretrained body: a head on its frozen features, or a fine-tuned copy if that does as well.

Counts set the amount of work, never the clock, so a run repeats.
"""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from rich.console import Console
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from convserve.cpus import cpu_budget
from convserve.engines import LOGITS
from convserve.engines.onnx import OnnxEngine
from convserve.errors import InputError
from convserve.items import Array

from ..data.augment import change_photos
from ..data.dataset import Dataset
from ..data.signal_augment import spread_by_class
from ..data.split import HELD_OUT, Split
from ..exporting import torchscript
from ..networks.backbones import features_of
from ..networks.network import Network
from ..options import Options
from ..progress import tracked
from .calibration import best_temperature, scale_logits
from .descent import Descent
from .discriminant import Discriminant, Views, class_bias
from .familiarity import MOST_SAMPLES, Evidence
from .judgement import CROSS_VALIDATION, HELD_OUT_PART, Judgement, Learned
from .optimisers import OPTIMISERS
from .solving import calibrated

PICTURES_AT_ONCE = 48
CHANGED_VIEWS = 600  # A small set gets up to four of each picture. A large one gets one of every fourth.
RIDGES = (2, 0.4, 0.08)  # These suit up to 1,000 pictures, and shrink beyond.
CLEAR_GAIN = 0.95  # The more elaborate of two choices must bring the loss below this share of the other's.
CLEAR_HARM = 0.02  # Changed views are dropped if they cost this much accuracy on pictures as they are.
LEAST_TO_JUDGE = 20  # Fewer held-out pictures cannot tell whether fine-tuning helped.
TUNING_PICTURES, TUNING_BATCH = 1600, 16
TUNING_RATE, TUNING_RATE_WITHOUT_BATCH_NORM = 1 / 6, 1 / 60  # These are shares of the optimiser's usual rate.
SMALL_SET, SMALL_SET_SCALE = 1000, 5 / 7  # A small set gains more from twice the steps than from twice the pixels.
REHEARSED = 2  # The last stage takes this many other pictures for each held-out one, so that none is forgotten.
TUNED_SUMMARY_VIEWS, LEAST_VIEWS = 500, 12  # The second is for each class.
TIE = 0.05  # Within this loss of the frozen network, the tuned one wins, since it bears new conditions better.
HEAVIEST_ON_A_CPU = 2.5e9  # multiply-adds a picture


class Setting(NamedTuple):
    """This is what cross-validation chooses for a head."""

    width: int  # how many of the features it takes: all, or only those of the whole picture
    is_augmented: bool
    ridge: float


class Attempt(NamedTuple):
    setting: Setting
    logits: Tensor  # out of fold, for each view
    loss: float
    temperature: float


class Transfer:
    def __init__(self, data: Dataset, split: Split, options: Options, device: torch.device, console: Console) -> None:
        self._data, self._split, self._options, self._device, self._console = data, split, options, device, console
        count = len(data.items)
        changed = max(count // 4, min(CHANGED_VIEWS, 4 * count)) if options.augment else 0
        # The pictures as they are come first, and the changed ones after them.
        shuffled = np.random.default_rng(options.seed).permutation(count)
        self._pictures = np.concatenate([np.arange(count), np.resize(shuffled, changed)])
        self._targets = torch.from_numpy(data.targets[self._pictures])
        self._folds = torch.from_numpy(split.folds[self._pictures])
        self.is_fine_tuned = False
        self.out_of_fold: Array | None = None

    def learn(self, frozen: Network, descent: Descent) -> Learned:
        """Return the better network, with its head."""
        self._console.print("Fitting a head to the frozen features.")
        features = self._features(frozen, torch.arange(len(self._pictures)))
        overall_width = _overall_width(frozen, self._batch(np.arange(1)))
        attempt = self._cross_validate(features, overall_width)
        rows = self._some_views(attempt.setting)
        evidence = self._evidence(features[rows, :overall_width], rows)
        self.out_of_fold = (attempt.logits[: len(self._data.items)] / attempt.temperature).softmax(1).numpy()
        discriminant, ridge = self._discriminant(features, attempt.setting), attempt.setting.ridge
        self._set_head(frozen, *discriminant.linear(ridge, HELD_OUT), attempt.temperature)
        head_of_all = discriminant.linear(ridge)
        del features, discriminant
        if reason := self._reason_not_to_tune(frozen):
            self._console.print(f"The backbone stays frozen: {reason}.")
        elif tuned := self._fine_tuned(frozen, attempt.setting, descent):
            self.is_fine_tuned = True
            return tuned
        self._set_head(frozen, *head_of_all, attempt.temperature)
        judged = np.flatnonzero(self._split.is_judged)
        logits = attempt.logits[torch.from_numpy(judged)] / attempt.temperature + class_bias(self._data.targets)
        judgement = Judgement(judged, logits, CROSS_VALIDATION, attempt.temperature) if len(judged) else None
        return Learned(frozen, np.arange(len(self._data.items)), judgement, evidence=evidence)

    def evidence_of(self, frozen: Network) -> Evidence:
        """Return the features of the pictures and of changed copies, with no head fitted to them."""
        setting = Setting(_overall_width(frozen, self._batch(np.arange(1))), self._options.augment, 0)
        rows = self._some_views(setting)
        return self._evidence(self._features(frozen, rows)[:, : setting.width], rows)

    def _fine_tuned(self, frozen: Network, setting: Setting, descent: Descent) -> Learned | None:
        """Return a fine-tuned copy, unless it does worse on the held-out pictures."""
        self._console.print("Fine-tuning a copy of the backbone.")
        tuned = self._copy_to_tune(frozen, setting)
        options = self._tuning_options(tuned, setting)
        epochs = descent.train(tuned, options)
        frozen_loss = self._on_held_out(frozen, setting).loss
        attempt = self._on_held_out(tuned, setting)
        is_kept = attempt.loss < frozen_loss + TIE
        self._console.print(
            f"Held-out loss is {frozen_loss:.3f} frozen and {attempt.loss:.3f} fine-tuned. "
            f"Keeping the {'fine-tuned' if is_kept else 'frozen'} backbone."
        )
        if not is_kept:
            return None
        trained_on = self._split.training
        if not self._split.holds_out_nothing_of_note:
            self._learn_the_held_out(tuned, options, descent)
            trained_on = np.arange(len(self._data.items))
        scale_logits(tuned.head, 1 / attempt.temperature)
        held = self._split.validation
        judgement = Judgement(
            held, attempt.logits[: len(held)] / attempt.temperature, HELD_OUT_PART, attempt.temperature
        )
        rows = self._some_views(setting, TUNED_SUMMARY_VIEWS)
        return Learned(tuned, trained_on, judgement, epochs, self._evidence(self._features(tuned, rows), rows))

    def _some_views(self, setting: Setting, most: int = MOST_SAMPLES) -> Tensor:
        """Changed views count as familiar too, since the network has learned to bear those changes."""
        rows, per_class = np.flatnonzero(self._judged(setting)), max(LEAST_VIEWS, most // len(self._data.labels))
        return torch.from_numpy(np.concatenate(spread_by_class(rows, self._targets.numpy(), per_class)))

    def _evidence(self, features: Tensor, rows: Tensor) -> Evidence:
        return Evidence(Views(features, self._targets[rows], self._folds[rows]))

    def _learn_the_held_out(self, tuned: Network, options: Options, descent: Descent) -> None:
        """A last stage on all the pictures would add a third to the time, so only some of the others take part."""
        assert options.epochs and options.lr
        self._console.print("Finishing with the held-out pictures.")
        held, others = self._split.validation, np.random.default_rng(options.seed).permutation(self._split.training)
        brief = options.model_copy(update={"epochs": math.ceil(options.epochs / 3), "lr": options.lr / 4})
        descent.train_unwatched(tuned, np.concatenate([held, others[: REHEARSED * len(held)]]), brief)

    @torch.no_grad()
    def _set_head(self, network: Network, weight: Tensor, bias: Tensor, temperature: float) -> None:
        network.head.weight.zero_()[:, : weight.shape[1]] = weight / temperature
        network.head.bias[:] = bias / temperature + class_bias(self._data.targets)

    def _batch(self, rows: Array) -> Tensor:
        return torch.from_numpy(self._data.samples[self._pictures[rows]]).to(self._device)

    def _features(self, network: Network, views: Tensor) -> Tensor:
        torch.manual_seed(self._options.seed)
        features = torch.empty(len(views), network.head.in_features)
        batches = torch.arange(len(features)).tensor_split(math.ceil(len(features) / PICTURES_AT_ONCE))
        with _extractor(network, self._batch(np.arange(1))) as extract:
            for places in tracked(batches, len(batches), "Computing features", self._console):
                rows = views[places]
                x, is_changed = self._batch(rows.numpy()), rows >= len(self._data.items)
                if is_changed.any():
                    x[is_changed] = change_photos(x[is_changed])
                features[places] = extract(x)
        return features

    def _cross_validate(self, features: Tensor, overall_width: int) -> Attempt:
        """Where a defect lies says nothing of its kind, and light may be the very thing that is classified."""
        self._console.print("Cross-validating the head.")
        ridges = [ridge * min(1, 1000 / len(self._data.items)) for ridge in RIDGES]
        best = self._best_ridge(features, overall_width, self._options.augment, ridges)
        if overall_width < features.shape[1]:
            placed = self._best_ridge(features, features.shape[1], self._options.augment, ridges)
            best = placed if placed.loss < CLEAR_GAIN * best.loss else best
        if self._options.augment:
            plain = self._best_ridge(features, best.setting.width, False, [best.setting.ridge])
            if self._accuracy(plain) > self._accuracy(best) + CLEAR_HARM and plain.loss < best.loss:
                self._console.print("Changes of light and viewpoint blur these classes, so none are made.")
                return plain
        return best

    def _best_ridge(self, features: Tensor, width: int, is_augmented: bool, ridges: list[float]) -> Attempt:
        attempts, settings = [], [Setting(width, is_augmented, ridge) for ridge in ridges]
        answers = self._discriminant(features, settings[0]).out_of_fold(ridges)
        for setting, answered in zip(settings, answers, strict=True):
            logits = torch.zeros(len(self._pictures), len(self._data.labels))
            logits[: len(answered)] = answered
            rows = self._judged(setting)
            loss, temperature = calibrated(logits[rows], self._targets[rows], doublings=10) or (0.0, 100.0)
            attempts.append(Attempt(setting, logits, loss, temperature))
        return min(attempts, key=lambda attempt: attempt.loss)

    def _judged(self, setting: Setting) -> Tensor:
        """Mark the views that a head of this setting learns from and is judged on."""
        return torch.arange(len(self._pictures)) < (
            len(self._pictures) if setting.is_augmented else len(self._data.items)
        )

    def _discriminant(self, features: Tensor, setting: Setting) -> Discriminant:
        count = int(self._judged(setting).sum())
        views = Views(features[:count, : setting.width], self._targets[:count], self._folds[:count])
        return Discriminant(views, len(self._data.labels))

    def _accuracy(self, attempt: Attempt) -> float:
        count = len(self._data.items)
        return float((attempt.logits[:count].argmax(1) == self._targets[:count]).float().mean())

    def _reason_not_to_tune(self, network: Network) -> str | None:
        if len(self._split.validation) < LEAST_TO_JUDGE:
            return f"fewer than {LEAST_TO_JUDGE} pictures are held out to judge fine-tuning by"
        if self._options.epochs:
            return None
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            network(self._batch(np.arange(1)))
        if self._device.type == "cpu" and counter.get_total_flops() / 2 > HEAVIEST_ON_A_CPU:
            return "it is slow to fine-tune on a CPU. To try that anyway, give --epochs"
        return None

    def _copy_to_tune(self, frozen: Network, setting: Setting) -> Network:
        """It needs no grid, since a body that learns can put the layout into its own features."""
        backbone, told = features_of(frozen).backbone, self._options
        is_small_set = len(self._split.training) < SMALL_SET and not (told.epochs or told.size)
        can_shrink = "img_size" not in backbone.arguments and min(backbone.sides) >= 160
        scale = SMALL_SET_SCALE if is_small_set and can_shrink and self._device.type == "cpu" else 1
        sides = tuple(round(side * scale) for side in backbone.sides)
        changes = {"sides": sides, "has_grid": False, "evens_light": setting.is_augmented}
        tuned = backbone.model_copy(update=changes).build(len(self._data.labels))
        tuned.normalise.load_state_dict(frozen.normalise.state_dict())
        tuned.body.load_state_dict(frozen.body.state_dict())
        for parameter in tuned.head.parameters():
            nn.init.zeros_(parameter)  # The first steps of a random head would undo what the body knows.
        return tuned.to(self._device)

    def _tuning_options(self, network: Network, setting: Setting) -> Options:
        told, has_batch_norm = self._options, any(isinstance(module, nn.BatchNorm2d) for module in network.modules())
        share = TUNING_RATE if has_batch_norm else TUNING_RATE_WITHOUT_BATCH_NORM
        plan = {
            "epochs": told.epochs or max(2, round(TUNING_PICTURES / len(self._split.training))),
            "batch_size": told.batch_size or TUNING_BATCH,
            "lr": told.lr or share * OPTIMISERS[told.optimizer].learning_rate,
            "augment": setting.is_augmented,
        }
        return told.model_copy(update=plan)

    @torch.no_grad()
    def _on_held_out(self, network: Network, setting: Setting) -> Attempt:
        """The views are the held-out pictures as they are, and after them changed ones."""
        torch.manual_seed(self._options.seed)  # Both networks see the same changes.
        held, logits, targets = self._split.validation, [], []
        for is_changed in (False, True) if setting.is_augmented else (False,):
            for rows in np.array_split(held, math.ceil(len(held) / TUNING_BATCH)):
                x = change_photos(self._batch(rows)) if is_changed else self._batch(rows)
                logits.append(network(x.contiguous(memory_format=torch.channels_last)).cpu())
                targets.append(self._targets[rows])
        return Attempt(setting, torch.cat(logits), *best_temperature(torch.cat(logits), torch.cat(targets)))


@contextmanager
def _extractor(network: Network, example: Tensor) -> Iterator[Callable[[Tensor], Tensor]]:
    """On a CPU, ONNX Runtime with a picture for each core takes half the time that torch does."""
    if example.is_cuda:
        with torch.no_grad():
            yield lambda x: network.features(x).cpu()
        return
    try:
        graph = torchscript.to_onnx(nn.Sequential(network.normalise, network.body).eval(), example)
    except torch.onnx.OnnxExporterError as error:
        reason = str(error).splitlines()[0][:200]
        raise InputError(f"This backbone cannot be exported to ONNX, so choose another --arch. {reason}") from None
    engine = OnnxEngine(graph.SerializeToString(), 1)
    with ThreadPoolExecutor(cpu_budget()) as pool:
        yield lambda x: torch.from_numpy(np.vstack([one[LOGITS] for one in pool.map(engine, x.numpy()[:, None])]))


@torch.no_grad()
def _overall_width(network: Network, x: Tensor) -> int:
    return features_of(network).overall_and_placed(network.normalise(x))[0].shape[1]
