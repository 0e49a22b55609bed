"""The checks on a signal's values and clock, for any stretch of it."""

import numpy as np

from convserve.errors import InputError
from convserve.items import Array, Signal, Span
from convserve.preprocessing.resampling import with_short_runs_filled, with_steps_inserted
from convserve.reading.tables.cells import spelling
from convserve.reading.tables.clock import gaps, tick_of
from convserve.store.contract import RATE_TOLERANCE, SignalContract

LARGEST = 1e15  # This leaves float32 room for normalising and for the network's sums.
MOST_PACE = 16  # A time column that is further off than this is more likely in another unit than at another rate.


def are_sound(values: Array) -> bool:
    """This is true only if no value is too large or NaN."""
    if values.size > 10_000:  # Here vdot would wake BLAS's threads, which then spin.
        return bool(-LARGEST <= values.min() <= values.max() <= LARGEST)
    values = values.astype(np.float64, copy=False)
    return bool(np.vdot(values, values) <= LARGEST**2)


class Timeline:
    """A signal as one model sees it. Steps are the signal's own, whatever the model's rate."""

    def __init__(self, signal: Signal, values: Array, contract: SignalContract) -> None:
        self.values, self._times, self.signal, self._contract = values, signal.times, signal, contract
        if contract.fill:
            self.values = with_short_runs_filled(values, contract.fill)
            if self._times is not None:
                self._times = with_short_runs_filled(self._times[None], contract.fill)[0]
        if self._times is not None and np.isinf(self._times).any():
            self._times = np.where(np.isinf(self._times), np.nan, self._times)
        self._tick = 0.0 if self._times is None else tick_of(self._times)
        self.pace = contract.pace(signal.rate, signal.time_step)
        if self.pace != 1:
            self._check_pace()

    def breaks(self) -> list[int]:
        """Return the steps that follow a gap which is not bridged."""
        pauses, _, is_bridged = self._pauses(0, self.values.shape[1])
        return [int(step) for step in pauses[~is_bridged]]

    def stretch(self, start: int, end: int) -> Array:
        """Return those steps, with any that were missing in a short gap, or say why they cannot be used."""
        values = self.values[:, start:end]
        if not are_sound(values):
            self._check_values(values.astype(np.float64), start)
        if self._times is None:
            return values
        times = self._times[start:end]
        if not np.isfinite(times).all():
            raise InputError(
                f"The time at {self._place(-1, start + np.isfinite(times).argmin())} is missing or unreadable. "
                "Use numbers, or dates such as 2026-01-31T12:00:00.250."
            )
        pauses, missing, is_bridged = self._pauses(start, end)
        for step in pauses[~is_bridged]:
            if times[step] < times[step - 1]:
                raise InputError(
                    f"Time goes back at {self._place(-1, start + step)}. Sort the rows, or add an id column "
                    "that tells the recordings apart."
                )
            if self._contract.windows:
                raise InputError(f"The window crosses a gap in time, at {self._place(-1, start + step)}.")
        self._check_rate(np.delete(np.diff(times), pauses - 1) if len(pauses) else np.diff(times))
        return with_steps_inserted(values, pauses[is_bridged], missing[is_bridged]) if is_bridged.any() else values

    def span(self, start: int, end: int) -> Span:
        """The times are the cells of the first and the last step, or else seconds if the rate is known."""
        first, cells = self.signal.first_step, self.signal.time_cells
        if cells is not None:
            return Span(first + start, first + end, spelling(cells[start]), spelling(cells[end - 1]))
        if rate := self.signal.rate or self._contract.rate:
            return Span(first + start, first + end, f"{(first + start) / rate:.4f}", f"{(first + end - 1) / rate:.4f}")
        return Span(first + start, first + end)

    def _pauses(self, start: int, end: int) -> tuple[Array, Array, Array]:
        """Return the steps after a gap, counted from `start`, how many are missing there, and which are bridged."""
        pauses = np.zeros(0, int) if self._times is None else gaps(self._times[start:end], self._tick)
        if self._times is None or not (len(pauses) and self._contract.fill and self._tick):
            return pauses, pauses, np.zeros(len(pauses), bool)
        lengths = self._times[start + pauses] - self._times[start + pauses - 1]
        missing = np.rint(lengths / (self.signal.time_step or self._tick)) - 1
        return pauses, missing, (missing >= 0) & (missing <= self._contract.fill)

    def _check_pace(self) -> None:
        signal, contract = self.signal, self._contract
        may_be_another_unit = not (signal.rate and contract.rate) and not 1 / MOST_PACE <= self.pace <= MOST_PACE
        if contract.preprocessing < 2 or may_be_another_unit:
            raise self._other_rate(signal.time_step or 1 / (signal.rate or 1))
        lowest = contract.lowest_rate_share or 1
        if self.pace < lowest * (1 - RATE_TOLERANCE):
            given = f"{signal.rate:g} Hz" if signal.rate else f"a step of {signal.time_step:.4g} in time"
            raise InputError(
                f"The sampling rate is too low: {given} is {self.pace:.0%} of the rate that the model was trained on, "
                f"and what it uses needs {lowest:.0%}. Record at a higher rate."
            )

    def _check_rate(self, steps: Array) -> None:
        if self._contract.time_step:
            expected = len(steps) * self._contract.time_step / self.pace
            # A coarse clock, or one that stamps in bursts, can be off by one of its ticks.
            slack = RATE_TOLERANCE * expected + self._tick - steps.min(initial=self._tick)
            if abs(steps.sum() - expected) > slack and steps.any():
                raise self._other_rate(steps.mean())

    def _other_rate(self, step: float) -> InputError:
        trained = self._contract.time_step or 1 / (self._contract.rate or 1)
        return InputError(
            f"The sampling rate differs: rows are {step:.4g} apart in time, and the model was trained on "
            f"{trained:.4g}. Resample the signal, or give time in the same unit (dates count in seconds)."
        )

    def _check_values(self, values: Array, start: int) -> None:
        bad = ~(np.abs(values.T) <= LARGEST)
        if bad.any():
            step, channel = np.unravel_index(bad.argmax(), bad.shape)
            value = values[channel, step]
            fault = "is missing (NaN or null) or not a number" if np.isnan(value) else f"is {value:g}"
            raise InputError(
                f"The value at {self._place(int(channel), start + step)} {fault}. "
                f"Send finite numbers within ±{LARGEST:g}."
            )

    def _place(self, channel: int, step: int | np.integer) -> str:
        locate = self.signal.locate
        return locate(channel, int(step)) if locate else f"step {step} of channel {channel} (counted from 0)"
