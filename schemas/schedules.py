"""All that is known of one schedule, its merge, and the ticks that it makes.

Fields are stored by position: add new ones at the end, with a default.
"""

from collections.abc import Iterator
from hashlib import blake2b
from itertools import islice
from zoneinfo import ZoneInfoNotFoundError

from msgspec import Raw, Struct
from msgspec.structs import replace

from fairlane.schemas.cron import next_time_ms
from fairlane.schemas.events import CatchUp, Enqueue, Overlap, Schedule, Unschedule
from fairlane.schemas.records import Copy, FunctionName, copy_of
from fairlane.schemas.stamps import STAMP_BYTES, Stamped, stamp_ms
from fairlane.schemas.times import to_datetime

# A schedule that is further behind than this has been through an outage. A shorter wait, as for a
# restart, loses no tick.
OUTAGE_MS = 60_000

_CAUGHT_UP: dict[CatchUp, int] = {"none": 0, "latest": 1, "all": 1_000}


class Timing(Struct, frozen=True, array_like=True, gc=False):
    cron: str | None
    timezone: str | None
    every_ms: int

    def after(self, time_ms: int) -> Iterator[int]:
        """Its ticks' times, before jitter."""
        while True:
            if self.cron is None:
                time_ms += self.every_ms - time_ms % self.every_ms
            elif following := next_time_ms(self.cron, self.timezone or "UTC", time_ms):
                time_ms = following
            else:
                return
            yield time_ms

    def between(self, after_ms: int, until_ms: int) -> Iterator[int]:
        for time_ms in self.after(after_ms):
            if time_ms > until_ms:
                return
            yield time_ms

    def last_between(self, after_ms: int, until_ms: int, count: int) -> list[int]:
        """It bisects, since a long pause may have missed millions."""
        low, high = after_ms, until_ms
        while len(found := list(islice(self.between(after_ms, until_ms), count + 2))) != count:
            if len(found) < count and after_ms == low:
                break
            if len(found) == count + 1:
                return found[1:]
            low, high = (after_ms, high) if len(found) > count else (low, after_ms)
            after_ms = (low + high) // 2
        return found


class Rule(Struct, frozen=True, array_like=True, gc=False):
    """What a `schedule` event asked for."""

    timing: Timing
    data: bytes
    key: str | None
    priority: int
    jitter_ms: int
    overlap: Overlap
    catch_up: CatchUp


class Progress(Struct, frozen=True, array_like=True, gc=False):
    """Times of ticks, whichever rule they came from. Each only rises."""

    done_ms: int = 0  # every tick up to this one has been made, skipped or missed
    made_ms: int = 0  # the last that became an item
    paused_ms: int = 0  # the last that was found to be held back by a pause

    def merge(self, other: "Progress") -> "Progress":
        return Progress(
            max(self.done_ms, other.done_ms),
            max(self.made_ms, other.made_ms),
            max(self.paused_ms, other.paused_ms),
        )


