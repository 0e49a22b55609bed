"""Columns and labels that would train to a fine figure and a useless model."""

from collections import Counter

import numpy as np

from convserve.errors import InputError, shorten
from convserve.items import Array
from convserve.reading.tables.cells import is_number, number
from convserve.store.contract import Columns

LEAST_SAMPLES = 8
REMEDY = "Say what it is with --id or --group, or list the columns to learn from with --channels."


def check_columns(columns: Columns, samples: Array, targets: Array) -> None:
    """A subject's number or a fault's code never changes within a recording or a class, and a signal does."""
    if len(samples) < LEAST_SAMPLES:
        return
    if columns.rows == "steps" and samples.shape[1] == len(columns.features) > 1:
        is_steady = (samples.min(axis=2) == samples.max(axis=2)).mean(axis=0) > 0.99
        suspects, within = is_steady & (np.ptp(samples[:, :, 0], axis=0) > 0), "recording or class"
    elif columns.rows == "samples" and samples[0].size == len(columns.features) and np.bincount(targets).min() > 2:
        values = samples.reshape(len(samples), -1)
        is_steady = np.all([np.ptp(values[targets == target], axis=0) == 0 for target in np.unique(targets)], axis=0)
        suspects, within = is_steady & (np.ptp(values, axis=0) > 0), "class"
    else:
        return
    if suspects.any() and not suspects.all():
        name = columns.features[int(suspects.argmax())]
        column = f"Column {shorten(name)}" + " (counted from 0)" * isinstance(name, int)
        raise InputError(
            f"{column} is constant within each {within}, so it is no signal and may give the label away. {REMEDY}"
        )


def check_labels_are_classes(counts: Counter[str]) -> None:
    are_numbers = all(map(is_number, counts))
    has_fractions = are_numbers and not all(number(label, "," in label).is_integer() for label in counts)
    are_mostly_single = 2 * len(counts) > counts.total() > LEAST_SAMPLES
    are_too_fine = len(counts) > 30 or (len(counts) > 12 and min(counts.values()) < 5)
    if (has_fractions and are_too_fine) or (are_numbers and are_mostly_single):
        raise InputError(
            f"The labels are {len(counts):,} different numbers, such as {shorten(next(iter(counts)))}. Predicting a "
            "measured number is regression, which convserve does not offer. Sort the numbers into a few classes, or "
            "name another column with --label."
        )
    if are_mostly_single:
        raise InputError(
            f"{counts.total():,} samples have {len(counts):,} different labels, which look like ids. "
            "Name the label column with --label."
        )
