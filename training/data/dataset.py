"""The training data, read and prepared once."""

import math
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np
from rich.console import Console

from convserve.cpus import cpu_budget
from convserve.errors import InputError, shorten, some
from convserve.items import Array, Item
from convserve.preprocessing import preprocessor_for
from convserve.preprocessing.signal import ShortStretchError
from convserve.reading.images import ImageFile
from convserve.reading.options import ReadOptions
from convserve.reading.sources import opened, read, read_lazily
from convserve.reports.evaluation import NO_LABEL, fingerprint
from convserve.store.contract import ImageContract, SignalContract
from convserve.store.manifest import NORMAL, UNUSUAL

from ..options import Options
from ..progress import tracked
from .additions import Additions, check_is_no_guess
from .contracts import Inferred, infer_contract
from .copies import outline
from .giveaways import check_columns, check_labels_are_classes
from .one_class import has_own_labels, label_as_normal, name_of_the_normal
from .spool import Spool, SpooledSamples

LISTED = 20
MOST_SKIPPED = 0.25  # of a class
LARGEST_IN_MEMORY = 3 * 64 * 64  # values of an image, or bytes of its file


@dataclass
class Dataset:
    contract: ImageContract | SignalContract
    labels: tuple[str, ...]
    samples: Array | SpooledSamples
    targets: Array
    root: str
    items: list[Item]
    """They say where each sample came from, and hold no value."""
    fingerprints: list[bytes]
    outlines: list[bytes | None]
    kept: int = 0  # This many samples, at the end, are inputs that a server kept and a person labelled.
    normal_name: str | None = None  # With --one-class, the user calls the only class so.

    @property
    def answers(self) -> tuple[str, ...]:
        """These are the labels of the model that learns from it."""
        return (NORMAL, UNUSUAL) if self.normal_name else self.labels

    def item(self, index: int) -> Item:
        return replace(self.items[index], value=self.samples[index])


def gather(
    source: str | Path,
    options: Options,
    console: Console,
    settle: Callable[[Inferred], ImageContract | SignalContract] = lambda inferred: inferred.contract,
    scratch: Path | None = None,
    additions: Additions = Additions(),  # noqa: B008
) -> Dataset:
    """`settle` has the last word on the contract. Large pictures wait in the folder `scratch`."""
    reading = ReadOptions(
        windowed=bool(options.window), flags=options.table, group=options.group, labelled=True, split="train"
    )
    if options.one_class and not has_own_labels(source, reading):
        reading = replace(reading, only_label=NORMAL)
    found = list(_set_aside(read_lazily(source, reading), Spool(scratch)))
    if not found:
        raise InputError(f"{source} holds no samples.")
    contract = settle(infer_contract(found, reading, options))
    is_large = contract.kind == "image" and math.prod(contract.shape) > LARGEST_IN_MEMORY
    samples: list[Array] | SpooledSamples = SpooledSamples(contract.shape, Spool(scratch)) if is_large else []
    items: list[Item] = []
    problems, fingerprints, outlines = [], [], []
    lost: Counter[str] = Counter()

    def add(unprepared: Iterable[Item]) -> None:
        for item in chain.from_iterable(preprocessor_for(contract).stream(unprepared, cpu_budget())):
            check_is_no_guess(item)
            if item.error or not item.label:
                problems.append(f"{item.id}: {item.error or NO_LABEL}")
                lost[item.label or ""] += not isinstance(item.error, ShortStretchError)
            else:
                samples.append(item.value)
                fingerprints.append(fingerprint(item.value))
                outlines.append(outline(item.value))
                item.value = None
                items.append(item)

    add(opened(tracked(found, len(found), "Reading", console), reading))
    first_items = list(items)
    add(additions.read_labelled(reading, contract))
    before_kept = len(items)
    add(additions.read_kept(contract, {str(item.label) for item in items}))
    for line in additions.describe_kept():
        console.print(line)
    normal_name = None
    if options.one_class and first_items:
        normal_name = name_of_the_normal(str(source), first_items, reading)
        label_as_normal(items, normal_name)
    counts = Counter(str(item.label) for item in items)
    if not counts:
        raise InputError(f"No sample can be used. {problems[0]}")
    _report(contract, counts, problems, console)
    if not options.one_class:
        _check_classes(counts, lost)
    labels = tuple(sorted(counts))
    index = {label: position for position, label in enumerate(labels)}
    targets, root = np.array([index[str(item.label)] for item in items]), str(source) if Path(source).is_dir() else ""
    stacked = np.array(samples) if isinstance(samples, list) else samples
    if (
        contract.kind == "signal"
        and contract.columns
        and not options.table.channels
        and isinstance(stacked, np.ndarray)
    ):
        check_columns(contract.columns, stacked, targets)
    return Dataset(
        contract, labels, stacked, targets, root, items, fingerprints, outlines, len(items) - before_kept, normal_name
    )


