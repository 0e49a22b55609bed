"""The folders that `serve --keep-unsure` writes and `train` reads.

DIR/MODEL/unreviewed/LABEL/kept-HASH.png     by the model's own answer
DIR/MODEL/reviewed/LABEL/kept-HASH.png       by the label that a person gave it
"""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from convserve.reading.datasets.clutter import holds_clutter, is_clutter

UNREVIEWED, REVIEWED, README = "unreviewed", "reviewed", "README-kept.txt"
GUESS = re.compile(rf"(^|[/:]){UNREVIEWED}/[^/]+/kept-[0-9a-f]{{16}}\.")
"""It finds an unreviewed file in an item's id, wherever the folder was copied or packed."""
UNSAFE = re.compile(r'[%/\\:*?"<>|\x00-\x1f\x7f]')
LONGEST_NAME_BYTES = 200


def folder_name(label: str) -> str:
    """Any label gives one plain name of its own, which is neither a path nor hidden."""
    name = UNSAFE.sub(lambda match: quote(match[0], safe=""), label)
    if not name or is_clutter(name, is_folder=True):
        name = "%" + name
    if len(encoded := name.encode(errors="backslashreplace")) > LONGEST_NAME_BYTES:
        return f"{encoded[: LONGEST_NAME_BYTES - 20].decode(errors='ignore')}%{_digest(encoded)}"
    return encoded.decode()


def file_name(content: bytes, suffix: str) -> str:
    """An input that comes again gets the same name, so it is kept once."""
    return f"kept-{_digest(content)}.{suffix}"


@dataclass(frozen=True)
class KeptFolder:
    """It holds what was kept for one model."""

    path: Path

    @classmethod
    def named_by(cls, source: str | Path, model: str) -> "KeptFolder | None":
        """The user may name the server's folder, the model's within it, or its reviewed part."""
        path = Path(source)
        candidates = [path, path / model, *([path.parent] if path.name == REVIEWED else [])]
        return next(filter(cls.exists, map(cls, candidates)), None)

    def exists(self) -> bool:
        """The README tells it from a data set that has a class named reviewed."""
        return (self.path / REVIEWED).is_dir() and (self.path / README).is_file()

    def count(self, part: str) -> int:
        return sum(1 for _ in self.files(part))

    def files(self, part: str) -> Iterator[Path]:
        for path in sorted((self.path / part).rglob("*")):
            if path.is_file() and not holds_clutter(str(path.relative_to(self.path))):
                yield path


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