class ScheduleState(Struct, frozen=True, array_like=True, gc=False):
    """With no `rule` it has been unscheduled, and stays to keep an older event from acting."""

    id: str
    stamp: bytes = b""  # of the latest event, which gave the rule
    rule: Rule | None = None
    since: bytes = b""  # of the first event that has had this timing since `changed`
    changed: bytes = b""  # of the latest event with another timing, or none
    progress: Progress = Progress()

    @classmethod
    def by(cls, event: Schedule | Unschedule, stamp: bytes) -> "ScheduleState":
        if isinstance(event, Unschedule):
            return cls(event.id, stamp, None, stamp)
        if event.cron is None:
            timing = Timing(None, None, round((event.every or 0) * 1000))
        else:
            timing = Timing(" ".join(event.cron.split()), event.timezone or "UTC", 0)
        rule = Rule(
            timing,
            bytes(event.data),
            event.key,
            event.priority,
            round(event.jitter * 1000),
            event.overlap,
            event.catch_up,
        )
        return cls(event.id, stamp, rule, stamp)

    @property
    def timing(self) -> Timing | None:
        return self.rule.timing if self.rule else None

    @property
    def needed_until_ms(self) -> int:
        """Once it has been unscheduled, the last stamp time that it can still affect."""
        return max(stamp_ms(self.stamp), self.progress.done_ms)

    def merge(self, other: "ScheduleState") -> "ScheduleState":
        """The later event's rule holds. If the timing is as before, its ticks go on unbroken."""
        older, newer = sorted((self, other), key=lambda each: each.stamp)
        starts = [newer.since, newer.stamp]
        if older.timing == newer.timing:
            changed = max(older.changed, newer.changed)
            starts += [older.since, older.stamp]
        else:
            changed = max(older.stamp, newer.changed)
        since = min((each for each in starts if each > changed), default=b"")
        progress = self.progress.merge(other.progress)
        return replace(newer, since=since, changed=changed, progress=progress)

    def offset_ms(self, name: FunctionName) -> int:
        """How long after its time each tick is due."""
        if not (self.rule and self.rule.jitter_ms):
            return 0
        return int.from_bytes(_digest(8, *name, self.id)) % self.rule.jitter_ms

    def next_due_ms(self, name: FunctionName) -> int | None:
        time_ms = next(self.rule.timing.after(self._start_ms), None) if self.rule else None
        return None if time_ms is None else time_ms + self.offset_ms(name)

    def known_due_ms(self, name: FunctionName) -> int | None:
        """Likewise, but None on a host that lacks its time zone."""
        try:
            return self.next_due_ms(name)
        except ZoneInfoNotFoundError:
            return None

    def has_missed(self, name: FunctionName, now_ms: int) -> bool:
        """Whether a pause or an outage has held back its next tick, so that `catch_up` decides."""
        due_ms, paused_ms = self.next_due_ms(name), self.progress.paused_ms + self.offset_ms(name)
        return due_ms is not None and (due_ms < now_ms - OUTAGE_MS or due_ms <= paused_ms)

    def owed(
        self, name: FunctionName, now_ms: int, at_least: CatchUp = "none"
    ) -> tuple[list[int], int]:
        """The times of the ticks to make now, and the `done_ms` that follows the last of them.

        Of missed ticks it makes `at_least`, if that is more than its `catch_up`.
        """
        if self.rule is None:
            return [], self.progress.done_ms
        timing, until_ms = self.rule.timing, now_ms - self.offset_ms(name)
        if self.has_missed(name, now_ms):
            count = max(_CAUGHT_UP[self.rule.catch_up], _CAUGHT_UP[at_least])
            passed = timing.last_between(self._start_ms, until_ms, max(1, count))
            times = passed[:count]
        else:
            times = passed = list(timing.between(self._start_ms, until_ms))
        return times, max(passed, default=self.progress.done_ms)

    def tick_id(self, time_ms: int) -> str:
        moment = to_datetime(time_ms).isoformat(
            "T", "milliseconds" if time_ms % 1000 else "seconds"
        )
        return f"{self.id}@{moment.removesuffix('+00:00')}Z"

    def tick(self, name: FunctionName, time_ms: int) -> Stamped:
        """The same enqueue, with the same stamp, in whichever database or replay makes it."""
        assert self.rule is not None
        due_ms = time_ms + self.offset_ms(name)
        event = Enqueue(
            account=name.account,
            env=name.env,
            function=name.function,
            id=self.tick_id(time_ms),
            data=Raw(self.rule.data),
            key=self.rule.key,
            at=to_datetime(due_ms),
            priority=self.rule.priority,
        )
        stamp = due_ms.to_bytes(6) + _digest(STAMP_BYTES - 6, self.stamp.hex(), self.id)
        return Stamped(stamp, event)

    def as_replayed(
        self, name: FunctionName, times: list[int]
    ) -> tuple[list[Copy], "ScheduleState"]:
        """What a replay takes from the log's word that these ticks were made.

        Not the rule, since that word may reach the log after the rule's `unschedule` is forgotten.
        """
        ticks = (self.tick(name, time_ms) for time_ms in times)
        copies = [copy_of(x.event, x.stamp, 0) for x in ticks if isinstance(x.event, Enqueue)]
        return copies, ScheduleState(self.id, progress=self.progress)

    @property
    def _start_ms(self) -> int:
        return max(stamp_ms(self.since), self.progress.done_ms)


def _digest(size: int, *names: str) -> bytes:
    return blake2b("\0".join(names).encode(), digest_size=size).digest()
