"""Files as training reads them, and as the trained model reads them again."""

import gzip
import io
import json
import struct
from datetime import datetime, timedelta

import numpy as np
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from convserve.training.data.dataset import gather
from convserve.training.options import Options
from rich.console import Console
from support import encoded, prepared, tensor

from convserve.errors import InputError
from convserve.reading.options import TableFlags

RANDOM = np.random.default_rng(0)
WIDE = RANDOM.normal(size=(12, 20)).round(4)
LABELS = ["007", "walk"] * 6
HEADER = ["id", *(f"t{step}" for step in range(20)), "label"]
ROWS = [[f"r{index}", *row, label] for index, (row, label) in enumerate(zip(WIDE.tolist(), LABELS, strict=True))]
RECORDINGS = RANDOM.normal(size=(12, 3, 10)).round(4)


def text(rows, separator=","):
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def gathered(path, output=None, **options):
    return gather(path, Options(**options), Console(file=output or io.StringIO(), soft_wrap=True))


def check(path, samples, labels, same_file_evaluates=True, **options):
    data = gathered(path, **options)
    np.testing.assert_array_equal(data.samples, np.float32(samples))
    assert [data.labels[target] for target in data.targets] == labels
    if same_file_evaluates:
        flags = Options(**options).table if path.suffix == ".npy" else TableFlags()
        items = prepared(path, data.contract, data.labels, flags=flags, labelled=True, split="train")
        np.testing.assert_array_equal([item.value for item in items], data.samples)
        assert [item.label for item in items] == labels
    return data


CLEAN = text([HEADER, *ROWS])
SAVED = {
    "clean": CLEAN,
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "blank rows": "\n" + CLEAN.replace("\n", "\n,,,\n\n"),
    "title": "Sensor export, week 2\nRate,50\n\n" + CLEAN,
    "padded title": "Sensor export" + "," * 21 + "\n" + CLEAN,
    "upper case": text([map(str.upper, HEADER), *ROWS]),
    "units row": text([HEADER, ["", *["m/s2"] * 20, ""], *ROWS]),
    "total row": CLEAN + text([["Total", *WIDE.sum(0), ""]]),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "joined": text([HEADER, *ROWS[:6], HEADER, *ROWS[6:]]),
    "pandas": text([["", *range(20), "label"], *([i, *row[1:]] for i, row in enumerate(ROWS))]),
    "remarks": text([[*HEADER, "Remarks"], *([*row, "checked"] for row in ROWS)]),
    "label last": text(row[1:] for row in ROWS),
    "label first": text([row[-1], *row[1:-1]] for row in ROWS),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_wide_table_however_it_was_saved(tmp_path, how):
    check(write(tmp_path / "table.csv", SAVED[how]), WIDE[:, None], LABELS)


def test_a_wide_table_in_other_formats(tmp_path):
    objects = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
    packed = [{"label": label, "signal": row} for label, row in zip(LABELS, WIDE.tolist(), strict=True)]
    write(tmp_path / "a.jsonl", "\n".join(map(json.dumps, objects)))
    write(tmp_path / "b.jsonl", "\n".join(map(json.dumps, packed)))
    write(tmp_path / "a.json", json.dumps(objects))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(objects), tmp_path / "a.parquet")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(packed), tmp_path / "b.parquet")
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet()
    for row in [["Export"], [], HEADER, *ROWS]:
        sheet.append(row)
    book.save(tmp_path / "a.xlsx")
    np.savez(tmp_path / "a.npz", X=WIDE, y=LABELS)
    cases = (f"{','.join(map(str, row))}:{label}\n" for row, label in zip(WIDE, LABELS, strict=True))
    write(tmp_path / "a.ts", "# about\n@classLabel true 007 walk\n@data\n" + "".join(cases))
    for file in sorted(tmp_path.iterdir()):
        check(file, WIDE[:, None], LABELS)


