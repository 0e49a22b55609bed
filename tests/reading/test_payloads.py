import base64
import json
import pickle
from contextlib import suppress
from urllib.parse import quote_plus

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import GREY, SEVEN, SIGNAL, encoded, npy, samples_in, tensor
from urllib3 import encode_multipart_formdata

from convserve.errors import InputError, LimitError
from convserve.limits import Limits
from convserve.reading.arrays import from_lists
from convserve.reading.json_text import parse_request_json
from convserve.store.contract import Columns, SignalContract, VariableLength, Windows

NAMED = SignalContract(shape=(3, 8), columns=Columns(rows="steps", features=("x", "y", "z"), time="t"))
SINGLE = SignalContract(shape=(1, 8))
WINDOWED = NAMED.model_copy(update={"windows": Windows(stride=4), "time_step": 0.02})
VARIABLE = SignalContract(shape=(1, 8), variable_length=VariableLength(fit="resample", shortest=2, longest=32))
PNG = SEVEN.read_bytes()
X = np.arange(24).reshape(3, 8) / 4 + 0.125


def dumps(value):
    return json.dumps(value, default=lambda array: array.tolist()).encode()


def csv(rows, header="", separator=","):
    return (header + "".join(separator.join(map(str, row)) + "\n" for row in rows)).encode()


def form(*files):
    return encode_multipart_formdata([("note", "hi"), *(("data", ("f", file)) for file in files)], "edge")[0]


def encodings(x):
    columns = dict(zip("zxy", x[[2, 0, 1]].tolist(), strict=True))
    rows = [dict(zip("zxy", row, strict=True)) for row in x[[2, 0, 1]].T.tolist()]
    tensor_input = {"name": "in", "datatype": "FP32", "shape": [3, 8], "data": x.ravel()}
    return [
        *map(dumps, [x, x.T, {"data": x}, {"DATA": x, "id": 7}, columns, {"data": columns}, rows, tensor_input]),
        dumps({"columns": ["z", "x", "y"], "data": x[[2, 0, 1]].T}),
        dumps({name: dict(enumerate(values)) for name, values in columns.items()}),
        b"\n".join(map(dumps, rows)),
        b"\xef\xbb\xbf" + dumps(x),
        *(npy(x), npy(x.T), npy(x.astype(">f8")), dumps({"b64": base64.b64encode(npy(x)).decode()})),
        *(csv(x.T), csv(x), csv(x.T, separator="\t"), csv(x.T, separator="  "), csv(x[::-1].T, "Z, Y, X\n")),
        csv(x.T, "Export\n\nx;y;z\n", ";").replace(b".", b","),
        b"\xef\xbb\xbf" + csv(x.T).replace(b"\n", b"\r\n\r\n"),
        *(form(csv(x.T)), b"data=" + quote_plus(dumps(x)).encode()),
    ]


@given(st.integers(0, 2**32 - 1), st.integers(-6, 6))
def test_every_encoding_of_a_signal_gives_the_same_tensor(seed, magnitude):
    x = np.random.default_rng(seed).normal(0, 10.0**magnitude, (3, 8))
    for payload in encodings(x):
        np.testing.assert_array_equal(tensor(payload, NAMED), x.astype(np.float32), str(payload), strict=True)


@pytest.mark.parametrize("rows", [1, 3, 8])
def test_one_sample_or_many(rows):
    x = np.random.default_rng(0).normal(size=(rows, 8))
    expected = x[:, None].astype(np.float32)
    for payload in (dumps({"instances": x}), dumps(x[:, None]), npy(x[:, :, None])):
        result = tensor(payload, SINGLE)
        assert isinstance(result, list)
        np.testing.assert_array_equal(result, expected)
    np.testing.assert_array_equal(samples_in(tensor(csv(x), SINGLE)), expected)
    for payload in (dumps(x[0]), csv(x[:1]), csv(x[:1].T), csv(x[:1].T, "value\n")):
        np.testing.assert_array_equal(tensor(payload, SINGLE), expected[0], strict=True)


def test_a_square_array_follows_the_declared_layout():
    square = np.arange(9.0).reshape(3, 3)
    np.testing.assert_array_equal(tensor(square, SignalContract(shape=(3, 3))), square)


def test_bodies_from_torchserves_examples():
    expected, text = tensor(PNG, GREY), base64.b64encode(PNG).decode()
    for body in (
        {"data": text, "target": 0},
        {"instances": [{"data": text, "target": 0}]},
        {"instances": [{"b64": text}]},
        {"id": "d3b1", "inputs": [{"data": [text], "datatype": "BYTES", "name": "e8d5", "shape": [-1]}]},
        {"inputs": [{"data": expected, "datatype": "FP32", "name": "input-0", "shape": [1, 28, 28]}]},
        {"image": f"data:image/png;base64,{text}"},
        {"data": base64.urlsafe_b64encode(PNG).decode().rstrip("=")},
    ):
        np.testing.assert_array_equal(samples_in(tensor(dumps(body), GREY)), [expected])


