"""Recordings that are spread over a file for each sensor, as Sensor Logger's, or for each channel, as UCI HAR's."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from convserve.errors import InputError, some
from convserve.items import Array, File, Item, Signal
from convserve.reading.options import ReadOptions, TableFlags
from convserve.reading.tables.cells import text
from convserve.reading.tables.clock import GAP
from convserve.reading.tables.delimited import rows_of_text
from convserve.reading.tables.layout import GROUPED, key
from convserve.reading.tables.table import Block, Table
from convserve.store.contract import Columns

SUFFIXES = (".csv", ".tsv", ".txt")
SENSOR = re.compile(r"(total|linear|user|body)?_?(acc(el\w*)?|gyr\w*|mag(n\w*)?|gravity|orientation|rotation\w*)", re.I)
LABELS, SUBJECTS = re.compile(r"y|labels?|targets?"), re.compile(r"subjects?|users?|groups?")
CLASS_NAMES = re.compile(r"(activity|class)_(labels|names)")
Read = Callable[[Item, ReadOptions], Iterator[Item]]


class FileSet(NamedTuple):
    """The files that are read as one, each under its name without the split and the ending."""

    members: dict[str, Item]
    labels: Item | None = None
    subjects: Item | None = None
    class_names: Item | None = None


def in_sets(files: list[Item], options: ReadOptions, neighbours: list[Item] | None = None) -> list[Item]:
    """Put one item in the place of each folder's set. What else lies in such a folder is no sample."""
    folders: dict[str, dict[str, Item]] = defaultdict(dict)
    for file in neighbours or files:
        if type(file.value) is File and file.id.lower().endswith(SUFFIXES):
            folders[posixpath.dirname(file.id)][_name(file.id)] = file
    chosen = {posixpath.dirname(file.id) for file in files}
    sets = {folder: found for folder in folders if folder in chosen and (found := _set(folder, folders, options))}
    beside_sets = {posixpath.dirname(found.labels.id) for found in sets.values() if found.labels}
    gathered: dict[str, Item] = {}
    for file in files:
        folder = posixpath.dirname(file.id)
        if folder in sets:
            gathered.setdefault(f"{folder}/", replace(file, id=folder or ".", value=sets[folder]))
        elif folder not in beside_sets:
            gathered[f"{len(gathered)}\0"] = file
    return list(gathered.values())


def is_label_file(path: str) -> bool:
    return bool(LABELS.fullmatch(key(_name(path))))


def _name(path: str) -> str:
    return re.sub(r"(?i)[-_ ](train|test|val)\w*$", "", posixpath.splitext(posixpath.basename(path))[0])


def _set(folder: str, folders: dict[str, dict[str, Item]], options: ReadOptions) -> FileSet | None:
    def nearest(pattern: re.Pattern[str], levels: int) -> Item | None:
        above = ["/".join(folder.split("/")[:-level]) if level else folder for level in range(levels)]
        files = (file for path in above for name, file in folders.get(path, {}).items() if pattern.fullmatch(key(name)))
        return next(files, None)

    asides = (LABELS, SUBJECTS, CLASS_NAMES)
    files = {name: file for name, file in folders[folder].items() if not any(p.fullmatch(key(name)) for p in asides)}
    labels = nearest(LABELS, 2) if next(iter(folders[folder].values())).label is None else None
    if options.contract:
        wanted = options.columns.files if options.columns else ()
        by_key = {key(name): file for name, file in files.items()}
        members = {name: by_key[key(name)] for name in wanted if key(name) in by_key}
    else:
        sensors = {name: file for name, file in files.items() if SENSOR.fullmatch(name) and "uncalib" not in key(name)}
        members = files if labels else sensors
        has_channels_below = any(
            posixpath.dirname(other) == folder and len(folders[other]) > 1
            for other in folders
            if labels and other != folder
        )
        if has_channels_below or (len(members) < 2 and not labels):
            return None
    return FileSet(members, labels, nearest(SUBJECTS, 2), nearest(CLASS_NAMES, 3)) if members else None


