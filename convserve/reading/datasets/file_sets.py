"""Finding the files that are read as one: a file for each sensor of a recording, or for each channel of samples."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from convserve.items import File, Item
from convserve.reading.datasets.label_lists import TABLE_SUFFIXES, all_rows
from convserve.reading.options import ReadOptions
from convserve.reading.tables.names import key

SENSOR = re.compile(
    r"(?<![a-z])(?:(?:(?:total|linear|user|body)[_ ]?)?"
    r"(?:acc(?:el(?:erometer|eration)?)?|gyr(?:o|oscope)?|mag(?:n|net|netometer)?|gravity|orientation"
    r"|rotation(?:_?rate|_?vector)?)(?:[-_]?[xyz])?(?![a-z])|[xyz]$)",
    re.I,
)
MARKS = "-_. "
AXES = {"x", "y", "z"}
LABELS, SUBJECTS = re.compile(r"y|labels?|targets?"), re.compile(r"subjects?|users?|groups?")
CLASS_NAMES = re.compile(r"(activity|class)_(labels|names)")

Tables = dict[str, Item]
"""Files by their names, without the split and the ending."""


class FileSet(NamedTuple):
    members: Tables
    labels: Item | None = None
    subjects: Item | None = None
    class_names: Item | None = None
    absent: tuple[str, ...] = ()  # The model, or most recordings, have these too.


def in_sets(files: list[Item], options: ReadOptions, neighbours: list[Item] | None = None) -> list[Item]:
    """Put one item in the place of each set. Where a folder is one set, what else lies in it is no sample.

    Labels may lie among the `neighbours`, outside the chosen split.
    """
    folders = _Folders(files, neighbours or files)
    wanted = options.columns.files if options.columns else ()
    sets = {folder: _sets(folder, folders, wanted, options) for folder in folders.chosen}
    if not wanted and (usual := _usual_sensors(sets.values())):
        sets = {folder: _sets(folder, folders, usual, options) for folder in folders.chosen}
    notes = {posixpath.join(folder, "meta") for folder, named in sets.items() if list(named) == [""]}  # as phyphox's
    with_labels = {_folder(found.labels) for named in sets.values() for found in named.values() if found.labels}
    recording_of = {
        file.id: name for named in sets.values() for name, found in named.items() for file in found.members.values()
    }
    gathered: list[Item] = []
    placed: set[tuple[str, str]] = set()
    for file in files:
        folder = _folder(file)
        named = sets.get(folder, {})
        recording = "" if list(named) == [""] else recording_of.get(file.id)
        if recording is None:
            gathered += [] if folder in with_labels or folder in notes else [file]
        elif (folder, recording) not in placed:
            placed.add((folder, recording))
            id = posixpath.join(folder, recording).rstrip("/") or "."
            gathered.append(replace(next(iter(named[recording].members.values())), id=id, value=named[recording]))
    return gathered


def is_named_for_labels(path: str) -> bool:
    return bool(LABELS.fullmatch(key(_name(path))))


class _Folders:
    """The tables in each folder."""

    def __init__(self, chosen: list[Item], neighbours: list[Item]) -> None:
        self.chosen = self._by_folder(chosen)
        self.files: dict[str, list[Item]] = defaultdict(list)  # Here X_train and X_test are both kept.
        for file in filter(_is_table, chosen):
            self.files[_folder(file)].append(file)
        self._all = self._by_folder([*neighbours, *chosen])  # Of y_train and y_test, the chosen one stays.
        self._repeats: dict[str, bool] = {}
        self.parents = {posixpath.dirname(name) for name, tables in self.chosen.items() if name and len(tables) > 1}

    def nearest(self, pattern: re.Pattern[str], folder: str, levels: int) -> Item | None:
        for _ in range(levels):
            tables = self._all.get(folder, {})
            if name := next((name for name in tables if _is_aside(pattern, name, tables)), None):
                return tables[name]
            folder = posixpath.dirname(folder)
        return None

    def has_a_row_per_sample(self, labels: Item) -> bool:
        """A labels.txt in which nothing repeats only names the classes."""
        if labels.id not in self._repeats:
            cells = [row[-1] for row in all_rows(labels)]
            self._repeats[labels.id] = len(set(cells)) < len(cells)
        return self._repeats[labels.id]

    @staticmethod
    def _by_folder(files: list[Item]) -> dict[str, Tables]:
        folders: dict[str, Tables] = defaultdict(dict)
        for file in filter(_is_table, files):
            folders[_folder(file)][_name(file.id)] = file
        return folders


def _usual_sensors(folders: Iterable[dict[str, FileSet]]) -> tuple[str, ...]:
    """Most recordings decide, and not the first, which may lack a file."""
    counts = Counter(tuple(found.members) for named in folders for found in named.values() if not found.labels)
    return max(counts, key=lambda sensors: (counts[sensors], len(sensors)), default=())


def _sets(folder: str, folders: _Folders, wanted: tuple[str, ...], options: ReadOptions) -> dict[str, FileSet]:
    """Return a folder's sets by the names of their recordings. A set that is the whole folder has none."""
    tables = folders.chosen[folder]
    if (options.contract or options.columns) and not wanted:
        return {}
    is_unlabelled = not options.flags.label and next(iter(tables.values())).label is None
    may_be_samples = options.columns.rows == "samples" if options.columns else True
    labels = folders.nearest(LABELS, folder, 2) if is_unlabelled and may_be_samples else None
    labels = labels if labels and folders.has_a_row_per_sample(labels) else None
    if wanted:
        recordings = _wanted_by_recording(folders.files[folder], wanted)
    elif labels is None:
        recordings = _sensors_by_recording(tables)
    elif folder in folders.parents:  # UCI HAR has features here, and the signals in a subfolder.
        recordings = {}
    else:
        asides = {name for name in tables for role in (LABELS, SUBJECTS, CLASS_NAMES) if _is_aside(role, name, tables)}
        recordings = {"": {name: file for name, file in tables.items() if name not in asides}}
    beside = (labels, folders.nearest(SUBJECTS, folder, 2), folders.nearest(CLASS_NAMES, folder, 3)) if labels else ()
    return {
        recording: FileSet(members, *beside)._replace(absent=tuple(name for name in wanted if name not in members))
        for recording, members in recordings.items()
        if members
    }


