"""Signals to the model's rate and length: whole, or cut into windows."""

from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
from PIL import Image

from convserve.errors import InputError
from convserve.items import Array, Batch, Item, Signal, Span
from convserve.preprocessing.preprocessor import Preprocessor, WindowError
from convserve.preprocessing.resampling import resampled
from convserve.preprocessing.timeline import Timeline, are_sound
from convserve.reading.arrays import channels_first, wrong_shape
from convserve.reading.images import ImageFile
from convserve.reading.tables.cells import spelling
from convserve.store.contract import RATE_TOLERANCE, SignalContract

WORKING_COPIES = 4


class ShortStretchError(InputError):
    """The data is sound, but there is too little of it for one window."""


def _too_short(steps: int, length: int, is_labelled: bool) -> ShortStretchError:
    if is_labelled:
        return ShortStretchError(
            f"This stretch has {steps} steps, and a window needs at least {length}. "
            "A stretch ends with its file or id, at a new label and at a gap in time."
        )
    return ShortStretchError(f"The recording has {steps} steps, and the model needs at least {length}. Record longer.")


class SignalPreprocessor(Preprocessor):
    def __init__(self, contract: SignalContract) -> None:
        super().__init__(contract.shape, Span(0, contract.shape[1]) if contract.windows else None)
        self._contract, (self._channels, self._length) = contract, contract.shape
        self._lengths, self._has_windows = contract.lengths, bool(contract.windows)
        # A window's times come from its timeline.
        self._takes_own_shape = self._length in self._lengths and not (contract.windows and contract.rate)

    def count(self, item: Item) -> int:
        value = item.value
        rows = len(value.values) if type(value) is Batch else 1
        if not self._has_windows:
            return rows
        if type(value) is Signal:
            steps, pace = value.values.shape[1], self._contract.pace(value.rate, value.time_step)
        else:
            array = value.values if type(value) is Batch else value
            steps, pace = array.size // rows // self._channels if isinstance(array, np.ndarray) else 0, 1
        length, stride = self._contract.window_at(pace)
        return rows * max(1, (steps - length) // stride + 1)

    def cost(self, item: Item) -> int:
        is_sound = type(item.value) is Signal and item.value.is_sound
        return super().cost(item) + (WORKING_COPIES * item.value.values.nbytes if is_sound else 0)

    def stacked(self, values: Array) -> Array | None:
        is_usable = self._takes_own_shape and values.dtype.kind in "fiu" and are_sound(values)
        return values.astype(np.float32) if is_usable else None

    def _samples(self, item: Item) -> list[Item]:
        signal = item.value
        if type(signal) is np.ndarray and signal.shape == self.shape and (sample := self.stacked(signal)) is not None:
            return [self._holding(item, sample)]
        timeline = self.timeline_of(signal)
        if self._has_windows:
            return self._windows(item, timeline)
        return [self._holding(item, self._at_length(self._at_own_rate(timeline)).astype(np.float32))]

    def timeline_of(self, signal: Any) -> Timeline:
        """Take the value of a reader's item, and arrange it as the model's channels."""
        if isinstance(signal, (ImageFile, Image.Image)):
            takes = self._contract.describe()
            raise InputError(f"Got an image, but the model takes a signal: {takes}. Send JSON, CSV or .npy.")
        if type(signal) is not Signal:
            signal = Signal(channels_first(signal, self._contract))
        values = np.asarray(signal.values)
        if signal.is_sound and self._channels == 1 and len(values) > 1:
            values = values.mean(axis=0, keepdims=True)
        if len(values) != self._channels:
            raise self._wrong_shape(signal, values)
        return Timeline(signal, values, self._contract)

    def steps_used(self, timeline: Timeline) -> range:
        """Return which steps of a signal a model without windows hears. One that is too long may be cut."""
        variable, steps = self._contract.variable_length, timeline.values.shape[1]
        values = self._at_own_rate(timeline)
        if not variable or variable.fit == "resample" or values.shape[1] <= self._length:
            return range(steps)
        first, pace = 0 if variable.fit == "pad" else self._loudest(values), steps / values.shape[1]
        return range(round(first * pace), round((first + self._length) * pace))

    def _at_own_rate(self, timeline: Timeline) -> Array:
        signal = timeline.signal
        values = timeline.stretch(0, timeline.values.shape[1])
        steps = round(values.shape[1] / timeline.pace)
        if timeline.pace != 1 and not self._contract.variable_length:
            tolerance = RATE_TOLERANCE / 10 if signal.rate else RATE_TOLERANCE  # A stated rate is exact.
            is_about_as_long = abs(steps - self._length) <= 1 + self._length * tolerance
            steps = self._length if is_about_as_long else steps
        if steps not in self._lengths:
            raise self._wrong_shape(signal, values)
        return values if steps == values.shape[1] else resampled(values, steps)

    def _at_length(self, values: Array) -> Array:
        variable, length, steps = self._contract.variable_length, self._length, values.shape[1]
        if not variable or steps == length:
            return values
        lacking = max(0, length - steps)
        if variable.fit == "pad":
            return np.pad(values[:, :length], ((0, 0), (0, lacking)), mode="edge")
        if variable.fit == "resample":
            moments = np.linspace(0, steps - 1, length)
            return np.array([np.interp(moments, np.arange(steps), channel) for channel in values])
        if lacking:
            return np.pad(values, ((0, 0), (lacking // 2, lacking - lacking // 2)))
        first = self._loudest(values)
        return values[:, first : first + length]

    def _loudest(self, values: Array) -> int:
        """Return the step at which the loudest part of the model's length begins."""
        energy = np.cumsum(np.square(values, dtype=np.float64).sum(axis=0))
        return int((energy[self._length - 1 :] - np.concatenate([[0], energy[: -self._length]])).argmax())

    def _wrong_shape(self, signal: Signal, values: Array) -> InputError:
        if signal.is_sound:
            seconds = values.shape[1] / (signal.rate or 1)
            came = f"{len(values)} channel{'s' * (len(values) > 1)} of {seconds:.3g} seconds"
            return InputError(f"The sound has {came}, but the model takes {self._contract.describe()}.")
        error = wrong_shape(values.shape, self._contract)
        return error.at(f"The recording from {signal.locate(-1, 0)}") if signal.locate else error

    def _windows(self, item: Item, timeline: Timeline) -> list[Item]:
        """Labelled windows begin anew after a gap. Others keep their grid, so that each answer's position is known."""
        steps, (length, stride) = timeline.values.shape[1], self._contract.window_at(timeline.pace)
        windows, breaks = [], timeline.breaks()
        # Windows that do not overlap may all be sound on both sides of a gap.
        after_gaps = {
            -(-step // stride) * stride for step in breaks if stride >= length and not 0 < step % stride < length
        }
        for first, last in pairwise([0, *([] if item.label is None else breaks), steps]):
            if last - first < length:
                error = _too_short(last - first, length, is_labelled=item.label is not None)
                windows.append(replace(item, value=None, error=error, span=timeline.span(first, last)))
            for start in range(first, last - length + 1, stride):
                span = timeline.span(start, start + length)
                if (half_overlap := (length - stride) // 2) > 0:
                    span = span._replace(core=timeline.span(start + half_overlap - 1, start + half_overlap + 1))
                if start in after_gaps:
                    span = span._replace(follows_gap=True)
                if start + stride + length > last > start + length:
                    span = span._replace(remainder=timeline.span(start + length, last))
                windows.append(self._window(item, timeline, span, is_one_of_many=steps > length))
        return windows

    def _window(self, item: Item, timeline: Timeline, span: Span, is_one_of_many: bool) -> Item:
        signal = timeline.signal
        start, length = span.start - signal.first_step, span.end - span.start
        place = (*item.place, span.start) if is_one_of_many else item.place
        kept = tuple([spelling(cells[start]) for cells in signal.kept_cells]) or item.kept
        window = Item(item.id, None, None, item.label, item.group or item.id, span, kept, place)
        try:
            values = timeline.stretch(start, start + length)[:, :length]
            window.value = (
                values.astype(np.float32, copy=False) if length == self._length else resampled(values, self._length)
            )
        except InputError as error:
            window.error = WindowError(str(error)) if is_one_of_many else error.with_traceback(None)
        return window
