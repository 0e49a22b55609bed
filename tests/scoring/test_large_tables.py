"""Large tables take faster routes, which must give what the ordinary reader gives."""

import gzip
import json
import random

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import WALKING, best, npy, prepared, rows_of

import convserve
from convserve import InputError
from convserve.reading.recordings import pieces
from convserve.reading.tables import table
from convserve.reading.tables.delimited import splitting
from convserve.store.contract import SignalContract

DAMAGE = [
    *(
        lambda line, cell=cell: line.replace("0.5", cell, 1)
        for cell in ["", "nan", "+1", ".5", "[1]", '"2"', '"3', "x"]
    ),
    *(lambda line, whole=whole: whole for whole in ["", ",,,,,", "# a note", "id,0,1,2,3,note", "\ufffd"]),
    lambda line: line + ",9",
    lambda line: line.rpartition(",")[0],
    lambda line: line.replace("ok", '"two\nlines"'),
    lambda line: line.replace("ok", '"a,b"'),
    lambda line: line.replace("0.5", "1],[2", 1),
]


@pytest.fixture(scope="module")
def small_blocks():
    with pytest.MonkeyPatch.context() as patch:
        for module in (table, splitting):
            patch.setattr(module, "BLOCK_CELLS", 240)
        patch.setattr(pieces, "PIECE_STEPS", 100)
        yield


def outcome(path):
    items = prepared(path, SignalContract(shape=(1, 4)))
    return [(item.id, str(item.error) if item.error else item.value.tobytes()) for item in items]


