"""Workers read a large table in parts. Together these must give the rows that one reader gives."""

import gzip
import json
import pickle
import random
from unittest.mock import patch

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import WALKING, prepared, rows_of

import convserve
from convserve import ConvserveError
from convserve.preprocessing import preprocessor_for
from convserve.reading.options import ReadOptions
from convserve.reading.sources import Source
from convserve.reading.tables import binary, table
from convserve.reading.tables.delimited import cuts, splitting
from convserve.scoring import chunks, listing
from convserve.scoring.journal import Journal
from convserve.store.contract import SignalContract, Windows

ROWS = SignalContract(shape=(1, 4))
COUNT = 900
HEADER = "id,a,b,c,d,note"
DAMAGE = [
    *(lambda line, cell=cell: line.replace("0.5", cell, 1) for cell in ["", "nan", ".5", '"2"', '"3', '3"', "x"]),
    *(lambda line, whole=whole: whole for whole in ["", ",,,,,", "# a note", HEADER, "\ufeff" + HEADER, "\0\0\0"]),
    *(
        lambda line, note=note: line.replace("ok", note)
        for note in ['"two\nlines"', '"a,b"', '"\n\n\n"', '"x\n7,1,2,3,4,y"', '"x\n7,1,2,3,4,y\nz"', "café", '"""\n"']
    ),
    lambda line: line + ",9",
    lambda line: line.rpartition(",")[0],
    lambda line: "\n".join([",,,,,"] * 9),
    lambda line: f"Total,1,2,3,4,\n{line}",
]
TOPS = [[HEADER], ["Readings of May", "", HEADER, ",g,g,g,g,"], ["# a logger", f"# {HEADER}"], ["id,0,1,2,3,note"]]
ENDS = [[], [], [], ["", ",,,,,", ""], ["Total,,,,,"], ['9,1,2,3,4,"open']]


@pytest.fixture(scope="module", autouse=True)
def small_parts():
    with pytest.MonkeyPatch.context() as patch:
        for modules, name, value in [
            ([table, splitting, binary], "BLOCK_CELLS", 240),
            ([cuts, splitting], "MOST_LINES_IN_A_ROW", 6),
            ([cuts], "SEARCHED_LINES", 18),
            ([cuts], "PART_LINES", 30),
            ([cuts], "PART_BYTES", range(500, 1 << 20)),
            ([binary], "PART_BYTES", 2000),
            ([chunks, listing], "CHUNK_BYTES", 2000),
        ]:
            for module in modules:
                patch.setattr(module, name, value)
        yield


def lines_of_rows():
    values = random.Random(0)
    return [f"{row:04},0.5,{values.gauss(0, 9)!r},{values.gauss(0, 1):e},-{row},ok" for row in range(COUNT)]


def outcome(items):
    return [
        (item.id.rpartition("/")[2], item.kept, item.span, str(item.error or item.value.tobytes())) for item in items
    ]


def parts_that_give_the_whole(path, contract=ROWS, *, sends_bytes=False, **more):
    """Return how many parts there were. Each is pickled, as on its way to a worker."""
    source, options = Source.named(path), ReadOptions.for_model(contract, (), **more)
    files = listing.Listing.of(source, source.unlabelled_entries(), path.with_name("listing"))
    found = list(chunks.Chunker(files, options).chunks(lambda file, parts: (part.read(file) for part in parts)))
    sent = [chunk.with_its_bytes(source, options) if sends_bytes else chunk for chunk in found]
    read = (item for chunk in sent for item in pickle.loads(pickle.dumps(chunk)).read(source, options))
    items = [item for chunk in preprocessor_for(contract).stream(read) for item in chunk]
    assert outcome(items) == outcome(prepared(path, contract, **more))
    return sum(bool(chunk.part) for chunk in found)


@settings(max_examples=40)
@given(st.integers(0, 10**6))
def test_a_text_table_in_parts_gives_the_rows_of_the_whole(tmp_path_factory, seed):
    choice = (chance := random.Random(seed)).choice
    share, separator, end = choice([0.003, 0.05, 0.3]), choice(",,;\t"), choice(ENDS)
    lines = [
        choice(DAMAGE)(line) if at > 60 and chance.random() < share else line for at, line in enumerate(lines_of_rows())
    ]
    text = "\n".join([*choice(TOPS), *lines, *end]).replace(",", separator)
    text = (text.replace(".", ",") if separator == ";" else text).replace("\n", choice(["\n", "\n", "\r\n", "\r"]))
    path = tmp_path_factory.mktemp("parts") / "table.csv"
    path.write_bytes(text.encode(choice(["utf-8", "utf-8-sig", "cp1252"]), "ignore"))
    count = parts_that_give_the_whole(path, keep=choice([None, ("note",)]), sends_bytes=choice([False, True]))
    assert count > 8 or share > 0.003 or end


