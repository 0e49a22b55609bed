"""What models with default settings say of input that is unlike their training data.

    python -m benchmarks.unknown DATA [--home FOLDER] [--only digits mnist ... left-out/mnist one-class/steel ...]

DATA is laid out as for benchmarks.accuracy, and also holds handwriting/CLASS/. Models that --home already holds are
used again.
"""

import argparse
import re
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from scipy.stats import mannwhitneyu

import convserve
from convserve.cli import demo
from convserve.engines import LOGITS
from convserve.errors import InputError
from convserve.predictor import Predictor
from convserve.reading.options import ReadOptions, TableFlags
from convserve.reading.sources import read
from convserve.reports.evaluation import evaluate
from convserve.store.versions import Store

from .accuracy import RECORDINGS

SURE = 0.9
MOST_UNRELATED, MADE_UP, LEFT_OUT_MNIST = 2000, 200, 6000
GRAVITY = 9.81


class Case(NamedTuple):
    data: str
    options: dict[str, Any]
    other_sets: tuple[str, ...] = ()
    test: str | None = None  # It is needed where the data has no test part.


OTHER_SETS = ("handwriting", "fashion-mnist", "photos/clothes", "photos/steel")
CASES = {
    "digits": Case(str(demo.DATA["digits"]), demo.OPTIONS["digits"], OTHER_SETS, "mnist"),
    "mnist-handwriting": Case("mnist", {"handwriting": True}, OTHER_SETS),
    "mnist": Case("mnist", {}, ("fashion-mnist", "photos/clothes")),
    "clothes": Case("photos/clothes", {}, ("photos/steel",)),
    "steel": Case("photos/steel", {}, ("photos/clothes",)),
    **{Path(name).name: Case(name, options) for name, options in RECORDINGS.items()},
}


def trained(home: Path, name: str, data: Path, **options: Any) -> Predictor:
    name = re.sub(r"\W", "-", name)
    if not Store(home / "store").versions(name):
        convserve.training.train(data, name, store=home / "store", runs=home / "runs", quiet=True, **options)
    return convserve.load(f"{name}:1", home / "store")


def tensors(model: Predictor, data: Path, label: str | None = None) -> Iterator[tuple[Any, str | None]]:
    """A picture that the preprocessor refuses is None."""
    for chunk in model.samples(data, TableFlags(label=label), labelled=True):
        yield from ((None if item.error else item.value, item.label) for item in chunk)


def made_up_pictures(model: Predictor) -> dict[str, list[Any]]:
    random, (_, height, width) = np.random.default_rng(0), model.contract.shape

    def prepared(pixels: np.ndarray) -> Any:
        [items] = model.prepare([model.read(pixels.astype(np.uint8))])
        return None if isinstance(items, InputError) else items[0].value

    size = (height, width, 3)
    return {
        "blank frames": [prepared(np.full(size, grey)) for grey in range(0, 256, 5)],
        "noise": [prepared(random.normal(128, spread, size).clip(0, 255)) for spread in np.linspace(5, 120, 50)],
    }


