"""The flags of `models`, `promote`, `archive` and `demo`, by their effects."""

import json
import subprocess
import zipfile

import psutil
import pytest
import yaml
from support import CONVSERVE, eventually, republish

from convserve.store.versions import Store


def test_models_lists_the_store_that_is_named(cli, own_store, monkeypatch):
    assert "no models in model_store" in cli("models")[1]
    listed = cli("models", "--store", own_store)[1]
    assert listed.splitlines()[1].split()[:5] == ["digits:1", "yes", "image", "1x28x28", "10"]
    monkeypatch.setenv("CONVSERVE_STORE", str(own_store))
    assert cli("models")[1] == listed


def test_promote_switches_only_to_a_better_version(cli, own_store, log_text, tmp_path):
    shelf, good = Store(own_store), Store(own_store).open("shakes")
    swapped = good.manifest.model_copy(update={"labels": good.manifest.labels[::-1]})
    shelf.publish("shakes", swapped, {file: good.read(file) for file in good.manifest.files})
    (tmp_path / "test.csv").write_text(log_text(seed=1).replace("label", "state"))
    flags = ["--if-better", "test.csv", "--label", "state", "--device", "cpu", "--store", own_store]
    assert cli("promote", "shakes:2", *flags)[0] == 1 and shelf.default("shakes").version == "1"
    assert cli("promote", "shakes:2", "--store", own_store)[0] == 0 and shelf.default("shakes").version == "2"
    assert cli("promote", "shakes:1", *flags)[0] == 0
    assert shelf.default("shakes").model_dump() == {"version": "1", "pinned": True}


def test_archive_writes_what_its_flags_say(cli, own_store, tmp_path):
    republish(own_store)
    (tmp_path / "my_handler.py").write_text("# Mine.\n")
    flags = ["--handler", "my_handler.py", "--workers", 3, "--device", "cpu", "--format", "onnx", "--store", own_store]
    assert cli("archive", "motion:1", "--output", "ts_store/motion-1.mar", *flags)[0] == 0
    with zipfile.ZipFile("ts_store/motion-1.mar") as archive:
        model, config = json.loads(archive.read("MAR-INF/MANIFEST.json"))["model"], archive.read("model-config.yaml")
        assert model["modelVersion"] == "1" and archive.read(model["handler"]) == b"# Mine.\n"
        assert "bundle/model.onnx" in archive.namelist() and "bundle/model.pt" not in archive.namelist()
    config = yaml.safe_load(config)
    assert (config["minWorkers"], config["deviceType"], config["handler"]["format"]) == (3, "cpu", "onnx")
    assert "motion:2" in cli("archive", "motion", "--output", "folder", "--store", own_store)[1]
    assert [path.name for path in (tmp_path / "folder").iterdir()] == ["motion.mar"]


def test_demo_with_no_serve_stops_and_trains_nothing_again(own_store):
    subprocess.run([*CONVSERVE, "demo", "--no-serve", "--store", own_store], check=True, timeout=60)
    assert Store(own_store).versions("digits") == Store(own_store).versions("motion") == ["1"]


def test_demo_handles_sigterm_while_it_trains(tmp_path):
    with subprocess.Popen([*CONVSERVE, "demo", "--no-serve"], cwd=tmp_path, stderr=subprocess.PIPE) as demo:
        children = psutil.Process(demo.pid).children
        eventually(lambda: any("spawn_main" in " ".join(child.cmdline()) for child in children()))
        demo.terminate()
        demo.communicate(timeout=30)  # The pipe closes once the trainer has ended too.
    assert demo.returncode == 143 and not Store(tmp_path / "model_store").names()


def test_a_trial_lasts_until_the_next_promote(cli, own_store, monkeypatch):
    monkeypatch.setenv("CONVSERVE_STORE", str(own_store))
    shelf = Store(own_store)
    republish(own_store)
    assert "answers 12.5%" in cli("promote", "motion:1", "--share", "12.5%")[1]
    assert "motion:1  12.5%" in cli("models")[1]
    assert republish(own_store).version == "3" and shelf.default("motion").version == "2"
    assert "trial of motion:1 has ended" in cli("promote", "motion:3", "--shadow")[1]
    assert "motion:3  shadow" in cli("models")[1] and "%  " not in cli("models")[1].split("motion:1")[1][:12]
    assert "trial of motion:3 has ended" in cli("promote", "motion:2")[1]
    assert shelf.default("motion").model_dump() == {"version": "2", "pinned": True}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["motion:2", "--shadow"], "is the default"),
        (["motion:1", "--shadow", "--share", "5%"], "not both"),
        *((["motion:1", "--share", share], "such as 10%") for share in ("0.1", "0%", "100%", "nan%", "")),
    ],
)
def test_a_trial_that_makes_no_sense_is_refused(cli, own_store, flags, message):
    republish(own_store)
    assert message in cli("promote", *flags, "--store", own_store)[2]
    assert Store(own_store).default("motion").trial is None
