"""A bundle's ONNX graphs in static int8."""

import tempfile
from pathlib import Path

import onnx
import onnxscript.optimizer
from onnxruntime import quantization

from convserve.errors import ConvserveError, InputError
from convserve.items import Array
from convserve.limits import MAX_BATCH
from convserve.store.manifest import CPU_ONNX, ONNX, Bundle

from .quiet import without_logged_advice
from .rewriting import in_opset

WEIGHTED = ("Conv", "Gemm", "MatMul")
NARROW = 8  # a convolution with fewer input channels is slower in int8


def int8_graphs(bundle: Bundle, samples: Array) -> list[bytes]:
    """Quantise the plain graph, and the dense layers of the rewritten one. Which is faster depends on the CPU."""
    graphs = []
    for file, operators in [(ONNX, WEIGHTED), (CPU_ONNX, ("Gemm",))]:
        if file in bundle.manifest.files:
            # This also makes every weight an initializer, which is the only place where the quantiser looks.
            model = onnxscript.optimizer.optimize(onnx.load_from_string(bundle.read(file)))
            if nodes := _nodes_to_quantize(model, operators, at_least_one=file == ONNX):
                graphs.append(_in_int8(model, nodes, samples, bundle.manifest.batch_limit or MAX_BATCH))
    if not graphs:
        raise InputError(f"{bundle} has no convolution or dense layer to quantise.")
    return graphs


def _nodes_to_quantize(model: onnx.ModelProto, operators: tuple[str, ...], at_least_one: bool) -> list[str]:
    """Spare the last layer if there is another, since 256 levels of logits would make probabilities coarse."""
    weights = {tensor.name: tensor.dims for tensor in model.graph.initializer}
    # Distances from the training data are small differences of large values, which 256 levels would lose.
    classifying = [node for node in model.graph.node if not node.name.startswith("/familiarity/")]
    for index, node in enumerate(model.graph.node):
        node.name = f"{node.op_type}_{index}"
    weighted = [node for node in classifying if node.op_type in operators and node.input[1] in weights]
    chosen = [node for node in weighted[:-1] if node.op_type != "Conv" or weights[node.input[1]][1] >= NARROW]
    if at_least_one and not chosen:
        chosen = weighted[-1:]
    quantized = {node.output[0] for node in chosen}
    for node in model.graph.node:
        if node.op_type in ("Relu", "MaxPool") and node.input[0] in quantized:
            chosen.append(node)
            quantized.add(node.output[0])
    return [node.name for node in chosen]


def _in_int8(model: onnx.ModelProto, nodes: list[str], samples: Array, batch: int) -> bytes:
    batches = ({model.graph.input[0].name: samples[at : at + batch]} for at in range(0, len(samples), batch))

    class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
        def get_next(self) -> dict[str, Array] | None:
            return next(batches, None)

    try:
        with without_logged_advice(), tempfile.TemporaryDirectory() as folder:
            model = in_opset(model, 13)  # the first with a scale per channel
            quantization.quantize_static(
                model,
                Path(folder, ONNX),
                Reader(),
                nodes_to_quantize=nodes,
                per_channel=True,
                reduce_range=True,  # 7-bit weights: 8-bit ones saturate the 16-bit sums of a CPU without VNNI
                activation_type=quantization.QuantType.QUInt8,
            )
            return Path(folder, ONNX).read_bytes()
    except Exception as error:  # the quantiser raises many types
        raise ConvserveError(f"ONNX Runtime cannot quantise this graph: {error}") from error