def made_up_signals(real: np.ndarray) -> dict[str, list[Any]]:
    random = np.random.default_rng(0)
    real = real[random.permutation(len(real))[:MADE_UP]]
    mean, spread = real.mean(2, keepdims=True), real.std(2, keepdims=True)
    signals = {
        "dead sensor, zero": 0 * real[:1],
        "dead sensor, stuck": np.repeat(real[..., real.shape[2] // 2, None], real.shape[2], 2),
        "white noise of the same level": mean + spread * random.standard_normal(real.shape),
        **{f"unit x {factor:.3g}": real * factor for factor in (1 / 1000, 1 / GRAVITY, GRAVITY, 1000)},
    }
    return {name: list(values.astype(np.float32)) for name, values in signals.items()}


def print_row(name: str, model: Predictor, input_name: str, values: list[Any], remark: str = "") -> None:
    answers = model.run([value for value in values if value is not None])
    counts = [(answers.probabilities.max(1) > SURE).sum(), answers.unfamiliar.sum(), len(values) - len(answers)]
    shares = " | ".join(f"{100 * count / len(values):.1f}" for count in counts)
    print(f"| {name} | {input_name} | {len(values)} | {shares} | {remark} |", flush=True)


def unrelated_input(name: str, root: Path, home: Path) -> None:
    case = CASES[name]
    model, label = trained(home, name, root / case.data, **case.options), case.options.get("label")
    test = root / (case.test or case.data)
    own = [value for value, _ in tensors(model, test, label)]
    result = evaluate(model, test, TableFlags(label=label))
    remark = f"accuracy {result.accuracy:.1%}, calibration error {result.metrics['calibration_error']:.1%}"
    print_row(name, model, "its test part", own, remark)
    for other in case.other_sets:
        print_row(name, model, other, [value for value, _ in islice(tensors(model, root / other), MOST_UNRELATED)])
    real = np.array([value for value in own if value is not None])
    made_up = made_up_pictures(model) if model.contract.kind == "image" else made_up_signals(real)
    for input_name, values in made_up.items():
        print_row(name, model, input_name, values)


def auroc(model: Predictor, tested: list[tuple[Any, str | None]], known: set[str]) -> float:
    """The logits' sum falls as input grows stranger."""
    values, is_known = np.array([value for value, _ in tested]), np.array([label in known for _, label in tested])
    batches = np.array_split(values, 1 + len(values) // 32)
    sums = np.concatenate([model.engine(batch)[LOGITS].sum(1) for batch in batches])
    return 100 * mannwhitneyu(sums[is_known], sums[~is_known]).statistic / is_known.sum() / (~is_known).sum()


def files_by_class(name: str, root: Path, home: Path) -> dict[str, list[Path]]:
    if name == "bearings":
        files = [(file.name.rpartition("_")[0], file) for file in (root / CASES[name].data).glob("train/*")]
    else:
        folder = mnist_as_files(root, home) if name == "mnist" else root / CASES[name].data / "train"
        files = [(file.parent.name, file) for file in folder.glob("*/*")]
    return {label: [file for own, file in files if own == label] for label in sorted({label for label, _ in files})}


def mnist_as_files(root: Path, home: Path) -> Path:
    items = islice(read(root / "mnist", ReadOptions(labelled=True, split="train")), LEFT_OUT_MNIST)
    for index, item in enumerate(items):
        (home / "mnist" / item.label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.squeeze(item.value)).save(home / "mnist" / item.label / f"{index}.png")
    return home / "mnist"


def each_class(way: str, name: str, root: Path, home: Path) -> None:
    """Train once for each class, without it or on it alone, and tell the test part's known classes from the rest."""
    by_class, case, scores, tested = files_by_class(name, root, home), CASES[name], {}, []
    options = {key: value for key, value in case.options.items() if key != "label"} | {"one_class": way == "one-class"}
    for label in by_class:
        known = {label} if way == "one-class" else set(by_class) - {label}
        with tempfile.TemporaryDirectory() as scratch:
            for other in known:
                Path(scratch, other).mkdir()
                for file in by_class[other]:
                    Path(scratch, other, file.name).write_bytes(file.read_bytes())
            model = trained(
                home, f"{way}-{name}-{label}", Path(scratch, label if way == "one-class" else ""), **options
            )
        tested = tested or list(tensors(model, root / case.data, case.options.get("label")))
        flagged = model.run([value for value, own in tested if own in known]).unfamiliar.mean()
        scores[label] = auroc(model, tested, known), 100 * flagged
    aurocs, flagged = zip(*scores.values(), strict=True)
    each = ", ".join(f"{label} {score:.1f} ({flagged:.0f})" for label, (score, flagged) in scores.items())
    print(
        f"| {way} | {name} | {np.mean(aurocs):.1f} | {min(aurocs):.1f} | {np.mean(flagged):.1f} | {each} |", flush=True
    )


def main() -> None:
    by_class = ["left-out/mnist", "left-out/bearings", "one-class/steel", "one-class/bearings"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--home", type=Path)
    parser.add_argument("--only", nargs="+", choices=[*CASES, *by_class], default=[*CASES, *by_class])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root, home = arguments.data.absolute(), arguments.home or Path(scratch)
        print("| Model | Input | Samples | Sure, % | Unfamiliar, % | Refused, % | |\n|---|---|---|---|---|---|---|")
        for name in filter(CASES.__contains__, arguments.only):
            unrelated_input(name, root, home)
        print("\n| Way | Data | Mean AUROC | Lowest | Known input flagged, % | By class |\n|---|---|---|---|---|---|")
        for name in filter(by_class.__contains__, arguments.only):
            each_class(*name.split("/"), root, home)


if __name__ == "__main__":
    main()
