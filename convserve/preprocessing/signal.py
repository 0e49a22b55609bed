"""Signals to the model's length: whole, resampled, or cut into windows."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
from PIL import Image

from convserve.errors import InputError
from convserve.items import Array, Batch, Item, Sample, Signal, Span
from convserve.preprocessing.preprocessor import Preprocessor, WindowError
from convserve.reading.arrays import channels_first, wrong_shape
from convserve.reading.images import ImageFile
from convserve.reading.tables.cells import spelling
from convserve.store.contract import SignalContract

LARGEST = 1e15  # This leaves float32 room for normalising and for the network's sums.
GAP = 3.0  # A pause of more than this many usual steps is a gap. Real loggers jitter by less.
RATE_TOLERANCE = 0.1


class ShortStretchError(InputError):
    """The data is sound, but there is too little of it for one window."""


class SignalPreprocessor(Preprocessor):
    def __init__(self, contract: SignalContract) -> None:
        super().__init__(contract.shape, Span(0, contract.shape[1]) if contract.windows else None)
        self._contract, (self._channels, self._length) = contract, contract.shape
        self._stride = contract.windows.stride if contract.windows else 0
        self._lengths = contract.lengths

    def count(self, item: Item) -> int:
        value = item.value
        rows = len(value.values) if type(value) is Batch else 1
        if not self._stride:
            return rows
        array = value.values if isinstance(value, Signal | Batch) else value
        numbers = array.size if isinstance(array, np.ndarray) else 0
        return rows * max(1, len(self._starts(0, numbers // rows // self._channels)))

    def _stacked(self, values: Array) -> Array | None:
        is_usable = values.dtype.kind in "fiu" and self._length in self._lengths and _are_sound(values)
        return values.astype(np.float32) if is_usable else None

    def _samples(self, item: Item) -> list[Item]:
        signal = item.value
        if isinstance(signal, (ImageFile, Image.Image)):
            takes = self._contract.describe()
            raise InputError(f"Got an image, but the model takes a signal: {takes}. Send JSON, CSV or .npy.")
        if type(signal) is not Signal:
            signal = Signal(signal if signal.shape == self.shape else channels_first(signal, self._contract))
        channels, steps = signal.values.shape
        if channels == self._channels and self._stride:
            return self._windows(item, signal)
        if channels != self._channels or steps not in self._lengths:
            error = wrong_shape(signal.values.shape, self._contract)
            raise error.at(f"The recording from {signal.locate(-1, 0)}") if signal.locate else error
        self._check(signal, 0, steps, 0.0 if signal.times is None else _tick(signal.times))
        return [self._holding(item, self._at_length(signal.values))]

    def _at_length(self, values: Array) -> Sample:
        variable, length, steps = self._contract.variable_length, self._length, values.shape[1]
        if variable and steps != length and variable.fit == "pad":
            values = np.pad(values[:, :length], ((0, 0), (0, max(0, length - steps))), mode="edge")
        elif steps != length:
            moments = np.linspace(0, steps - 1, length)
            values = np.array([np.interp(moments, np.arange(steps), channel) for channel in values])
        return values.astype(np.float32)

    def _starts(self, first: int, end: int) -> range:
        return range(first, end - self._length + 1, self._stride)

    def _windows(self, item: Item, signal: Signal) -> list[Item]:
        """Labelled windows begin anew after a gap. Others keep their grid, so that each answer's position is known."""
        steps = signal.values.shape[1]
        tick = 0.0 if signal.times is None else _tick(signal.times)
        cuts = [] if item.label is None or signal.times is None else gaps(signal.times, tick).tolist()
        with np.errstate(over="ignore"):
            values = signal.values.astype(np.float32)
        windows = []
        for first, end in pairwise([0, *cuts, steps]):
            if end - first < self._length:
                error = ShortStretchError(
                    f"This stretch has {end - first} steps, and a window needs at least {self._length}. "
                    "A stretch ends with its file or id, and in labelled data at a new label or a gap in time."
                )
                windows.append(replace(item, value=None, error=error, span=_span(signal, first, end)))
            windows += [self._window(item, signal, values, start, tick) for start in self._starts(first, end)]
        return windows

    def _window(self, item: Item, signal: Signal, values: Array, start: int, tick: float) -> Item:
        end = start + self._length
        is_one_of_many = signal.values.shape[1] > self._length
        place = (*item.place, signal.first_step + start) if is_one_of_many else item.place
        kept = tuple([spelling(cells[start]) for cells in signal.kept_cells]) or item.kept
        window = Item(item.id, None, None, item.label, item.group, _span(signal, start, end), kept, place)
        try:
            self._check(signal, start, end, tick)
            window.value = values[:, start:end]
        except InputError as error:
            window.error = WindowError(str(error)) if is_one_of_many else error.with_traceback(None)
        return window

    def _check(self, signal: Signal, start: int, end: int, tick: float) -> None:
        if not _are_sound(values := signal.values[:, start:end]):
            _check_values(signal, values, start)
        if signal.times is not None:
            _check_times(signal, signal.times[start:end], self._contract, start, tick)


