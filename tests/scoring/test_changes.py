"""A job stops when its input changes or goes away, and only a fault of a sample becomes a row."""

import json
import os
import threading

import pytest
from moto.server import DomainDispatcherApplication, create_backend_app
from support import SEVEN, WALKING, rows_of
from werkzeug.serving import make_server

import convserve
from convserve import ConvserveError
from convserve.reading import uris
from convserve.scoring import chunks
from convserve.scoring.journal import Journal


@pytest.mark.parametrize("change", ["cut", "overwritten", "deleted"])
@pytest.mark.parametrize("in_a_folder", [False, True])
def test_an_input_that_changes_gives_no_output(change, in_a_folder, store, tmp_path, monkeypatch):
    (path := tmp_path / "in" / "rows.jsonl").parent.mkdir()
    line = json.dumps({"data": json.loads(WALKING.read_text())}) + "\n"
    path.write_text(line * 2000)
    monkeypatch.setattr("convserve.reading.tables.table.BLOCK_CELLS", 200)
    add = Journal.add

    def add_then_change(self, scored):
        add(self, scored)
        if self.state.chunks == 1:
            os.truncate(path, 100 * len(line)) if change == "cut" else None
            path.write_text(line.replace("1", "2") * 2000) if change == "overwritten" else None
            path.unlink() if change == "deleted" else None

    monkeypatch.setattr(Journal, "add", add_then_change)
    with pytest.raises(ConvserveError, match="changed while"):
        convserve.score("motion", path.parent if in_a_folder else path, tmp_path / "out.csv", store=store, workers=1)
    assert not (tmp_path / "out.csv").exists()


@pytest.fixture
def bucket(monkeypatch):
    """A bucket of 40 pictures on loopback. It refuses every read of an object once `left` is used up."""
    for name, value in {"ACCESS_KEY_ID": "a", "SECRET_ACCESS_KEY": "b", "EC2_METADATA_DISABLED": "true"}.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    s3, left = DomainDispatcherApplication(create_backend_app), [1000]

    def expiring(request, respond):
        left[0] -= request["REQUEST_METHOD"] == "GET" and request["PATH_INFO"].endswith(".png")
        if left[0] >= 0:
            return s3(request, respond)
        respond("400 Bad Request", [])
        return [b"<Error><Code>ExpiredToken</Code></Error>"]

    server = make_server("127.0.0.1", 0, expiring, threaded=True)
    threading.Thread(target=server.serve_forever).start()
    uri = (
        f"s3://photos?region=us-east-1&scheme=http&endpoint_override=127.0.0.1:{server.port}&allow_bucket_creation=true"
    )
    storage, _ = uris.locate(uri)
    storage._filesystem.fs.create_dir("photos")
    for index in range(40):
        storage._filesystem.pipe_file(f"photos/{index:02}.png", SEVEN.read_bytes())
    yield uri, left
    server.shutdown()


def test_an_expired_key_stops_the_job_and_keeps_its_progress(bucket, store, tmp_path, monkeypatch, capsys):
    (uri, left), output = bucket, tmp_path / "out.csv"
    monkeypatch.setattr(chunks, "CHUNK_ITEMS", 4)
    left[0] = 10
    with pytest.raises(ConvserveError, match=r"Cannot read photos/10\.png"):
        convserve.score("digits", uri, output, store=store, workers=1)
    assert not output.exists()
    left[0] = 1000
    convserve.score("digits", uri, output, store=store, workers=1)
    assert "Resuming after 8 rows" in capsys.readouterr().err
    assert [row["label"] for row in rows_of(output)] == ["7"] * 40
