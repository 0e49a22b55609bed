"""Sound, .mat files and sets of sensor files, as training reads them and as the model reads them again."""

import io
import json
import struct
from contextlib import suppress
from datetime import datetime, timedelta

import numpy as np
import pytest
import scipy.io
import soundfile
from convserve.training.data.dataset import gather
from convserve.training.options import Options
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.console import Console
from support import GREY, prepared, samples_in, tensor

from convserve import InputError
from convserve.errors import LimitError
from convserve.limits import Limits
from convserve.reading.options import TableFlags
from convserve.reading.recordings import pieces, sound
from convserve.store.contract import Columns, SignalContract, VariableLength, Windows

RANDOM = np.random.default_rng(0)
CLIP = SignalContract(
    preprocessing=2,
    shape=(1, 4000),
    rate=8000,
    variable_length=VariableLength(fit="loudest", shortest=500, longest=16000),
)
LONG = SignalContract(preprocessing=2, shape=(1, 400), rate=8000, windows=Windows(stride=200))


def tone(hertz, rate, seconds=0.5):
    return 0.4 * np.sin(2 * np.pi * hertz * np.arange(round(rate * seconds)) / rate)


def recorded(values, rate, format="WAV", subtype=None):
    soundfile.write(stream := io.BytesIO(), values, rate, subtype, format=format)
    return stream.getvalue()


def matlab(compressed=True, **variables):
    scipy.io.savemat(stream := io.BytesIO(), variables, do_compression=compressed)
    return stream.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def table(header, *columns):
    return header + "\n" + "".join(",".join(map(str, row)) + "\n" for row in zip(*columns, strict=True))


def gathered(path, **options):
    data = gather(path, Options(**options), Console(quiet=True))
    flags = TableFlags(label=options.get("label"))
    again = prepared(path, data.contract, data.labels, flags=flags, labelled=True, split="train")
    np.testing.assert_array_equal([item.value for item in again], data.samples)
    return data


@pytest.mark.parametrize(
    ("format", "subtype", "rate", "tolerance"),
    [
        *(("WAV", subtype, 8000, 0.01) for subtype in ("PCM_U8", "PCM_16", "PCM_24", "FLOAT")),
        *(("WAV", "PCM_16", rate, 0.01) for rate in (12000, 16000, 44100, 96000)),
        ("FLAC", None, 48000, 0.01),
        ("AIFF", None, 22050, 0.01),
        ("OGG", "VORBIS", 16000, 0.05),
        ("MP3", None, 44100, 0.05),
    ],
)
def test_a_tone_is_the_same_in_every_format_and_without_what_the_rate_cannot_hold(format, subtype, rate, tolerance):
    left = tone(440, rate) + (tone(5200, rate) if rate > 11000 else 0)
    found = tensor(recorded(np.column_stack([left, left]), rate, format, subtype), CLIP)
    assert np.abs(found[0] - tone(440, 8000))[200:-200].max() < tolerance


def test_a_clip_is_padded_with_silence_or_keeps_its_loudest_part():
    short = tensor(recorded(tone(440, 8000, 0.25), 8000, subtype="FLOAT"), CLIP)[0]
    np.testing.assert_array_equal(short, np.pad(np.float32(tone(440, 8000, 0.25)), 1000))
    late = tensor(recorded(np.pad(tone(440, 8000, 0.25), (9000, 300)), 8000, subtype="FLOAT"), CLIP)
    assert np.square(late).sum() == pytest.approx(np.square(short).sum())


def test_a_lower_rate_is_refused_unless_it_holds_what_the_model_uses():
    content = recorded(tone(440, 4000), 4000)
    with pytest.raises(InputError, match="too low: 4000 Hz is 50%"):
        tensor(content, CLIP)
    found = tensor(content, CLIP.model_copy(update={"lowest_rate_share": 0.5}))
    assert np.abs(found[0] - tone(440, 8000))[100:-100].max() < 0.01


