"""The clock, which is passed in everywhere so that tests can control time."""

import time
from datetime import timedelta
from typing import Protocol

from fairlane.schemas.times import seconds


class Clock(Protocol):
    def now_ms(self) -> int: ...


class SystemClock:
    def now_ms(self) -> int:
        return time.time_ns() // 1_000_000


class ManualClock:
    """Moves only when told to."""

    def __init__(self, start_ms: int = 1_800_000_000_000) -> None:
        self._now_ms = start_ms

    def now_ms(self) -> int:
        return self._now_ms

    def advance(self, duration: float | timedelta) -> None:
        self._now_ms += round(seconds(duration) * 1000)
