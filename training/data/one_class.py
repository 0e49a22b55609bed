"""The data of --one-class, which must hold good samples alone. A defect among them would be learned as normal."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path, PurePosixPath

from convserve.errors import InputError, some
from convserve.items import Item
from convserve.reading.options import ReadOptions
from convserve.reading.sources import read_lazily
from convserve.store.manifest import NORMAL

LEAST_SAMPLES = 16
ALONE = "--one-class learns from good samples alone"


def has_own_labels(source: str | Path, reading: ReadOptions) -> bool:
    """Labels in a file's content, unlike its folder's name, say which of its samples are good."""
    with suppress(InputError):  # Good samples need no labels, and reading them as labelled then fails.
        first_items = islice(read_lazily(source, reading), LEAST_SAMPLES)
        return any(item.label and item.label not in item.id.split("/")[:-1] for item in first_items)
    return bool(reading.flags.label)


def name_of_the_normal(source: str, items: Sequence[Item], reading: ReadOptions) -> str:
    """Check that the samples are of one kind, and return what the user calls that kind."""
    folders = sorted({str(PurePosixPath(item.id).parent) for item in items})
    if len(folders) > 1 and reading.only_label and not reading.group:
        raise InputError(
            f"{ALONE}, and these lie in the folders {some(folders)}. Give the folder of the good ones. If all are "
            "good, and each folder is a machine or a batch, add --group '([^/]+)/[^/]+$'."
        )
    if len(items) < LEAST_SAMPLES:
        raise InputError(f"--one-class needs {LEAST_SAMPLES} samples or windows at least, and there are {len(items)}.")
    if not reading.only_label:
        return str(items[0].label)
    return PurePosixPath(folders[0]).name or PurePosixPath(source).stem


def label_as_normal(items: Sequence[Item], normal_name: str) -> None:
    labels = {str(item.label) for item in items}
    if not labels <= {NORMAL, normal_name}:
        raise InputError(f"{ALONE}, and these have the labels {some(sorted(labels))}. Leave out the others.")
    for item in items:
        item.label = NORMAL
