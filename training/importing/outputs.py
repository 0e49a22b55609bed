"""Which of a model's outputs holds the classes' scores, what those scores are, and how they become logits."""

import copy
import re
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx
import torch
from onnx import helper
from torch import nn

from convserve.answers import sigmoid, softmax
from convserve.errors import InputError, some
from convserve.items import Array

from .onnx_graphs import INPUT, Steps, producers

SCORES_NAME = re.compile(r"logit|prob|score|softmax|sigmoid|pred", re.IGNORECASE)
OTHER_NAME = re.compile(r"embed|feat|hidden|poole[dr]|latent|aux|attention|attn", re.IGNORECASE)
SQUASHING = {"Sigmoid", "HardSigmoid", "Softmax", "Exp"}
UNBOUNDED = {"Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum", "Log", "LogSoftmax"}
REARRANGING = {"Identity", "Cast", "Flatten", "Reshape", "Squeeze", "Unsqueeze", "Transpose", "Concat"}
SMALLEST_PROBABILITY = 1e-30
# ONNX Runtime's sigmoid is off by up to 1e-7, which nearer to 0 or 1 than this would make a logit unsteady.
STEADY_PROBABILITY = 5e-5


def choose_output(outputs: dict[str, Array], wanted: str | None, classes: int | None) -> str:
    """Each output has a row per sample. `classes` is the number of labels, if that is known."""
    if not outputs:
        raise InputError("The model gives no scores, only whole numbers or text. Export it with its scores.")
    listed = some([f"{name} {list(np.squeeze(value[0]).shape)}" for name, value in outputs.items()])
    if wanted is not None and wanted not in outputs:
        raise InputError(f"The model has no output {wanted!r} with scores. It has {listed}.")
    names = [name for name, value in outputs.items() if wanted in (None, name) and np.squeeze(value[0]).ndim <= 1]
    if not names:
        raise InputError(f"A classifier gives one score for each class, and this model gives {listed}.")
    rows = {name: outputs[name].reshape(len(outputs[name]), -1) for name in names}
    if wanted is None:
        fitting = [name for name in names if max(2, rows[name].shape[1]) == classes]
        plausible = [name for name in fitting or names if not OTHER_NAME.search(name)] or fitting
        likeliest = [name for name in plausible if SCORES_NAME.search(name)] or plausible
        # Of logits and their probabilities, the probabilities say more: whether the labels are independent.
        names = list({_probabilities_from(name, rows) or name for name in likeliest})
    if len(names) != 1:
        raise InputError(f"The model has the outputs {listed}. Name the one with the classes' scores: --output NAME")
    return names[0]


def _probabilities_from(logits: str, rows: dict[str, Array]) -> str | None:
    squashed = softmax(rows[logits]), sigmoid(rows[logits])
    for name, values in rows.items():
        if values.shape == rows[logits].shape and any(np.allclose(values, form, atol=1e-3) for form in squashed):
            return name
    return None


@dataclass(frozen=True)
class Ending:
    """What an output holds. A log-softmax counts as logits. A single score is that of the second of two classes."""

    scores: Literal["logits", "softmax", "sigmoid"]
    is_single: bool
    independent_labels: bool

    def probabilities(self, scores: Array) -> Array:
        """Return the numbers that the model's author gets."""
        if self.scores == "logits":
            scores = sigmoid(scores) if self.independent_labels or self.is_single else softmax(scores)
        return np.hstack([1 - scores, scores]) if self.is_single else scores


