"""What the playground shows of an input: every answer, and for a long log or a sound, what happened when.

The page parses no input itself, so the signal that it plots is the one that the model was given.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from convserve.answers import Answers, as_detailed_reply, position
from convserve.items import Batch, Item
from convserve.predictor import Predictor
from convserve.preprocessing.signal import SignalPreprocessor
from convserve.preprocessing.timeline import LARGEST, Timeline
from convserve.segments import REMAINDER, answers_of, least_windows_of, noted, segments
from convserve.server.http.app import Request
from convserve.server.http.replies import Reply, json_reply
from convserve.server.models import BundleModel
from convserve.server.protocols.torchserve import Prediction
from convserve.store.contract import SignalContract
from convserve.store.manifest import Manifest

Json = dict[str, Any]
Place = tuple[int, ...]
MOST_CHANNELS = 8
MOST_POINTS, MOST_POINTS_IN_ALL = 900, 50_000  # in the outline of one recording, and of all together
CUT_OFF = "The recording is longer than the model's input."


def is_one_class(manifest: Manifest) -> bool:
    return bool(manifest.training.get("one_class"))


class Overview(Prediction):
    """The reply has `parts`, a flat list of detailed answers, and the `recordings` that deserve a timeline."""

    is_plain = False
    is_traffic = False  # Doodles are no drift, and not worth keeping.

    def __init__(self, request: Request, model: BundleModel) -> None:
        super().__init__(request, model)
        self.is_large = True  # An outline takes too long for the event loop.

    def read(self, predictor: Predictor) -> list[Item]:
        self._as_read = super().read(predictor)
        return self._as_read

    def entries(self, answers: Answers) -> list[Any]:
        return [answers[row : row + 1] for row in range(len(answers))]

    def write(self, items: list[Item], entries: list[Any]) -> Reply:
        predictor = self.model.predictor
        answers = Answers.joined(predictor.bundle.manifest, entries)
        if is_one_class(predictor.bundle.manifest):
            answers.unfamiliar = None  # To such a model, "unusual" is an answer, and no reason to doubt one.
        parts = as_detailed_reply([replace(item, place=(index,)) for index, item in enumerate(items)], iter(answers))
        contract, preprocessor, recordings = predictor.contract, predictor.preprocessor, []
        if isinstance(contract, SignalContract) and isinstance(preprocessor, SignalPreprocessor):
            if contract.windows:
                recordings = _logs(_timelines(self._as_read, preprocessor), items, answers, contract)
            elif len(items) == 1:
                [[timeline]] = _timelines(self._as_read, preprocessor).values()
                recordings = _clip(timeline, preprocessor.steps_used(timeline), answers)
        return json_reply({"parts": parts, "recordings": recordings}, 200, self.model.headers)


def _timelines(as_read: list[Item], preprocessor: SignalPreprocessor) -> dict[Place, list[Timeline]]:
    """Return the pieces of each recording, by its place in the request."""
    pieces = defaultdict(list)
    for item in as_read:
        if type(item.value) is Batch:
            for index, row in enumerate(item.value.values, item.value.first_index):
                pieces[(*item.place, index)].append(preprocessor.timeline_of(row))
        else:
            pieces[item.place].append(preprocessor.timeline_of(item.value))
    return pieces


def _logs(
    timelines: dict[Place, list[Timeline]], windows: list[Item], answers: Answers, contract: SignalContract
) -> list[Json]:
    """The stretches are those of `score --segments`."""
    if all(window.place in timelines for window in windows):
        return []  # Each recording is exactly one window.
    indexes = defaultdict(list)
    for index, window in enumerate(windows):
        indexes[window.place if window.place in timelines else window.place[:-1]].append(index)
    lines = noted(windows, answers).splitlines()
    points = min(MOST_POINTS, max(2, MOST_POINTS_IN_ALL // len(indexes)))
    return [
        {
            "name": windows[own[0]].id,
            "parts": own,
            "stretches": list(_stretches([lines[index] for index in own], tuple(answers.labels), contract)),
            **_outline(timelines[place], points),
        }
        for place, own in indexes.items()
    ]


def _stretches(lines: list[bytes], labels: tuple[str, ...], contract: SignalContract) -> Iterator[Json]:
    for item, mean in segments(lines, least_windows_of(contract)):
        if mean is None:
            yield _stretch_without_answer(item, "unused" if item.error is REMAINDER else "failed", str(item.error))
        else:
            yield _stretch(item, answers_of(labels, [mean]))


def _clip(timeline: Timeline, used: range, answers: Answers) -> list[Json]:
    """A model without windows gives one answer, which may be about a part of the recording only."""
    steps = timeline.values.shape[1]
    if len(used) == steps and not timeline.signal.is_sound:
        return []
    before, within, after = range(used.start), used, range(used.stop, steps)
    stretches = []
    for part in filter(None, [before, within, after]):
        item = Item("", span=timeline.span(part.start, part.stop))
        stretches.append(_stretch(item, answers) if part is used else _stretch_without_answer(item, "unused", CUT_OFF))
    return [{"name": "", "parts": [0], "stretches": stretches, **_outline([timeline], MOST_POINTS)}]


def _stretch(item: Item, answers: Answers) -> Json:
    [answer] = answers
    kind = "unfamiliar" if answer.unfamiliar else "state"
    return {"kind": kind, "label": answer.label, "probability": answer.probability, **position(item)}


def _stretch_without_answer(item: Item, kind: str, reason: str) -> Json:
    return {"kind": kind, "reason": reason, **position(item)}


def _outline(pieces: list[Timeline], most_points: int) -> Json:
    """Thin a recording to the lowest and the highest value at each of a few points, so that no spike is lost."""
    starts = [piece.signal.first_step for piece in pieces]
    steps = starts[-1] + pieces[-1].values.shape[1]
    values = np.empty((min(MOST_CHANNELS, len(pieces[0].values)), steps), np.float32)
    for start, piece in zip(starts, pieces, strict=True):
        drawn = piece.values[:MOST_CHANNELS]
        values[:, start : start + drawn.shape[1]] = np.where(np.abs(drawn) <= LARGEST, drawn, np.nan)
    points = np.linspace(0, steps, min(steps, most_points), endpoint=False).astype(int)
    times = []
    for step, at in zip(points.tolist(), np.searchsorted(starts, points, side="right") - 1, strict=True):
        times.append(pieces[at].span(step - starts[at], step - starts[at] + 1).start_time)
    return {
        "steps": steps,
        "low": np.ascontiguousarray(np.fmin.reduceat(values, points, axis=1)),
        "high": np.ascontiguousarray(np.fmax.reduceat(values, points, axis=1)),
        "times": times,
        "has_time_column": pieces[0].signal.time_cells is not None,
        "gaps": sorted({piece.signal.first_step + step for piece in pieces for step in piece.breaks()}),
    }
