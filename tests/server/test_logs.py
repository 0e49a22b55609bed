import json
from collections import deque

from convserve.server.telemetry import logs


def test_requests_left_out_while_the_reader_stalls_are_counted(capfd, monkeypatch):
    monkeypatch.setattr(logs, "MOST_PENDING", 3)
    monkeypatch.setattr(logs, "_pending", deque())  # Earlier tests in this process may have left lines.

    def log_two():
        logs.log_requests([b"a", b"b"], [1, 1], [2, 2], [0.001, 0.002], "POST", '/%s"\n', ("m", "1"), 200, None)

    for _ in range(5):
        log_two()
    logs.flush()
    log_two()
    logs.flush()
    lines = [json.loads(line) for line in capfd.readouterr().err.splitlines()]
    assert lines.pop(4)["requests_left_out"] == 6
    assert [(line["path"], line["microseconds"]) for line in lines] == [('/%s"\n', 1000), ('/%s"\n', 2000)] * 3