@given(
    st.dictionaries(st.integers(210, 399), st.sampled_from(DAMAGE), max_size=3), st.sampled_from(",;\t"), st.booleans()
)
def test_lines_parsed_together_equal_lines_parsed_singly(tmp_path_factory, small_blocks, damage, separator, has_total):
    values = random.Random(0)
    lines = [f"{row:04},0.5,{values.gauss(0, 9)!r},{values.gauss(0, 1):e},-{row},ok" for row in range(400)]
    lines = ["id,0,1,2,3,note", *(damage.get(row, str)(line) for row, line in enumerate(lines))]
    text = "\n".join(lines + ["Total,1,2,3,4,"] * has_total).replace(",", separator)
    path = tmp_path_factory.mktemp("lines") / "table.csv"
    path.write_text(text.replace(".", ",") if separator == ";" else text)
    fast = outcome(path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(splitting, "_parsed_block", lambda *_: None)
        assert fast == outcome(path)
    assert len(fast) >= 400 - len(damage) and sum(isinstance(sample, str) for _, sample in fast) <= len(damage)


def test_stray_quotes_and_bytes_cost_only_their_own_rows(tmp_path):
    lines = [b"r%d,1.5,2.5,3.5,4.5" % row for row in range(300)]
    lines[100], lines[110], lines[200] = b'r100,"1.5,2,3,4', b'r110,1.5",2,3,4', b"r200,1,\xff\xfe,3,4"
    (tmp_path / "table.csv").write_bytes(b"\n".join([b"id,a,b,c,d", *lines]))
    rows = outcome(tmp_path / "table.csv")
    assert len(rows) == 300 and [at for at, (_, sample) in enumerate(rows) if isinstance(sample, str)] == [
        100,
        110,
        200,
    ]


@pytest.mark.parametrize("layout", ["one", "interleaved", "in turn", "in turn without time"])
def test_a_long_log_gives_the_windows_of_predict(layout, small_blocks, log_text, store, tmp_path):
    header, *steps = log_text(900).splitlines()
    steps[500] = steps[500].replace(",", ",x", 1)
    lines = [f"{device},{step}" for device in "ab"[: 1 + (layout != "one")] for step in steps]
    if layout == "interleaved":
        lines.sort(key=lambda line: float(line.split(",")[1]))
    lines = [f"device,{header}", *lines]
    if layout.endswith("without time"):
        lines = [",".join(line.split(",")[:1] + line.split(",")[2:]) for line in lines + lines[1:101]]
    (tmp_path / "log.csv").write_text("\n".join(lines))
    convserve.score("shakes", tmp_path / "log.csv", tmp_path / "out.csv", store=store, keep="label", workers=1)
    rows, wanted = rows_of(tmp_path / "out.csv"), list(convserve.load("shakes", store).stream(tmp_path / "log.csv"))
    assert len(rows) >= 59
    for row, (window, answer) in zip(rows, wanted, strict=True):
        assert (row["id"], int(row["start"]), int(row["end"])) == (
            window.id[-1],
            window.span.start,
            window.span.start + 30,
        )
        assert (row["label"], row["error"]) == ((answer.label, "") if answer else ("", str(window.error)))
        assert row["input_label"] == steps[window.span.start].split(",")[-1]
        if not layout.endswith("without time"):
            assert (row["start_time"], row["end_time"]) == tuple(
                steps[window.span.start + at].split(",")[0] for at in (0, 29)
            )


def test_rows_of_a_table_keep_their_ids_and_columns(small_blocks, tmp_path, flat_store):
    values = np.random.default_rng(0).normal(size=(500, 12)).round(4)
    lines = [f"{row:05},north,{','.join(map(str, signal))}" for row, signal in enumerate(values)]
    lines[300] = lines[300].replace("north,", "north,oops")
    text = "\n".join(["id,site," + ",".join(f"t{step}" for step in range(12)), *lines])
    (tmp_path / "in.csv.gz").write_bytes(gzip.compress(text.encode()))
    convserve.score("flat", tmp_path / "in.csv.gz", tmp_path / "out.csv", store=flat_store, keep=["site"], workers=1)
    rows = rows_of(tmp_path / "out.csv")
    assert [(row["id"], row["site"]) for row in rows] == [(f"{row:05}", "north") for row in range(500)]
    assert "line 302, column 't0'" in rows[300]["error"]
    labels = [best(answer) for answer in convserve.load("flat", flat_store).predict(values)]
    assert [row["label"] for row in rows] == [*labels[:300], "", *labels[301:]] and set(labels) == {"-1", "1"}

    pyarrow.parquet.write_table(
        pyarrow.table({f"t{at}": values[:, at] for at in range(11, -1, -1)}), tmp_path / "in.pq"
    )
    convserve.score("flat", tmp_path / "in.pq", tmp_path / "second.csv", store=flat_store, workers=1)
    assert [row["label"] for row in rows_of(tmp_path / "second.csv")] == labels
    with pytest.raises(InputError, match="--keep place matches no column"):
        convserve.score("flat", tmp_path / "in.pq", tmp_path / "third.csv", store=flat_store, keep="place")


def wide_lines(count):
    return [f"r{row}," + ",".join(f"{np.sin(row + step):.3f}" for step in range(12)) for row in range(count)]


WIDE_HEADER = "id," + ",".join(f"t{step}" for step in range(12))


@pytest.mark.parametrize("count", [1, 60])
@pytest.mark.parametrize("bad", ["a" + ",NaN" * 12, "a" + "," * 12, "a" + ",#N/A" * 12, "a" + ",ERR" * 12, "a,1,2"])
def test_bad_rows_under_the_header_are_not_taken_for_units(bad, count, flat_store, tmp_path):
    (tmp_path / "in.csv").write_text("\n".join([WIDE_HEADER, *[bad] * count, *wide_lines(9), "---" + ",1" * 12]))
    summary = convserve.score("flat", tmp_path / "in.csv", tmp_path / "out.csv", store=flat_store)
    assert (summary.scored, summary.errors) == (10, count)


@pytest.mark.parametrize("name", ["in.csv.gz", "in.npy"])
def test_a_file_that_breaks_off_keeps_its_earlier_rows(name, flat_store, tmp_path):
    text = "\n".join([WIDE_HEADER, *wide_lines(9000)]).encode()
    whole = gzip.compress(text) if name.endswith("gz") else npy(np.ones((9000, 12)))
    (tmp_path / name).write_bytes(whole[:-50])
    summary = convserve.score("flat", tmp_path / name, tmp_path / "out.csv", store=flat_store, workers=1)
    assert summary.scored > 8000 and summary.errors == 1 and "rest of the file" in summary.first_error


@pytest.mark.parametrize("suffix", ["json", "jsonl"])
@pytest.mark.parametrize("bad", [None, "junk", {"id": "a", "x": None}, {"error": "timeout", "codes": [1, 2]}])
def test_bad_json_items_fail_alone(suffix, bad, store, tmp_path):
    signal = json.loads(WALKING.read_text())
    signal = signal["data"] if isinstance(signal, dict) else signal
    items = [bad] * 6 + [{"id": f"r{row}", "x": signal} for row in range(14)]
    (tmp_path / f"in.{suffix}").write_text(json.dumps(items) if suffix == "json" else "\n".join(map(json.dumps, items)))
    summary = convserve.score("motion", tmp_path / f"in.{suffix}", tmp_path / "out.csv", store=store)
    assert (summary.scored, summary.errors, rows_of(tmp_path / "out.csv")[-1]["id"]) == (14, 6, "r13")
