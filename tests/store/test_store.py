import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import convserve
from convserve.errors import BundleError, InputError, ModelNotFoundError
from convserve.store.versions import Store


@pytest.fixture
def shelf(own_store):
    return Store(own_store)


def republish(shelf, name="motion", promote=True, **changes):
    bundle = shelf.open("motion", "1")
    files = {file: bundle.read(file) for file in bundle.manifest.files}
    return shelf.publish(name, bundle.manifest.model_copy(update=changes), files, promote=promote)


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
