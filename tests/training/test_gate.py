"""Which new versions become the default."""

import shutil

import numpy as np
import pytest
from convserve.training import train
from convserve.training.gate import Gate, LabelledData
from convserve.training.gate.scores import Comparison, Figure, Skill

from convserve.store.manifest import ONNX
from convserve.store.versions import Store, Verdict


def write_waves(path, seed, count=240, wrong=0.0):
    """Slow and fast waves. A share of them has the other class's label."""
    random = np.random.default_rng(seed)
    fast = np.arange(count) % 2
    phases = random.uniform(0, 6, (count, 1))
    x = np.sin(np.arange(24) * (0.3 + fast[:, None]) + phases) + random.normal(0, 0.1, (count, 24))
    labels = np.array(["slow", "fast"])[fast ^ (random.random(count) < wrong)]
    np.savez(path, x=x[:, None].astype(np.float32), y=labels)
    return path


def learn(home, data, **options):
    where = {"store": home / "store", "runs": home / "runs", "quiet": True, "device": "cpu"}
    return train(data, "waves", **{"arch": "cnn1d", "epochs": 8} | options, **where)


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    home = tmp_path_factory.mktemp("gate")
    return home, learn(home, write_waves(home / "old.npz", 0))


@pytest.fixture
def shelf(first, tmp_path):
    return Store(shutil.copytree(first[0] / "store", tmp_path / "store"))


def republish(shelf, name="waves", judge=None, **changes):
    bundle = shelf.open("waves", "1")
    files = {file: bundle.read(file) for file in bundle.manifest.files}
    return shelf.publish(name, bundle.manifest.model_copy(update=changes), files, judge=judge or Gate())


def figures(accuracy):
    return {"validation_accuracy": accuracy, "validation_balanced_accuracy": accuracy}


def test_a_first_version_serves_unless_it_is_seen_to_guess(first, shelf):
    assert first[1].publication.held_back is None and "Against guessing" in first[1].publication.describe()
    assert "guessing" in republish(shelf, "chance", metrics=figures(0.52)).held_back
    assert shelf.default("chance").version is None
    unmeasured = republish(shelf, "imported", metrics={})
    assert unmeasured.held_back is None and "not measured" in unmeasured.describe()


def test_a_retrain_on_shuffled_labels_is_held_back(shelf, tmp_path):
    told = learn(tmp_path, write_waves(tmp_path / "new.npz", 1, wrong=0.5), epochs=2).publication.describe()
    assert "does not clearly beat guessing" in told and "convserve promote waves:2" in told
    assert shelf.default("waves").version == "1"


def test_new_data_is_judged_on_what_neither_has_learned_and_old_data_by_the_old_figure(first, shelf, tmp_path):
    old, new = np.load(first[0] / "old.npz"), np.load(write_waves(tmp_path / "new.npz", 1, 300))
    np.savez(tmp_path / "both.npz", **{key: np.concatenate([old[key], new[key]]) for key in old})
    publication = learn(tmp_path, tmp_path / "both.npz").publication
    assert "held-out samples that neither learned from" in publication.describe()
    assert "by its recorded figure and" in publication.describe() and publication.held_back is None


def test_test_data_overrules_figures_and_leaves_out_what_was_learned(first, shelf, tmp_path):
    test = LabelledData("--test", write_waves(tmp_path / "test.npz", 2, 60), None)
    better = republish(shelf, judge=Gate(test), metrics=figures(0.7))
    assert better.held_back is None and "on 60 samples of --test that neither learned from" in better.describe()
    shutil.copy(first[0] / "store/waves/default.json", shelf.root / "waves")
    learned = republish(shelf, judge=Gate(LabelledData("--test", first[0] / "old.npz", None)), metrics=figures(0.7))
    assert "--test has 0 samples" in learned.describe() and "by their recorded figures" in learned.describe()
    assert learned.held_back == "it is worse than version 1"


