"""Recordings that are spread over a file for each sensor, as Sensor Logger's, or for each channel, as UCI HAR's."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from convserve.errors import InputError, some
from convserve.items import Array, Item, Signal
from convserve.reading.datasets.file_sets import LABELS, SUBJECTS, FileSet
from convserve.reading.datasets.label_lists import all_rows, first_rows
from convserve.reading.options import ReadOptions, TableFlags
from convserve.reading.tables.cells import is_number, text
from convserve.reading.tables.clock import GAP
from convserve.reading.tables.layout import grouped
from convserve.reading.tables.names import LABEL, key
from convserve.reading.tables.table import Block, Table
from convserve.store.contract import Columns

Read = Callable[[Item, ReadOptions], Iterator[Item]]


def read_set(files: FileSet, item: Item, options: ReadOptions, read: Read) -> Iterator[Item]:
    """`read` is the loop that reads any one file."""
    stored = options.columns
    if files.absent:
        wanted = [*files.members, *files.absent]
        raise InputError(
            f"The model takes a file for each of {some(wanted)}, and {some(list(files.absent))} is missing."
        )
    has_row_per_sample = stored.rows == "samples" if stored and stored.files else bool(files.labels)
    flags = TableFlags(rows="samples") if has_row_per_sample else TableFlags(rows="steps", time=options.flags.time)
    each = ReadOptions(flags=flags, limits=options.limits, trusts_columns=True)
    if has_row_per_sample:
        rows = {name: list(read(replace(file, label=None), each)) for name, file in files.members.items()}
        yield from _samples(rows, files, item, options)
        return
    sensors: dict[str, list[Item]] = {}
    labels = [_label_column(file, options) for file in files.members.values()]
    for (name, file), label in zip(files.members.items(), labels, strict=True):
        with_label = replace(each, flags=replace(flags, label=label), keep=[label] if label else None)
        sensors[name] = list(read(replace(file, label=None), with_label))
    yield replace(item, value=_on_one_clock(sensors, labels[0]))


def _label_column(file: Item, options: ReadOptions) -> str | None:
    """A log may have its labels in every sensor's file, and they are no channel."""
    named = options.flags.label or (options.columns and options.columns.label)
    cells = (cell for row in first_rows(file) for cell in row if not is_number(cell))
    return next(
        (cell for cell in cells if (key(cell) == key(str(named)) if named else LABEL.fullmatch(key(cell)))), None
    )


def _samples(channels: dict[str, list[Item]], files: FileSet, item: Item, options: ReadOptions) -> Iterator[Item]:
    """Each file has a row for each sample."""
    labels, subjects = (_lines(file) if file and options.labelled else None for file in (files.labels, files.subjects))
    counts = {name: len(rows) for name, rows in [*channels.items(), ("labels", labels), ("subjects", subjects)] if rows}
    if len(set(counts.values())) > 1:
        found = [f"{name}: {count}" for name, count in counts.items()]
        raise InputError(f"The files differ in their numbers of rows: {some(found)}.")
    class_names = {row[0]: " ".join(row[1:]) for row in _lines(files.class_names)} if files.class_names else {}
    columns = Columns(rows="samples", features=tuple(channels), files=tuple(channels))
    for index, rows in enumerate(zip(*channels.values(), strict=True)):
        sample = Item(f"{item.id}:{index + 1}", label=item.label, place=(*item.place, index))
        if labels:
            sample.label = class_names.get(text(labels[index][-1]), text(labels[index][-1]))
        if subjects:
            sample.group = grouped("subject", subjects[index][-1])
        sample.error = next((row.error.at(row.id) for row in rows if row.error), None)
        if not sample.error and any(type(row.value) is not Signal for row in rows):
            sample.error = InputError("Each file must be a table with a row for each sample.")
        if not sample.error and len({row.value.values.shape for row in rows}) > 1:
            sample.error = InputError("Its rows differ in length from file to file.")
        if not sample.error:
            sample.value = Signal(
                np.vstack([row.value.values for row in rows]), columns=columns, rate=options.flags.rate
            )
        yield sample


def _lines(file: Item) -> list[list[str]]:
    rows = all_rows(file)
    has_header = len(rows) > 1 and any(pattern.fullmatch(key(rows[0][-1])) for pattern in (LABELS, SUBJECTS))
    return rows[has_header:]


def _on_one_clock(sensors: dict[str, list[Item]], label: str | None) -> Table:
    """Bring every sensor to the first one's moments, over the time that they all cover. The first has the labels."""
    signals: dict[str, Signal] = {}
    for name, items in sensors.items():
        for item in items:
            if item.error:
                raise item.error.at(item.id)
        if len(items) != 1 or type(items[0].value) is not Signal:
            raise InputError(f"The file for {name} must be a table of one recording.")
        signals[name] = items[0].value
    names = [
        f"{name}.{column}" if len(signals) > 1 else str(column)
        for name, signal in signals.items()
        for column in (signal.columns.features if signal.columns else range(len(signal.values)))
    ]
    clocks = [signal.times for signal in signals.values() if signal.times is not None]
    covered: Array | slice = slice(None)
    if len(clocks) == len(signals):
        start, end = max(np.nanmin(clock) for clock in clocks), min(np.nanmax(clock) for clock in clocks)
        covered = (clocks[0] >= start) & (clocks[0] <= end)
        moments = clocks[0][covered]
        names = ["time", *names]
        columns = [moments, *(row for signal in signals.values() for row in _at(signal, moments))]
    elif len({signal.values.shape[1] for signal in signals.values()}) == 1:
        columns = [row for signal in signals.values() for row in signal.values]
    else:
        raise InputError(f"The files {some(list(signals))} differ in length, and not all have a time column.")
    if not len(columns[0]):
        raise InputError(f"The times of {some(list(signals))} do not overlap.")
    if label:
        names, columns = [*names, label], [*columns, next(iter(signals.values())).kept_cells[0][covered]]
    block = Block(np.column_stack(columns), range(1, len(columns[0]) + 1))
    return Table(names, block, row_word="step", files=tuple(signals))


def _at(signal: Signal, moments: Array) -> list[Array]:
    """A moment that falls in one of this sensor's gaps gets no value."""
    assert signal.times is not None
    order = np.argsort(signal.times, kind="stable")[: np.isfinite(signal.times).sum()]
    times = signal.times[order]
    after = np.searchsorted(times, moments).clip(0, len(times) - 1)
    pauses = times[after] - times[(after - 1).clip(0)]
    is_in_a_gap = (pauses > GAP * (signal.time_step or np.inf)) & (times[after] != moments)
    return [np.where(is_in_a_gap, np.nan, np.interp(moments, times, channel[order])) for channel in signal.values]