def test_several_files_keep_their_order():
    files = [encoded(np.full((28, 28), level, np.uint8)) for level in (0, 255, 51)]
    assert [sample.max() for sample in tensor(form(*files), GREY)] == pytest.approx([0, 1, 0.2])


def log(rows, step=0.02):
    return np.column_stack([np.arange(rows) * step, np.random.default_rng(0).normal(size=(rows, 3))])


def failed(windows):
    return [index for index, window in enumerate(windows) if isinstance(window, InputError)]


def test_a_nan_or_a_gap_fails_only_its_own_windows():
    rows = log(41)
    rows[9, 2] = np.nan
    rows[30:, 0] += 5
    windows = tensor(csv(rows, "t,x,y,z\n"), WINDOWED)
    assert len(windows) == 9 and failed(windows) == [1, 2, 6, 7]
    assert "line 11, column 'y'" in str(windows[1]) and "gap" in str(windows[6])
    np.testing.assert_array_equal(windows[4], rows[16:24, 1:].T.astype(np.float32))
    assert failed(tensor(dumps(rows[:, 1:]), WINDOWED)) == [1, 2]


@pytest.mark.parametrize(
    "spelling", ["2026-03-01T10:00:{:06.3f}Z", "01/03/2026 10:00:{:06.3f}", "10:00:{:06.3f}", "{}"]
)
def test_another_sampling_rate_is_refused(spelling):
    def text(step):
        return csv([[spelling.format(t), *values] for t, *values in log(24, step)], "t,x,y,z\n")

    assert failed(tensor(text(0.02), WINDOWED)) == []
    with pytest.raises(InputError, match=r"sampling rate.*0\.01 apart.*0\.02"):
        tensor(text(0.01), WINDOWED)


def test_variable_lengths():
    ramps = tensor(dumps([[0, 7], list(range(8)), np.linspace(0, 7, 20)]), VARIABLE)
    np.testing.assert_allclose(ramps, np.tile(np.arange(8), (3, 1, 1)), atol=1e-6)
    padded = VARIABLE.model_copy(update={"variable_length": VariableLength(fit="pad", shortest=2, longest=32)})
    assert tensor(b"[1,2,3]", padded).tolist() == [[1, 2, 3, 3, 3, 3, 3, 3]]


