import numpy as np
import onnx
import pytest
import torch
from convserve.training.exporting import bundles, rewriting, torchscript
from convserve.training.networks.layers import build
from convserve.training.networks.presets import design
from convserve.training.options import Options
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

from convserve import InputError
from convserve.engines.onnx import OnnxEngine


def exported(network, shape):
    inputs = np.random.default_rng(0).random((9, *shape), np.float32)
    graph = torchscript.to_onnx(network.eval(), torch.from_numpy(inputs)).SerializeToString()
    with torch.no_grad():
        return graph, inputs, network(torch.from_numpy(inputs)).numpy()


def graph_and_inputs(shape, **options):
    """With batch norms as training leaves them, some with a negative scale."""
    torch.manual_seed(0)
    network = build(design(Options(**options), shape, 4)[1], shape)
    for index, module in enumerate(network.body):
        if hasattr(module, "running_var"):
            module.weight.data.uniform_(-0.5 if index % 2 else 0.5, 2)
            module.bias.data.normal_(), module.running_mean.normal_(), module.running_var.uniform_(0.5, 2)
    network.normalise.mean.uniform_(0.2, 0.6)
    return exported(network, shape)


@settings(max_examples=40)
@given(
    st.sampled_from(
        [("lenet", (1, 28, 28)), ("cnn2d", (3, 21, 30)), ("cnn1d", (1, 90)), ("cnn1d", (5, 33)), ("textbook", (2, 50))]
    ),
    st.fixed_dictionaries(
        {},
        optional={
            "widths": st.lists(st.sampled_from([3, 16, 18]), min_size=1, max_size=3).map(tuple),
            "kernels": st.sampled_from([1, 3, 4, 5]),
            "strides": st.sampled_from([1, 2]),
            "padding": st.sampled_from([0, 1, 2]),
            "pool": st.sampled_from(["max", "average"]),
        },
    ),
)
def test_every_rewritten_graph_is_the_eager_network(architecture, options):
    try:
        plain, inputs, logits = graph_and_inputs(architecture[1], arch=architecture[0], **options)
    except InputError:
        assume(False)
    graphs = rewriting.candidates(plain)
    assert graphs
    for graph in graphs:
        bundles.prove(OnnxEngine(graph, "cpu", 1), inputs, logits)


def test_lenet_has_a_winograd_graph_and_other_activations_keep_the_plain_one():
    assert len(rewriting.candidates(graph_and_inputs((1, 28, 28), arch="lenet")[0])) == 2
    assert not rewriting.candidates(graph_and_inputs((1, 28, 28), activation="tanh")[0])


@pytest.mark.filterwarnings("ignore")
def test_another_exporters_graph_is_rewritten_and_keeps_its_ending(tmp_path):
    torch.manual_seed(0)
    convolutions = [nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 5, 3)]
    network = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(80, 9), nn.Tanh(), nn.LogSoftmax(1))
    _, inputs, logits = exported(network, (1, 12, 12))
    free = {"input_names": ["x"], "dynamic_axes": {"x": {0: "n"}}}
    torch.onnx.export(network, (torch.zeros(1, 1, 12, 12),), tmp_path / "m", dynamo=False, opset_version=11, **free)
    graphs = rewriting.candidates((tmp_path / "m").read_bytes())
    assert len(graphs) == 2
    for graph in graphs:
        onnx.checker.check_model(graph)
        bundles.prove(OnnxEngine(graph, "cpu", 1), inputs, logits)


@pytest.mark.parametrize(
    "unknown",
    [
        nn.Conv2d(4, 4, 3, groups=2),
        nn.MaxPool2d(3, 2),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.AvgPool2d(2, padding=1),
        nn.Conv2d(4, 4, 2, padding="same"),
        nn.Upsample(scale_factor=2),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore")
def test_an_unknown_graph_is_left_alone(unknown):
    body = nn.Sequential(nn.Conv2d(1, 4, 3), unknown, nn.Flatten())
    network = nn.Sequential(body, nn.Linear(body(torch.zeros(1, 1, 11, 11)).shape[1], 3))
    assert rewriting.candidates(exported(network, (1, 11, 11))[0]) == []


def test_a_graph_with_other_answers_is_dropped(monkeypatch):
    plain, inputs, logits = graph_and_inputs((1, 28, 28), arch="lenet")
    monkeypatch.setattr(bundles, "WORTH_A_FILE", np.inf)
    assert bundles.faster_graph(plain, inputs, logits)
    assert bundles.faster_graph(plain, inputs, logits + np.eye(4)[0]) is None


@pytest.mark.parametrize("kernel", rewriting.winograd.KERNELS)
def test_the_transforms_correlate(kernel):
    before, of_kernel, after = rewriting.winograd.transforms(kernel)
    signal, weights = np.arange(kernel + 3.0) ** 2, np.cos(np.arange(kernel))
    assert np.allclose(after @ ((of_kernel @ weights) * (before @ signal)), np.correlate(signal, weights))