def test_numeric_labels(tmp_path):
    table = np.column_stack([[-1, 2] * 6, WIDE])
    np.savetxt(tmp_path / "ucr.txt", table, "%16.7e")
    for name, array in {"table": table, "x": WIDE, "y": table[:, 0]}.items():
        np.save(tmp_path / name, array)
    check(tmp_path / "ucr.txt", WIDE[:, None], ["-1", "2"] * 6)
    check(tmp_path / "table.npy", WIDE[:, None], ["-1", "2"] * 6, label="0")
    check(tmp_path / "x.npy", WIDE[:, None], ["-1", "2"] * 6, label=str(tmp_path / "y.npy"))


def test_recordings_by_folder_and_by_column(tmp_path):
    order = np.argsort(LABELS, kind="stable")
    long = []
    for index, (recording, label) in enumerate(zip(RECORDINGS, LABELS, strict=True)):
        steps = [[step / 10, *values] for step, values in enumerate(recording.T.tolist())]
        columns = [0, 1, 2, 3] if index % 3 else [3, 2, 0, 1]
        rows = [[row[column] for column in columns] for row in [["Time (s)", "x", "y", "z"], *steps]]
        write(
            tmp_path / "csv" / label / f"{index:02}.csv", text(rows if index else [["Time (s)", "x", "y", "z"], *steps])
        )
        (tmp_path / "npy" / label).mkdir(parents=True, exist_ok=True)
        np.save(tmp_path / "npy" / label / f"{index:02}.npy", recording.T)
        long += [[index, *step, label] for step in steps]
    for folder in ("csv", "npy"):
        check(tmp_path / folder, RECORDINGS[order], sorted(LABELS))
    header = ["series_id", "t", "x", "y", "z", "activity"]
    data = check(write(tmp_path / "long.csv", text([header, *long])), RECORDINGS, LABELS)
    assert data.contract.columns.features == ("x", "y", "z") and data.contract.time_step == 0.1
    check(write(tmp_path / "mixed.csv", text([header, *sorted(long, key=lambda row: row[1])])), RECORDINGS, LABELS)
    bare = write(tmp_path / "bare.csv", text(long))
    check(bare, RECORDINGS[:, [2, 0]], LABELS, id="0", time="1", label="-1", channels="4,2")


def test_windows_never_cross_a_file_a_label_or_a_gap(tmp_path):
    start, piece = datetime(2026, 1, 1), 0
    for name in ("a", "b"):
        rows = [["timestamp", "piece", "noise", "label"]]
        for label, pause in [("sit", 0), ("run", 0), ("run", 60), ("sit", 0)]:
            start += timedelta(seconds=pause)
            for _ in range(25):
                start += timedelta(milliseconds=20)
                rows.append([start.isoformat(), piece, RANDOM.normal(), label])
            piece += 1
        write(tmp_path / f"{name}.csv", text(rows))
    data = gathered(tmp_path, window=10, stride=5, channels="piece,noise")
    assert data.samples.shape == (32, 2, 10)
    assert not np.ptp(data.samples[:, 0], axis=1).any()
    assert (data.contract.windows.stride, data.contract.time_step) == (5, 0.02)


