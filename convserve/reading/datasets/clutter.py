"""Files that lie among the data and are none."""

import re

CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__"}
SIDECARS = (".aae", ".xmp")  # Photo programs keep their edits in these.
NOTES = re.compile(r"(readme|licen[cs]e)([._-].*)?\.(md|txt|rst|pdf|html)|readme|licen[cs]e")


def is_clutter(name: str, is_folder: bool) -> bool:
    lower = name.lower()
    is_aside = not is_folder and (NOTES.fullmatch(lower) or lower.endswith(SIDECARS))
    return bool(is_aside) or name.startswith((".", "~$")) or lower in CLUTTER


def holds_clutter(path: str) -> bool:
    *folders, file = path.split("/")
    return is_clutter(file, False) or any(is_clutter(name, True) for name in folders if name not in (".", ".."))
