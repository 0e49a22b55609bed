"""Whatever a graph takes and gives, the served numbers are its author's, or the import is refused."""

import json
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from convserve.training import import_model
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node as node
from support import encoded, rows_of

import convserve
from convserve.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore")  # Making TorchScript is deprecated.
RANDOM = np.random.default_rng(0)
WEIGHTS = RANDOM.normal(size=(3, 4)).astype(np.float32) * 6
PIXELS = (RANDOM.random((8, 3, 1, 1)) * 200 + RANDOM.random((8, 3, 16, 16)) * 55).astype(np.uint8)
PICTURES = [encoded(pixels.transpose(1, 2, 0)) for pixels in PIXELS]
X = PIXELS.astype(np.float32) / 255
LOGITS = X.mean((2, 3)) @ WEIGHTS
PLAIN = {"mean": 0, "std": 1}
BYTES = {"mean": 0, "std": 1 / 255}
SOFTMAX, SIGMOID = node("Softmax", ["logits"], ["y"]), node("Sigmoid", ["logits"], ["y"])


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def softmax(logits):
    return torch.tensor(logits).softmax(1).numpy()


def sigmoid(logits):
    return torch.tensor(logits).sigmoid().numpy()


def graph(*tail, head=(), outputs=None, kind=TensorProto.FLOAT, shape=("n", 3, 16, 16), meta=None, **constants):
    """Write x -> head -> features, which are the mean colour -> logits -> tail."""
    body = [node("ReduceMean", ["in" if head else "x"], ["features"], axes=[2, 3], keepdims=0)]
    body.append(node("MatMul", ["features", "w"], ["logits"]))
    weights = [numpy_helper.from_array(np.asarray(value), name) for name, value in ({"w": WEIGHTS} | constants).items()]
    ends = [helper.make_empty_tensor_value_info(name) for name in outputs or ["y" if tail else "logits"]]
    inner = helper.make_graph(
        [*head, *body, *tail], "g", [helper.make_tensor_value_info("x", kind, shape)], ends, weights
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 1)]
    model = helper.make_model(inner, ir_version=8, opset_imports=opsets)
    helper.set_model_props(model, meta or {})
    onnx.save(model, "model.onnx")
    return "model.onnx"


def authors(x=X):
    return onnxruntime.InferenceSession("model.onnx").run(None, {"x": x})[0]


def served(path, inputs=PICTURES, format="onnx", **flags):
    model = convserve.load(str(import_model(path, "m", **flags).bundle), format=format)
    return np.array([[answer[label] for label in model.labels] for answer in model.predict(inputs, top_k=100)])


def assert_close(got, expected, tolerance=1e-4):
    np.testing.assert_allclose(got, expected, atol=tolerance)


def labels_file(*names):
    Path("labels.txt").write_text("\n".join(names))
    return "labels.txt"


ONE, TWO = np.float32(1), np.float32(2)
PROBABILITIES = {
    "softmax": lambda: graph(SOFTMAX),
    "sigmoids": lambda: graph(SIGMOID),
    "saturated sigmoids": lambda: graph(SIGMOID, w=WEIGHTS * 8),
    "sigmoids that add up to 1": lambda: graph(SIGMOID, w=np.hstack([WEIGHTS[:, :1], -WEIGHTS[:, :1]])),
    "a mean of sigmoids": lambda: graph(
        node("Sigmoid", ["logits"], ["a"]),
        node("Mul", ["logits", "two"], ["doubled"]),
        node("Sigmoid", ["doubled"], ["b"]),
        node("Mean", ["a", "b"], ["y"]),
        two=TWO,
    ),
    "a sigmoid by hand": lambda: graph(
        node("Neg", ["logits"], ["a"]),
        node("Exp", ["a"], ["b"]),
        node("Add", ["b", "one"], ["c"]),
        node("Reciprocal", ["c"], ["y"]),
        one=ONE,
    ),
    "two heads": lambda: graph(node("Softmax", ["logits"], ["a"]), node("Concat", ["a", "a"], ["y"], axis=1)),
    "squeezed": lambda: graph(node("Softmax", ["logits"], ["a"]), node("Squeeze", ["a"], ["y"])),
}


@pytest.mark.parametrize("ending", PROBABILITIES)
def test_probabilities_are_served_as_they_are(ending):
    assert_close(served(PROBABILITIES[ending](), **PLAIN), authors())
    assert convserve.load("m").bundle.manifest.batch_limit is None


def test_logits_between_0_and_1_are_still_logits():
    assert_close(served(graph(w=np.abs(WEIGHTS) / 40), **PLAIN), softmax(authors()))


def test_logits_may_be_independent():
    assert_close(served(graph(), multi_label=True, **PLAIN), sigmoid(LOGITS))


