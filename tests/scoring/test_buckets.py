"""Scoring from and into a real S3 server."""

import csv
import io
import json
import threading

import pytest
from buckets import proxy
from support import SEVEN, WALKING, rows_of

import convserve
from convserve import ConvserveError
from convserve.reading import uris
from convserve.scoring import listing

PICTURES = {f"in/{index:02}.png": SEVEN.read_bytes() for index in range(40)}
MANY_PARTS = bytes(range(256)) * 80_000


@pytest.mark.parametrize(
    ("model", "file", "path"), [("digits", SEVEN, "in"), ("digits", SEVEN, "in/*.png"), ("motion", WALKING, "in")]
)
def test_many_objects_are_read_at_once(bucket, store, tmp_path, model, file, path):
    names = [f"{index:02}{file.suffix}" for index in range(16)]
    bucket.fill({f"in/{name}": file.read_bytes() for name in names})
    eight_together = threading.Barrier(8, timeout=20)

    def wait_for_others(method, target):
        if target.rpartition("/")[2] in names:
            eight_together.wait()

    with proxy(bucket.port, wait_for_others) as port:
        summary = convserve.score(model, bucket.uri(path, port), tmp_path / "out.csv", store=store, workers=1)
    assert (summary.scored, summary.errors) == (16, 0)
    assert [row["id"] for row in rows_of(tmp_path / "out.csv")] == names


def test_a_large_table_in_a_folder_is_not_taken_for_one_that_changed(bucket, store, tmp_path):
    line = json.dumps({"data": json.loads(WALKING.read_text())}) + "\n"
    bucket.fill({"in/rows.jsonl": line * 300})
    assert convserve.score("motion", bucket.uri("in"), tmp_path / "out.csv", store=store, workers=1).scored == 300


def test_an_expired_key_stops_the_job_and_keeps_its_progress(bucket, store, tmp_path, monkeypatch, capsys):
    bucket.fill(PICTURES)
    monkeypatch.setattr(listing, "CHUNK_ITEMS", 4)
    output, refused = tmp_path / "out.csv", {f"/{bucket.name}/{path}" for path in list(PICTURES)[10:]}
    with proxy(bucket.port, lambda method, target: target in refused and "ExpiredToken") as port:
        with pytest.raises(ConvserveError, match=r"Cannot read \w+/in/10\.png"):
            convserve.score("digits", bucket.uri("in", port), output, store=store, workers=1)
        assert not output.exists()
        refused.clear()
        convserve.score("digits", bucket.uri("in", port), output, store=store, workers=1)
    assert "Resuming after 8 rows" in capsys.readouterr().err
    assert [row["label"] for row in rows_of(output)] == ["7"] * 40


def test_the_output_needs_no_right_to_delete(bucket, store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in bucket.variables_allowing("ListBucket", "GetObject", "PutObject").items():
        monkeypatch.setenv(name, value)
    output = bucket.uri("out/a b.csv", keys="") + "&allow_bucket_creation=true"
    convserve.score("digits", SEVEN, output, store=store)
    assert bucket.paths() == ["out/a b.csv"]
    assert [row["label"] for row in csv.DictReader(io.StringIO(bucket.read("out/a b.csv").decode()))] == ["7"]


def test_a_large_output_goes_in_parts_and_appears_whole_or_not_at_all(bucket, tmp_path):
    (tmp_path / "rows").write_bytes(MANY_PARTS)
    bucket.fill({"out.csv": b"earlier"})
    with (
        proxy(bucket.port, lambda method, target: "partNumber=2" in target and "ExpiredToken") as port,
        pytest.raises(ConvserveError, match=r"Cannot write s3://\w+/out.csv: S3 answered ExpiredToken"),
    ):
        uris.upload(tmp_path / "rows", bucket.uri("out.csv", port))
    assert bucket.read("out.csv") == b"earlier"
    uris.upload(tmp_path / "rows", bucket.uri("out.csv"))
    assert bucket.paths() == ["out.csv"] and bucket.read("out.csv") == MANY_PARTS