def _set_aside(items: Iterable[Item], spool: Spool) -> Iterator[Item]:
    """An archive or a table gives its pictures only once, and before their size for the model is known."""
    for item in items:
        if isinstance(item.value, ImageFile) and len(item.value.content) > LARGEST_IN_MEMORY:
            item.value = spool.keep(item.value.content)
        yield item


def check_test_data(source: str | Path, data: Dataset, options: Options) -> None:
    """Find out before training, not after it, that the test data does not suit the model."""
    reading = ReadOptions.for_model(data.contract, data.labels, flags=options.table, labelled=True)
    items = next(preprocessor_for(data.contract).stream(read(source, reading)), [])
    if not any(item.label and not item.error for item in items):
        raise InputError(f"--test {source}: {items[0].error if items and items[0].error else NO_LABEL}")


def _report(
    contract: ImageContract | SignalContract, counts: Counter[str], problems: list[str], console: Console
) -> None:
    at_rate = f", at {contract.rate:g} Hz" if contract.kind == "signal" and contract.rate else ""
    console.print(f"Read {counts.total():,} {contract.kind}s of shape {list(contract.shape)}{at_rate}.")
    if columns := contract.columns:
        roles = [
            ("label", columns.label),
            ("time", columns.time),
            *(("id", column) for column in columns.ids),
        ]
        aside = "".join(f"; {role} {column!r}" for role, column in roles if column is not None)
        meaning = "steps" if columns.rows == "samples" else "channels"
        console.print(f"Columns: {meaning} {some(list(map(str, columns.features)))}{aside}.")
    listed = [f"{shorten(label)} {count:,}" for label, count in sorted(counts.items())]
    console.print(f"Classes: {', '.join(listed[:200])}{', ...' * (len(listed) > 200)}")
    if problems:
        different = list(dict.fromkeys(problems))  # The windows of one file often fail alike.
        console.print(f"Skipped {len(problems):,}:", *different[:LISTED], sep="\n  ")
        if len(different) > LISTED:
            console.print(f"  and {len(different) - LISTED:,} more")


def _check_classes(counts: Counter[str], lost: Counter[str]) -> None:
    spellings: dict[str, str] = {}
    for label in [*counts, *lost]:
        loose = unicodedata.normalize("NFKC", label).casefold().rstrip(".\0").removesuffix(".0")
        # 'a' and 'A' may well be two classes; 'walk' and 'Walk' hardly are.
        if spellings.setdefault(loose, label) != label and not (len(label) == len(spellings[loose]) == 1):
            raise InputError(
                f"The labels {shorten(spellings[loose])} and {shorten(label)} look like one class spelled in two "
                "ways. Spell them alike, or rename one."
            )
    for label, missing in lost.items():
        if label and not (counts[label] or missing):
            raise InputError(f"Class {shorten(label)} has no stretch as long as a window. Use a smaller --window.")
        if label and missing > MOST_SKIPPED * (missing + counts[label]):
            raise InputError(
                f"{missing:,} of the {missing + counts[label]:,} samples of class {shorten(label)} cannot be "
                "used. Mend or remove them, then train again."
            )
    if len(counts) < 2:
        raise InputError(
            f"Every sample has the label {some(list(counts))}. A classifier needs two classes. To learn from good "
            "samples alone, give --one-class."
        )
    check_labels_are_classes(counts)