@pytest.mark.parametrize("tail", [[SIGMOID], []], ids=["sigmoid", "logit"])
def test_one_score_for_two_classes(tail):
    second = sigmoid(LOGITS[:, :1])
    got = served(graph(*tail, w=WEIGHTS[:, :1]), labels=labels_file("cat", "dog"), **PLAIN)
    assert_close(got, np.hstack([1 - second, second]))


def test_independent_labels_in_every_interface(cli):
    served(graph(SIGMOID), **PLAIN)
    expected, model = sigmoid(LOGITS[0]), convserve.load("m")
    assert_close(
        onnxruntime.InferenceSession(model.bundle.read("model.onnx")).run(None, {"convserve_input": X})[0], LOGITS
    )
    Path("a.png").write_bytes(PICTURES[0])
    printed = json.loads(cli("predict", "m", "a.png")[1])["probabilities"]
    assert_close([printed[label] for label in "0123"], expected)
    assert cli("score", "m", "a.png", "--output", "out.csv", "--all-probabilities", "--workers", 1)[0] == 0
    [row] = rows_of(Path("out.csv"))
    assert_close([float(cell) for name, cell in row.items() if name[-1] in "0123"], expected)

    # Hiding part of a patch moves the best label's logit by its own weights alone.
    picture = np.zeros((3, 16, 16), np.float32)
    picture[:, 0, 0] = 1
    explained = model.explain(picture)
    assert explained["importance"][0, 0] == pytest.approx(WEIGHTS.sum(0).max() / 256, abs=1e-3)


@pytest.mark.parametrize(("kind", "dtype"), [(TensorProto.FLOAT16, np.float16), (TensorProto.DOUBLE, np.float64)])
def test_other_floats(kind, dtype):
    assert_close(served(graph(SOFTMAX, kind=kind, w=WEIGHTS.astype(dtype)), **PLAIN), authors(X.astype(dtype)), 5e-3)


def test_bytes_in_with_channels_last_and_bytes_out():
    head = [node("DequantizeLinear", ["x", "step"], ["a"]), node("Transpose", ["a"], ["in"], perm=[0, 3, 1, 2])]
    tail = [node("Softmax", ["logits"], ["b"]), node("QuantizeLinear", ["b", "step"], ["y"])]
    path = graph(*tail, head=head, kind=TensorProto.UINT8, shape=(1, 16, 16, 3), step=np.float32(1 / 255))
    assert_close(served(path), softmax(LOGITS))
    with pytest.raises(InputError, match=r"takes uint8.*--std 0\.00392157"):
        served(path, **PLAIN)


@pytest.mark.parametrize(
    ("shape", "perm", "arrange"),
    [
        ((90, 3, 1), [0, 2, 1, 3], lambda x: x.transpose(0, 2, 1)[..., None]),
        ((1, 3, 90), [0, 2, 1, 3], lambda x: x[:, None]),
        ((1, "steps", 3), [0, 3, 1, 2], lambda x: x.transpose(0, 2, 1)[:, None]),
    ],
)
def test_signals_with_a_spare_axis(shape, perm, arrange):
    signals = np.random.default_rng(1).normal(size=(2, 3, 90)).astype(np.float32)
    path = graph(SOFTMAX, head=[node("Transpose", ["x"], ["in"], perm=perm)], shape=("n", *shape))
    assert_close(served(path, list(signals), input_shape="3,90"), authors(arrange(signals)))


def test_a_batch_frozen_at_four():
    path = graph(node("Reshape", ["logits", "rows"], ["y"]), shape=(4, 3, 16, 16), rows=np.array([4, -1]))
    assert_close(served(path, **PLAIN), softmax(LOGITS))


def test_scikit_learns_label_and_map():
    names = ["ant", "bee", "cow", "dog"]
    mapped = node("ZipMap", ["y"], ["map"], domain="ai.onnx.ml", classlabels_strings=names)
    path = graph(SOFTMAX, node("ArgMax", ["y"], ["label"], axis=1), mapped, outputs=["label", "map"])
    assert_close(served(path, **PLAIN), softmax(LOGITS))
    assert list(convserve.load("m").labels) == names


def test_the_output_is_chosen_or_asked_for():
    assert_close(served(graph(outputs=["features", "logits"]), **PLAIN), softmax(LOGITS))
    assert_close(
        served(graph(node("Sigmoid", ["logits"], ["probs"]), outputs=["logits", "probs"]), **PLAIN), sigmoid(LOGITS)
    )
    assert_close(served(graph(SIGMOID, outputs=["logits", "y"]), **PLAIN), sigmoid(LOGITS))
    unnamed = graph(node("Identity", ["features"], ["a"]), node("Identity", ["logits"], ["b"]), outputs=["a", "b"])
    with pytest.raises(InputError, match=r"a \[3\].*b \[4\].*--output"):
        served(unnamed, **PLAIN)
    assert_close(served(unnamed, output="b", **PLAIN), softmax(LOGITS))
    assert_close(served(unnamed, labels=labels_file(*"wxyz"), **PLAIN), softmax(LOGITS))


