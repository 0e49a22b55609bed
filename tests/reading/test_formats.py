"""Whatever one command reads, all do."""

import gzip
import json
import os
import re
import shutil

import numpy as np
import pytest
from support import SEVEN, WALKING, assert_same, encoded, rows_of

import convserve
from convserve.reading import formats
from convserve.reading.arrays import read_array


def test_a_new_format_needs_only_a_reader_and_a_row(monkeypatch, motion, store, tmp_path):
    def read_motion(content, item, options):
        return read_array(np.frombuffer(content, "<f8", offset=8).reshape(6, -1), item, options)

    table = [*formats.FORMATS, formats.Format("motion", rb"MOTION\0\0", read_motion)]
    monkeypatch.setattr(formats, "FORMATS", table)
    monkeypatch.setattr(formats, "SIGNATURES", formats.signatures_of(table))
    content, expected = b"MOTION\0\0" + np.array(json.loads(WALKING.read_text())).tobytes(), motion.predict(WALKING)
    (tmp_path / "walk.bin.gz").write_bytes(gzip.compress(content))
    assert_same(motion.predict(content), expected)
    assert_same(motion.predict(tmp_path / "walk.bin.gz"), expected)
    convserve.score("motion", tmp_path / "walk.bin.gz", tmp_path / "out.csv", store=store)
    assert [row["label"] for row in rows_of(tmp_path / "out.csv")] == [next(iter(expected))]


@pytest.mark.parametrize("form", ["zip", "gztar", "uri"])
def test_archives_and_uris_train_evaluate_and_predict(form, cli, tmp_path):
    for split, count in [("train", 12), ("test", 3)]:
        for label, level in [("dark", 20), ("light", 200)]:
            (folder := tmp_path / "in/pictures" / split / label).mkdir(parents=True)
            for index in range(count):
                pixels = np.random.default_rng([count, index]).integers(level, level + 40, (8, 8), np.uint8)
                (folder / f"{index}.png").write_bytes(encoded(pixels))
    source = (tmp_path / "in").as_uri() if form == "uri" else shutil.make_archive("all", form, tmp_path / "in")
    status, out, _ = cli("train", source, "--name", "m", "--arch", "linear", "--epochs", 30)
    assert status == 0 and "'dark' 12, 'light' 12" in out
    figures = json.loads(cli("evaluate", "m", source, "--json")[1])
    assert (figures["samples"], figures["accuracy"], figures["seen_in_training"]) == (6, 1, 0)
    lines = list(map(json.loads, cli("predict", "m", source)[1].splitlines()))
    assert len(lines) == 30 and all(re.search(rf"pictures/\w+/{line['label']}/\d+\.png$", line["id"]) for line in lines)


def test_a_compressed_log_gives_the_answers_of_the_plain_one(cli, store, log_text, tmp_path):
    (tmp_path / "log.csv").write_text(log_text())
    (tmp_path / "log.csv.gz").write_bytes(gzip.compress(log_text().encode()))
    for command in ("predict", "evaluate"):
        plain, packed = (cli(command, "shakes", name, "--store", store) for name in ("log.csv", "log.csv.gz"))
        assert plain[0] == packed[0] == 0 and plain[1] == packed[1].replace(".gz", "")


def test_ids_in_a_json_array_name_the_rows_in_every_command(cli, store, tmp_path):
    signal = json.loads(WALKING.read_text())
    (tmp_path / "in.json").write_text(json.dumps([{"id": name, "data": signal} for name in ("a", "b")]))
    lines = cli("predict", "motion", "in.json", "--store", store)[1].splitlines()
    assert [json.loads(line)["id"] for line in lines] == ["in.json:a", "in.json:b"]
    cli("score", "motion", "in.json", "--output", "out.csv", "--store", store)
    assert [row["id"] for row in rows_of(tmp_path / "out.csv")] == ["a", "b"]


def test_predict_reads_a_pipe(digits):
    ours, theirs = os.pipe()
    os.write(theirs, SEVEN.read_bytes())
    os.close(theirs)
    assert_same(digits.predict(f"/dev/fd/{ours}"), digits.predict(SEVEN))
    os.close(ours)
