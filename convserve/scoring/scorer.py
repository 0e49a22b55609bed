"""What a worker does with a chunk: read and prepare its samples, run the model, and spell out the rows."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from convserve.drift import Tally
from convserve.engines import Format
from convserve.errors import InputError
from convserve.items import Batch, Item
from convserve.predictor import Predictor
from convserve.preprocessing import preprocessor_for
from convserve.preprocessing.preprocessor import Preprocessor
from convserve.reading.options import ReadOptions
from convserve.reading.sources import Source
from convserve.scoring.output import Output
from convserve.scoring.work import Chunk, RestOfFileError
from convserve.store.manifest import Bundle


class Scored(NamedTuple):
    content: bytes
    rows: int
    errors: int
    first_error: str
    position: int
    tally: Tally
    part_of: str = ""  # If the chunk is a part of a file, this is that file's id.
    breaks_off: bool = False


@dataclass
class Scorer:
    """It travels to each worker, and loads the model there when that is first needed."""

    bundle: Bundle
    source: Source
    options: ReadOptions
    output: Output
    device: str
    format: Format

    @cached_property
    def predictor(self) -> Predictor:
        return Predictor(self.bundle, device=self.device, format=self.format, threads=1)

    @cached_property
    def preprocessor(self) -> Preprocessor:
        """Workers that only decode for a GPU have this and no predictor."""
        return preprocessor_for(self.bundle.manifest.input)

    def __call__(self, chunk: Chunk) -> Scored:
        """A chunk may be a whole file, so only a few of its samples are held at a time."""
        return self.finish(chunk, self._prepared(chunk))

    def prepare(self, chunk: Chunk) -> tuple[Chunk, list[list[Item]]]:
        """Return what `finish` takes, for another process to do that."""
        return Chunk([], chunk.position), list(self._prepared(chunk))

    def finish(self, chunk: Chunk, prepared: Iterable[list[Item]]) -> Scored:
        contents, rows, errors, tally = [], 0, [], Tally()
        for items in prepared:
            answers = self.predictor.run([item.value for item in items if not item.error])
            contents.append(self.output.encode(items, answers))
            errors += [item for item in items if item.error]
            rows, tally = rows + len(items), tally.plus(Tally.of(answers))
        first_error = f"{errors[0].id.removeprefix(self.output.id_prefix)}: {errors[0].error}" if errors else ""
        scored = Scored(b"".join(contents), rows, len(errors), first_error, chunk.position, tally)
        breaks_off = bool(errors) and type(errors[-1].error) is RestOfFileError
        return scored._replace(part_of=chunk.items[0].id, breaks_off=breaks_off) if chunk.part else scored

    def _prepared(self, chunk: Chunk) -> Iterator[list[Item]]:
        items = chunk.read(self.source, self.options)
        return self.preprocessor.stream(map(_with_kept_cells, items) if self.options.keep else items)


def _with_kept_cells(item: Item) -> Item:
    if not (item.error or (item.value.kept if type(item.value) is Batch else item.kept)):
        raise InputError(f"--keep names columns of a table, but {item.id} is not a row of one.")
    return item
