"""A version on trial, through a real server."""

import threading

import pytest
import requests
from support import SEVEN, eventually, metrics_of, running

from benchmarks.synthetic import publish
from convserve.server.watching import WAITING_BYTES, Sideline
from convserve.store.manifest import ONNX
from convserve.store.versions import Store

PIXELS = [[0.5] * 8] * 8


@pytest.fixture(scope="module")
def shelf(tmp_path_factory):
    """Of each model, version 2 answers as version 1 does, and version 3 has other labels for the same answers."""
    shelf = Store(tmp_path_factory.mktemp("trials"))
    for name in ("shared", "shadowed", "resized", "damaged"):
        first = publish(shelf.root, name)
        publish(shelf.root, name, shape=(1, 4, 4) if name == "resized" else (1, 8, 8), promote=False)
        shelf.publish(name, first.manifest.model_copy(update={"labels": ("a", "b", "c")}), {ONNX: first.read(ONNX)})
    return shelf


@pytest.fixture(scope="module")
def served(shelf):
    with running("serve", "--store", shelf.root, "--workers", 1) as server, requests.Session() as server.session:
        yield server


def try_out(served, shelf, name, version, share):
    shelf.start_trial(shelf.open(name, version), share)
    eventually(lambda: metrics_of(served, "convserve_trial_share", "model_version", name) == {version: share})


def versions(served, path, count, **body):
    replies = [
        served.session.post(f"{served.url}/predictions/{path}", **body or {"json": PIXELS}) for _ in range(count)
    ]
    assert all(reply.ok for reply in replies)
    return [reply.headers["x-model-version"] for reply in replies]


def outcomes(served, name, version, total):
    def counted():
        found = metrics_of(served, "convserve_comparisons_total", "outcome", name, model_version=version)
        return sum(found.values()) == total and {outcome: count for outcome, count in found.items() if count}

    return eventually(counted)


def test_a_share_is_diverted_and_compared_until_the_next_promote(served, shelf):
    try_out(served, shelf, "shared", "2", 0.25)
    diverted = versions(served, "shared", 200).count("2")
    assert 20 < diverted < 85  # Chance leaves these bounds once in ten million runs.
    assert set(versions(served, "shared/1", 40)) == {"1"}
    assert outcomes(served, "shared", "2", diverted) == {"agreed": diverted}
    shelf.promote(shelf.find("shared:1"))
    eventually(lambda: not metrics_of(served, "convserve_trial_share", "model_version", "shared"))
    assert set(versions(served, "shared", 40)) == {"1"}


def test_a_shadow_never_answers_and_its_disagreement_is_counted(served, shelf):
    try_out(served, shelf, "shadowed", "3", 0)
    assert set(versions(served, "shadowed", 10)) == {"1"}
    assert outcomes(served, "shadowed", "3", 10) == {"disagreed": 10}
    assert metrics_of(served, "convserve_confidence_count", "model_version", "shadowed") == {"1": 10, "3": 0}

    try_out(served, shelf, "shadowed", "2", 0)
    versions(served, "shadowed", 1, json=[PIXELS] * 300)  # A large request takes another route.
    assert outcomes(served, "shadowed", "2", 300) == {"agreed": 300}
    assert outcomes(served, "shadowed", "3", 10) == {"disagreed": 10}


def test_a_shadow_with_another_input_prepares_its_own_samples(served, shelf):
    try_out(served, shelf, "resized", "2", 0)
    versions(served, "resized", 3, data=SEVEN.read_bytes())
    versions(served, "resized", 2)  # It would refuse these arrays, and the client never learns of that.
    counted = outcomes(served, "resized", "2", 5)
    assert counted["skipped"] == 2 and "failed" not in counted


def test_a_damaged_version_on_trial_gets_no_requests(served, shelf):
    bundle = shelf.find("damaged:2")
    content = (bundle.folder / ONNX).read_bytes()
    (bundle.folder / ONNX).write_bytes(b"half")
    (shelf.root / "damaged/default.json").write_text('{"version": "1", "trial": {"version": "2", "share": 0.9}}')
    eventually(lambda: "cannot run the trial" in served.output())
    assert set(versions(served, "damaged", 10)) == {"1"} and requests.get(f"{served.url}/v2/health/ready").ok
    (bundle.folder / ONNX).write_bytes(content)
    eventually(lambda: versions(served, "damaged", 1) == ["2"])


def test_a_sideline_that_is_stuck_turns_work_away_and_outlives_a_failure():
    sideline, released, done = Sideline(), threading.Event(), []

    def stuck():
        yield released.wait() / 0

    def quick():
        yield done.append(True)

    assert sideline.offer(stuck(), WAITING_BYTES) and not sideline.offer(quick(), 1)
    released.set()
    eventually(lambda: sideline.offer(quick(), 1))
    eventually(lambda: done)