@pytest.mark.parametrize(
    ("content", "contract", "message"),
    [
        (recorded(tone(440, 8000), 8000)[:5000], CLIP, "cut short"),
        (recorded(tone(440, 8000, 3), 8000), CLIP, "1 channel of 3 seconds"),
        (recorded(tone(440, 8000), 8000), GREY, "Got a sound"),
        (b"\0\0\0\x20ftypM4A " + bytes(40), CLIP, "Convert its sound"),
        (b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM" + bytes(400), CLIP, "-v7"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_cause(content, contract, message):
    with pytest.raises(InputError, match=message):
        tensor(content, contract)


def test_a_small_request_cannot_unpack_into_a_large_one():
    for content in (recorded(np.zeros(2_000_000), 8000, "FLAC"), matlab(x=np.zeros(2_000_000))):
        with pytest.raises(LimitError):
            tensor(content, LONG, Limits(max_values=10**6))


@pytest.mark.parametrize("rate", [8000, 22050])
def test_a_long_sound_in_pieces_gives_the_windows_of_the_whole(rate, tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_STEPS", 20_000)
    monkeypatch.setattr(sound, "BLOCK_FRAMES", 30_000)
    content = recorded(RANDOM.normal(0, 0.1, 140_000), rate, subtype="DOUBLE")
    items = prepared(write(tmp_path / "long.wav", content), LONG)
    np.testing.assert_array_equal([item.value for item in items], tensor(content, LONG))
    assert float(items[100].span.start_time) == pytest.approx(100 * 200 / 8000, abs=0.002)


def test_sounds_at_several_rates_train_at_the_lowest_with_labels_from_their_names(tmp_path):
    for take, rate in enumerate([16000, 44100, 44100]):
        for name, hertz in [("low", 300), ("high", 2000)]:
            values = tone(hertz, rate, 0.3 + take / 10)
            write(tmp_path / f"{name}_ann_{take}.wav", recorded(np.column_stack([values, values]), rate))
    with pytest.raises(InputError, match="pattern"):
        gathered(tmp_path)
    data = gathered(tmp_path, label="^([a-z]+)_")
    assert (data.contract.rate, data.samples.shape, data.labels) == (16000, (6, 1, 8000), ("high", "low"))
    assert np.abs(np.fft.rfft(data.samples[:, 0])).argmax(axis=1).tolist() == [1000] * 3 + [150] * 3
    assert gathered(tmp_path, label="^([a-z]+)_", rate=8000, channels="0,1").samples.shape == (6, 2, 4000)


def test_matlab_files_are_a_class_each_whatever_their_variables_are_called(tmp_path):
    drive, fan = RANDOM.normal(size=(2, 2, 300, 1))
    for index, name in enumerate(["ball", "normal"]):
        variables = {f"X09{index}_DE_time": drive[index], f"X09{index}RPM": 1797, "note": "a bearing"}
        write(tmp_path / "one" / f"{name}.mat", matlab(**variables))
        write(tmp_path / "two" / f"{name}.mat", matlab(False, **{f"X09{index}_FE_time": fan[index]}, **variables))
        write(tmp_path / "struct" / f"{name}.mat", matlab(bearing={"gs": drive[index], "sr": 12000, "load": "50"}))
    expected = np.float32(drive).reshape(6, 1, 100)
    for folder, options in [("one", {"rate": 12000}), ("two", {"channels": "DE"}), ("struct", {})]:
        data = gathered(tmp_path / folder, window=100, **options)
        np.testing.assert_array_equal(data.samples, expected)
        assert data.labels == ("ball", "normal") and data.contract.rate == (None if folder == "two" else 12000)
    assert gathered(tmp_path / "two", window=100).contract.columns.features == ("FE_time", "DE_time")
    faster = write(tmp_path / "fast.mat", matlab(x=tone(500, 48000, 0.1)))
    windows = prepared(faster, data.contract, flags=TableFlags(rate=48000))
    assert (
        np.abs(np.ravel([item.value for item in windows]).reshape(12, 100) - tone(500, 12000, 0.1).reshape(12, 100))[
            :, 10:-10
        ].max()
        < 0.01
    )
    rows = write(tmp_path / "rows.mat", matlab(X=drive.reshape(12, 50), y=np.arange(12) % 2))
    np.testing.assert_array_equal(gathered(rows).samples, np.float32(drive).reshape(12, 1, 50))


CORPUS = [matlab(False, s={"x": np.ones(400), "fs": 8000}, t="ab", c=np.ones((2, 2), np.int16))]
CORPUS += [recorded(tone(440, 8000, 0.06), 8000, format) for format in ("WAV", "FLAC", "OGG", "AIFF")]


@settings(max_examples=600)
@given(st.sampled_from(CORPUS), st.lists(st.tuples(st.integers(-260, 400), st.integers(0, 255)), max_size=3))
def test_fuzzed_files(content, edits):
    damaged = bytearray(content)
    for place, byte in edits:
        damaged[place % len(damaged)] = byte
    with suppress(InputError):
        assert all(sample.shape == LONG.shape for sample in samples_in(tensor(bytes(damaged), LONG)))


def test_a_file_for_each_sensor_is_joined_on_one_clock(tmp_path):
    times = np.arange(200) / 100
    for label, hertz in [("run", 3), ("sit", 1)]:
        for name, clock in [("Accelerometer", times), ("Gyroscope", np.arange(-1, 402) / 200 + 0.001)]:
            axes = [np.sin(hertz * clock + axis + len(name)) for axis in range(3)]
            content = table("time,seconds_elapsed,z,y,x", 17 * 10**17 + (clock * 1e9).astype(int), clock, *axes)
            write(tmp_path / label / "morning" / f"{name}.csv", content)
        write(tmp_path / label / "morning" / "Metadata.csv", "version,device name\n3,phone\n")
    data = gathered(tmp_path, window=50)
    assert data.samples.shape == (8, 6, 50) and data.contract.columns.features[2:4] == (
        "Accelerometer.x",
        "Gyroscope.z",
    )
    np.testing.assert_allclose(data.samples[0, 3], np.sin(3 * times[:50] + 9), atol=1e-3)
    np.testing.assert_array_equal(
        [item.value for item in prepared(tmp_path / "sit/morning", data.contract)], data.samples[4:]
    )
    (tmp_path / "sit/morning/Gyroscope.csv").unlink()
    assert "'Gyroscope' is missing" in str(prepared(tmp_path, data.contract)[-1].error)


def test_a_file_for_each_channel_with_a_file_of_labels(tmp_path):
    values = RANDOM.normal(size=(3, 10, 32)).round(5)
    write(tmp_path / "activity_labels.txt", "1 WALKING\n2 SITTING\n")
    for split in ("train", "test"):
        write(tmp_path / split / f"y_{split}.txt", "1\n2\n" * 5)
        write(tmp_path / split / f"subject_{split}.txt", "7\n" * 4 + "8\n" * 6)
        (signals := tmp_path / split / "Inertial Signals").mkdir()
        np.savetxt(tmp_path / split / f"X_{split}.txt", RANDOM.normal(size=(10, 561)))
        for axis, channel in zip("xyz", values, strict=True):
            np.savetxt(signals / f"body_acc_{axis}_{split}.txt", channel, "%16.7e")
    data = gathered(tmp_path)
    np.testing.assert_array_equal(data.samples, np.float32(values).transpose(1, 0, 2))
    assert [item.label for item in data.items] == ["WALKING", "SITTING"] * 5 and len({i.group for i in data.items}) == 2
    np.testing.assert_array_equal([item.value for item in prepared(tmp_path / "test", data.contract)], data.samples)


def test_an_export_of_edge_impulse(tmp_path):
    values = RANDOM.normal(size=(4, 20, 2)).round(3)
    for index, label in enumerate(["idle", "idle", "wave", "wave"]):
        payload = {"interval_ms": 16, "sensors": [{"name": "accX"}, {"name": "accY"}], "values": values[index].tolist()}
        write(tmp_path / "training" / f"{label}.{index}ab.json", json.dumps({"signature": "0", "payload": payload}))
    write(tmp_path / "training" / "info.labels", '{"version": 1, "files": []}')
    data = gathered(tmp_path)
    np.testing.assert_array_equal(data.samples, np.float32(values).transpose(0, 2, 1))
    assert (data.labels, data.contract.rate) == (("idle", "wave"), 62.5)
    np.testing.assert_array_equal(tensor(json.dumps({"payload": payload}).encode(), data.contract), data.samples[3])


def test_logs_with_different_steps_are_resampled_but_another_unit_is_refused(tmp_path):
    for label, step in [("fine", 0.01), ("rough", 0.02)]:
        times = np.arange(0, 4, step).round(2)
        write(tmp_path / f"{label}.csv", table("time,x", times, 9.8 + np.sin(6 * times)))
    data = gathered(tmp_path, window=50)
    assert data.contract.time_step == 0.02 and data.labels == ("fine", "rough")
    np.testing.assert_allclose(data.samples[:4], data.samples[4:], atol=0.03)
    with pytest.raises(InputError, match="same unit"):
        tensor(table("time,x", times * 1000, np.sin(times)).encode(), data.contract)


@pytest.mark.parametrize("lost_as", ["empty cells", "missing rows"])
def test_fill_bridges_short_gaps_only(lost_as, tmp_path):
    times = np.arange(200) / 50
    for label in "ab":
        write(tmp_path / f"{label}.csv", table("time,x", times, times))
    contract = gathered(tmp_path, window=50, fill=4, channels="x").contract
    lines = table("time,x", times, times).splitlines()
    for lost in [*range(21, 25), *range(121, 126)]:
        lines[lost] = lines[lost].split(",")[0] + "," if lost_as == "empty cells" else ""
    windows = tensor("\n".join(lines).encode(), contract)
    np.testing.assert_allclose(windows[0][0], times[:50], atol=1e-6)
    assert [isinstance(window, InputError) for window in windows[:3]] == [False, False, True]
    assert isinstance(tensor("\n".join(lines).encode(), contract.model_copy(update={"fill": 0}))[0], InputError)


def test_numbered_columns_of_several_axes_are_channels(tmp_path):
    values = RANDOM.normal(size=(12, 8, 3)).round(3)
    header = ",".join(f"{axis}_{step}" for step in range(8) for axis in "xyz")
    data = gathered(write(tmp_path / "a.csv", table(f"{header},label", *values.reshape(12, -1).T, "ab" * 6)))
    np.testing.assert_array_equal(data.samples, np.float32(values).transpose(0, 2, 1))


SPECTRA, WAVES = 1 + RANDOM.random((20, 30)).round(4), ",".join(map(str, range(1100, 1140, 2)))
NOISE, HALVES = RANDOM.normal(size=(3, 400)).round(3), np.arange(400) // 200


def test_a_second_header_of_wavelengths_is_no_class(tmp_path):
    names = ",".join(f"v{index}" for index in range(20))
    data = gathered(write(tmp_path / "a.csv", table(f"variety,{names}\nnm,{WAVES}", "ab" * 15, *SPECTRA)))
    assert data.labels == ("a", "b") and data.samples.shape == (30, 1, 20)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (
            table("", 1600 + HALVES, np.take(list("AB"), HALVES), *NOISE),
            {"label": 1, "window": 20},
            "Column 0.*constant",
        ),
        (table("x,y,z,fault_code,label", *NOISE, 7 * HALVES, HALVES), {"window": 20}, "'fault_code' is constant"),
        (
            table(f"variety,temperature,{WAVES}", "ab" * 15, NOISE[0, :30], *SPECTRA),
            {},
            "'temperature' is named unlike",
        ),
        (table(f"Brix,{WAVES}", 10 + NOISE[0, :30], *SPECTRA), {"label": "Brix"}, "regression"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_a_column_that_is_no_signal_stops_training(content, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        gathered(write(tmp_path / "a.csv", content), **options)


def test_matrices_keep_the_rates_of_their_files(tmp_path):
    for label, rate in [("fast", 800), ("slow", 400)]:
        write(tmp_path / f"{label}.mat", matlab(data=np.column_stack([tone(20, rate, 1)] * 3), fs=rate))
    data = gathered(tmp_path, window=100)
    assert data.contract.rate == 400
    np.testing.assert_allclose(data.samples[:4], data.samples[4:], atol=0.03)


def test_the_rate_flag_holds_for_labelled_arrays(tmp_path):
    np.savez(tmp_path / "a.npz", x=[tone(440, 16000, 0.05)] * 2, y=[0, 1])
    items = prepared(tmp_path / "a.npz", LONG, flags=TableFlags(rate=16000), labelled=True)
    assert [item.label for item in items] == ["0", "1"]
    assert np.abs(items[0].value[0] - tone(440, 8000, 0.05))[20:-20].max() < 0.01


@pytest.mark.parametrize(
    "spelling", ["%Y%m%d%H%M%S", "%Y%m%d_%H%M%S", "%Y-%m-%d_%H-%M-%S", "%Y-%m-%d %H.%M.%S", "%Y年%m月%d日 %H:%M:%S"]
)
def test_times_as_in_file_names_order_a_log(spelling, tmp_path):
    moments = [(datetime(2026, 1, 31, 23, 59, 35) + timedelta(seconds=step)).strftime(spelling) for step in range(400)]
    content = table("when,x,label", moments[::-1], NOISE[0, ::-1], HALVES[::-1])
    data = gathered(write(tmp_path / "a.csv", content), window=100)
    np.testing.assert_array_equal(data.samples.ravel(), np.float32(NOISE[0]))


def test_unix_seconds_that_many_rows_share_order_a_log_under_any_name(tmp_path):
    content = table("logged,x,label", 1_800_000_000 - np.arange(400) // 10, NOISE[0, ::-1], HALVES[::-1])
    with pytest.raises(InputError, match="'logged' counts downwards"):
        gathered(write(tmp_path / "a.csv", content), window=100)
    contract = gathered(write(tmp_path / "b.csv", table("x,label", NOISE[0], HALVES)), window=100).contract
    np.testing.assert_array_equal(np.ravel(tensor(content.encode(), contract)), np.float32(NOISE[0]))


BY_NAME = SignalContract(
    preprocessing=2,
    shape=(1, 8),
    windows=Windows(stride=8),
    time_step=1,
    columns=Columns(rows="steps", features=("x",), time="time"),
)


def test_a_battery_that_runs_down_evenly_is_no_clock():
    content = table("battery,x", 900 - 2 * np.arange(400), NOISE[0]).encode()
    np.testing.assert_array_equal(np.ravel(tensor(content, BY_NAME)), np.float32(NOISE[0]))


def test_a_list_of_tables_in_pandas_split_form_is_a_batch():
    frame = {"columns": ["x"], "data": NOISE[0, :8, None].tolist()}
    np.testing.assert_array_equal(tensor(json.dumps([frame] * 2).encode(), BY_NAME), np.float32([[NOISE[0, :8]]] * 2))


def test_a_request_cannot_hold_the_server_with_dates_that_are_slow_to_read(monkeypatch):
    monkeypatch.setattr("convserve.reading.tables.clock.MOST_HOURS_IN_A_REQUEST", 30)
    with pytest.raises(LimitError, match="different hours"):
        tensor(table("time,x", [f"1/1/{1900 + year}" for year in range(40)], NOISE[0, :40]).encode(), BY_NAME)


@pytest.mark.parametrize(
    "content",
    [table("time,x", np.arange(400) * 1e-320, NOISE[0]).encode(), matlab(y=np.array(list("abc")), x=np.ones(3))],
    ids=["a step too small to divide by", "text beside a vector"],
)
def test_odd_recordings_are_refused_plainly(content):
    with pytest.raises(InputError):
        tensor(content, BY_NAME)


def test_text_without_a_shape_is_passed_over():
    sides = struct.pack("<4I", 5, 8, 1, 2)
    with pytest.raises(InputError, match="no array of real numbers"):
        tensor(matlab(False, t="ab").replace(sides, struct.pack("<4I", 5, 0, 1, 2)), LONG)


@given(st.integers(1, 3), st.integers(0, 10**6), st.none() | st.tuples(st.integers(0, 43), st.integers(0, 255)))
def test_a_plain_wav_is_read_as_the_library_reads_it(channels, seed, change):
    def outcome():
        try:
            return tensor(bytes(content), CLIP).tobytes()
        except InputError as error:
            return str(error)

    content = bytearray(recorded(np.random.default_rng(seed).integers(-(2**15), 2**15, (900, channels), "i2"), 8000))
    assert sound._plain_form(content) == (900, channels, 8000)
    if change:
        content[change[0]] = change[1]
    found = outcome()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sound, "_plain_form", lambda content: None)
        assert found == outcome()
