"""Waits for a condition that several threads may bring about, by looking often."""

import asyncio
import time
from collections.abc import Callable
from random import Random

TICK_SECONDS = 0.02

_FIRST_PAUSE_SECONDS = 0.05
LONGEST_PAUSE_SECONDS = 2.0


def pause_seconds(failures: int, longest: float, random: Random) -> float:
    """Back off exponentially, with jitter so that executors do not come back together."""
    return min(longest, _FIRST_PAUSE_SECONDS * 2.0 ** min(failures, 20)) * random.uniform(0.5, 1)


async def until(done: Callable[[], object], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while not done() and time.monotonic() < deadline:
        await asyncio.sleep(TICK_SECONDS)


def block_until(done: Callable[[], object], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while not done() and time.monotonic() < deadline:
        time.sleep(TICK_SECONDS)
