"""Every row of a table has an answer or an error, and its clock is read however it is named or spelled."""

import base64
import json
from datetime import datetime, timedelta
from urllib.parse import urlencode

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import GREY, SEVEN, prepared, tensor

from convserve import InputError
from convserve.reading.recordings import pieces
from convserve.reading.tables import clock, table
from convserve.reading.tables.delimited import splitting
from convserve.store.contract import Columns, SignalContract, Windows

ROWS = SignalContract(shape=(1, 3))
LOG = SignalContract(
    shape=(2, 10), windows=Windows(stride=10), time_step=0.1, columns=Columns(rows="steps", features=("x", "y"))
)
VALUES = np.random.default_rng(0).normal(size=(600, 2)).round(4)
WINDOWS = np.float32(VALUES).reshape(60, 10, 2).transpose(0, 2, 1)


def log(header="timestamp", stamp="%Y-%m-%dT%H:%M:%S.%f", order=1, start=datetime(2026, 2, 1, 23, 59, 30)):
    moments = [start + timedelta(milliseconds=100 * step) for step in range(600)]
    stamps = [moment.strftime(stamp) if isinstance(stamp, str) else stamp(moment) for moment in moments]
    lines = [f"{when},{x},{y}" for when, (x, y) in zip(stamps, VALUES, strict=True)]
    return "\n".join([f"{header},x,y", *lines[::order], ""])


