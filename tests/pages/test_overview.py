"""What the server tells the playground of an input."""

import numpy as np
import pytest
import requests
from support import npy, rows_of

from convserve.reading.recordings.pieces import PIECE_STEPS


def overview(server, body, model="shakes"):
    reply = requests.post(f"{server.url}/playground/{model}", body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def test_the_timeline_is_that_of_a_scoring_job(server, store, cli, faulty_log, tmp_path):
    (tmp_path / "log.csv").write_text(faulty_log)
    cli("score", "shakes", "log.csv", "--output", "states.csv", "--segments", "--store", store, "--workers", 1)
    told = overview(server, faulty_log)
    [recording] = told["recordings"]
    stretches = [(str(each["start"]), each["end_time"], each.get("label", "")) for each in recording["stretches"]]
    assert stretches == [(row["start"], row["end_time"], row["label"]) for row in rows_of(tmp_path / "states.csv")]
    assert told["parts"] == requests.post(f"{server.url}/predictions/shakes?details=true", faulty_log).json()
    assert recording["low"][0][400] is None and recording["times"][400] == "8.000"


def test_a_log_that_is_read_in_pieces_keeps_its_spike_and_its_gap(server):
    steps = 2 * PIECE_STEPS + 1000
    rows = [f"{step / 50 + 60 * (step >= 70_000):.2f},{99 * (step == 90_001)},0,0" for step in range(steps)]
    [recording] = overview(server, "\n".join(["time,x,y,z", *rows]))["recordings"]
    highest, points = np.argmax(recording["high"][0]), len(recording["times"])
    assert (recording["steps"], recording["gaps"], recording["high"][0][highest]) == (steps, [70_000], 99)
    assert highest == 90_001 * points // steps
    assert float(recording["times"][highest]) == pytest.approx(90_001 / 50 + 60, abs=steps / points / 50)


def test_each_recording_of_a_request_has_its_own_timeline(server, log_text):
    header, *rows = log_text(45).splitlines()
    batch = np.random.default_rng(0).normal(0, 0.1, (2, 3, 45))
    for body in (npy(batch), str(batch.tolist())):
        assert [each["parts"] for each in overview(server, body)["recordings"]] == [[0, 1], [2, 3]]
    assert overview(server, npy(batch[..., :30]))["recordings"] == []
    table = "\n".join([f"id,{header}", *(f"a,{row}" for row in rows), *(f"b,{row}" for row in rows[:30])])
    assert [each["steps"] for each in overview(server, table)["recordings"]] == [45, 30]


def test_one_window_is_explained_as_it_is_among_all(server, faulty_log):
    url = f"{server.url}/explanations/shakes"
    every, one = requests.post(url, faulty_log).json(), requests.post(f"{url}?sample=12", faulty_log).json()
    assert one["input"] == every[12]["input"]
    assert one["importance"] == pytest.approx(every[12]["importance"], abs=1e-3)
    for sample, cause in [(26, "line 402"), (39, "There is no sample 39"), (-1, "a whole number from 0")]:
        refusal = requests.post(f"{url}?sample={sample}", faulty_log)
        assert refusal.status_code == 400 and cause in refusal.json()["message"]
