"""How long a runner waits for more records, since a fetch, a transaction and the owner's round
each cost much the same whatever they hold. A lone record waits only for a slow database.
"""

from collections.abc import Sequence

CALL_BYTES = 256 * 1024
GATHER_SECONDS = 0.01

# At some thousands of events a second, CPU counts for more than a few milliseconds do.
_BUSY_BYTES = 24 * 1024
_BUSY_GATHER_SECONDS = 0.03

# Transactions that take longer than this show a busy machine or database.
_QUICK_SECONDS = 0.006
_RELIEF_PER_SECOND, _MOST_RELIEF_SECONDS = 10, 0.3


def fetch_pause(sizes: Sequence[int], flooded: bool, call_seconds: float) -> float:
    """After a fetch of records of these sizes. A flood makes no quiet account wait longer."""
    if not sizes or sum(sizes) >= CALL_BYTES:
        return 0
    least = GATHER_SECONDS if len(sizes) > 1 else 0
    if flooded:
        return least
    if least and sum(sizes) >= _BUSY_BYTES:
        least = _BUSY_GATHER_SECONDS
    relief = _RELIEF_PER_SECOND * (call_seconds - _QUICK_SECONDS)
    return max(least, min(relief, _MOST_RELIEF_SECONDS))