def test_metadata_and_the_bgr_flag():
    meta = {"Image.BitmapPixelFormat": "Bgr8", "Image.NominalPixelRange": "NominalRange_0_255", "labels": "a,b,c,d"}
    path = graph(SOFTMAX, w=WEIGHTS / 255, meta=meta)
    assert_close(served(path), authors(PIXELS[:, ::-1].astype(np.float32)))
    assert convserve.load("m").labels == tuple("abcd")
    with pytest.raises(InputError, match="its own files say"):
        served(path, **PLAIN)

    mean = np.array([0.2, 0.4, 0.6], np.float32)
    assert_close(served(graph(SOFTMAX), mean=mean, std=1, bgr=True), authors(X[:, ::-1] - mean[:, None, None]))


def test_ultralytics_metadata():
    names = str(dict(enumerate("abcd")))
    path = graph(SOFTMAX, meta={"author": "Ultralytics", "task": "classify", "imgsz": "[16, 16]", "names": names})
    assert_close(served(path), authors())
    assert (convserve.load("m").labels, convserve.load("m").contract.resize) == (tuple("abcd"), 16)


@pytest.mark.parametrize(
    "content", [{"id2label": dict(enumerate("abcd"))}, {"label_names": list("abcd")}, {"b": 1, "a": 0, "c": 2, "d": 3}]
)
def test_labels_from_a_config(content):
    Path("config.json").write_text(json.dumps(content))
    assert import_model(graph(), "m", labels="config.json", **PLAIN).bundle.manifest.labels == tuple("abcd")


def scaling(operator, number):
    return graph(head=[node(operator, ["x", "number"], ["in"])], number=np.float32(number))


def biased(gain):
    """The labels of a picture vary only if its pixels, times `gain`, run from 0 to 1."""
    weights = np.array([[9, 0, 0, -4], [0, 9, 0, -4], [0, 0, 9, -4]], np.float32)
    return graph(node("Add", ["logits", "bias"], ["y"]), w=weights * gain, bias=np.array([-4, -3, -3, 5], np.float32))


