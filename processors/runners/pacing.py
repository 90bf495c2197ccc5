"""How long a runner waits for more records, since a fetch, a transaction and the owner's round
each cost much the same whatever they hold. A lone record never waits.
"""

from collections.abc import Sequence

CALL_BYTES = 256 * 1024
GATHER_SECONDS = 0.01

# At some thousands of events a second, CPU counts for more than a few milliseconds do.
_BUSY_BYTES = 24 * 1024
_BUSY_GATHER_SECONDS = 0.03


def fetch_pause(sizes: Sequence[int], flooded: bool) -> float:
    """After a fetch of records of these sizes. A flood makes no quiet account wait longer."""
    if len(sizes) < 2 or sum(sizes) >= CALL_BYTES:
        return 0
    return _BUSY_GATHER_SECONDS if sum(sizes) >= _BUSY_BYTES and not flooded else GATHER_SECONDS