def test_a_version_that_is_worse_on_the_test_data_is_held_back(shelf, tmp_path):
    """It has learned that the fast waves of one phase are slow, and its own validation agrees."""
    data = dict(np.load(write_waves(tmp_path / "new.npz", 1)))
    data["y"][data["x"][:, 0, 0] > 0.2] = "slow"
    np.savez(tmp_path / "new.npz", **data)
    result = learn(tmp_path, tmp_path / "new.npz", test=write_waves(tmp_path / "test.npz", 2), augment=False)
    assert result.publication.held_back == "it is worse than version 1" and result.test.samples == 240


def test_export_and_import_pass_the_same_gate(first, shelf, cli, tmp_path):
    store = ["--name", "waves", "--store", shelf.root]
    status, out, _ = cli("export", first[1].checkpoint, *store)
    assert status == 0 and "by their recorded figures" in out and "now the default" in out

    published = shelf.open("waves", "1")
    (tmp_path / "labels.txt").write_text("\n".join(published.manifest.labels))
    flags = [published.folder / ONNX, "--input-shape", "1,24", "--labels", "labels.txt", "--name", "imported"]
    assert "now the default" in cli("import", *flags)[1]
    status, out, _ = cli("import", *flags)
    assert status == 0 and "nothing shows that it is as good as version 1" in out
    out = cli("import", *flags, "--check", write_waves(tmp_path / "test.npz", 2, 60))[1]
    assert "60 samples of --check" in out and "does not record what it learned" in out and "now the default" in out


def test_a_damaged_default_is_judged_by_its_figures(shelf, tmp_path):
    good = republish(shelf, created="earlier").bundle
    for model in good.folder.glob("*.onnx"):
        model.write_bytes(b"half")
    publication = republish(shelf, judge=Gate(LabelledData("--test", write_waves(tmp_path / "t.npz", 2, 40), None)))
    assert "Version 2 cannot be run" in publication.describe() and publication.held_back is None


def test_a_version_with_no_accuracy_replaces_nothing(shelf):
    assert "--test" in republish(shelf, metrics={}).held_back


def test_a_pinned_default_still_gets_its_comparison(shelf):
    shelf.promote(shelf.open("waves"))
    told = republish(shelf, metrics=figures(0.7)).describe()
    assert "Against version 1" in told and "version 1 is pinned, and it is worse" in told


def test_a_rollback_during_the_judging_stands(shelf):
    def judge(new, default):
        shelf.promote(shelf.find("waves:1"))
        return Verdict()

    republish(shelf)
    assert "pinned" in republish(shelf, judge=judge).held_back and shelf.default("waves").version == "1"


@pytest.mark.parametrize(("samples", "accuracy"), [(60, 0.95), (200, 0.8), (2000, 0.99)])
def test_noise_seldom_holds_back_an_equal_version_and_a_real_loss_does(samples, accuracy):
    random = np.random.default_rng(0)

    def held_back(loss):
        new, old = random.random((2, 2000, samples)) < np.reshape([accuracy - loss, accuracy], (2, 1, 1))
        paired = [Comparison.on_same_samples(*pair, np.arange(samples)) for pair in zip(new, old, strict=True)]
        apart = [Comparison.of_figures(Figure.of(c.new, samples), Figure.of(c.old, samples)) for c in paired]
        return [np.mean([each.is_worse() for each in comparisons]) for comparisons in (paired, apart)]

    assert max(held_back(0)) < 0.08
    assert min(held_back(7 * np.sqrt(accuracy * (1 - accuracy) / samples))) > 0.9


def test_always_giving_the_commonest_answer_is_guessing():
    labels = np.array(["good"] * 990 + ["bad"] * 10)
    assert not Skill.measured(labels, labels == "good", ("bad", "good")).clearly_beats_guessing()
    assert Skill.measured(labels, np.arange(1000) >= 30, ("bad", "good")).clearly_beats_guessing()
    assert Skill.measured(labels[:990], np.ones(990, bool), ("bad", "good")) is None