def _sensors_by_recording(tables: Tables) -> dict[str, Tables]:
    """acc_1.csv and gyro_1.csv are one recording. acc_1.csv and acc_2.csv are two, and no set."""
    recordings: dict[str, Tables] = defaultdict(dict)
    for name, file in tables.items():
        sensor, recording = _sensor_and_recording(name)
        if sensor and "uncalib" not in key(name):
            recordings[recording][sensor] = file
    if any(len({file.label for file in members.values()}) > 1 for members in recordings.values()):
        return {}  # These are classes, such as acceleration and rotation.
    is_from_sensor_logger = "Metadata" in tables and "" in recordings
    has_several = any(
        len(set(map(key, members)) - AXES) > 1 or set(map(key, members)) == AXES for members in recordings.values()
    )
    return recordings if has_several or is_from_sensor_logger else {}


def _wanted_by_recording(files: list[Item], wanted: tuple[str, ...]) -> dict[str, Tables]:
    spellings = {key(name): name for name in wanted}
    has_several_splits = len({_name(file.id) for file in files}) < len(files)
    recordings: dict[str, Tables] = defaultdict(dict)
    for file in files:
        name = _name(file.id)
        member, recording = (name, "") if key(name) in spellings else _sensor_and_recording(name)
        if has_several_splits:
            recording = (recording + _stem(file.id).removeprefix(name)).strip(MARKS)
        if key(member) in spellings and "uncalib" not in key(recording):
            recordings[recording][spellings[key(member)]] = file
    return recordings


def _sensor_and_recording(name: str) -> tuple[str, str]:
    if not (sensor := SENSOR.search(name)):
        return "", ""
    return sensor[0], (name[: sensor.start()].rstrip(MARKS) + name[sensor.end() :]).strip(MARKS)


def _is_aside(role: re.Pattern[str], name: str, tables: Tables) -> bool:
    is_an_axis = key(name) == "y" and any(other in tables for other in ("z", "Z", "labels", "label"))
    return bool(role.fullmatch(key(name))) and not is_an_axis


def _is_table(file: Item) -> bool:
    """A phone leaves an empty file for a sensor that it lacks."""
    return type(file.value) is File and file.value.size != 0 and file.id.lower().endswith(TABLE_SUFFIXES)


def _folder(file: Item) -> str:
    return posixpath.dirname(file.id)


def _name(path: str) -> str:
    return re.sub(r"(?i)[-_ ](train|test|val)(ing|id|idation)?$", "", _stem(path))


def _stem(path: str) -> str:
    return posixpath.splitext(posixpath.basename(path))[0]
