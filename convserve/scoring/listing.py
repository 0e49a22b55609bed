"""A job's files as they were when it began. They are listed once, in groups that can be passed on unopened."""

import hashlib
import pickle
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from convserve.errors import InputError
from convserve.items import Item
from convserve.limits import MIB
from convserve.reading import images
from convserve.reading.sources import Entry, Source

CHUNK_ITEMS = 256
CHUNK_BYTES = MIB


class Group(NamedTuple):
    """The files of one chunk. A large file that is no image is a group by itself."""

    entries: bytes
    size: int
    are_images: bool

    def files(self, source: Source) -> list[Item]:
        file = source.storage.file
        return [Item(id, file(*status)) for id, status in pickle.loads(self.entries)]


@dataclass
class Listing:
    source: Source
    path: Path  # The groups are kept here, so that memory stays flat.
    fingerprint: str = ""  # It changes when any of the files does.
    groups: int = 0
    size: int = 0
    images: int = 0
    other_bytes: int = 0

    @classmethod
    def of(cls, source: Source, files: Iterable[Entry], path: Path) -> "Listing":
        listing, digest = cls(source, path.absolute()), hashlib.sha256()
        with path.open("wb") as saved:
            for entries, size, are_images in listing._grouped(files):
                digest.update(pickled := pickle.dumps(entries))
                pickle.dump(Group(pickled, size, are_images), saved)
                listing.groups, listing.size = listing.groups + 1, listing.size + size
        if not listing.groups:
            raise InputError(f"There are no files in {source.shown}.")
        listing.fingerprint = digest.hexdigest()
        return listing

    def __iter__(self) -> Iterator[Group]:
        with self.path.open("rb") as saved:
            yield from (pickle.load(saved) for _ in range(self.groups))

    def _grouped(self, files: Iterable[Entry]) -> Iterator[tuple[list[Entry], int, bool]]:
        entries: list[Entry] = []
        size, are_images = 0, True
        is_alone = self.source.file is not None  # Then a fault of an image is one of the job.
        for entry in files:
            id, (file_size, _, _) = entry
            is_image = id.lower().endswith(images.SUFFIXES) and not is_alone
            is_full = len(entries) >= CHUNK_ITEMS or size >= CHUNK_BYTES
            if entries and (is_full or (file_size >= CHUNK_BYTES and not is_image)):
                yield entries, size, are_images
                entries, size, are_images = [], 0, True
            entries.append(entry)
            size += file_size
            if is_image:
                self.images += 1
            else:
                self.other_bytes, are_images = self.other_bytes + file_size, False
        if entries:
            yield entries, size, are_images
