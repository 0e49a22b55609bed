"""Answering alike bodies as one block must give what each would get alone."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import GREY, SIGNAL, WALKING, tensor

from convserve.limits import Limits
from convserve.predictor import Predictor
from convserve.preprocessing import preprocessor_for
from convserve.reading.options import ReadOptions
from convserve.server.http.app import NO_ROUTE, Call, Request
from convserve.server.models import BundleModel
from convserve.server.protocols.kserve import V1Prediction
from convserve.server.protocols.torchserve import Prediction
from convserve.server.telemetry import metrics
from convserve.store.contract import SignalContract

ONE_CHANNEL = SignalContract(shape=(1, 8))


def alike(bodies, contract, limits=None):
    options = ReadOptions.for_model(contract, (), limits=limits or Limits(), is_request=True)
    return Predictor.alike(SimpleNamespace(options=options, preprocessor=preprocessor_for(contract)), bodies)


def signals(shape, count, seed=0):
    return [json.dumps(each.tolist()).encode() for each in np.random.default_rng(seed).normal(size=(count, *shape))]


PIECES = st.sampled_from([b"", b"[", b"]", b",", b"],[", b"1", b"1e39,", b"e99", b"null", b"true", b'"', b"{}", b" "])


@settings(max_examples=300)
@given(
    st.sampled_from([(SIGNAL, (3, 8)), (ONE_CHANNEL, (8,)), (ONE_CHANNEL, (1, 8))]),
    st.integers(1, 3),
    st.lists(st.tuples(st.integers(0, 2), st.integers(-170, 170), st.integers(0, 25), PIECES), max_size=2),
)
def test_a_block_holds_the_samples_of_each_body(form, count, edits):
    contract, shape = form
    bodies = signals(shape, count)
    for which, at, length, piece in edits:
        body = bodies[which % count]
        bodies[which % count] = body[:at] + piece + body[at:][length:]
    block = alike(bodies, contract)
    assert edits or block is not None
    if block is not None:
        np.testing.assert_array_equal(block, np.array([tensor(body, contract) for body in bodies]), strict=True)


def test_pixels_in_json_keep_their_own_scale():
    levels = np.random.default_rng(0).integers(0, 256, (28, 28))
    whole, unit, dark = (json.dumps(pixels.tolist()).encode() for pixels in (levels, levels / 255, levels // 255))
    for bodies in ([whole, whole], [unit, dark]):
        np.testing.assert_array_equal(alike(bodies, GREY), [tensor(body, GREY) for body in bodies])
    assert alike([whole, dark], GREY) is None


@pytest.mark.parametrize(
    "bodies",
    [
        [b"[1,2,3,4,5,6,7,8],[1,2,3,4", b"5,6,7,8]"],
        [b"[1,2,3,4,5,6,7]", b"[1,2,3,4,5,6,7,8,9]"],
        [b"[[1,2,3,4],[5,6,7,8]]"],
        [b"[1,2,3,4,5,6,7,8]", b'{"data": [1,2,3,4,5,6,7,8]}'],
        [b"[1,2,3,4,5,6,7,8]", b""],
        [b"[1,2,3,4,5,6,7,1e39]"],
        [b"[]"],
    ],
)
def test_anything_unusual_is_left_to_the_ordinary_route(bodies):
    assert alike(bodies, ONE_CHANNEL) is None


@pytest.mark.parametrize("limit", [{"max_body_bytes": 20}, {"max_values": 5}, {"max_json_depth": 1}])
def test_so_is_a_body_that_a_limit_may_refuse(limit):
    assert alike(signals((3, 8), 2), SIGNAL, Limits(**limit)) is None


def test_each_query_gets_its_own_reply(motion):
    model = BundleModel(motion)
    walking = np.array(tensor(WALKING.read_bytes(), motion.contract))

    def queries(**options):
        call = Call("POST", "/", options, NO_ROUTE)
        bodies = [json.dumps((walking * scale).tolist()).encode() for scale in (0.1, 1, 3)]
        kinds = Prediction, V1Prediction, Prediction
        return [kind(Request(call, {}, body, None, 0), model) for kind, body in zip(kinds, bodies, strict=True)]

    prepared = queries()
    assert [model.prepare(query) for query in prepared] == [1] * 3
    replies = model.run(prepared)
    assert model.run_alike(queries()) == replies and len({reply.body for reply in replies}) == 3
    assert model.run_alike(queries(top_k=["1"])) is None
    assert [len(metrics.batches.pop()[1]) for _ in range(2)] == [3, 3]
    metrics.events.clear()
