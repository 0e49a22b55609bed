"""From an archive on disk to a folder that a handler can run in."""

import json
import shutil
import tarfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any

import yaml

from convserve.errors import DAMAGE, InvalidModelError, shorten
from convserve.limits import MIB

MANIFEST = "MAR-INF/MANIFEST.json"
SUFFIXES = (".mar", ".tar.gz", ".tgz", ".war")
MOST_FILES = 100_000
MOST_GROWTH, ALWAYS_ALLOWED_BYTES = 100, 1024 * MIB
LONGEST_SETTINGS_BYTES = MIB
NO_WORKFLOWS = "It is a workflow, and convserve does not serve workflows. Serve its models, and call them in turn."


@dataclass(frozen=True)
class Archive:
    file: str  # its name in the --mar folder
    folder: Path
    runtime: str
    model: dict[str, Any]  # that part of the manifest
    config: dict[str, Any]  # model-config.yaml


def is_archive(path: Path) -> bool:
    """A folder is one if the archiver wrote it with --archive-format no-archive."""
    return (path / MANIFEST).is_file() if path.is_dir() else path.name.endswith(SUFFIXES) and path.is_file()


def open_archive(path: Path, scratch: Path) -> Archive:
    """A file is unpacked into `scratch`, an empty folder. A folder is used where it is."""
    folder = path.resolve() if path.is_dir() else _unpack(path, scratch)
    manifest = _mapping(folder, MANIFEST)
    model = manifest.get("model")
    if not isinstance(model, dict) or not isinstance(model.get("handler"), str):
        raise InvalidModelError(f"Its {MANIFEST} names no handler.")
    config = _mapping(folder, str(model["configFile"])) if "configFile" in model else {}
    return Archive(path.name, folder, str(manifest.get("runtime", "python")), model, config)


def _unpack(path: Path, folder: Path) -> Path:
    allowed = max(ALWAYS_ALLOWED_BYTES, MOST_GROWTH * path.stat().st_size)
    free, total = shutil.disk_usage(folder).free, 0
    try:
        for count, (name, size, content) in enumerate(_members(path), 1):
            total += size
            if count > MOST_FILES:
                raise InvalidModelError(f"It holds more than {MOST_FILES:,} files.")
            if total > allowed:
                raise InvalidModelError(f"It unpacks to more than {allowed:,} bytes. Unpack it, and name the folder.")
            if total > free:
                raise InvalidModelError(f"It does not fit in {folder.parent}. Point TMPDIR at a larger disk.")
            target = _inside(folder, name)
            (target.parent if content else target).mkdir(parents=True, exist_ok=True)
            if content:
                with content, target.open("wb") as file:
                    shutil.copyfileobj(content, file, MIB)
    except (*DAMAGE, OSError, RuntimeError, ValueError) as error:  # A zip with a password gives RuntimeError.
        raise InvalidModelError(f"It cannot be unpacked as a zip or a tar file: {error}".splitlines()[0]) from None
    if (folder / "WAR-INF").exists():
        raise InvalidModelError(NO_WORKFLOWS)
    manifests = [*folder.glob(MANIFEST), *folder.glob(f"*/{MANIFEST}")]  # The tgz format has a folder on top.
    return manifests[0].parent.parent if manifests else folder


def _members(path: Path) -> Iterator[tuple[str, int, IO[bytes] | None]]:
    """Yield the name, size and content of each. A folder has no content."""
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"
    if is_zip:
        with zipfile.ZipFile(path) as zipped:
            for entry in zipped.infolist():
                yield entry.filename, entry.file_size, None if entry.is_dir() else zipped.open(entry)
        return
    with tarfile.open(path) as tarred:
        for member in tarred:
            if not (member.isfile() or member.isdir()):
                raise InvalidModelError(f"Its {shorten(member.name)} is a link or a device, not a file.")
            yield member.name, member.size, tarred.extractfile(member)


def _inside(folder: Path, name: str) -> Path:
    relative = PurePosixPath(name)
    if relative.is_absolute() or ".." in relative.parts:
        raise InvalidModelError(f"Its path {shorten(name)} leads out of the archive.")
    return folder / relative


def _mapping(folder: Path, name: str) -> dict[str, Any]:
    try:
        path = _inside(folder, name)
        if not path.is_file():
            raise InvalidModelError(f"It has no {name[:100]}.")
        if path.stat().st_size > LONGEST_SETTINGS_BYTES:
            raise InvalidModelError(f"Its {name} is larger than {LONGEST_SETTINGS_BYTES:,} bytes.")
        content = json.loads(path.read_bytes()) if name == MANIFEST else yaml.safe_load(path.read_bytes()) or {}
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise InvalidModelError(f"Its {name[:100]} cannot be read: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict):
        raise InvalidModelError(f"Its {name} does not map names to values.")
    return content
