"""Object stores, through PyArrow's file systems."""

import re
from pathlib import Path
from typing import Any

from convserve.errors import InputError, missing_extra

URI = re.compile(r"[a-z][a-z0-9+]+://")


def is_uri(place: str) -> bool:
    return bool(URI.match(place))


def shown(place: str) -> str:
    """Without the keys that a URI may hold."""
    return re.sub(r"(?<=://).*@|\?.*", "", place) if is_uri(place) else place


def open_uri(uri: str) -> tuple[Any, str]:
    """The file system, and the path within it."""
    try:
        return _filesystems().FileSystem.from_uri(uri.replace(" ", "%20"))  # type: ignore[no-any-return]
    except (ValueError, OSError, NotImplementedError) as error:
        raise InputError(f"Cannot open {shown(uri)}: {str(error).replace(uri, shown(uri))}") from None


def is_file(uri: str) -> bool:
    filesystem, path = open_uri(uri)
    return bool(filesystem.get_file_info(path).is_file)


def listing(filesystem: Any, root: str, uri: str) -> list[Any]:
    """The file at `root`, or those under it."""
    if (info := filesystem.get_file_info(root)).is_file:
        return [info]
    try:
        return [
            info for info in filesystem.get_file_info(_filesystems().FileSelector(root, recursive=True)) if info.is_file
        ]
    except FileNotFoundError:
        raise InputError(f"{shown(uri)}: No such file or folder.") from None


def upload(file: Path, uri: str) -> None:
    """Under another name first, since a stream that breaks off is closed as if it were complete."""
    filesystem, path = open_uri(uri)
    folder, _, name = path.rpartition("/")
    staged = f"{folder}/.{name}.part"
    if filesystem.type_name == "local":
        filesystem.create_dir(folder)
    _filesystems().copy_files(str(file.resolve()), staged, destination_filesystem=filesystem)
    filesystem.move(staged, path)


def _filesystems() -> Any:
    try:
        import pyarrow.fs
    except ImportError:
        raise missing_extra("Using a URI", "tables") from None
    return pyarrow.fs
