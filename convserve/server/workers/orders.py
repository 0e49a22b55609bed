"""What the supervisor and a worker say to each other, over a pipe."""

import asyncio
from typing import NamedTuple

from convserve.server.registry import Registry
from convserve.server.telemetry.metrics import Counts, ModelKey
from convserve.server.telemetry.statistics import Usage


class Order(NamedTuple):
    """A worker takes the registry, does what else is asked, and reports."""

    registry: Registry
    usage: Usage  # of all workers, up to their last statuses
    name: str | None = None  # Follow this model's default now,
    version: str | None = None  # or else load this version of it.


class Status(NamedTuple):
    has_started: bool
    served: dict[str, str]  # name -> version
    engines: dict[str, str]
    problems: dict[str, str]  # name -> why its default is not loaded
    failure: str | None  # of the order
    counts: Counts  # since the last status
    queued: int
    trials: dict[ModelKey, float]  # each version on trial -> its share


async def readable(descriptor: int) -> None:
    loop, event = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, event.set)
    try:
        await event.wait()
    finally:
        loop.remove_reader(descriptor)
