"""Waits for a condition that several threads may bring about, by looking often."""

import asyncio
import time
from collections.abc import Callable

TICK_SECONDS = 0.02


async def until(done: Callable[[], object], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while not done() and time.monotonic() < deadline:
        await asyncio.sleep(TICK_SECONDS)


def block_until(done: Callable[[], object], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while not done() and time.monotonic() < deadline:
        time.sleep(TICK_SECONDS)
