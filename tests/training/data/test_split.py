import numpy as np
import pytest
from convserve.training.data.dataset import gather
from convserve.training.data.split import split
from convserve.training.options import Options
from rich.console import Console
from support import encoded

from convserve.errors import InputError


def divided(path, **options):
    data = gather(path, Options(**options), Console(quiet=True))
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