@pytest.mark.parametrize("separator", [",", " "])
def test_rows_without_a_header_are_named_by_their_lines(separator, tmp_path):
    lines = [separator.join(line.split(",")[1:5]) for line in lines_of_rows()]
    (path := tmp_path / "table.txt").write_text("\n".join([*lines[:500], "", "1", *lines[500:]]))
    assert parts_that_give_the_whole(path) > 8


def test_what_cannot_be_cut_is_read_by_one_reader(tmp_path):
    text = "\n".join([HEADER, *lines_of_rows()])
    (tmp_path / "packed.csv.gz").write_bytes(gzip.compress(text.encode(), 0))
    (tmp_path / "total.csv").write_text(f"{text}\nTotal,450,0,0,-404550,")
    (tmp_path / "log.csv").write_text("\n".join(["time,x", *(f"{step},{np.sin(step)}" for step in range(COUNT))]))
    assert not parts_that_give_the_whole(tmp_path / "packed.csv.gz")
    assert not parts_that_give_the_whole(tmp_path / "total.csv")
    assert not parts_that_give_the_whole(tmp_path / "log.csv", SignalContract(shape=(1, 30), windows=Windows(stride=7)))


@pytest.mark.parametrize("sends_bytes", [False, True])
@pytest.mark.parametrize("is_packed", [False, True])
def test_parquet_in_parts_gives_the_rows_of_the_whole(is_packed, sends_bytes, tmp_path):
    values = np.random.default_rng(0).normal(size=(5000, 4))
    values[700, 2] = np.nan
    columns = {"signal": values.tolist()} if is_packed else dict(zip("abcd", values.T, strict=True))
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "in.parquet", row_group_size=170)
    assert parts_that_give_the_whole(tmp_path / "in.parquet", sends_bytes=sends_bytes) > 8


@pytest.fixture
def signals(tmp_path):
    """This is a Parquet file of 40 row groups, alone in a folder."""
    signal = json.loads(WALKING.read_text())
    noisy = np.array(signal) + np.random.default_rng(0).normal(size=(200, 1, 1))
    (path := tmp_path / "in" / "signals.parquet").parent.mkdir()
    pyarrow.parquet.write_table(pyarrow.table({"signal": noisy.tolist()}), path, row_group_size=5)
    return path


def test_a_job_resumes_among_the_parts_with_other_workers(signals, store, tmp_path, capsys):
    convserve.score("motion", signals, tmp_path / "whole.csv", store=store, workers=1)
    add = Journal.add

    def add_then_fail(self, scored):
        add(self, scored)
        if self.state.chunks == 11:
            raise ConvserveError("The disk is full.")

    with patch.object(Journal, "add", add_then_fail), pytest.raises(ConvserveError, match="full"):
        convserve.score("motion", signals, tmp_path / "out.csv", store=store, workers=1)
    convserve.score("motion", signals, tmp_path / "out.csv", store=store, workers=2)
    assert "Resuming after 55 rows" in capsys.readouterr().err
    assert (tmp_path / "out.csv").read_bytes() == (tmp_path / "whole.csv").read_bytes()


def test_a_part_that_breaks_off_ends_its_file_and_no_other(signals, store, tmp_path):
    content = bytearray(signals.read_bytes())
    signals.with_name("sound.parquet").write_bytes(content)
    start = pyarrow.parquet.read_metadata(signals).row_group(20).column(0).dictionary_page_offset
    content[start : start + 40] = b"\xff" * 40
    signals.write_bytes(content)
    summary = convserve.score("motion", signals.parent, tmp_path / "out.csv", store=store, workers=1)
    assert (summary.scored, summary.errors) == (300, 1) and "The rest of the file" in summary.first_error
    assert [row["id"] for row in rows_of(tmp_path / "out.csv")][99:102] == [
        "signals.parquet:100",
        "signals.parquet",
        "sound.parquet:1",
    ]
