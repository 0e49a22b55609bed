"""The quick route for a plain CSV must give what the ordinary code gives, samples and refusals alike."""

from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import tensor

from convserve import InputError
from convserve.items import Item
from convserve.reading.options import ReadOptions
from convserve.reading.tables import plain
from convserve.store.contract import Columns, SignalContract, VariableLength, Windows

STEPS = [f"v{step}" for step in range(9)]
BY_NAME = Columns(rows="steps", features=("x", "y", "t"), label="label")
CONTRACTS = [
    SignalContract(shape=(1, 9)),
    SignalContract(shape=(1, 9), columns=Columns(rows="samples", features=tuple(STEPS))),
    SignalContract(shape=(1, 9), columns=Columns(rows="samples", features=tuple(range(1, 10)), label=0, width=10)),
    SignalContract(shape=(1, 9), variable_length=VariableLength(fit="pad", shortest=3, longest=12)),
    SignalContract(shape=(1, 9), windows=Windows(stride=4), rate=50),
    SignalContract(shape=(3, 9)),
    SignalContract(shape=(3, 9), columns=BY_NAME, windows=Windows(stride=4), time_step=0.1),
    SignalContract(shape=(3, 9), columns=Columns(rows="steps", features=(2, 0, 1), width=3)),
]
HEADERS = {
    1: ["value", "Acc X", '"a"', "t", "time", "nan", "error", "label", "x;y"],
    3: ["x,y,t", "t, y, x", '"x","y","t"', "x,y,z", "x,x,y", "id,a,b", "x,y", "0,1,2", "x,y,t,", "na,na,na"],
    9: [",".join(names) for names in (STEPS, STEPS[::-1], ["label", *STEPS[1:]], ["t", *STEPS[1:]], "012345678")],
}
ODD_CELLS = ["", " ", "1e999", "1e20", "9" * 30, "+1", ".5", "01", "1 2", "1,2", "nan", "-", "e", "\r", "\n", "1\t"]


def spelled(value):
    """A window may have an error in the place of its sample."""
    return list(map(spelled, value)) if isinstance(value, list) else repr(np.asarray(value).tolist())


def outcome(body, contract):
    try:
        return spelled(tensor(body, contract, labels=("0", "1")))
    except InputError as error:
        return str(error)


@settings(max_examples=500)
@given(st.sampled_from(CONTRACTS), st.integers(0, 10**6))
def test_both_routes_agree(contract, seed):
    random = np.random.default_rng(seed)
    width = random.choice([3, 3, 3, 9] if contract.shape[0] == 3 else [1, 9])
    shape = random.choice([1, 1, 2, 3, 9, 20] if width == 9 else [1, 3, 9, 9, 9, 20]), width
    noise, counting = random.normal(size=shape), np.arange(np.prod(shape)).reshape(shape)
    kinds = [noise, noise * 1e-9, random.integers(0, 2, shape), counting, np.vstack([counting[:1], noise[1:]])]
    cells = kinds[random.choice([0, 0, 0, 1, 2, 3, 4])].astype(str).astype(object)
    if random.random() < 0.2:
        cells.flat[random.integers(cells.size)] = random.choice(ODD_CELLS)
    header = [random.choice(HEADERS[width])] if random.random() < 0.6 else []
    comma, end = [",", ", "][random.integers(2)], ["\n", "\r\n"][random.integers(2)]
    body = (end.join([*header, *map(comma.join, cells)]) + end * int(random.choice([0, 1, 1, 2]))).encode()
    with patch("convserve.reading.formats.read_plain", return_value=None):
        expected = outcome(body, contract)
    assert outcome(body, contract) == expected


@pytest.mark.parametrize(
    ("contract", "body"),
    [
        (CONTRACTS[0], "1.5," * 8 + "2"),
        (CONTRACTS[0], "value\r\n" + "1.5\r\n" * 9),
        (CONTRACTS[1], HEADERS[9][1] + "\n" + ("1.5," * 8 + "2\n") * 2),
        (CONTRACTS[2], "1.5," * 8 + "2"),
        (CONTRACTS[6], "t,y,x\n" + "3,2,1\n" * 20),
    ],
)
def test_usual_requests_take_the_quick_route(contract, body):
    assert plain.read_plain(body.encode(), Item(""), ReadOptions.for_model(contract, ()))


@given(st.sampled_from(CONTRACTS), st.integers(0, 10**6), st.lists(st.sampled_from(ODD_CELLS), max_size=1))
def test_a_batch_of_one_line_bodies_gives_the_samples_of_each(contract, seed, odd):
    random = np.random.default_rng(seed)
    cells = random.normal(size=(3, 9)).astype(str).astype(object)
    cells.flat[random.integers(27, size=len(odd))] = odd
    bodies = [(",".join(row) + "\n" * int(random.integers(2))).encode() for row in cells]
    values = plain.read_plain_rows(bodies, ReadOptions.for_model(contract, ("0", "1")))
    if values is None:
        assert odd or contract not in CONTRACTS[:3]
    else:
        with patch("convserve.reading.formats.read_plain", return_value=None):
            assert np.array_equal(values.astype(np.float32), [tensor(body, contract) for body in bodies])


def test_the_memory_of_headers_is_bounded():
    options = ReadOptions.for_model(CONTRACTS[0], ())
    for number in range(2 * plain.MOST_HEADERS):
        plain.read_plain(b"v%d\n" % number + b"1\n" * 9, Item(""), options)
    assert 0 < len(options.known_headers) <= plain.MOST_HEADERS
