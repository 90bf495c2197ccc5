"""Decides when a lease that has run out may be taken back.

An executor cannot renew while the database is down. So the first outage after a renewal gives the
lease one more `ttl`, counted only while the database answers. Later outages pause that count and
do not restart it, or a database that often fails would keep a dead executor's leases for ever.
"""

from collections import deque
from dataclasses import dataclass

# An executor that could not renew is back well within this once a service is there again.
_START_GRACE_MS = 30_000

# Executors repeat a failed renewal within 2 s, so each has had its turn this long after an outage.
_RETRY_MS = 3_000

_REMEMBERED_OUTAGES = 1_000


@dataclass
class _Uptime:
    """A period in which the database answered without a break."""

    start_ms: int
    end_ms: int


class Reaper:
    def __init__(self) -> None:
        self._first: _Uptime | None = None  # from the service's start
        self._later: deque[_Uptime] = deque(maxlen=_REMEMBERED_OUTAGES)  # each after an outage
        self._current: _Uptime | None = None

    @property
    def in_outage(self) -> bool:
        return self._first is not None and self._current is None

    def interrupted(self) -> None:
        self._current = None

    def answered(self, now_ms: int) -> None:
        if self._current is None:
            self._current = _Uptime(now_ms, now_ms)
            if self._first is None:
                self._first = self._current
            else:
                self._later.append(self._current)
        self._current.end_ms = now_ms

    def deadline_ms(self, expires_ms: int, ttl_ms: int) -> int:
        """When the lease may be taken back, if the database goes on answering."""
        assert self._first and self._current
        renewed_ms = expires_ms - ttl_ms
        since_renewal = [each for each in self._later if each.start_ms > renewed_ms]
        if not since_renewal:
            return max(expires_ms, self._first.start_ms + min(ttl_ms, _START_GRACE_MS))
        used_ms = sum(each.end_ms - each.start_ms for each in since_renewal[:-1])
        left_ms = max(ttl_ms - used_ms, min(ttl_ms, _RETRY_MS))
        return max(expires_ms, self._current.start_ms + left_ms)
