"""The seam between what a reader found and what a model takes."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np

from convserve.errors import InputError
from convserve.items import Array, Batch, Item, Sample, Span
from convserve.limits import MIB, MemoryBudget

CHUNK_ITEMS = 256
CHUNK_BYTES = 16 * MIB
WORTH_A_THREAD = MIB  # Below this cost an item, handing the GIL back and forth takes longer than decoding.


class WindowError(InputError):
    """One window of a longer recording cannot be used, and the others may be."""


class Preprocessor(ABC):
    """Turns items into samples of one shape.

    A subclass writes `_samples`. It may add routes for many values at once, which must give the same samples to the
    bit, and which leave whatever is in doubt, and so every message, to `_samples`.
    """

    def __init__(self, shape: tuple[int, ...], whole_span: Span | None = None) -> None:
        self.shape, self._whole_span, self._sample_bytes = shape, whole_span, 4 * math.prod(shape)

    def count(self, item: Item) -> int:
        """Return how many samples the item will give."""
        return len(item.value.values) if type(item.value) is Batch else 1

    def cost(self, item: Item) -> int:
        """Estimate the bytes that preparing the item takes, which is also a fair measure of its time."""
        return self._sample_bytes * self.count(item)

    def prepare(self, items: Sequence[Item]) -> list[list[Item]]:
        """Return new items for each item: one with a sample or an error for each of its rows or windows."""
        together = self._together([item.value for item in items]) if len(items) > 1 else {}
        span = self._whole_span
        return [
            [Item(item.id, together[index], None, item.label, item.group, span, item.kept, item.place)]
            if index in together
            else self._alone(item)
            for index, item in enumerate(items)
        ]

    def stream(self, items: Iterable[Item], threads: int = 1) -> Iterator[list[Item]]:
        """Prepare any number of items in bounded memory, and yield them in order, a chunk at a time."""
        if threads == 1:
            yield from (self._flat(chunk) for chunk, _ in self.chunks(items))
            return
        budget = MemoryBudget()

        def within_budget(chunk: list[Item], cost: int) -> list[Item]:
            with budget.hold(cost):
                return self._flat(chunk)

        waiting: deque[Future[list[Item]]] = deque()
        with ThreadPoolExecutor(threads) as pool:
            for chunk, cost in self.chunks(items):
                is_heavy = cost > WORTH_A_THREAD * len(chunk) and type(chunk[0].value) is not Batch
                while len(waiting) > (2 * threads if is_heavy else 0):
                    yield waiting.popleft().result()
                if is_heavy:
                    waiting.append(pool.submit(within_budget, chunk, cost))
                else:
                    yield self._flat(chunk)
            yield from (future.result() for future in waiting)

    @abstractmethod
    def _samples(self, item: Item) -> list[Item]:
        """Prepare one item, or raise InputError if none of it can be used."""

    @abstractmethod
    def stacked(self, values: Array) -> Array | None:
        """Prepare values that have the model's shape along a first axis, or return None if each needs care."""

    def _together(self, values: list[Any]) -> dict[int, Sample]:
        """Return, by index, the samples of those values that need no decision of their own."""
        shape = self.shape
        arrays = {at: value for at, value in enumerate(values) if type(value) is np.ndarray and value.shape == shape}
        try:
            stack = np.concatenate(list(arrays.values()), casting="no").reshape(-1, *shape)
        except (TypeError, ValueError):  # Their types differ, or there are none.
            return {}
        samples = self.stacked(stack)
        return {} if samples is None else dict(zip(arrays, samples, strict=True))

    def _holding(self, item: Item, sample: Sample) -> Item:
        return Item(item.id, sample, None, item.label, item.group, self._whole_span, item.kept, item.place)

    def _alone(self, item: Item) -> list[Item]:
        if item.error:
            return [item]
        try:
            return self._rows(item) if type(item.value) is Batch else self._samples(item)
        except InputError as error:
            return [replace(item, value=None, error=error.with_traceback(None))]

    def _rows(self, item: Item) -> list[Item]:
        values, names, first_index, kept = item.value
        has_the_shape = self.shape in (values.shape[1:], (1, *values.shape[1:]))
        samples = self.stacked(values.reshape(-1, *self.shape)) if has_the_shape else None
        prefix, span = item.id and f"{item.id}:", None if samples is None else self._whole_span
        rows = zip(names, values if samples is None else samples, kept or [item.kept] * len(names), strict=True)
        items = [
            Item(prefix and prefix + name, value, None, item.label, item.group, span, cells, (*item.place, index))
            for index, (name, value, cells) in enumerate(rows, first_index)
        ]
        return [prepared for row in items for prepared in self._alone(row)] if samples is None else items

    def _flat(self, items: list[Item]) -> list[Item]:
        return [prepared for results in self.prepare(items) for prepared in results]

    def chunks(self, items: Iterable[Item]) -> Iterator[tuple[list[Item], int]]:
        chunk: list[Item] = []
        cost = 0
        for item in items:
            chunk.append(item)
            cost += self.cost(item)
            if len(chunk) == CHUNK_ITEMS or cost >= CHUNK_BYTES:
                yield chunk, cost
                chunk, cost = [], 0
        if chunk:
            yield chunk, cost


def refusal(items: list[Item]) -> InputError | None:
    """Say why a request fails. A bad sample fails it, but a bad window only if its recording has no good one."""
    if not items:
        return InputError("The input holds no sample.")
    failed = [(item, item.error) for item in items if item.error]
    has_a_good_window = {item.place[:-1] for item in items if not item.error} if failed else set()
    for item, error in failed:
        place = item.place
        if isinstance(error, WindowError):
            place = place[:-1]
            if place in has_a_good_window:
                continue
        return error.at(item.id or f"Sample {', '.join(map(str, place))}") if item.id or place else error
    return None