def outcomes(tmp_path, content, contract, **options):
    (tmp_path / "in.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return prepared(tmp_path / "in.csv", contract, **options)


def failed(items):
    return [index for index, item in enumerate(items) if item.error]


@pytest.fixture
def small_blocks(monkeypatch):
    for module in (table, splitting):
        monkeypatch.setattr(module, "BLOCK_CELLS", 60)
    monkeypatch.setattr(pieces, "PIECE_STEPS", 100)


@pytest.mark.parametrize("order", [1, -1], ids=["oldest first", "newest first"])
@pytest.mark.parametrize(
    ("header", "stamp"),
    [
        ("created_at", "%Y-%m-%d %H:%M:%S.%f"),
        ("Zeit", "%d.%m.%Y %H:%M:%S.%f"),
        ("when", "%d/%m/%Y %H:%M:%S.%f"),
        ("when", "%m/%d/%y %I:%M:%S.%f %p"),
        ("time", "%Y-%b-%d %H:%M:%S.%f"),
        ("time", '"%B %d, %Y, %I:%M:%S.%f\u202f%p"'),
        ("time", "%a %b %d %H:%M:%S.%f CET %Y"),
        ("time", "%a %b %d %Y %H:%M:%S.%f GMT+0100 (Central European Time)"),
        ("time", "%Y-%m-%dT%H:%M:%S.%f+01:00[Europe/Paris]"),
        ("[timestamp]", "[%d/%b/%Y:%H:%M:%S.%f +0000]"),
        ("time", "%Y-%m-%d %H:%M:%S:%f"),
        ("time", "%H:%M:%S.%f"),
        ("Date,Time", "%Y-%m-%d,%H:%M:%S.%f"),
        ("Uhrzeit,Datum", "%I:%M:%S.%f %p,%d-%b-%y"),
        ('"DeviceSerialNumberString",uptime', lambda moment: f"A7,{moment.timestamp():.3f}"),
    ],
)
def test_a_log_across_midnight_gives_the_same_windows(header, stamp, order, small_blocks, tmp_path):
    items = outcomes(tmp_path, log(header, stamp, order), LOG)
    assert not failed(items), items[failed(items)[0]].error
    np.testing.assert_array_equal([item.value for item in items], WINDOWS)
    assert [item.span.start for item in items] == list(range(0, 600, 10))


@pytest.mark.parametrize("stamp", [lambda t: f"{t.timestamp() * 2:.3f}", lambda t: t + (t - datetime(2026, 2, 1))])
def test_the_rate_is_checked_whatever_the_time_column_is_called(stamp):
    with pytest.raises(InputError, match="sampling rate differs"):
        tensor(log("created_at", stamp).encode(), LOG)


def test_a_day_that_is_missing_between_equal_clock_times_is_a_gap(tmp_path):
    lines = log("Date,Time", "%Y-%m-%d,%H:%M:%S.%f").splitlines()
    lines[406:] = [line.replace("02-02", "02-03") for line in lines[406:]]
    assert failed(outcomes(tmp_path, "\n".join(lines), LOG)) == [40]


def test_ids_that_count_down_with_no_clock_stop(tmp_path):
    lines = [f"{600 - step},{x},{y}" for step, (x, y) in enumerate(VALUES)]
    with pytest.raises(InputError, match="newest first"):
        outcomes(tmp_path, "\n".join(["id,x,y", *lines]), LOG)


@given(st.text("0123456789:/-.,[] TZAPMFebUC+", max_size=30) | st.text(max_size=20))
def test_any_cell_is_a_time_or_nan(cell):
    assert not np.isinf(clock.DateReader().seconds(np.array([cell], object))).any()


@pytest.mark.parametrize("header", ["a,b,c\n", ""])
def test_a_row_of_empty_cells_is_an_error_in_its_place(header, tmp_path):
    items = outcomes(tmp_path, f"{header},,\n1,2,3.5\n\n,,\n4,5,6.5\n,,\n,,\n", ROWS)
    assert len(items) == 4 and failed(items) == [0, 2] and "only empty cells" in str(items[2].error)


def test_empty_steps_fail_their_windows_and_shift_no_other(small_blocks, tmp_path):
    lines = [f"{x},{y}" for x, y in VALUES]
    lines[105:145] = [","] * 40
    items = outcomes(tmp_path, "\n".join(["x,y", *lines]), LOG)
    assert failed(items) == [10, 11, 12, 13, 14]
    np.testing.assert_array_equal(items[59].value, WINDOWS[59])
    one_column = LOG.model_copy(update={"shape": (1, 10), "columns": None})
    cells = [line.partition(",")[0] for line in lines]
    assert failed(outcomes(tmp_path, "\n".join(["x", *cells]), one_column)) == [10, 11, 12, 13, 14]
    assert not failed(outcomes(tmp_path, "\r\r\n".join(["x", *map(str, VALUES[:, 0])]), one_column))


def test_spacers_are_no_steps_in_a_timed_log_or_between_recordings(tmp_path):
    assert not failed(outcomes(tmp_path, log().replace("\n", "\n,,\n", 77), LOG))
    recordings = ["\n".join(f"{name},{x},{y}" for x, y in VALUES[:10]) for name in "abc"]
    items = outcomes(tmp_path, "id,x,y\n" + "\n,,\n,,\n".join(recordings), LOG)
    assert len(items) == 3 and not failed(items)


@pytest.mark.parametrize(
    ("last", "count"), [("sum,1,9,4", 4), ("Total,12,15,18", 3), ("Total,,,18", 3), ("sum,12,15.001,18", 3)]
)
def test_a_last_row_is_a_total_only_if_it_adds_up_or_is_no_sample(last, count, tmp_path):
    items = outcomes(tmp_path, f"id,a,b,c\nplus,1,2,3\nminus,4,5,6\ntimes,7,8,9\n{last}\n,,,\n", ROWS)
    assert len(items) == count and not failed(items)


def test_a_bad_byte_matters_only_in_a_cell_that_is_used(tmp_path):
    content = log("Temp (°C),timestamp", "20°,%Y-%m-%dT%H:%M:%S.%f").encode("cp1252")
    np.testing.assert_array_equal([item.value for item in outcomes(tmp_path, content, LOG)], WINDOWS)
    content = "id,a,b,c,note\nr1,1,2,3,é\ncafé,1,2,3,\nr3,1°,2,3,\n".encode("cp1252")
    items = outcomes(tmp_path, content, ROWS)
    assert failed(items) == [1, 2] and "not UTF-8" in str(items[1].error)


@pytest.mark.parametrize("order", [lambda names: names[::-1], sorted])
def test_numbered_columns_bind_by_their_numbers(order):
    pixels = np.random.default_rng(0).integers(0, 256, 784)
    names = order([f"pixel{index}" for index in range(784)])
    content = ",".join(names) + "\n" + ",".join(str(pixels[int(name[5:])]) for name in names)
    np.testing.assert_array_equal(tensor(content.encode(), GREY), tensor(pixels.reshape(28, 28), GREY))


def test_an_index_with_no_header_is_not_taken_for_a_value():
    with pytest.raises(InputError, match=r"counts upwards.*--id"):
        tensor("".join(f"{step},{x},{y}\n" for step, (x, y) in enumerate(VALUES[:20])).encode(), ROWS)


def test_a_file_in_base64_is_found_under_any_name_and_in_any_field():
    expected, text = tensor(SEVEN.read_bytes(), GREY), base64.b64encode(SEVEN.read_bytes()).decode()
    instance = {"image_bytes": {"b64": text}, "key": "1"}
    np.testing.assert_array_equal(tensor(json.dumps(instance).encode(), GREY), expected)
    np.testing.assert_array_equal(tensor(json.dumps({"instances": [instance] * 2}).encode(), GREY), [expected] * 2)
    np.testing.assert_array_equal(tensor(urlencode({"name": "a.png", "image": text}).encode(), GREY), expected)
