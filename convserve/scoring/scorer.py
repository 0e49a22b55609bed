"""What a worker does with a chunk: prepare its samples, run the model, and spell out the rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from convserve.drift import Tally
from convserve.engines import Format
from convserve.predictor import Predictor
from convserve.preprocessing import preprocessor_for
from convserve.preprocessing.preprocessor import Preprocessor
from convserve.reading.options import ReadOptions
from convserve.reading.sources import opened
from convserve.scoring.chunks import Chunk
from convserve.scoring.output import Output
from convserve.store.manifest import Bundle


class Scored(NamedTuple):
    content: bytes
    rows: int
    errors: int
    first_error: str
    position: int
    tally: Tally


@dataclass
class Scorer:
    """It travels to each worker, and loads the model there when that is first needed."""

    bundle: Bundle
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
        return self.finish(self.prepare(chunk))

    def prepare(self, chunk: Chunk) -> Chunk:
        prepared = self.preprocessor.prepare(list(opened(chunk.items, self.options)))
        return Chunk([item for items in prepared for item in items], chunk.position)

    def finish(self, prepared: Chunk) -> Scored:
        items, position = prepared
        answers = self.predictor.run([item.value for item in items if not item.error])
        errors = (f"{item.id.removeprefix(self.output.id_prefix)}: {item.error}" for item in items if item.error)
        first_error = next(errors, "")
        content = self.output.encode(items, answers)
        return Scored(content, len(items), len(items) - len(answers), first_error, position, Tally.of(answers))
