"""How much one request may hold, and a budget for memory that threads share."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields

from convserve.errors import ConvserveError, LimitError

MIB = 1 << 20
MAX_BATCH = 32  # samples in a forward pass


@dataclass(frozen=True)
class Limits:
    max_body_bytes: int = 64 * MIB
    max_pixels: int = 128_000_000
    max_samples: int = 10_000
    max_values: int = 12_000_000
    max_json_depth: int = 32
    max_reply_bytes: int = 64 * MIB

    @classmethod
    def from_environment(cls) -> "Limits":
        found = {}
        for field in fields(cls):
            variable = f"CONVSERVE_{field.name.upper()}"
            if text := os.environ.get(variable):
                if not text.isdecimal() or int(text) < 1:
                    raise ConvserveError(f"{variable} must be a positive whole number, not {text!r}.")
                found[field.name] = int(text)
        return cls(**found)

    @classmethod
    def for_own_files(cls) -> "Limits":
        """A user's own data may be any length; single images and nesting stay bounded."""
        set_by_user = cls.from_environment()
        return cls(sys.maxsize, set_by_user.max_pixels, sys.maxsize, sys.maxsize, set_by_user.max_json_depth)

    def check(self, setting: str, amount: int, unit: str) -> None:
        limit = getattr(self, setting)
        if amount > limit:
            raise LimitError(
                f"The input has at least {amount:,} {unit} and the limit is {limit:,}. "
                f"Send less at a time, or raise CONVSERVE_{setting.upper()}."
            )


class MemoryBudget:
    """Admits jobs while their estimates fit. A job above the whole budget runs alone."""

    def __init__(self, total_bytes: int = 512 * MIB) -> None:
        self._total = self._free = total_bytes
        self._changed = threading.Condition()
        self._turnstile = threading.Lock()  # keeps small jobs from starving a large one

    @contextmanager
    def hold(self, estimate: int) -> Iterator[None]:
        share = min(estimate, self._total)
        with self._turnstile, self._changed:
            self._changed.wait_for(lambda: self._free >= share)
            self._free -= share
        try:
            yield
        finally:
            with self._changed:
                self._free += share
                self._changed.notify_all()
