"""A series to the model's length: whole, fitted, or cut into windows."""

import numpy as np

from convserve.errors import InputError
from convserve.inputs.raw import Series
from convserve.items import Array, Sample
from convserve.store.contract import SignalContract

LARGEST = 1e15  # leaves float32 room for normalising and for the network's sums
GAP = 3.0  # a pause of more than this many usual steps is a gap; real loggers jitter by less
RATE_TOLERANCE = 0.1


def fit_signal(series: Series, contract: SignalContract) -> Sample:
    """A series that is exactly one sample."""
    _check_values(series, series.values, 0)
    if series.times is not None:
        _check_times(series, contract, 0, len(series.times), _tick(series.times))
    values, length = series.values, contract.shape[1]
    if contract.variable_length and values.shape[1] != length:
        if contract.variable_length.fit == "pad":
            values = np.pad(values[:, :length], ((0, 0), (0, max(0, length - values.shape[1]))), mode="edge")
        else:
            values = _resample(values, length)
    return values.astype(np.float32)


def window_count(steps: int, contract: SignalContract) -> int:
    return (steps - contract.shape[1]) // contract.windows.stride + 1 if contract.windows else 1


def fit_windows(series: Series, contract: SignalContract) -> list[Sample | InputError]:
    """Window i starts at step i * stride. A bad value or a gap fails only the windows that hold it."""
    assert contract.windows
    length, stride = contract.shape[1], contract.windows.stride
    tick = 0.0 if series.times is None else _tick(series.times)
    with np.errstate(over="ignore"):
        values = series.values.astype(np.float32)
    windows: list[Sample | InputError] = []
    for start in range(0, values.shape[1] - length + 1, stride):
        try:
            _check_values(series, series.values[:, start : start + length], start)
            _check_times(series, contract, start, start + length, tick)
            windows.append(values[:, start : start + length])
        except InputError as error:
            windows.append(error.with_traceback(None))
    return windows


def gaps(times: Array, tick: float | None = None) -> Array:
    """The steps that come after a pause, or after the clock went back."""
    steps = np.diff(times)
    return np.flatnonzero((steps < 0) | (steps > GAP * (_tick(times) if tick is None else tick))) + 1


def time_step(times: Array) -> float | None:
    """The mean time between steps, gaps left out."""
    steps = np.delete(np.diff(times), gaps(times) - 1)
    steps = steps[np.isfinite(steps)]
    return float(steps.mean()) if steps.any() else None


def _tick(times: Array) -> float:
    """The longest usual advance of the clock: its step, its resolution, or the pause between bursts."""
    steps = np.diff(times)
    advances = steps[steps > 0]
    return float(np.quantile(advances, 0.9, method="lower")) if len(advances) else 0.0


def is_sound(values: Array) -> bool:
    """True only if no value is too large or NaN."""
    values = values.astype(np.float64, copy=False)
    if values.size > 10_000:  # where vdot would wake BLAS's threads, which then spin
        return bool(-LARGEST <= values.min() <= values.max() <= LARGEST)
    return bool(np.vdot(values, values) <= LARGEST**2)


def _check_values(series: Series, values: Array, start: int) -> None:
    if is_sound(values):
        return
    values = values.astype(np.float64, copy=False)
    bad = ~(np.abs(values.T) <= LARGEST)
    if bad.any():
        step, channel = np.unravel_index(bad.argmax(), bad.shape)
        value = values[channel, step]
        fault = "is missing (NaN or null) or not a number" if np.isnan(value) else f"is {value:g}"
        raise InputError(
            f"The value at {series.locate(int(channel), start + int(step))} {fault}. "
            f"Send finite numbers within ±{LARGEST:g}."
        )


def _check_times(series: Series, contract: SignalContract, start: int, end: int, tick: float) -> None:
    if series.times is None:
        return
    times = series.times[start:end]

    def place(step: int) -> str:
        return series.locate(-1, start + int(step))

    if not np.isfinite(times).all():
        raise InputError(
            f"The time at {place(int(np.isfinite(times).argmin()))} is missing or unreadable. "
            "Use numbers, or dates such as 2026-01-31T12:00:00.250."
        )
    for step in gaps(times, tick):
        if times[step] < times[step - 1]:
            raise InputError(
                f"Time goes back at {place(step)}. Sort the rows oldest first, or add an id column "
                "that tells the recordings apart."
            )
        if contract.windows:
            raise InputError(f"The window crosses a gap in time, at {place(step)}.")
    if contract.time_step:
        steps = np.delete(np.diff(times), gaps(times, tick) - 1)
        expected = len(steps) * contract.time_step
        # A coarse clock, or one that stamps in bursts, can be off by one of its ticks.
        slack = RATE_TOLERANCE * expected + tick - steps.min(initial=tick)
        if abs(steps.sum() - expected) > slack and steps.any():
            raise InputError(
                f"The sampling rate differs: rows are {steps.mean():.4g} apart in time, and the model was "
                f"trained on {contract.time_step:.4g}. Resample the signal, or give time in the same unit "
                "(dates count in seconds)."
            )


def _resample(values: Array, length: int) -> Array:
    steps = np.arange(values.shape[1])
    return np.array([np.interp(np.linspace(0, steps[-1], length), steps, channel) for channel in values])