@pytest.mark.parametrize(
    ("payload", "contract", "message"),
    [
        (b"", SIGNAL, "empty body"),
        (b"hello", SIGNAL, "'hello'.*3 channels of 8 steps"),
        (b'{"data": "abc', SIGNAL, "not valid"),
        (b'["\xf1"]', SIGNAL, "not valid"),
        (b"[]", SIGNAL, "empty"),
        (dumps(X[:, :7]), SIGNAL, r"\[3, 7\].*\[3, 8\]"),
        (dumps(X.ravel()), SIGNAL, "flat list"),
        (dumps([X[0], X[1], X[2, :7]]), SIGNAL, r"\[2\] has 7"),
        *(
            (dumps(X).replace(b"2.625", bad), SIGNAL, "step 2 of channel 1")
            for bad in (b"NaN", b"null", b"1e999", b"1e39")
        ),
        *((dumps(X).replace(b"2.625", bad), SIGNAL, r"\[1, 2\].*not a number") for bad in (b"true", b'"1"', b"{}")),
        (dumps([X, X * np.nan]), SIGNAL, "Sample 1: "),
        (csv(X.T).replace(b"2.625", b"oops"), SIGNAL, "line 3, column 1 .*'oops'"),
        (csv(X.T, "x,y,w\n"), NAMED, "missing: 'z'"),
        (csv(X.T, "x,y,z\n").replace(b"2.625,", b""), NAMED, "Line 4 has 2 cells"),
        (csv(X.T, "x,y,z\n").replace(b"2.625", b'"2,625"'), NAMED, "'2,625'"),
        (dumps(dict(zip("xyz", X, strict=True))), SIGNAL, "without column names"),
        (csv([[0, *X[0]]]), SINGLE, r"\[1, 9\]"),
        (dumps(np.zeros(33)), VARIABLE, "2 to 32 steps"),
        (csv(log(7), "t,x,y,z\n"), WINDOWED, "at least 8"),
        (npy(np.array([{}], object)), SIGNAL, "pickled"),
        (npy(X)[:-8], SIGNAL, "cut short"),
        (npy(X * 1j), SIGNAL, "complex"),
        (pickle.dumps(X), SIGNAL, "pickle"),
        (PNG, SIGNAL, "Got an image"),
        (form(PNG)[:-12], GREY, "cut short"),
        (dumps({"data": str(SEVEN)}), GREY, "never opened"),
        (dumps({"data": "http://127.0.0.1/7.png"}), GREY, "never opened"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_cause(payload, contract, message):
    with pytest.raises(InputError, match=message) as refusal:
        tensor(payload, contract, labels=("0", "1"))
    assert refusal.value.status == 400


@pytest.mark.parametrize(
    ("payload", "contract", "setting"),
    [
        (dumps([X] * 4), SIGNAL, "SAMPLES"),
        (csv(np.ones((4, 8))), SINGLE, "SAMPLES"),
        (npy(np.ones((3, 24))), WINDOWED, "SAMPLES"),
        (form(*[npy(X)] * 4), SIGNAL, "SAMPLES"),
        (b"[" * 33 + b"]" * 33, SIGNAL, "JSON_DEPTH"),
        (dumps([0] * 1002), SIGNAL, "VALUES"),
        (b"0\n" * 1002, SIGNAL, "VALUES"),
        (bytes(5001), SIGNAL, "BODY_BYTES"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_limits_name_their_setting(payload, contract, setting):
    with pytest.raises(LimitError, match=f"CONVSERVE_MAX_{setting}"):
        tensor(payload, contract, Limits(max_body_bytes=5000, max_samples=3, max_values=1000))


CONTRACTS = st.sampled_from([GREY, SIGNAL, NAMED, SINGLE, WINDOWED, VARIABLE])
CORPUS = [*encodings(X), csv(log(20), "t,x,y,z\n"), form(PNG, PNG), PNG]
CORPUS += [encoded(np.eye(9, dtype=np.uint8), format) for format in ("JPEG", "GIF", "BMP", "WEBP", "TIFF")]
PIECES = [
    b"",
    b",",
    b";",
    b"\n",
    b'"',
    b"[",
    b"]",
    b"{",
    b"}",
    b"\0",
    b"\xff",
    b"-",
    b"e",
    b"inf",
    b"null",
    b"--edge",
    b"x",
]
KEYS = st.sampled_from(
    ["data", "instances", "inputs", "shape", "datatype", "columns", "b64", "x", "y", "z", "t", "0", ""]
)
JSON = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=30) | st.just([0.5] * 8) | KEYS,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(KEYS, inner, max_size=4),
)


def assert_tensor_or_refusal(payload, contract):
    with suppress(InputError):
        samples = samples_in(tensor(payload, contract, Limits(max_pixels=10**6), labels=("0", "x")))
        assert samples
        assert all(sample.shape == contract.shape and np.isfinite(sample).all() for sample in samples)


@pytest.mark.filterwarnings("ignore:::PIL")
@settings(max_examples=1500)
@given(
    st.sampled_from(CORPUS),
    st.lists(st.tuples(st.floats(0, 1), st.integers(0, 9), st.sampled_from(PIECES)), max_size=4),
    CONTRACTS,
)
def test_fuzzed_bodies(payload, edits, contract):
    for where, length, piece in edits:
        at = int(where * len(payload))
        payload = payload[:at] + piece + payload[at + length :]
    assert_tensor_or_refusal(payload, contract)


@settings(max_examples=600)
@given(JSON, CONTRACTS)
def test_fuzzed_json(value, contract):
    assert_tensor_or_refusal(dumps(value), contract)


@pytest.mark.parametrize("indent", [None, 1])
def test_large_json_is_read_in_slices_to_the_same_result(indent):
    x = np.random.default_rng(0).normal(size=(2000, 3, 8))
    flat = {"inputs": [{"name": "x", "shape": x.shape, "datatype": "FP32", "data": x.ravel().tolist()}], "id": "a"}
    for value in (x.tolist(), {"id": [1], "instances": x.tolist(), "z": "]"}, flat):
        body = json.dumps(value, indent=indent).encode()
        assert "array(" in repr(parse_request_json(body, Limits()))
        np.testing.assert_array_equal(tensor(body, SIGNAL), np.float32(x))
    x[1500, 1, 2] = np.nan
    with pytest.raises(InputError, match=r"Sample 1500.*step 2 of channel 1"):
        tensor(dumps(x), SIGNAL)


NESTED = st.recursive(
    st.integers() | st.floats() | st.sampled_from([True, None, "[", {}]), lambda inner: st.lists(inner, max_size=3)
)


@settings(max_examples=500)
@given(NESTED | st.lists(st.lists(st.floats(-9, 9), min_size=1, max_size=2), max_size=3))
def test_the_fast_json_route_gives_the_general_ones_numbers(value):
    parsed = parse_request_json(dumps(value), Limits())
    if isinstance(parsed, np.ndarray):
        np.testing.assert_array_equal(parsed, from_lists(value), strict=True)


def test_a_column_may_be_called_data():
    contract = SignalContract(shape=(1, 8), columns=Columns(rows="steps", features=("data",)))
    np.testing.assert_array_equal(tensor(dumps({"data": X[0]}), contract), np.float32(X[:1]))
