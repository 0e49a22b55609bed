"""What every way of learning hands back: the final network, and fair answers to judge it by."""

from typing import NamedTuple

from torch import Tensor

from convserve.items import Array

from ..networks.network import Network
from .familiarity import Evidence


class Judgement(NamedTuple):
    """Each of these samples was answered by a network that had seen neither it nor the rest of its group."""

    indices: Array
    logits: Tensor  # They are on the CPU, with any temperature applied.
    method: str
    temperature: float | None  # There is none if the samples were too few to calibrate on.


class Learned(NamedTuple):
    network: Network
    trained_on: Array
    judgement: Judgement | None
    epochs: int = 0
    evidence: Evidence = Evidence()


HELD_OUT_PART, CROSS_VALIDATION, SHORT_RUNS = "a held-out part", "cross-validation", "cross-validation of shorter runs"
