"""The files of a folder, in order, without what operating systems and authors leave beside the data."""

import os
from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path

CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__"}
SIDECARS = (".aae", ".xmp")  # where photo programs keep their edits
NOTES = {name + suffix for name in ("readme", "license", "licence") for suffix in ("", ".md", ".txt")}


def is_clutter(name: str, is_folder: bool) -> bool:
    lower = name.lower()
    is_aside = not is_folder and (lower in NOTES or lower.endswith(SIDECARS))
    return is_aside or name.startswith((".", "~$")) or lower in CLUTTER


def holds_clutter(relative: str) -> bool:
    """For a file's path inside an archive or a bucket."""
    *folders, file = relative.split("/")
    return is_clutter(file, False) or any(is_clutter(name, True) for name in folders if name not in (".", ".."))


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return Path(entry).is_dir() if entry.is_symlink() else entry.is_dir()  # the second raises for a loop of links


def entries(folder: str | Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as found:
        return sorted(
            (entry for entry in found if not is_clutter(entry.name, _is_folder(entry))), key=attrgetter("name")
        )


def walk(folder: str | Path, above: frozenset[str] = frozenset()) -> Iterator[str]:
    """Paths are strings, since making a Path takes as long as reading a small file."""
    if (real := os.path.realpath(folder)) in above:  # a link may lead back up
        return
    for path, is_folder in [(entry.path, _is_folder(entry)) for entry in entries(folder)]:
        if is_folder:
            yield from walk(path, above | {real})
        else:
            yield path
