"""Models with random weights, for when only their size or their speed matters. Making one takes no training."""

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from convserve.store.contract import PREPROCESSING, ImageContract
from convserve.store.manifest import ONNX, Manifest, Probe, checksum
from convserve.store.versions import Store


def publish(store, name, shape=(1, 8, 8), widths=(4,), classes=3, seed=0, promote=True):
    """Publish an image model with a convolution for each width, of which all but the first halve the image."""
    random, nodes, weights, channels = np.random.default_rng(seed), [], [], shape[0]

    def layer(operator, weight_shape=None, **attributes):
        inputs = [nodes[-1].output[0] if nodes else "input"]
        if weight_shape:
            values = random.normal(0, (2 / np.prod(weight_shape[1:])) ** 0.5, weight_shape).astype(np.float32)
            weights.append(numpy_helper.from_array(values, f"weight{len(nodes)}"))
            inputs.append(weights[-1].name)
        nodes.append(helper.make_node(operator, inputs, [f"layer{len(nodes)}"], **attributes))

    for index, width in enumerate(widths):
        layer("Conv", (width, channels, 3, 3), pads=[1] * 4, strides=[2 if index else 1] * 2)
        layer("Relu")
        channels = width
    layer("GlobalAveragePool")
    layer("Flatten")
    layer("Gemm", (classes, channels), transB=1)
    inputs = [helper.make_tensor_value_info("input", TensorProto.FLOAT, ["batch", *shape])]
    outputs = [helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, ["batch", classes])]
    graph = helper.make_graph(nodes, name, inputs, outputs, weights)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()

    probe = Probe(low=(0.0,) * shape[0], high=(1.0,) * shape[0])
    [logits] = onnxruntime.InferenceSession(model).run(None, {"input": probe.inputs(shape, 2)})
    manifest = Manifest(
        created="2026-01-01T00:00:00Z",
        input=ImageContract(shape=shape, preprocessing=PREPROCESSING),
        labels=tuple(f"class{index}" for index in range(classes)),
        files={ONNX: checksum(model)},
        probe=Probe(low=probe.low, high=probe.high, logits=logits.tolist()),
        metrics={},
        training={},
    )
    return Store(store).publish(name, manifest, {ONNX: model}, promote=promote).bundle
