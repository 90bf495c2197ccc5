"""How long a runner waits for more records, since a fetch, a transaction and the owner's round
each cost much the same whatever they hold. A lone record waits only in a stream that is slow.
"""

from collections.abc import Sequence

CALL_BYTES = 256 * 1024
GATHER_SECONDS = 0.01

# At some thousands of events a second, CPU counts for more than a few milliseconds do.
_BUSY_BYTES = 24 * 1024
BUSY_GATHER_SECONDS = 0.03

# Calls that take longer than this show a busy machine or database.
_QUICK_SECONDS, _QUICK_SECONDS_PER_BYTE = 0.007, 0.25e-6
_TRICKLE_BYTES = 2_000  # a call with less has no stream behind it that would be worth gathering
_SMOOTHING, _STREAM_SECONDS = 0.1, 0.5
_RELIEF_PER_SECOND, _MOST_RELIEF_SECONDS = 10, 0.3


class CallTimes:
    """The moving average of the calls of a stream, while that lasts."""

    def __init__(self) -> None:
        self._seconds = self._until = 0.0

    def add(self, seconds: float, size: int, now: float) -> None:
        streams, old = size >= _TRICKLE_BYTES, self.seconds(now)
        seconds = max(0, seconds - size * _QUICK_SECONDS_PER_BYTE)  # or pauses feed themselves
        self._seconds = old + _SMOOTHING * (seconds * streams - old)
        if streams:
            self._until = now + _STREAM_SECONDS

    def seconds(self, now: float) -> float:
        return self._seconds if now < self._until else 0


def fetch_pause(sizes: Sequence[int], flooded: bool, call_seconds: float) -> float:
    """After a fetch of records of these sizes. A flood makes no quiet account wait longer."""
    if not sizes or sum(sizes) >= CALL_BYTES:
        return 0
    least = GATHER_SECONDS if len(sizes) > 1 else 0
    if flooded:
        return least
    if least and sum(sizes) >= _BUSY_BYTES:
        least = BUSY_GATHER_SECONDS
    relief = _RELIEF_PER_SECOND * (call_seconds - _QUICK_SECONDS)
    return max(least, min(relief, _MOST_RELIEF_SECONDS))
