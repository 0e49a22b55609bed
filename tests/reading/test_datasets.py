"""What the files of a folder are to each other: recordings, sensors, classes or a list of labels."""

import io
import json
import zipfile

import numpy as np
import pytest
from convserve.training.data.dataset import gather
from convserve.training.options import Options
from rich.console import Console
from support import encoded, npy, prepared

from convserve import InputError
from convserve.errors import SourceError
from convserve.reading.options import ReadOptions
from convserve.reading.sources import read

RANDOM = np.random.default_rng(0)
TIMES, CLASSES = np.arange(40) / 50, ("run", "walk")
PHONE = {"Annotation.csv": "", "Magnetometer.csv": "", "Metadata.csv": "version,device name\n3,phone\n"}


def table(header, *columns):
    return header + "\n" + "".join(",".join(map(str, row)) + "\n" for row in zip(*columns, strict=True))


def noise(*shape):
    return RANDOM.normal(size=shape).round(3)


def log():
    return table("time,x,y,z", TIMES, *noise(3, 40))


def picture():
    return encoded(RANDOM.integers(0, 255, (8, 8), np.uint8))


def zipped(files):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return stream.getvalue()


def in_classes(names, content):
    return {f"{label}/{name.format(take)}": content() for label in CLASSES for take in range(3) for name in names}


def listing(pattern):
    return table("file,label", map(pattern.format, range(6)), sorted(CLASSES * 3))


def gathered(folder, files, **options):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return gather(folder, Options(**options), Console(quiet=True))


