"""What happened when."""

import numpy as np
import pyarrow.parquet
import pytest
import requests
from hypothesis import given
from hypothesis import strategies as st
from support import rows_of

import convserve
from convserve import InputError
from convserve.answers import Answers
from convserve.items import Item, Span
from convserve.preprocessing import preprocessor_for
from convserve.reading.formats import read_item
from convserve.reading.options import ReadOptions
from convserve.segments import noted, segments
from convserve.store.contract import SignalContract, Windows


def stretches(states, least=2):
    """A letter is a window of ten steps that is sure of it, and ! one that failed."""
    items = [
        Item("log", error=InputError("bad") if state == "!" else None, span=Span(10 * at, 10 * at + 10))
        for at, state in enumerate(states)
    ]
    probabilities = np.eye(3)[["abc".index(state) for state in states if state != "!"]].reshape(-1, 3)
    found = segments(noted(items, Answers("abc", probabilities)).splitlines(), least)
    return [(item.span.start, item.span.end, "!" if item.error else "abc"[mean.argmax()]) for item, mean in found]


def test_one_odd_window_does_not_split_a_stretch():
    assert stretches("baaacaaabbb!!bb") == [(0, 80, "a"), (80, 110, "b"), (110, 130, "!"), (130, 150, "b")]


@given(st.text("abc!", min_size=1, max_size=40), st.integers(2, 4))
def test_stretches_cover_every_step_once_and_failures_stay_failures(states, least):
    found = stretches(states, least)
    assert [start for start, _, _ in found] == [0, *(end for _, end, _ in found[:-1])] and found[-1][1] == 10 * len(
        states
    )
    assert [state == "!" for start, end, state in found for _ in range(start, end, 10)] == [s == "!" for s in states]


def test_a_log_gives_its_states_its_failures_and_its_remainder(cli, store, log_text, tmp_path):
    header, *lines = log_text(610).splitlines()
    lines[380] = lines[380].replace(",", ",x", 1)
    (tmp_path / "log.csv").write_text("\n".join([header, *lines]))
    status = cli(
        "score", "shakes", "log.csv", "--output", "out.csv", "--segments", "--max-errors", 2, "--store", store
    )[0]
    rows = rows_of(tmp_path / "out.csv")
    assert status == 0 and [row["label"] for row in rows] == ["rest", "shake", "rest", "", "rest", "shake", ""]
    assert [row["start"] for row in rows] == ["0", *(row["end"] for row in rows[:-1])] and rows[-1]["end"] == "610"
    assert [int(rows[at]["start"]) for at in (1, 2, 5)] == pytest.approx([150, 300, 450], abs=10)
    assert "line 382" in rows[3]["error"] and "too few" in rows[-1]["error"] and float(rows[0]["probability"]) > 0.8
    for row in rows:
        times = [lines[step].partition(",")[0] for step in (int(row["start"]), int(row["end"]) - 1)]
        assert [row["start_time"], row["end_time"]] == times
    with pytest.raises(InputError, match="--window"):
        convserve.score("motion", tmp_path / "log.csv", tmp_path / "other.parquet", store=store, segments=True)


def test_details_give_each_windows_position(server, store, log_text):
    content = log_text(60).replace("\n1.100,", "\n1.100,x").encode()
    reply = requests.post(f"{server.url}/predictions/shakes?details=true&top_k=1", content).json()
    assert reply[1] == {
        "label": "rest",
        "probabilities": {"rest": pytest.approx(1, abs=0.2)},
        "unfamiliar": False,
        **{"start": 15, "end": 45, "start_time": "0.300", "end_time": "0.880"},
    }
    assert reply[2]["start"] == 30 and "line 57" in reply[2]["error"]
    assert convserve.load("shakes", store).predict(content, details=True)[2] == reply[2]


def test_a_stretch_ends_at_a_gap_that_falls_between_two_windows():
    contract = SignalContract(shape=(1, 10), windows=Windows(stride=10))
    log = "time,x\n" + "".join(f"{step + 1000 * (step >= 30)},0.5\n" for step in range(60))
    options = ReadOptions.for_model(contract, ("a", "b"))
    [items] = preprocessor_for(contract).stream(read_item(Item("log", log.encode()), options))
    found = segments(noted(items, Answers("ab", np.eye(2)[[0] * 6])).splitlines(), 2)
    assert [item.span[:4] for item, _ in found] == [(0, 30, "0", "29"), (30, 60, "1030", "1059")]


def test_parquet_has_the_rows_of_csv_with_the_kept_cells(store, log_text, tmp_path):
    header, *lines = log_text(310).splitlines()
    log = [f"site,{header}", *(f"s{step // 100},{line}" for step, line in enumerate(lines))]
    (tmp_path / "log.csv").write_text("\n".join(log))
    for name in ("out.csv", "out.parquet"):
        convserve.score(
            "shakes", tmp_path / "log.csv", tmp_path / name, store=store, segments=True, keep="site", workers=1
        )
    rows = pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pylist()
    assert [(str(row["start"]), row["label"] or "", row["site"]) for row in rows] == [
        (row["start"], row["label"], row["site"]) for row in rows_of(tmp_path / "out.csv")
    ]
    assert [row["site"] for row in rows[:2]] == ["s0", "s1"]
