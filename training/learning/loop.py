"""The training loop, with a learning rate that rises, holds and falls to zero."""

import ctypes
import math
import platform
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional
from torch.optim.swa_utils import update_bn

from convserve.cpus import cpu_budget
from convserve.errors import ConvserveError
from convserve.items import Array
from convserve.limits import MIB

from ..checkpoint import Tensors
from ..data.augment import choose_augmentation
from ..data.outliers import blots
from ..data.spool import SpooledSamples
from ..networks.network import Network
from ..options import Options
from .optimisers import OPTIMISERS

LABEL_SMOOTHING = 0.05
OUTLIER_SHARE, OUTLIER_WEIGHT = 1 / 8, 1 / 4  # in a batch, and in its loss
HARD_ERROR = 0.07  # training error, at the end of the first quarter, above which images get twice the epochs
SETTLING_STEPS = 100  # in a shorter run, batch norm's running statistics lag behind the weights
IMAGE_STEPS = 300
VALUES_AT_ONCE = 1_250_000


class Step(NamedTuple):
    loss: float
    accuracy: float
    ends_epoch: bool


class Inputs:
    """These are some of a data set's samples. Small ones lie on the device as one tensor, and large ones on disk."""

    def __init__(self, samples: Array | SpooledSamples, indices: Array, device: torch.device) -> None:
        self.shape: tuple[int, ...] = samples[0].shape
        self._indices, self._device = indices, device
        self._samples = (
            samples if isinstance(samples, SpooledSamples) else torch.from_numpy(samples[indices]).to(device)
        )

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, batch: torch.Tensor) -> torch.Tensor:
        if isinstance(self._samples, torch.Tensor):
            return self._samples[batch]
        return torch.from_numpy(self._samples[self._indices[batch.numpy()]]).to(self._device)


class Lesson(NamedTuple):
    """It says what part of a network is trained, on what, and for how long at least."""

    layers: nn.Module
    draw: Callable[[torch.Tensor, float], torch.Tensor]
    """It takes the samples' places and how far training has come, from 0 to 1, and returns the layers' input."""
    least_steps: int
    draws_pictures: bool
    draw_outliers: Callable[[int], torch.Tensor] | None = None
    """It returns so many inputs that belong to no class, of which the network learns to be unsure."""


def image_lesson(network: Network, x: Inputs, options: Options) -> Lesson:
    augment = choose_augmentation(options, network.is_pretrained)
    lesson = Lesson(
        network.for_training(), lambda batch, done: augment(x[batch], done), IMAGE_STEPS, draws_pictures=True
    )
    if options.handwriting and options.augment and not network.is_pretrained:
        outliers = blots(*x.shape[1:]).to(network.head.weight.device)
        return lesson._replace(draw_outliers=lambda count: augment(outliers[torch.randint(len(outliers), (count,))], 0))
    return lesson


def peak_rate(options: Options) -> float:
    """The network cnn1d is small and normalised, so it takes larger steps."""
    takes_larger_steps = options.arch == "cnn1d" and options.optimizer in ("adamw", "muon")
    return options.lr or OPTIMISERS[options.optimizer].learning_rate * (2 if takes_larger_steps else 1)


