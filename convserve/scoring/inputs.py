"""The files that a job reads, kept apart from the one that it writes."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from convserve.errors import InputError
from convserve.items import File
from convserve.reading import uris
from convserve.reading.sources import Entry, Source

ENDS = 1 << 18  # An output names its columns within this many bytes of one end.


@dataclass(frozen=True)
class Inputs:
    source: Source
    output: File | None  # An earlier output is no input, even if it lies among them.
    output_name: str

    @classmethod
    def of(cls, input: str | Path, output: str, overwrite: bool) -> "Inputs":
        source, earlier, shown = Source.named(input), None, uris.shown(output)
        if source.file and source.file.stamp is None and not source.file.is_remote:
            raise InputError(f"{source.shown} is a pipe or a device, and a job must be able to read its input again.")
        with suppress(InputError):
            earlier = Source.named(output)
        if earlier and earlier.file is None and earlier.pattern_root is None:
            raise InputError(f"{shown} is a folder. Name a file.")
        inputs = cls(source, earlier.file if earlier else None, shown.rpartition("/")[2])
        if earlier and source.file and source.storage.identity(source.path) == earlier.storage.identity(earlier.path):
            raise InputError("The output would replace the input. Name another file.")
        if inputs.output and not overwrite:
            raise InputError(f"{shown} exists. Pass --overwrite to replace it.")
        return inputs

    def files(self) -> Iterator[Entry]:
        """Yield each file by itself, also where the model reads several as one."""
        output = self.output and (self.output.size, self.output.stamp)
        for id, status in self.source.unlabelled_entries():
            if status[:2] != output or id.rpartition("/")[2] != self.output_name:
                yield id, status
            elif not _holds_scores(self.source.storage.file(*status)):
                raise InputError(f"The output would replace the input {id}. Name another file.")


def _holds_scores(file: File) -> bool:
    with file.open() as stream:
        start = stream.read(ENDS)
        stream.seek(max(0, (file.size or 0) - ENDS))
        return not start or b"model_version" in start + stream.read()