def test_variable_lengths_train_and_one_cut_row_does_not_count(tmp_path):
    rows = [[index % 2 + 1, *row[: 20 - index], *["NaN"] * index] for index, row in enumerate(WIDE.tolist())]
    data = gathered(write(tmp_path / "varied.tsv", text(rows, "\t")))
    assert data.contract.variable_length.fit == "resample"
    np.testing.assert_array_equal(data.samples[:, 0, -1], np.float32([WIDE[i, 19 - i] for i in range(12)]))
    output = io.StringIO()
    whole = text([index % 2 + 1, *row] for index, row in enumerate(WIDE.tolist()))
    data = gathered(write(tmp_path / "cut.csv", whole[:-60]), output)
    assert data.contract.variable_length is None and len(data.samples) == 11 and "cut.csv:12" in output.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("id,", "n,").replace("\nr", "\n"), "'n' counts upwards.*--id"),
        (CLEAN.replace("id,", "who,"), "'who' holds text.*--id"),
        (CLEAN.replace("label", "kind").replace("007", "1").replace("walk", "2"), "--label"),
        (CLEAN.replace("t19", "class"), "--label"),
        (text([["x", "y", "label"], *([*row[:2], "ab"[i // 6]] for i, row in enumerate(WIDE))]), "--window"),
        (CLEAN.replace("walk", "007"), "two classes"),
        (CLEAN.replace("walk", "Walk", 1), "spelled in two ways"),
        (text([HEADER]), "no rows"),
        (CLEAN.encode("utf-16"), "UTF-8"),
    ],
    ids=lambda value: value if len(value) < 40 else "",
)
def test_an_ambiguous_table_names_the_remedy(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        gathered(write(tmp_path / "table.csv", content))


@pytest.mark.parametrize("zipped", [False, True])
def test_idx_folders_have_two_splits(tmp_path, zipped):
    pixels = RANDOM.integers(0, 256, (12, 9, 11), np.uint8)
    for split, count in [("train", 12), ("t10k", 4)]:
        files = {"images-idx3": struct.pack(">4I", 0x803, count, 9, 11) + pixels[:count].tobytes()}
        files["labels-idx1"] = struct.pack(">2I", 0x801, count) + bytes([0, 1] * (count // 2))
        for name, content in files.items():
            write(tmp_path / f"{split}-{name}-ubyte{'.gz' * zipped}", gzip.compress(content) if zipped else content)
    data = check(tmp_path, pixels[:, None] / np.float32(255), ["0", "1"] * 6)
    assert len(prepared(tmp_path, data.contract, labelled=True)) == 4


def test_a_folder_of_photos(tmp_path):
    for label in ("1", "10", "2"):
        for index in range(5):
            photo = RANDOM.integers(0, 256, (300 + 10 * index, 400, 3), np.uint8)
            write(tmp_path / label / ("day 2" if index % 2 else "") / f"{index}.JPG", encoded(photo, "JPEG"))
    for clutter in ("1/.DS_Store", "1/._0.JPG", "2/Thumbs.db", ".cache/a.png", "README.md"):
        write(tmp_path / clutter, b"\0junk")
    write(tmp_path / "2" / "broken.jpg", (tmp_path / "2" / "0.JPG").read_bytes()[:5000])
    output = io.StringIO()
    data = gathered(tmp_path, output)
    assert data.labels == ("1", "10", "2") and data.samples.shape == (15, 3, 64, 64)
    assert "'10' 5" in output.getvalue() and "Skipped 1:" in output.getvalue() and "broken.jpg" in output.getvalue()
    assert gathered(tmp_path, size="20x30", fit="crop").contract.model_dump(include={"shape", "fit"}) == {
        "shape": (3, 20, 30),
        "fit": "crop",
    }
    write(tmp_path / "2" / "phone.heic", b"\0\0\0\x18ftypheic" + bytes(40))
    with pytest.raises(InputError, match="2 of the 7 samples of class '2'"):
        gathered(tmp_path)


@pytest.mark.parametrize("names", [("train.csv", "test.csv"), ("seg_train/a.csv", "seg_test/a.csv")])
def test_a_test_split_is_never_trained_on(tmp_path, names):
    write(tmp_path / names[0], CLEAN)
    write(tmp_path / names[1], text([HEADER, *ROWS[:4]]))
    write(tmp_path / names[1].replace("test", "submission"), text([HEADER, *ROWS[:2]]))
    data = check(tmp_path, WIDE[:, None], LABELS)
    assert len(prepared(tmp_path, data.contract, labelled=True)) == 4


def test_headerless_tables_keep_their_trained_layout(tmp_path):
    pixels = np.column_stack([np.zeros(12), RANDOM.integers(2, 255, (12, 14)), np.zeros(12)]).astype(int)
    rows = [[index % 2, *row] for index, row in enumerate(pixels)]
    images = pixels.reshape(12, 1, 4, 4).astype(np.float32) / 255
    data = check(write(tmp_path / "flat.csv", text(rows)), images, ["0", "1"] * 6, label="0", size="4x4")
    for table in (rows, pixels):
        np.testing.assert_array_equal(tensor(text(table).encode(), data.contract), images)

    log = [[step / 10, *RANDOM.normal(size=3), "ab"[step // 20]] for step in range(40)]
    data = gathered(write(tmp_path / "log.csv", text(log)), time="0", label="4", channels="3,2,1", window=10)
    np.testing.assert_array_equal(tensor(text(row[:4] for row in log).encode(), data.contract), data.samples)
    items = prepared(tmp_path / "log.csv", data.contract, flags=TableFlags(time="0", label="4"), labelled=True)
    np.testing.assert_array_equal(items[0].value, data.samples[0])


def log_with(header, extra):
    rows = [[*extra(step), step // 25, round(RANDOM.normal(), 3), "ab"[step // 25 % 2]] for step in range(100)]
    return text([header.split(","), *rows])


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("activityID", lambda step: step // 25 % 2),
        ("packet_id", lambda step: step % 4),
        ("ms", lambda step: step // 5 * 100 + step % 5),
        ("time", lambda step: f"0 days 00:00:{step / 50:09.6f}"),
        ("time", lambda step: f"{(step + 550) // 600}:{(step + 550) % 600 / 10:04.1f}"),
        (
            "timestamp",
            lambda step: (datetime(2026, 1, 31, 12, 59, 20) + timedelta(seconds=step)).strftime("%m/%d/%Y %I:%M:%S %p"),
        ),
    ],
)
def test_ids_and_clocks_leave_the_windows_whole(tmp_path, name, cell):
    log = write(tmp_path / "log.csv", log_with(f"{name},bout,x,label", lambda step: [cell(step)]))
    data = gathered(log, window=10, channels="bout,x")
    assert data.samples.shape == (8, 2, 10) and not np.ptp(data.samples[:, 0], axis=1).any()


def test_other_ways_that_tools_write_tables(tmp_path):
    x = RANDOM.normal(size=(12, 3)).round(3)
    recordings = {
        "T,NO,Id\n" + text(x): x,
        "# x y z\n" + text(x, " "): x,
        "0,1,2\n" + text((x * 900).astype(int)): (x * 900).astype(int),
        text(x).replace("\n", ";\n"): x,
        "0\n" + text(x[1:, :1]): np.vstack([[0], x[1:, :1]]),
        json.dumps({"x": {str(step): value for step, value in enumerate(x[:, 0].tolist())}}, sort_keys=True): x[:, :1],
    }
    for index, (content, expected) in enumerate(recordings.items()):
        for label in "ab":
            write(tmp_path / str(index) / label / "1.txt", content)
        check(tmp_path / str(index), [expected.T] * 2, ["a", "b"])
    spectra = text([[*np.arange(20) * 2.5 + 900, "type"], *(row[1:] for row in ROWS)])
    check(write(tmp_path / "spectra.csv", spectra.replace(",007\n", ",sit\n")), WIDE[:, None], ["sit", "walk"] * 6)
    for index, (recording, label) in enumerate(zip(RECORDINGS.tolist(), LABELS, strict=True)):
        write(
            tmp_path / "json" / f"{index:02}.json",
            json.dumps({"label": label, **dict(zip("xyz", recording, strict=True))}),
        )
    check(tmp_path / "json", RECORDINGS, LABELS)


def test_a_lone_subfolder_beside_tables_is_read_too(tmp_path):
    write(tmp_path / "a.csv", text([HEADER, *ROWS[:6]]))
    write(tmp_path / "later" / "b.csv", text([HEADER, *ROWS[6:]]))
    check(tmp_path, WIDE[:, None], LABELS)
