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
        bundles.prove(OnnxEngine(graph, 1), inputs, logits)


def test_lenet_has_a_winograd_graph_and_so_has_a_wide_network_with_any_activation():
    assert len(rewriting.candidates(graph_and_inputs((1, 28, 28), arch="lenet")[0])) == 2
    plain, inputs, logits = graph_and_inputs((1, 28, 28), activation="tanh")
    [graph] = rewriting.candidates(plain)
    bundles.prove(OnnxEngine(graph, 1), inputs, logits)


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
        bundles.prove(OnnxEngine(graph, 1), inputs, logits)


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


@pytest.mark.parametrize(
    ("arch", "shape"),
    [("spectrogram", (1, 16000)), ("spectrogram", (2, 4001)), ("spectrum", (3, 1024)), ("spectrum", (1, 288))],
)
def test_a_spectral_front_end_needs_no_long_filters(arch, shape):
    plain, inputs, logits = graph_and_inputs(shape, arch=arch)
    [graph] = rewriting.candidates(plain)
    assert len(graph) < len(plain)
    bundles.prove(OnnxEngine(graph, 1), inputs, logits)


def test_long_filters_that_are_no_waves_are_left_alone():
    network = nn.Sequential(nn.Conv1d(1, 130, 128, 64, bias=False), nn.Tanh(), nn.Flatten())
    assert rewriting.candidates(exported(network, (1, 300))[0]) == []


class Residual(nn.Module):
    """Its maps are also read by operators that are not rewritten, and one sum is broadcast."""

    def __init__(self, width, kernel):
        super().__init__()
        self.stem = nn.Conv2d(3, width, 3, stride=2)
        self.first = nn.Conv2d(width, width, kernel, padding=kernel // 2)
        self.second, self.last = nn.Conv2d(width, width, 3, padding=1, bias=False), nn.Conv2d(width, 32, 3)
        self.norm, self.head = nn.BatchNorm2d(width), nn.Linear(32, 4)
        self.norm.running_mean.normal_()

    def forward(self, x):
        x = self.stem(x).relu()
        inner = self.first(x)
        x = (x + self.second(self.norm(inner.relu()))).relu() + inner
        x = x + x.mean((2, 3), keepdim=True) + inner.tanh()
        return self.head(self.last(x).mean((2, 3)))


@pytest.mark.parametrize(
    ("width", "kernel", "shape"), [(32, 3, (3, 21, 30)), (40, 5, (3, 17, 17)), (256, 3, (3, 15, 15))]
)
def test_a_residual_network_keeps_only_its_strided_convolution(width, kernel, shape):
    torch.manual_seed(0)
    plain, inputs, logits = exported(Residual(width, kernel), shape)
    [graph] = rewriting.candidates(plain)
    onnx.checker.check_model(graph)
    assert [node.op_type for node in onnx.load_from_string(graph).graph.node].count("Conv") == 1
    bundles.prove(OnnxEngine(graph, 1), inputs, logits)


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
