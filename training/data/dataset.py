"""The training data as one array."""

import unicodedata
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from rich.console import Console

from convserve.errors import InputError, shorten, some
from convserve.inputs.chunks import Row, fit_chunks
from convserve.inputs.fitting import ShortStretchError
from convserve.inputs.raw import Reading
from convserve.inputs.readers import read
from convserve.items import Array
from convserve.limits import Limits
from convserve.reports.evaluation import NO_LABEL
from convserve.store.contract import ImageContract, SignalContract

from ..options import Options
from .contracts import infer_contract

LISTED = 20
MOST_SKIPPED = 0.25  # of a class


@dataclass
class Dataset:
    contract: ImageContract | SignalContract
    labels: tuple[str, ...]
    samples: Array
    targets: Array
    root: str
    rows: list[Row]
    """Where each sample came from. Their samples are views of `samples`."""


def gather(path: Path, options: Options, console: Console) -> Dataset:
    reading = Reading(None, Limits.for_own_files(), (), options.column_flags, True, bool(options.window))
    records = list(read(path, reading, "train"))
    if not records:
        raise InputError(f"{path} holds no samples.")
    contract = infer_contract(records, reading.columns, options)
    rows, problems = [], []
    lost: Counter[str] = Counter()
    for chunk in fit_chunks(records, contract):
        for row in chunk:
            if isinstance(row.sample, InputError) or not row.label:
                problems.append(f"{row.id}: {row.sample if isinstance(row.sample, InputError) else NO_LABEL}")
                lost[row.label or ""] += not isinstance(row.sample, ShortStretchError)
            else:
                rows.append(row)
    names = [str(row.label) for row in rows]
    counts = Counter(names)
    _report(contract, counts, problems, console)
    _check_classes(counts, lost, problems)
    labels = tuple(sorted(counts))
    index = {label: position for position, label in enumerate(labels)}
    samples = np.array([row.sample for row in rows])
    rows = [row._replace(sample=sample) for row, sample in zip(rows, samples, strict=True)]
    return Dataset(
        contract, labels, samples, np.array([index[name] for name in names]), str(path) if path.is_dir() else "", rows
    )


def check_test_data(path: Path, data: Dataset, options: Options) -> None:
    """Find out before training, not after it, that the test data does not suit the model."""
    reading = Reading(data.contract, Limits.for_own_files(), data.labels, options.column_flags, labelled=True)
    rows = next(fit_chunks(read(path, reading), data.contract), [])
    if not any(row.label and not isinstance(row.sample, InputError) for row in rows):
        reason = rows[0].sample if rows and isinstance(rows[0].sample, InputError) else NO_LABEL
        raise InputError(f"--test {path}: {reason}")


def _report(
    contract: ImageContract | SignalContract, counts: Counter[str], problems: list[str], console: Console
) -> None:
    console.print(f"Read {counts.total():,} {contract.kind}s of shape {list(contract.shape)}.")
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
        console.print(f"Skipped {len(problems):,}:", *problems[:LISTED], sep="\n  ")
        if len(problems) > LISTED:
            console.print(f"  and {len(problems) - LISTED:,} more")


def _check_classes(counts: Counter[str], lost: Counter[str], problems: list[str]) -> None:
    if not counts:
        raise InputError(f"No sample can be used. {problems[0]}")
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
        raise InputError(f"Every sample has the label {some(list(counts))}. A classifier needs two classes.")
    if 2 * len(counts) > counts.total() and counts.total() > 8:
        raise InputError(
            f"{counts.total():,} samples have {len(counts):,} different labels, which look like ids or "
            "measurements. Name the label column with --label."
        )
