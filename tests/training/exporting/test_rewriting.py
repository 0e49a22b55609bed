import numpy as np
import pytest
import torch
from convserve.training.exporting import bundles, rewriting
from convserve.training.networks.presets import build, design
from convserve.training.options import Options
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from convserve import InputError
from convserve.engines.onnx import OnnxEngine


def network_and_inputs(shape, **options):
    """With batch norms as training leaves them, some with a negative scale."""
    torch.manual_seed(0)
    network = build(design(Options(**options), shape, 4)[1], shape)
    for index, module in enumerate(network):
        if hasattr(module, "running_var"):
            module.weight.data.uniform_(-0.5 if index % 2 else 0.5, 2)
            module.bias.data.normal_(), module.running_mean.normal_(), module.running_var.uniform_(0.5, 2)
    network[0].mean.uniform_(0.2, 0.6)
    inputs = np.random.default_rng(0).random((9, *shape), np.float32)
    with torch.no_grad():
        return network, inputs, network(torch.from_numpy(inputs)).numpy()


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
        network, inputs, logits = network_and_inputs(architecture[1], arch=architecture[0], **options)
    except InputError:
        assume(False)
    graphs = rewriting.candidates(network, architecture[1])
    assert graphs
    for graph in graphs:
        bundles.prove(OnnxEngine(graph, "cpu", 1), inputs, logits)


def test_lenet_has_a_winograd_graph_and_other_activations_keep_the_plain_one():
    assert len(rewriting.candidates(network_and_inputs((1, 28, 28), arch="lenet")[0], (1, 28, 28))) == 2
    assert not rewriting.candidates(network_and_inputs((1, 28, 28), activation="tanh")[0], (1, 28, 28))


def test_a_graph_with_other_answers_is_dropped(monkeypatch):
    network, inputs, logits = network_and_inputs((1, 28, 28), arch="lenet")
    plain = rewriting.rewritten(network, (1, 28, 28), use_winograd=False)
    monkeypatch.setattr(bundles, "WORTH_A_FILE", np.inf)
    assert bundles._faster_graph(network, plain, inputs, logits)
    assert bundles._faster_graph(network, plain, inputs, logits + np.eye(4)[0]) is None


@pytest.mark.parametrize("kernel", rewriting.winograd.KERNELS)
def test_the_transforms_correlate(kernel):
    before, of_kernel, after = rewriting.winograd.transforms(kernel)
    signal, weights = np.arange(kernel + 3.0) ** 2, np.cos(np.arange(kernel))
    assert np.allclose(after @ ((of_kernel @ weights) * (before @ signal)), np.correlate(signal, weights))