def find_ending(model: onnx.ModelProto, scores: Array, multi_label: bool, sum_tolerance: float) -> Ending:
    """Sums alone cannot tell: small logits lie between 0 and 1 too, and two sigmoids may add up to 1."""
    is_single = scores.shape[1] == 1
    is_bounded = bool(((scores >= -1e-6) & (scores <= 1 + 1e-6)).all())
    sums_to_one = is_bounded and np.allclose(scores.sum(axis=1), 1, atol=sum_tolerance)
    if sums_to_one and not is_single and not _final_sigmoids(model.graph):
        if multi_label:
            raise InputError("The model ends in a softmax, so its labels are not independent. Leave out --multi-label.")
        return Ending("softmax", False, False)
    if not _is_squashed(model.graph):
        return Ending("logits", is_single, multi_label and not is_single)
    if not is_bounded:
        raise InputError(
            f"The model rescales its probabilities to run from {scores.min():.3g} to {scores.max():.3g}. "
            "Export it without that last step."
        )
    return Ending("sigmoid", is_single, not is_single)


def ending_in_logits(original: onnx.ModelProto, ending: Ending) -> onnx.ModelProto:
    model = copy.deepcopy(original)
    graph = model.graph
    steps = Steps(graph, graph.output[0].name, "logits")
    # A model that squeezes its output loses the batch axis at batch 1, or the class axis if it has one score.
    width = Steps(graph, INPUT, "width")
    if not _ends_in_rows(graph):
        width.add("Shape")
        width.add("Gather", [0])
        steps.add("Reshape", width.add("Concat", [-1], axis=0))
    if ending.scores == "softmax":
        steps.add("Add", np.float32(SMALLEST_PROBABILITY))
        steps.add("Log")
    elif ending.scores == "sigmoid" and (sigmoids := _final_sigmoids(graph)):
        for node in sigmoids:
            node.op_type = "Identity"
    elif ending.scores == "sigmoid":
        present = steps.add("Add", np.float32(STEADY_PROBABILITY))
        steps.add("Neg")
        absent = steps.add("Add", np.float32(1 + 2 * STEADY_PROBABILITY))
        steps.last = present
        steps.add("Div", absent)
        steps.add("Log")
    if ending.is_single:
        steps.add("Mul", np.array([0, 1], np.float32))
    graph.node.extend([*width.nodes, *steps.nodes])
    graph.output[0].CopyFrom(helper.make_tensor_value_info(steps.last, onnx.TensorProto.FLOAT, None))
    return model


class ToLogits(nn.Module):
    """The same steps as `ending_in_logits`, for TorchScript."""

    def __init__(self, model: nn.Module, ending: Ending) -> None:
        super().__init__()
        self.model, self.ending = model, ending

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        scores: torch.Tensor = self.model(x).reshape(x.shape[0], -1).float()
        if self.ending.scores == "softmax":
            scores = (scores + SMALLEST_PROBABILITY).log()
        elif self.ending.scores == "sigmoid":
            scores = (scores + SMALLEST_PROBABILITY).log() - (1 - scores + SMALLEST_PROBABILITY).log()
        return torch.cat([torch.zeros_like(scores), scores], 1) if self.ending.is_single else scores


def _ends_in_rows(graph: onnx.GraphProto) -> bool:
    last = producers(graph).get(graph.output[0].name)
    return bool(last and last.op_type == "Gemm")


def _final_sigmoids(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Return the sigmoids whose values are the output, or none if any other value is part of it."""
    made_by, pending, found = producers(graph), [graph.output[0].name], []
    while pending:
        node = made_by.get(pending.pop())
        if node and node.op_type == "Sigmoid":
            found.append(node)
        elif node and node.op_type in REARRANGING:
            pending += node.input if node.op_type == "Concat" else node.input[:1]
        else:
            return []
    return found


def _is_squashed(graph: onnx.GraphProto) -> bool:
    """Tell whether every path from a weighted layer to the output passes through a sigmoid or the like."""
    unbounded, squashed = {value.name for value in graph.input}, set()
    for node in graph.node:
        if node.op_type in SQUASHING or any(attribute.s == b"LOGISTIC" for attribute in node.attribute):
            squashed.update(node.output)
        elif node.op_type in UNBOUNDED or (node.op_type != "Shape" and unbounded.intersection(node.input)):
            unbounded.update(node.output)
        elif node.op_type != "Shape" and squashed.intersection(node.input):
            squashed.update(node.output)
    return graph.output[0].name in squashed
