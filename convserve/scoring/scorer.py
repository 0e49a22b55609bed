"""What a worker does with a chunk: fit its samples, run the model, and spell out the rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from convserve.engines import Format
from convserve.errors import InputError
from convserve.inputs.alike import fit_alike, fit_stack
from convserve.inputs.raw import Ready, Record, Stack
from convserve.items import Sample
from convserve.predictor import Predictor
from convserve.scoring.chunks import Chunk, fitted_records
from convserve.scoring.rows import Line, Rows
from convserve.store.manifest import Bundle


class Prepared(NamedTuple):
    lines: list[Line]
    samples: list[Sample]  # of the lines that have no error
    position: int


class Scored(NamedTuple):
    content: bytes
    rows: int
    errors: int
    first_error: str
    position: int


@dataclass
class Scorer:
    """Travels to each worker, and loads the model there when it is first needed."""

    bundle: Bundle
    rows: Rows
    device: str
    format: Format

    @cached_property
    def predictor(self) -> Predictor:
        return Predictor(self.bundle, device=self.device, format=self.format, threads=1)

    def __call__(self, chunk: Chunk) -> Scored:
        return self.finish(self.prepare(chunk))

    def prepare(self, chunk: Chunk) -> Prepared:
        contract, prepared = self.bundle.manifest.input, Prepared([], [], chunk.position)
        records = [record.opened() for record in chunk.records]
        for record, sample in zip(records, fit_alike([record.content for record in records], contract), strict=True):
            if sample is not None:
                prepared.lines.append((record.id, record.window or self.rows.first_window, record.carried, None))
                prepared.samples.append(sample)
            elif isinstance(stack := record.content, Stack):
                self._add_stack(record.id, stack, prepared)
            else:
                self._add(record, prepared)
        return prepared

    def finish(self, prepared: Prepared) -> Scored:
        lines, samples, position = prepared
        probabilities = self.predictor.probabilities(samples) if samples else np.empty((0, 0), np.float32)
        errors = [f"{id}: {error}" for id, _, _, error in lines if error] if len(samples) < len(lines) else []
        return Scored(self.rows.encode(lines, probabilities), len(lines), len(errors), "".join(errors[:1]), position)

    def _add_stack(self, source: str, stack: Stack, prepared: Prepared) -> None:
        ids = [f"{source}:{name}" for name in stack.names] if source else stack.names
        carried = stack.carried or [()] * len(ids)
        if (samples := fit_stack(stack.samples, self.bundle.manifest.input)) is None:
            for id, raw, cells in zip(ids, stack.samples, carried, strict=True):
                self._add(Record(id, None, raw, None, cells), prepared)
        else:
            window = self.rows.first_window
            prepared.lines.extend([(id, window, cells, None) for id, cells in zip(ids, carried, strict=True)])
            prepared.samples.extend(samples)

    def _add(self, record: Record, prepared: Prepared) -> None:
        is_settled = isinstance(record.content, Ready | InputError)
        fitted = [record] if is_settled else fitted_records(record, self.bundle.manifest.input)
        for id, _, content, _, carried, window in fitted:
            if isinstance(content, Ready):
                prepared.samples.append(content.sample)
            prepared.lines.append((id, window, carried, None if isinstance(content, Ready) else str(content)))