REFUSALS = {
    "mean in bytes": (graph, {"mean": 123.675, "std": 58.395}, "--mean 0.485 --std 0.229"),
    "divides by itself": (lambda: scaling("Div", 255), PLAIN, "--std 0.00392157"),
    "subtracts by itself": (lambda: scaling("Sub", 117), PLAIN, "--std 0.00392157"),
    "multiplies by itself": (lambda: scaling("Mul", 255), BYTES, "--mean 0 --std 1"),
    "normalises twice": (lambda: scaling("Sub", 0.45), {"mean": 0.45, "std": 1}, "--mean 0 --std 1"),
    "weights for bytes": (lambda: biased(1 / 255), PLAIN, "--std 0.00392157"),
    "weights for fractions": (lambda: biased(1), BYTES, "swamp"),
    "deaf": (lambda: graph(w=WEIGHTS * 0), PLAIN, "same answer"),
    "softmax over the batch": (lambda: graph(node("Softmax", ["logits"], ["y"], axis=0)), PLAIN, "same answer"),
    "not a number": (lambda: graph(w=WEIGHTS * np.nan), PLAIN, "NaN"),
    "no scores": (lambda: graph(node("ArgMax", ["logits"], ["y"], axis=1)), PLAIN, "no scores"),
    "an embedding alone": (lambda: graph(outputs=["features"]), PLAIN, "--output"),
    "a map": (lambda: graph(node("Relu", ["x"], ["y"])), PLAIN, "one score for each class"),
    "a measurement": (lambda: graph(w=WEIGHTS[:, :1]), PLAIN, "measurement"),
    "per cent": (
        lambda: graph(node("Softmax", ["logits"], ["a"]), node("Mul", ["a", "c"], ["y"]), c=np.float32(100)),
        PLAIN,
        "rescales",
    ),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_refusals_are_short_and_publish_nothing(case):
    write, flags, mend = REFUSALS[case]
    with pytest.raises(InputError) as refusal:
        import_model(write(), "m", **flags)
    assert mend in str(refusal.value) and len(str(refusal.value)) < 300
    assert not Path("model_store").exists()


def test_good_models_are_not_refused():
    assert_close(served(scaling("Div", 255), **BYTES), softmax(LOGITS))
    assert_close(served(biased(1 / 255), **BYTES), softmax(authors(X * 255)))
    assert_close(served(biased(1), **PLAIN), softmax(authors()))
    one_label = graph(node("Add", ["logits", "bias"], ["y"]), bias=np.array([30, 0, 0, 0], np.float32))
    assert_close(served(one_label, **PLAIN), softmax(authors()))


def test_check_measures_before_publishing(cli):
    path = graph(w=np.eye(3, dtype=np.float32) * 9)
    for label, colour in {"red": (200, 0, 0), "green": (0, 200, 0), "blue": (0, 0, 200)}.items():
        Path("data", label).mkdir(parents=True)
        for index in range(4):
            Path("data", label, f"{index}.png").write_bytes(encoded(np.full((9, 9, 3), colour, np.uint8) + index))
    flags = ["--name", "m", "--mean", 0, "--std", 1, "--check", "data", "--labels", labels_file("red", "green", "blue")]
    status, _, error = cli("import", path, *flags, "--bgr")
    assert status == 1 and "33.3% of 12" in error and not Path("model_store").exists()
    assert "100.00% right" in cli("import", path, *flags)[1]
    assert convserve.load("m").bundle.manifest.metrics["check_accuracy"] == 1


class MeanColour(torch.nn.Module):
    def __init__(self, wrap=lambda features, logits: logits, middle=None):
        super().__init__()
        self.weights, self.wrap = torch.nn.Parameter(torch.tensor(WEIGHTS)), wrap
        self.middle = middle or torch.nn.Identity()

    def forward(self, x):
        features = self.middle(x).mean((2, 3))
        return self.wrap(features, (features @ self.weights).view(x.shape[0], -1))


def traced(module, dtype=torch.float32):
    torch.jit.trace(module.to(dtype), torch.tensor(X[:2], dtype=dtype), strict=False, check_trace=False).save(
        "model.pt"
    )
    return "model.pt"


def exported(module, **options):
    torch.export.save(torch.export.export(module, (torch.tensor(X[:2]),), **options), "model.pt2")
    return "model.pt2"


SHAPED = {"input_shape": "3,16,16", **PLAIN}


@pytest.mark.parametrize(
    ("wrap", "flags", "squash"),
    [
        (lambda features, logits: (logits,), {}, softmax),
        (lambda features, logits: (features, logits), {"output": "1"}, softmax),
        (lambda features, logits: {"embedding": features, "out": logits}, {}, softmax),
        (lambda features, logits: (logits / 4).sigmoid(), {}, lambda logits: sigmoid(logits / 4)),
    ],
    ids=["tuple", "position", "dict", "sigmoids"],
)
def test_what_torchscript_returns(wrap, flags, squash):
    for format in ("onnx", "torchscript"):
        assert_close(served(traced(MeanColour(wrap).eval()), format=format, **SHAPED, **flags), squash(LOGITS))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_torchscript_of_other_floats(dtype):
    assert_close(served(traced(MeanColour().eval(), dtype), **SHAPED), softmax(LOGITS), 5e-3)


@pytest.mark.parametrize("layer", [torch.nn.Dropout(), torch.nn.BatchNorm2d(3)], ids=["dropout", "batch norm"])
@pytest.mark.parametrize("save", [traced, exported])
def test_training_mode_is_refused(layer, save):
    with pytest.raises(InputError, match=r"model\.eval\(\)"):
        import_model(save(MeanColour(middle=layer).train()), "m", **SHAPED)


def test_the_callers_threads_are_left_alone():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        import_model(traced(MeanColour().eval()), "m", **SHAPED)
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("shapes", [None, ({0: torch.export.Dim("n")},)], ids=["frozen", "free"])
def test_torch_export(shapes):
    module = MeanColour(lambda features, logits: {"features": features, "logits": logits}, torch.nn.BatchNorm2d(3))
    assert_close(served(exported(module.eval(), dynamic_shapes=shapes), **PLAIN), softmax(LOGITS))


@pytest.mark.parametrize(
    ("member", "old", "new"),
    [
        ("weights_config.json", '"use_pickle": false', '"use_pickle": true'),
        ("model.json", "Symbol(", "print('ran') or Symbol("),
        ("model.json", "torch.ops.aten.mean.dim", "torch.os.getcwd"),
        ("model.json", '"parameter_name": "weights"', '"parameter_name": "weights; print(1)"'),
    ],
)
def test_a_program_that_could_run_code_needs_trust(member, old, new):
    path = exported(MeanColour().eval(), dynamic_shapes=({0: torch.export.Dim("n")},))
    with zipfile.ZipFile(path) as source, zipfile.ZipFile("edited.pt2", "w") as target:
        for name in source.namelist():
            content = source.read(name)
            target.writestr(name, content.replace(old.encode(), new.encode()) if name.endswith(member) else content)
    with pytest.raises(InputError, match="--trust-code"):
        import_model("edited.pt2", "m", **PLAIN)
