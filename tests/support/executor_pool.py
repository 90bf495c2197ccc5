"""Executors on the manual clock, which keep their slots full and note where the time went."""

import heapq
from collections import Counter, deque
from random import Random
from typing import NamedTuple

from fairlane.schemas.leases import Lease, Result

_SCAN_MS = 100
_TRIP_MS = 20
_GRAIN_MS = 10  # jobs end on a grid, so that slots share requests as they do in an executor


class Run(NamedTuple):
    lease: Lease
    start_ms: int
    end_ms: int


class ExecutorPool:
    """An item's `data` is how long it runs in milliseconds, give or take a fifth.

    Each request is for at most `batch`. With `late`, results arrive a little after their slots
    have been filled again, and say how long they held them.
    """

    def __init__(self, rig, slots, batch=None, late=False):
        self.rig = rig
        self.slots = slots
        self.batch = batch or slots
        self.late = late
        self.runs = []
        self._unreported = deque()
        self._running = []
        self._random = Random(1)

    def run(self, seconds):
        """Return the span of time that it covered."""
        clock = self.rig.clock
        began_ms = scan_ms = clock.now_ms()
        until_ms = began_ms + round(seconds * 1000)
        while (now_ms := clock.now_ms()) < until_ms:
            self._finish(now_ms)
            if now_ms >= scan_ms:
                scan_ms = now_ms + _SCAN_MS
                self.rig.service.scan()
            self._fill(now_ms)
            next_ms = min(scan_ms, until_ms, *(each[0] for each in self._running[:1]))
            clock.advance((next_ms - now_ms) / 1000)
        return began_ms, until_ms

    def shares(self, seconds, by="account"):
        """Run, and return the part of the pool's time that went to each value of a lease field."""
        began_ms, until_ms = self.run(seconds)
        spent = Counter()
        for lease, start_ms, end_ms in self.runs:
            if end_ms > began_ms:
                spent[getattr(lease, by)] += min(end_ms, until_ms) - max(start_ms, began_ms)
        return {name: ms / self.slots / (until_ms - began_ms) for name, ms in sorted(spent.items())}

    def starts(self, **fields):
        return [
            run.start_ms
            for run in self.runs
            if all(getattr(run.lease, name) == value for name, value in fields.items())
        ]

    def _fill(self, now_ms):
        while free := self.slots - len(self._running):
            leases = self.rig.lease(min(free, self.batch), executor="pool", ttl=3600)
            if not leases:
                return
            for lease in leases:
                length_ms = int(bytes(lease.data)) * self._random.uniform(0.8, 1.2)
                end_ms = now_ms + _GRAIN_MS * max(1, round(length_ms / _GRAIN_MS))
                heapq.heappush(self._running, (end_ms, len(self.runs)))
                self.runs.append(Run(lease, now_ms, end_ms))

    def _finish(self, now_ms):
        while self._running and self._running[0][0] <= now_ms:
            self._unreported.append(self.runs[heapq.heappop(self._running)[1]])
        results = []
        while self._unreported and self._unreported[0].end_ms + _TRIP_MS * self.late <= now_ms:
            lease, start_ms, end_ms = self._unreported.popleft()
            held = (end_ms - start_ms) / 1000 if self.late else None
            results.append(Result(lease.token, "complete", held=held))
        assert {each.status for each in self.rig.service.settle(results)} <= {"ok"}


def load(rig, account, count, **fields):
    """Publish and apply `count` items. A field that is a function is called with each number."""
    events = [
        {"account": account, "function": "f"}
        | {name: value(number) if callable(value) else value for name, value in fields.items()}
        for number in range(count)
    ]
    rig.publish(*events)
    rig.pump()


def place(level, name, account="a"):
    """The fields of an item, and of a `configure`, for one of several siblings."""
    return {"account": account} | ({"function": "f"} if level == "key" else {}) | {level: name}


def show(title, shares):
    print(f"\n{title}: " + ", ".join(f"{name} {share:.1%}" for name, share in shares.items()))