def _span(signal: Signal, start: int, end: int) -> Span:
    cells = signal.time_cells
    times = () if cells is None else (spelling(cells[start]), spelling(cells[end - 1]))
    return Span(signal.first_step + start, signal.first_step + end, *times)


def _place(signal: Signal, channel: int, step: int) -> str:
    return signal.locate(channel, step) if signal.locate else f"step {step} of channel {channel} (counted from 0)"


def gaps(times: Array, tick: float | None = None) -> Array:
    """Return the steps that come after a pause, or after the clock went back."""
    steps = np.diff(times)
    return np.flatnonzero((steps < 0) | (steps > GAP * (_tick(times) if tick is None else tick))) + 1


def time_step(times: Array) -> float | None:
    """Return the mean time between steps, gaps left out."""
    steps = np.delete(np.diff(times), gaps(times) - 1)
    steps = steps[np.isfinite(steps)]
    return float(steps.mean()) if steps.any() else None


def _tick(times: Array) -> float:
    """Return the longest usual advance of the clock: its step, its resolution, or the pause between bursts."""
    steps = np.diff(times)
    advances = steps[steps > 0]
    return float(np.quantile(advances, 0.9, method="lower")) if len(advances) else 0.0


def _are_sound(values: Array) -> bool:
    """This is true only if no value is too large or NaN."""
    values = values.astype(np.float64, copy=False)
    if values.size > 10_000:  # where vdot would wake BLAS's threads, which then spin
        return bool(-LARGEST <= values.min() <= values.max() <= LARGEST)
    return bool(np.vdot(values, values) <= LARGEST**2)


def _check_values(signal: Signal, values: Array, start: int) -> None:
    values = values.astype(np.float64, copy=False)
    bad = ~(np.abs(values.T) <= LARGEST)
    if bad.any():
        step, channel = np.unravel_index(bad.argmax(), bad.shape)
        value = values[channel, step]
        fault = "is missing (NaN or null) or not a number" if np.isnan(value) else f"is {value:g}"
        raise InputError(
            f"The value at {_place(signal, int(channel), start + int(step))} {fault}. "
            f"Send finite numbers within ±{LARGEST:g}."
        )


def _check_times(signal: Signal, times: Array, contract: SignalContract, start: int, tick: float) -> None:
    def place(step: int) -> str:
        return _place(signal, -1, start + int(step))

    if not np.isfinite(times).all():
        raise InputError(
            f"The time at {place(int(np.isfinite(times).argmin()))} is missing or unreadable. "
            "Use numbers, or dates such as 2026-01-31T12:00:00.250."
        )
    pauses = gaps(times, tick)
    for step in pauses:
        if times[step] < times[step - 1]:
            raise InputError(
                f"Time goes back at {place(step)}. Sort the rows oldest first, or add an id column "
                "that tells the recordings apart."
            )
        if contract.windows:
            raise InputError(f"The window crosses a gap in time, at {place(step)}.")
    if contract.time_step:
        steps = np.delete(np.diff(times), pauses - 1)
        expected = len(steps) * contract.time_step
        # A coarse clock, or one that stamps in bursts, can be off by one of its ticks.
        slack = RATE_TOLERANCE * expected + tick - steps.min(initial=tick)
        if abs(steps.sum() - expected) > slack and steps.any():
            raise InputError(
                f"The sampling rate differs: rows are {steps.mean():.4g} apart in time, and the model was "
                f"trained on {contract.time_step:.4g}. Resample the signal, or give time in the same unit "
                "(dates count in seconds)."
            )
