"""Sets of pictures as people have them. Each picture's grey level tells its true class."""

import shutil

import numpy as np
import pytest
from support import encoded

from convserve import InputError
from convserve.reading.images import decode
from convserve.reading.options import ReadOptions, TableFlags
from convserve.reading.sources import read

LEVELS = {"cat": 10, "ship": 200}
NAMES = [(label, index) for label in LEVELS for index in range(3)]


def lay_out(root, *patterns, **texts):
    for pattern in patterns:
        for label, index in NAMES:
            path = root / pattern.format(label=label, index=index, id=LEVELS[label] + index)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(encoded(np.full((4, 4), LEVELS[label], np.uint8)))
    for name, content in texts.items():
        (root / name).write_text(content)
    return root


def listing(header, row):
    lines = [
        row.format(label=label, id=LEVELS[label] + index, cat=int(label == "cat"), ship=int(label == "ship"))
        for label, index in NAMES
    ]
    return "\n".join([header, *lines])


def found(source, split="train", label=None, **options):
    items = list(read(source, ReadOptions(labelled=True, split=split, flags=TableFlags(label=label), **options)))
    for item in items:
        assert item.error or np.asarray(decode(item.value))[0, 0] == LEVELS[item.label]
    return items


LAYOUTS = {
    "folds": (["fold_0/{label}/{index}.png", "Fold 1/{label}/{index}.png"], {}, 12),
    "sets": (["TrainSet/{label}/{index}.png", "TestSet/{label}/{index}.png"], {}, 6),
    "splits within classes": (["{label}/train/{index}.png", "{label}/test/{index}.png"], {}, 6),
    "days within classes": (["{label}/day1/{index}.png", "{label}/day2/{index}.png"], {}, 12),
    "roboflow": (
        [f"{split}/{{label}}/{{index}}.png" for split in ("train", "valid", "test")],
        {"README.dataset.txt": "About", "README.roboflow.txt": "About"},
        6,
    ),
    "roboflow's table": (
        ["train/{id}.png", "valid/{id}.png"],
        {"train/_classes.csv": listing("filename, cat, ship", "{id}.png, {cat}, {ship}")},
        6,
    ),
    "a table of paths": (["images/{id}.png"], {"labels.csv": listing("filename,label", "images\\{id}.png,{label}")}, 6),
    "a bare table": (["{id}.png"], {"list.txt": listing("", "{id}.png {label}")}, 6),
    "a saved table": (["a/{id}.png"], {"x.csv": listing("\ufeffExport\n\nArt;Bild;;", "{label};{id}.PNG;;")}, 6),
    "kaggle": (
        ["train_images/{id}.png", "test_images/9{id}.png"],
        {"train.csv": listing("id,breed", "{id},{label}"), "sample_submission.csv": listing("id,breed", "9{id},cat")},
        6,
    ),
    "notes beside classes": (["{label}/{id}.png"], {"credits.csv": listing("file,author", "{id}.png,someone")}, 6),
}


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_picture_gets_its_own_label(layout, zipped, tmp_path):
    patterns, texts, count = LAYOUTS[layout]
    root = lay_out(tmp_path / "set" / "archive", *patterns, **texts)
    items = found(shutil.make_archive(tmp_path / "set", "zip", root.parent) if zipped else root)
    assert len(items) == count and not any(
        item.error or "test" in item.id.removeprefix(str(tmp_path)).lower() for item in items
    )


def test_a_table_of_labels_may_be_named_itself_and_lists_what_is_missing(tmp_path):
    table = listing("path,who,kind", "{id}.png,p{cat},{label}") + "\ngone.png,p0,cat"
    lay_out(tmp_path, "images/{id}.png", **{"labels.csv": table})
    with pytest.raises(InputError, match=r"'who', 'kind'.*--label"):
        found(tmp_path / "labels.csv")
    items = found(tmp_path / "labels.csv", label="kind", group="who")
    assert [item.id.rpartition(":")[2] for item in items if item.error] == ["gone.png"] and len(items) == 7
    assert len({item.group for item in items}) == 2


def test_a_pattern_finds_labels_in_file_names(tmp_path):
    lay_out(tmp_path, "train/{label}.{index}.png", "test/{index}.png")
    assert [item.label for item in found(tmp_path, label=r"^(\w+)\.\d")] == [label for label, _ in NAMES]


def test_folders_within_folders_are_a_question(tmp_path):
    lay_out(tmp_path, "indoors/{label}/{index}.png", "outdoors/{label}/{index}.png")
    with pytest.raises(InputError, match="'indoors', 'outdoors', or 'cat', 'ship'") as question:
        found(tmp_path)
    assert len(found(tmp_path, label=str(question.value).split("'")[-2])) == 12
    assert len(found(tmp_path, labels=("cat", "ship"))) == 12
