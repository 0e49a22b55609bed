"""MATLAB's .mat files. Variables are told apart by their shapes, since their names vary by file."""

import re
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from convserve.errors import InputError, LayoutError, some
from convserve.items import Array, Item, Signal
from convserve.reading.array_files import LABEL_KEY, with_labels
from convserve.reading.arrays import read_array
from convserve.reading.options import ReadOptions
from convserve.reading.recordings.mat_file import variables_of
from convserve.reading.tables.names import key, listed
from convserve.reading.tables.table import Block, Table

RATE_NAME = re.compile(r"(.*_)?(fs|sr|sfreq|srate|sampl(e|ing)_?(rate|freq(uency)?))(_?hz)?", re.I)


def read_matlab(content: bytes, item: Item, options: ReadOptions) -> Iterable[Item]:
    found = variables_of(content, options)
    variables = {name: value for name, value in found.items() if value.dtype.kind != "U" or LABEL_KEY.fullmatch(name)}
    rates = [float(value) for name, value in variables.items() if value.ndim == 0 and RATE_NAME.fullmatch(name)]
    rate = rates[0] if rates and 1e-9 < rates[0] < 1e9 else options.flags.rate
    arrays = {name: value for name, value in variables.items() if value.size > 1}
    numeric = {name: value for name, value in arrays.items() if value.dtype.kind != "U"}
    if not numeric:
        raise InputError("The .mat file holds no array of real numbers.")
    largest = max(value.size for value in numeric.values())
    wanted = listed(options.flags.channels) or list(map(str, options.columns.features if options.columns else ()))
    if any(value.ndim > 1 and value.size == largest for value in arrays.values()):
        items = _matrix(arrays, item, replace(options, flags=replace(options.flags, rate=rate)))
        return (_with_rate(found, rate) for found in items) if rates and options.contract is None else items
    vectors = {name: value for name, value in numeric.items() if 2 * value.size > largest and value.ndim == 1}
    if len(vectors) == 1 and len(wanted) <= 1 and not (options.flags.channels and options.contract is None):
        return [replace(item, value=Signal(next(iter(vectors.values()))[None], rate=rate))]
    names = _column_names(list(vectors), wanted)
    steps = min(map(len, vectors.values()))
    if steps < largest:
        raise InputError(f"The variables {some(list(vectors))} differ in length. Save those of one length.")
    block = Block(np.column_stack(list(vectors.values())).astype(np.float64), range(1, steps + 1))
    return [replace(item, value=Table(names, block, row_word="row", rate=rate))]


def _matrix(arrays: dict[str, Array], item: Item, options: ReadOptions) -> Iterable[Item]:
    """As in an .npz, --channels and --label name variables."""
    flags = options.flags
    labels = [name for name in arrays if name == flags.label or (not flags.label and LABEL_KEY.fullmatch(name))]
    matrices = [name for name, value in arrays.items() if value.ndim > 1 and name not in labels]
    if flags.channels in matrices:
        matrices, options = [flags.channels], replace(options, flags=replace(flags, channels=None))
    if len(matrices) != 1:
        raise LayoutError(f"The file holds {some(list(arrays))}. Name the samples with --channels.")
    if labels:
        return with_labels(arrays[matrices[0]], arrays[labels[0]], item, options)
    return read_array(arrays[matrices[0]], item, options)


def _with_rate(item: Item, rate: float | None) -> Item:
    """A bare array would lose the file's rate. With no model to ask, the shorter axis has the channels."""
    if isinstance(item.value, np.ndarray) and item.value.ndim <= 2:
        values = np.atleast_2d(item.value)
        item.value = Signal(values if len(values) <= values.shape[1] else values.T, rate=rate)
    return item


def _column_names(variables: list[str], wanted: list[str]) -> list[str]:
    """X097_DE_time and X098_DE_time are one channel: it is called DE if that is asked for, and else DE_time."""
    starts = {variable.partition("_")[0] for variable in variables}
    share_a_start = len(variables) > 1 and len(starts) == 1 and all("_" in variable for variable in variables)
    names = [variable.partition("_")[2] if share_a_start else variable for variable in variables]
    for name in wanted:
        holding = [at for at, variable in enumerate(variables) if f"_{key(name)}_" in f"_{key(variable)}_"]
        if len(holding) == 1:
            names[holding[0]] = name
    return names
