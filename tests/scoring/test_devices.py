"""The choice between the cores and a GPU, with a clock and a GPU that are stand-ins."""

import pytest
from support import rows_of

import convserve
from convserve.scoring import devices, job


@pytest.mark.parametrize(
    ("samples", "workers", "on_gpu", "expected"),
    [(1e3, 2, None, False), (1e7, 64, None, False), (1e7, 2, 1e-4, True), (1e7, 2, 1e-3, False)],
)
def test_the_gpu_is_taken_only_where_it_wins(samples, workers, on_gpu, expected, digits, monkeypatch):
    """A batch takes 2 ms on a core and 0.1 ms to hand over. None says that the GPU must not even be started."""
    times, scorer = iter([2e-3, 1e-4, on_gpu]), digits
    monkeypatch.setattr(devices, "_seconds", lambda run: next(times))
    start_gpu = (lambda: scorer) if on_gpu else pytest.fail
    assert devices.gpu_is_faster(scorer, start_gpu, samples, workers) is expected


def test_a_small_job_stays_on_the_cores_beside_a_gpu(store, log_text, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "has_a_gpu", lambda: True)
    (tmp_path / "log.csv").write_text(log_text(300))
    summary = convserve.score("shakes", tmp_path / "log.csv", tmp_path / "out.csv", store=store, keep="label")
    assert summary.scored == len(rows_of(tmp_path / "out.csv")) > 9