def read_set(files: FileSet, item: Item, options: ReadOptions, read: Read) -> Iterator[Item]:
    """`read` is the loop that reads any one file."""
    stored = options.columns
    wanted = list(stored.files if stored else ())
    if absent := [name for name in wanted if name not in files.members]:
        raise InputError(f"The model takes a file for each of {some(wanted)}, and {some(absent)} is missing.")
    has_row_per_sample = stored.rows == "samples" if stored and stored.files else bool(files.labels)
    flags = TableFlags(rows="samples") if has_row_per_sample else TableFlags(rows="steps", time=options.flags.time)
    each = ReadOptions(flags=flags, limits=options.limits, trusts_columns=True)
    found = {name: list(read(replace(file, label=None), each)) for name, file in files.members.items()}
    if has_row_per_sample:
        yield from _samples(found, files, item, options)
    else:
        yield replace(item, value=_on_one_clock(found))


def _samples(channels: dict[str, list[Item]], files: FileSet, item: Item, options: ReadOptions) -> Iterator[Item]:
    """Each file has a row for each sample."""
    labels, subjects = (_lines(file) if file and options.labelled else None for file in (files.labels, files.subjects))
    counts = {name: len(rows) for name, rows in [*channels.items(), ("labels", labels), ("subjects", subjects)] if rows}
    if len(set(counts.values())) > 1:
        raise InputError(
            f"The files differ in their numbers of rows: {some([f'{n}: {c}' for n, c in counts.items()])}."
        )
    class_names = {row[0]: " ".join(row[1:]) for row in _lines(files.class_names)} if files.class_names else {}
    columns = Columns(rows="samples", features=tuple(channels), files=tuple(channels))
    for index, rows in enumerate(zip(*channels.values(), strict=True)):
        sample = Item(f"{item.id}:{index + 1}", label=item.label, place=(*item.place, index))
        if labels:
            sample.label = class_names.get(text(labels[index][-1]), text(labels[index][-1]))
        if subjects:
            sample.group = GROUPED + subjects[index][-1]
        sample.error = next((row.error.at(row.id) for row in rows if row.error), None)
        if not sample.error and len({row.value.values.shape for row in rows}) > 1:
            sample.error = InputError("Its rows differ in length from file to file.")
        if not sample.error:
            sample.value = Signal(
                np.vstack([row.value.values for row in rows]), columns=columns, rate=options.flags.rate
            )
        yield sample


def _lines(file: Item) -> list[list[str]]:
    with file.value.open() as stream:
        rows = [row for row in rows_of_text(stream, file.id) if row]
    has_header = len(rows) > 1 and any(pattern.fullmatch(key(rows[0][-1])) for pattern in (LABELS, SUBJECTS))
    return rows[has_header:]


def _on_one_clock(sensors: dict[str, list[Item]]) -> Table:
    """Bring every sensor to the first one's moments, over the time that they all cover."""
    signals: dict[str, Signal] = {}
    for name, items in sensors.items():
        if items[0].error or len(items) > 1:
            raise (items[0].error or InputError("It holds several recordings, and must hold one.")).at(items[0].id)
        signals[name] = items[0].value
    names = [
        f"{name}.{column}"
        for name, signal in signals.items()
        for column in (signal.columns.features if signal.columns else range(len(signal.values)))
    ]
    clocks = [signal.times for signal in signals.values() if signal.times is not None]
    if len(clocks) == len(signals):
        start, end = max(np.nanmin(clock) for clock in clocks), min(np.nanmax(clock) for clock in clocks)
        moments = clocks[0][(clocks[0] >= start) & (clocks[0] <= end)]
        names, columns = (
            ["time", *names],
            [moments, *(row for signal in signals.values() for row in _at(signal, moments))],
        )
    elif len({signal.values.shape[1] for signal in signals.values()}) == 1:
        columns = [row for signal in signals.values() for row in signal.values]
    else:
        raise InputError(f"The files {some(list(signals))} differ in length, and not all have a time column.")
    if not len(columns[0]):
        raise InputError(f"The times of {some(list(signals))} do not overlap.")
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
