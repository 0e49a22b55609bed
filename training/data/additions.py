"""Data beside a run's first: other labelled sources, and the folders of `serve --keep-unsure`.

The first data settles the model's input, and these are read as that model would read them.
"""

import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from convserve.errors import InputError
from convserve.items import Item
from convserve.reading.datasets.kept import GUESS, REVIEWED, UNREVIEWED, KeptFolder, folder_name
from convserve.reading.formats import read_item
from convserve.reading.options import ReadOptions
from convserve.reading.sources import Source, read
from convserve.store.contract import Contract

from .named import locate

TO_REVIEW = f"Look at each file, and move it to {REVIEWED}/LABEL/ under its right label"


class Additions(NamedTuple):
    labelled: Sequence[str | Path] = ()
    kept: Sequence[KeptFolder] = ()

    def read_labelled(self, reading: ReadOptions, contract: Contract) -> Iterator[Item]:
        options = replace(reading, contract=contract, columns=contract.columns)
        for source in self.labelled:
            yield from read(source, options)

    def read_kept(self, contract: Contract, labels: Iterable[str]) -> Iterator[Item]:
        """They are requests, so the flags that describe the other data's tables do not apply."""
        known = {unicodedata.normalize("NFC", folder_name(label)): label for label in labels}
        options = ReadOptions.for_model(contract, ())
        for folder in self.kept:
            for path in folder.files(REVIEWED):
                name, *below = path.relative_to(folder.path / REVIEWED).parts
                name = unicodedata.normalize("NFC", name)
                for item in read_item(Item(str(path), Source.named(path).file), options):
                    item.label = known.get(name, name) if below else None
                    yield item

    def describe_kept(self) -> Iterator[str]:
        for folder in self.kept:
            reviewed, unreviewed = folder.count(REVIEWED), folder.count(UNREVIEWED)
            left_out = f" Left out: {unreviewed:,} that nobody has reviewed." if unreviewed else ""
            yield f"Reviewed files from {folder.path}, which are learned but never held out: {reviewed:,}.{left_out}"


def sort_sources(data: str | Path | Sequence[str | Path], model: str) -> tuple[str | Path, Additions]:
    """Return the first data that is no kept folder, and the rest."""
    labelled, kept = [], []
    for source in [data] if isinstance(data, str | Path) else data:
        if folder := KeptFolder.named_by(source, model):
            if not folder.count(REVIEWED):
                raise InputError(
                    f"{folder.path} has no reviewed file, and those in {UNREVIEWED}/ are labelled only by the model's "
                    f"own guesses. {TO_REVIEW}."
                )
            kept.append(folder)
        else:
            labelled.append(locate(source))
            Source.named(labelled[-1])  # It fails now if there is no such file.
            _check_holds_no_kept_folder(source)
    if not labelled:
        raise InputError(f"Name the old data too, as in: convserve train OLD_DATA KEPT --name {model}")
    return labelled[0], Additions(labelled[1:], list(dict.fromkeys(kept)))


def check_is_no_guess(item: Item) -> None:
    """Unreviewed files may come in by their own folder, a pattern, an archive or a larger folder."""
    if GUESS.search(item.id):
        raise InputError(f"{item.id} is labelled only by the model's own guess. {TO_REVIEW}.")


def _check_holds_no_kept_folder(source: str | Path) -> None:
    for folder in [found.parent for found in Path(source).glob(f"*/{REVIEWED}")]:
        if KeptFolder(folder).exists():
            raise InputError(f"{source} holds inputs that a server kept. Name their own folder, such as {folder}.")