EXPORTED = [{"path": f"take.{at}.csv", "label": {"label": label}} for at, label in enumerate(sorted(CLASSES * 3))]
LAYOUTS = {
    "one sensor, numbered": (in_classes(["accel_{}.csv"], log), (3, 40)),
    "two sensors, numbered": (in_classes(["take{}_acc.csv", "take{}_gyro.csv"], log), (6, 40)),
    "a file for each axis": (
        in_classes(["t{}/x.csv", "t{}/y.csv", "t{}/z.csv"], lambda: table("a", noise(40))),
        (3, 40),
    ),
    "a zip for each recording": (
        in_classes(["{}.zip"], lambda: zipped(PHONE | {"Accelerometer.csv": log(), "Gyroscope.csv": log()})),
        (6, 40),
    ),
    "a phone's only sensor": (in_classes(["{}.zip"], lambda: zipped(PHONE | {"Accelerometer.csv": log()})), (3, 40)),
    "axes beside labels": (
        {f"{axis}.csv": table("", *noise(40, 6)) for axis in "xyz"} | {"labels.csv": "run\n" * 3 + "walk\n" * 3},
        (3, 40),
    ),
    "listed tables": ({f"r{at}.csv": log() for at in range(6)} | {"labels.csv": listing("r{}.csv")}, (3, 40)),
    "a list in a folder": (
        {f"audio/{at}.npy": npy(noise(40)) for at in range(6)} | {"meta/all.csv": listing("{}.npy")},
        (1, 40),
    ),
    "the same names in both splits": (
        {f"{split}/{at}.png": picture() for split in ("train", "test") for at in range(6)}
        | {"trainLabels.csv": listing("{}")},
        (1, 8, 8),
    ),
    "relabelled in Edge Impulse": (
        {f"take.{at}.csv": log() for at in range(6)} | {"info.labels": json.dumps({"files": EXPORTED})},
        (3, 40),
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_gives_its_samples_and_labels_in_training_and_again_to_the_model(layout, tmp_path):
    files, shape = LAYOUTS[layout]
    data = gathered(tmp_path, files)
    assert data.samples.shape == (6, *shape)
    again = prepared(tmp_path, data.contract, data.labels, labelled=True, split="train")
    assert [item.label for item in data.items] == [item.label for item in again] == sorted(CLASSES * 3)
    np.testing.assert_array_equal([item.value for item in again], data.samples)


def test_one_list_for_both_splits_keeps_the_test_images_out_of_training(tmp_path):
    files = {f"{'test' if at % 3 == 0 else 'train'}/{at}.png": picture() for at in range(6)}
    assert len(gathered(tmp_path, files | {"labels.csv": listing("{}.png")}).samples) == 4


def test_splits_side_by_side_are_kept_apart(tmp_path):
    values = noise(2, 6, 40)
    files = {f"X_{split}.csv": table("", *rows.T) for split, rows in zip(("train", "test"), values, strict=True)}
    data = gathered(tmp_path, files | {"y_train.csv": "a\nb\n" * 3, "y_test.csv": "b\na\n" * 3})
    tested = prepared(tmp_path, data.contract, data.labels, labelled=True)
    np.testing.assert_array_equal([item.value[0] for item in tested], np.float32(values[1]))
    assert [item.label for item in tested] == ["b", "a"] * 3
    assert sum(not item.error for item in prepared(tmp_path, data.contract) if not item.id.endswith(".csv")) == 12


def test_files_with_labels_inside_are_no_classes(tmp_path):
    days = {f"{day}.csv": table("time,x,state", TIMES, noise(40), TIMES // 0.4) for day in ("monday", "tuesday")}
    with pytest.raises(InputError, match="--label"):
        gathered(tmp_path, days, window=10)
    data = gathered(tmp_path, {}, window=10, label="state")
    assert {item.label for item in prepared(tmp_path, data.contract, data.labels, labelled=True)} == set(data.labels)


def test_a_list_of_the_classes_is_no_file_of_labels(tmp_path):
    files = {f"u{user}.csv": table("time,x,label", TIMES, noise(40), sorted("ab" * 20)) for user in range(2)}
    assert len(gathered(tmp_path, files | {"labels.txt": "a\nb\n"}, window=10).samples) == 8


def test_a_class_that_one_site_lacks_does_not_make_the_sites_the_classes(tmp_path):
    files = {
        f"{site}/{name}": content
        for site in ("north", "south")
        for name, content in in_classes(["{}.png"], picture).items()
    }
    with pytest.raises(InputError, match="The classes could be"):
        gathered(tmp_path, files | {"south/sit/0.png": picture()})


def test_a_sensors_file_that_changes_while_it_is_read_stops_the_reading(tmp_path):
    data = gathered(tmp_path, LAYOUTS["two sensors, numbered"][0])
    items = read(tmp_path, ReadOptions.for_model(data.contract, data.labels))
    next(items)
    (tmp_path / "run/take0_gyro.csv").write_text("")
    with pytest.raises(SourceError, match="changed"):
        next(items)


def test_files_that_a_list_leaves_out_are_read_by_their_folders_or_named(tmp_path):
    stale = "file,label\nrun/0.png,run\nwalk/0.png,walk\n"
    assert len(gathered(tmp_path / "a", in_classes(["{}.png"], picture) | {"labels.csv": stale}).samples) == 6
    gathered(tmp_path / "b", {f"{at}.png": picture() for at in range(7)} | {"labels.csv": listing("{}.png")})
    gather(tmp_path / "b", Options(), Console(file=(said := io.StringIO()), soft_wrap=True))
    assert "6.png: There is no label" in said.getvalue()


def test_most_recordings_decide_which_sensors_there_are(tmp_path):
    sensors = ("Accelerometer", "Linear Acceleration")
    files = {f"{label}/t{at}/{name}.csv": log() for label in CLASSES for at in range(5) for name in sensors}
    del files["run/t0/Linear Acceleration.csv"]
    notes = {f"run/t{at}/meta/device.csv": "property,value\nversion,one\n" for at in range(5)}
    assert gathered(tmp_path, files | notes).samples.shape == (9, 6, 40)


def test_classes_may_be_named_like_sensors(tmp_path):
    files = {f"{label}_{at}.csv": log() for label in ("acceleration", "rotation") for at in range(3)}
    assert gathered(tmp_path, files, label="^([a-z]+)_").samples.shape == (6, 3, 40)


@pytest.mark.parametrize(("column", "flag"), [("label", None), ("state", "state")])
def test_the_sensors_files_may_hold_the_labels(column, flag, tmp_path):
    files = {name: table(f"time,x,{column}", TIMES, noise(40), sorted("12" * 20)) for name in ("acc.csv", "gyro.csv")}
    data = gathered(tmp_path, files, window=10, label=flag)
    assert data.samples.shape == (4, 2, 10) and [item.label for item in data.items] == list("1122")
    again = prepared(tmp_path, data.contract, data.labels, labelled=True)
    assert [item.label for item in again] == list("1122")
    np.testing.assert_array_equal([item.value for item in prepared(tmp_path, data.contract)], data.samples)


def test_a_pattern_keeps_the_splits_apart_inside_an_archives_own_folder(tmp_path):
    files = {f"all/{split}/{label}_{split}.csv": log() for split in ("train", "test") for label in CLASSES}
    (tmp_path / "a.zip").write_bytes(zipped(files))
    data = gathered(tmp_path / "a.zip", {}, label="^([a-z]+)_")
    assert [item.id.rpartition("/")[2] for item in data.items] == ["run_train.csv", "walk_train.csv"]


def test_a_folder_named_as_a_split_is_no_class_unless_the_user_says_so(tmp_path):
    files = in_classes(["{}.png"], picture) | {"Test/loose.png": picture()}
    with pytest.raises(InputError, match="'Test' lies among the classes"):
        gathered(tmp_path, files)
    assert gathered(tmp_path, files, label="^([^/]+)/").labels == ("Test", *CLASSES)


def test_a_header_that_lacks_the_row_names_is_named_as_the_cause(tmp_path):
    rows = table("x,y,label", range(40), *noise(2, 40), CLASSES * 20)
    with pytest.raises(InputError, match=r"Line 2 has 4 cells, but the header has 3.*as R writes it"):
        gathered(tmp_path, {"r.csv": rows})


def test_a_second_column_of_dates_is_not_taken_for_the_label(tmp_path):
    dates = [f"2019-01-11T16:10:{second:02}" for second in range(60)]
    with pytest.raises(InputError, match="Name it with --label"):
        gathered(tmp_path, {"log.csv": table("time,local,x,y", range(60), dates, *noise(2, 60))}, window=10)
