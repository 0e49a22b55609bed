from functools import partial
from pathlib import Path

import numpy as np
import pytest
import soundfile
from convserve.training.data.dataset import gather
from convserve.training.data.split import ALWAYS_TRAINED, split
from convserve.training.options import Options
from rich.console import Console
from support import encoded

from convserve.errors import InputError


def divided(path, **options):
    data = gather(path, Options.checked(options), Console(quiet=True))
    return data, split(data, options.get("group"))


def test_the_split_is_stratified_and_stable(tmp_path):
    x, y = np.random.default_rng(0).normal(size=(3000, 20)), np.arange(3000) % 10 // 7
    np.savez(tmp_path / "before", x=x[:2000], y=y[:2000])
    np.savez(tmp_path / "after", x=x[::-1], y=y[::-1])
    before, after = (divided(tmp_path / name)[1].validation for name in ("before.npz", "after.npz"))
    assert np.bincount(y[before]) == pytest.approx([140, 60], rel=0.2)
    assert set(before) == {index for index in 2999 - after if index < 2000}


def test_copies_stay_together(tmp_path):
    x = np.random.default_rng(0).normal(size=(100, 20))
    np.savez(tmp_path / "d", x=np.tile(x, (3, 1)), y=np.arange(300) % 2)
    parts = divided(tmp_path / "d.npz")[1]
    assert len(parts.validation) and not set(parts.validation % 100) & set(parts.training % 100)


def test_a_fixed_camera_does_not_make_one_group(tmp_path):
    random, scene = np.random.default_rng(0), np.tile(np.linspace(40, 200, 48), (48, 1))
    np.savez(tmp_path / "d", x=(scene + random.normal(0, 3, (100, 48, 48))).astype(np.uint8), y=np.arange(100) % 2)
    data, parts = divided(tmp_path / "d.npz")
    assert 8 <= len(parts.validation) <= 12
    assert np.ptp(np.bincount(4 * data.targets[parts.training] + parts.folds[parts.training])) <= 4


def steps_of(data, indices):
    return set(data.samples[indices, 0].ravel().tolist())


def test_windows_of_one_log_do_not_straddle(tmp_path):
    rows = [f"{step},{'ab'[step // 500 % 2]}" for step in range(4000)]
    (tmp_path / "log.csv").write_text("\n".join(["v,label", *rows]))
    data, parts = divided(tmp_path / "log.csv", window=20, stride=3, channels="v")
    assert parts.grouping.kind == "block of time" and set(data.targets[parts.validation]) == {0, 1}
    assert not steps_of(data, parts.training) & steps_of(data, parts.validation)
    assert len(parts.training) > 0.75 * len(data.targets)


@pytest.mark.parametrize(("options", "size", "by"), [({}, 100, "recording"), ({"group": "wearer"}, 400, "group")])
def test_recordings_and_groups_are_held_out_whole(tmp_path, options, size, by):
    rows = [f"{step // 100},p{step // 400},{step},{'ab'[step // 100 % 2]}" for step in range(2400)]
    (tmp_path / "log.csv").write_text("\n".join(["id,wearer,v,label", *rows]))
    data, parts = divided(tmp_path / "log.csv", window=20, stride=10, channels="v", **options)
    training, validation = (
        {step // size for step in steps_of(data, part)} for part in (parts.training, parts.validation)
    )
    assert parts.grouping.kind == by and validation and not training & validation


def test_photos_group_by_a_pattern_in_their_paths(tmp_path):
    random = np.random.default_rng(0)
    for index in range(60):
        (tmp_path / str(index % 2)).mkdir(exist_ok=True)
        file = tmp_path / str(index % 2) / f"w{index // 10}_{index}.png"
        file.write_bytes(encoded(random.integers(0, 255, (9, 9), np.uint8)))
    data, parts = divided(tmp_path, group=r"(w\d+)_")
    assert len(parts.validation) == 10 and len({data.items[i].id.split("/")[-1][:2] for i in parts.validation}) == 1
    with pytest.raises(InputError, match="neither a column"):
        divided(tmp_path, group="writer")


def assert_whole(parts, names):
    assert len(set(zip(names, parts.folds, strict=True))) == len(set(names)) and len(parts.validation)


def test_a_subject_column_makes_the_groups(tmp_path):
    random = np.random.default_rng(0)
    rows = [f"d{at % 2},p{at // 20},{random.normal()},{random.normal()},{'ab'[at % 4 // 2]}" for at in range(800)]
    (tmp_path / "d.csv").write_text("\n".join(["device,Speaker ID,v0,v1,label", *rows]))
    parts = divided(tmp_path / "d.csv", rows="samples")[1]
    assert_whole(parts, np.arange(800) // 20)
    assert parts.grouping.describe().startswith("40 speakers by the column 'speaker_id'") and parts.holds_out_enough


def test_a_list_of_photos_groups_them_by_its_patient_column(tmp_path):
    random = np.random.default_rng(0)
    for at in range(40):
        (tmp_path / f"{at}.png").write_bytes(encoded(random.integers(0, 255, (9, 9), np.uint8)))
    rows = [f"{at}.png,{at // 4},{'ab'[at // 20]}" for at in range(40)]
    (tmp_path / "labels.csv").write_text("\n".join(["filename,patient_id,label", *rows]))
    data, parts = divided(tmp_path)
    assert_whole(parts, [int(Path(item.id).stem) // 4 for item in data.items])
    assert parts.grouping.noun == "patient"


def test_repeated_measurements_of_one_id_stay_together(tmp_path):
    random = np.random.default_rng(0)
    rows = [f"leaf{at // 3},{random.normal()},{random.normal()},{'ab'[at // 30]}" for at in range(60)]
    (tmp_path / "d.csv").write_text("\n".join(["sample_id,v0,v1,label", *rows]))
    assert_whole(divided(tmp_path / "d.csv", rows="samples")[1], np.arange(60) // 3)


@pytest.mark.parametrize("suffix", ["npy", "csv", "wav"])
def test_recordings_stay_whole_in_any_format(tmp_path, suffix):
    random = np.random.default_rng(0)
    for label, name in ("ap", "aq", "br", "bs"):
        (tmp_path / label).mkdir(exist_ok=True)
        path, values = tmp_path / label / f"{name}.{suffix}", random.normal(0, 0.1, 400)
        {"npy": np.save, "csv": np.savetxt, "wav": partial(soundfile.write, samplerate=8000)}[suffix](path, values)
    data, parts = divided(tmp_path, window=20, stride=10)
    assert_whole(parts, [item.id for item in data.items])
    assert parts.grouping.kind == "recording" and parts.is_judged.all()


def test_a_class_of_one_subject_is_learned_and_not_judged(tmp_path):
    random = np.random.default_rng(0)
    labels = ["rare" if at < 5 else "ab"[at % 2] for at in range(90)]
    rows = [f"p{at // 30},{random.normal()},{random.normal()},{label}" for at, label in enumerate(labels)]
    (tmp_path / "d.csv").write_text("\n".join(["subject,v0,v1,label", *rows]))
    parts = divided(tmp_path / "d.csv", rows="samples")[1]
    assert (parts.folds[:5] == ALWAYS_TRAINED).all() and parts.is_judged.tolist() == [False] * 5 + [True] * 85
    assert len(parts.judged_folds) == 3