class Trainer:
    def __init__(self, network: Network, x: Inputs, y: torch.Tensor, options: Options, lesson: Lesson) -> None:
        self._x, self._y, self._options = x, y, options
        is_image = len(x.shape) == 3
        is_channels_last = lesson.draws_pictures and options.optimizer != "lbfgs"
        self._layout = torch.channels_last if is_channels_last else torch.contiguous_format
        self._network, self._layers, self._draw = network, lesson.layers.to(memory_format=self._layout), lesson.draw
        self._is_pretrained, self._draw_outliers = network.is_pretrained, lesson.draw_outliers
        # Rare classes count for more, but not so much that a few of their samples steer the whole network.
        weights = y.bincount().clamp(min=1).rsqrt()
        self._weights = weights / weights[y].mean()

        kind = OPTIMISERS[options.optimizer]
        self._peak_rate = peak_rate(options)
        self._new_optimiser = partial(kind.build, list(network.parameters()), self._peak_rate)
        self._optimiser = self._new_optimiser()
        usual_batch = (128 if len(x) > 20_000 else 64) if is_image else 32
        self.batches = min(math.ceil(len(x) / (options.batch_size or max(usual_batch, kind.least_batch))), len(x) // 2)

        least_steps = lesson.least_steps
        if options.optimizer == "lbfgs":
            least_steps //= 8  # each of its steps is several
        planned = max(round(950 / math.sqrt(len(x))) if is_image else 0, math.ceil(least_steps / self.batches), 3)
        self.epoch, self.epochs = 0, options.epochs or planned
        self._first_quarter = (options.epochs or planned) / 4
        self._may_extend = is_image and not options.epochs

    def limit_to(self, steps: int) -> None:
        """Go through the whole schedule in about this many steps."""
        self.epochs = max(1, round(steps / self.batches))
        self._first_quarter, self._may_extend = self.epochs / 4, False

    def run(self) -> Iterator[Step]:
        while self.epoch < self.epochs:
            # Seeding each epoch by itself lets a resumed run repeat an unbroken one exactly.
            torch.manual_seed(self._options.seed * 1_000_003 + self.epoch)
            self._network.train()
            accuracies = []
            for index, batch in enumerate(torch.randperm(len(self._x)).tensor_split(self.batches)):
                loss, accuracy = self._step(batch, self.epoch + (index + 0.5) / self.batches)
                accuracies.append(accuracy)
                if index + 1 < self.batches:
                    yield Step(loss, accuracy, False)
            self.epoch += 1
            late = accuracies[len(accuracies) // 2 :]
            is_hard = 1 - sum(late) / len(late) > HARD_ERROR
            if self._may_extend and is_hard and self.epoch == math.ceil(self._first_quarter):
                self.epochs *= 2
            # Fine-tuning's batches are so small that the last few would set the running statistics by chance.
            is_unsettled = self._is_pretrained or self.epochs * self.batches < SETTLING_STEPS
            if self.epoch == self.epochs and is_unsettled:
                batches = torch.randperm(len(self._x)).tensor_split(self.batches)[:SETTLING_STEPS]
                update_bn((self._x[batch] for batch in batches), self._network)
            self._network.eval()
            yield Step(loss, accuracy, True)

    def _step(self, batch: torch.Tensor, epoch: float) -> tuple[float, float]:
        inputs, targets = self._draw(batch, epoch / self.epochs), self._y[batch]
        if self._draw_outliers:
            inputs = torch.cat([inputs, self._draw_outliers(math.ceil(OUTLIER_SHARE * len(batch)))])
        inputs = inputs.contiguous(memory_format=self._layout)
        results = []

        def measure() -> float:
            self._optimiser.zero_grad()
            logits, of_outliers = self._layers(inputs).tensor_split([len(batch)])
            losses = functional.cross_entropy(logits, targets, label_smoothing=LABEL_SMOOTHING, reduction="none")
            loss = (losses * self._weights[targets]).mean()
            if len(of_outliers):
                loss = loss - OUTLIER_WEIGHT * of_outliers.log_softmax(1).mean()
            if not loss.isfinite():
                raise diverged()
            loss.backward()  # type: ignore[no-untyped-call]
            results.append((loss.item(), (logits.argmax(1) == targets).float().mean().item()))
            return results[-1][0]

        if self._options.optimizer == "lbfgs":
            self._optimiser = self._new_optimiser()  # its curvature estimates hold for one batch only
        if self._options.optimizer != "rprop":  # which sets its own step sizes
            rising = 2 * epoch / self._first_quarter
            falling = (self.epochs - epoch) / (self.epochs - self._first_quarter)
            self._optimiser.param_groups[0]["lr"] = self._peak_rate * min(1, rising, falling)
        self._optimiser.step(measure)
        return results[0]

    def optimiser_state(self) -> Tensors:
        state = {} if self._options.optimizer == "lbfgs" else self._optimiser.state_dict()["state"]
        return {f"optimiser.{index}.{name}": value for index in state for name, value in state[index].items()}

    def resume(self, epoch: int, epochs: int, tensors: Tensors) -> None:
        self.epoch, self.epochs = epoch, epochs
        parameters = self._optimiser.param_groups[0]["params"]
        state: dict[int, Tensors] = {}
        for key, value in tensors.items():
            _, index, name = key.split(".")
            like = parameters[int(index)]
            # Fused optimisers need their state in the parameter's memory layout.
            state.setdefault(int(index), {})[name] = torch.empty_like(like).copy_(value) if value.ndim else value
        self._optimiser.load_state_dict(self._optimiser.state_dict() | {"state": state})


def tune_process() -> None:
    torch.set_num_threads(min(cpu_budget(), 8))
    if platform.libc_ver()[0] == "glibc":
        # Left alone, malloc returns each step's activations to the kernel and faults them in again.
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 256 * MIB)
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 * MIB)


def diverged() -> ConvserveError:
    return ConvserveError("Training diverged, so nothing was published. Try a lower --lr.")


@torch.no_grad()
def logits_of(network: nn.Module, x: Inputs) -> torch.Tensor:
    size = max(1, min(256, VALUES_AT_ONCE // math.prod(x.shape)))
    return torch.cat([network(x[batch]) for batch in torch.arange(len(x)).tensor_split(math.ceil(len(x) / size))])
