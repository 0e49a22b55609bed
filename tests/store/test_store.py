import errno
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import convserve
from convserve.errors import BundleError, InputError, ModelNotFoundError, StoreWriteError
from convserve.store.versions import Store


@pytest.fixture
def shelf(own_store):
    return Store(own_store)


def republish(shelf, name="motion", promote=True, version=None, **changes):
    bundle = shelf.open("motion", "1")
    files = {file: bundle.read(file) for file in bundle.manifest.files}
    return shelf.publish(name, bundle.manifest.model_copy(update=changes), files, promote=promote, version=version)


def test_the_default_advances_only_to_a_compatible_version(shelf):
    assert republish(shelf).held_back is None
    assert "labels" in republish(shelf, labels=("a", "b", "c", "d")).held_back
    assert "kind" in republish(shelf, input=shelf.open("digits").manifest.input).held_back
    assert republish(shelf, promote=False).held_back
    assert shelf.open("motion").version == "2"


def test_a_rollback_survives_retraining(shelf):
    republish(shelf)
    shelf.promote(shelf.find("motion:1"))
    assert "pinned" in republish(shelf).held_back
    assert Store(shelf.root).open("motion").version == "1"


def test_a_damaged_version_cannot_be_promoted(shelf):
    bundle = republish(shelf, promote=False).bundle
    (bundle.folder / "model.onnx").write_bytes(b"half")
    with pytest.raises(BundleError, match="checksum"):
        shelf.promote(bundle)
    assert shelf.open("motion").version == "1"


def test_a_first_version_can_be_held_back(shelf):
    republish(shelf, "other", promote=False)
    with pytest.raises(ModelNotFoundError, match="promote other:1"):
        shelf.open("other")


def test_publishing_at_once_loses_no_version(shelf):
    with ThreadPoolExecutor(5) as pool:
        list(pool.map(lambda _: republish(shelf), range(10)))
    assert shelf.versions("motion") == [str(version) for version in range(1, 12)]
    assert shelf.open("motion").version == "11"


def forget_history(shelf):
    """Leave the store as 0.2.0 would have written it."""
    for file in shelf.root.glob(".*.history.json"):
        file.unlink()


def test_a_number_is_never_used_again(shelf):
    shutil.rmtree(republish(shelf, "other").bundle.folder.parent)
    assert republish(shelf, "other").bundle.version == "2"
    shutil.rmtree(republish(shelf, "other", promote=False, version="7.0").bundle.folder)
    assert republish(shelf, "other", version="7.0").bundle.version == "8"
    shutil.rmtree(shelf.root / "other/8")
    forget_history(shelf)
    assert republish(shelf, "other").bundle.version == "9"


@pytest.mark.parametrize("has_history", [True, False])
def test_a_folder_copied_by_hand_serves_only_once_promoted(shelf, has_history):
    republish(shelf, precision="int8")
    shutil.copytree(shelf.root / "motion/1", shelf.root / "motion/backup-2024")
    (shelf.root / "motion/default.json").unlink()
    if not has_history:
        forget_history(shelf)
    assert shelf.open("motion").version == "1"
    shelf.promote(shelf.find("motion:backup-2024"))
    assert shelf.open("motion").version == "backup-2024"
    assert json.loads((shelf.root / "motion/default.json").read_text()) == {"version": "backup-2024", "pinned": True}


def test_earlier_defaults_are_those_that_have_served(shelf):
    for options in ({}, {"promote": False}, {"precision": "int8"}, {"labels": tuple("abcd")}, {}):
        republish(shelf, **options)
    assert shelf.earlier_defaults("motion") == ["2", "1"]
    shelf.promote(shelf.find("motion:1"))
    assert shelf.earlier_defaults("motion") == ["6", "2"]
    (shelf.root / "motion/default.json").write_text("{")
    shutil.rmtree(shelf.root / "motion/2")
    assert shelf.earlier_defaults("motion") == ["1", "6"]


def test_earlier_defaults_are_inferred_where_no_history_was_kept(shelf):
    for options in ({}, {"precision": "int8"}, {"labels": tuple("abcd")}, {}, {"promote": False}):
        republish(shelf, **options)
    forget_history(shelf)
    assert shelf.earlier_defaults("motion") == ["2", "1"]
    (shelf.root / "motion/5/manifest.json").write_text("")
    assert shelf.earlier_defaults("motion") == ["2", "1"]


@pytest.mark.parametrize("room", [0, 2])
def test_a_full_disk_gives_a_message_and_leaves_nothing(shelf, monkeypatch, room):
    second, before, writes = republish(shelf, promote=False).bundle, set(shelf.root.rglob("*")), iter(range(99))

    def fsync(_):
        if next(writes) >= room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        for write in (lambda: republish(shelf), lambda: shelf.promote(second), shelf.check_writable):
            with pytest.raises(StoreWriteError, match=r"Cannot write to the store.*No space left"):
                write()
    assert set(shelf.root.rglob("*")) == before and shelf.open("motion").version == "1"
    assert republish(shelf).bundle.version == "3"


@pytest.mark.parametrize("name", ["../store/motion", "/tmp", "a/b", ".hidden", "", "motion\n"])
def test_names_cannot_leave_the_store(shelf, name):
    with pytest.raises(ModelNotFoundError):
        shelf.open(name)
    with pytest.raises(ModelNotFoundError):
        shelf.open("motion", f"../motion/1{name}")
    with pytest.raises(InputError):
        republish(shelf, name)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest: manifest.pop("labels"), "labels"),
        (lambda manifest: manifest["labels"].pop(), "3 labels"),
        (lambda manifest: manifest.update(format_version=99), "newer convserve"),
        (lambda manifest: manifest["files"].update({"model.onnx": "0"}), "checksum"),
        (lambda manifest: manifest["probe"]["logits"][0].reverse(), "other answers"),
    ],
)
def test_a_damaged_bundle_does_not_load(own_store, change, message):
    path = own_store / "motion/1/manifest.json"
    manifest = json.loads(path.read_text())
    change(manifest)
    path.write_text(json.dumps(manifest))
    with pytest.raises(BundleError, match=message):
        convserve.load("motion", own_store)
