"""Files that lie among the data and are none."""

import re

CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__"}
SIDECARS = (".aae", ".xmp")  # Photo programs keep their edits in these.
NOTES = re.compile(r"(readme|licen[cs]e)([._-].*)?\.(md|txt|rst|pdf|html)|readme|licen[cs]e")


def is_clutter(name: str, is_folder: bool) -> bool:
    lower = name.lower()
    if lower in CLUTTER or name.startswith((".", "~$")):
        return True
    return not is_folder and (lower.endswith(SIDECARS) or NOTES.fullmatch(lower) is not None)


def holds_clutter(path: str) -> bool:
    *folders, file = path.split("/")
    return is_clutter(file, False) or any(is_clutter(name, True) for name in folders if name not in (".", ".."))
