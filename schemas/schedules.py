"""All that is known of one schedule, its merge, and the ticks that it makes.

Fields are stored by position: add new ones at the end, with a default.
"""

from collections.abc import Iterator
from hashlib import blake2b
from itertools import islice, pairwise
from zoneinfo import ZoneInfoNotFoundError

from msgspec import Struct
from msgspec.structs import replace

from fairlane.schemas.cron import count_times, next_time_ms
from fairlane.schemas.events import LAST_MS, Schedule, Unschedule
from fairlane.schemas.fields import CatchUp, Overlap
from fairlane.schemas.records import Copy, FunctionName, ItemState, Options, Record
from fairlane.schemas.stamps import CLOCK_STEP_MS, STAMP_BYTES, stamp_ms
from fairlane.schemas.times import to_datetime

# A schedule that is further behind than this has been through an outage. A shorter wait, as for a
# restart, loses no tick.
OUTAGE_MS = 60_000

_CAUGHT_UP: dict[CatchUp, int] = {"none": 0, "latest": 1, "all": 1_000}

# After the clock has stepped back, an interval is longer by one part in this many.
_SLEW = 20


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

    def count(self, after_ms: int, until_ms: int) -> int:
        if self.cron is None:
            return max(0, until_ms // self.every_ms - after_ms // self.every_ms)
        return count_times(self.cron, self.timezone or "UTC", after_ms, until_ms)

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
    tags: tuple[str, ...] = ()


class Progress(Struct, frozen=True, array_like=True, gc=False):
    """How far its ticks have come, whichever rule they were from. Each field only rises."""

    done_ms: int = 0  # every tick up to this one has been made, skipped or missed
    made_ms: int = 0  # the last that became an item
    paused_ms: int = 0  # the last that was found to be held back, by a pause or `max_queued`
    missed: int = 0  # how many `catch_up` has dropped
    closed: bytes = b""  # the stamp of a change that has ended all the rules before it
    # The schedule had reached the first time when the clock was found to be so far before it.
    set_back: tuple[int, int] = (0, 0)

    def merge(self, other: "Progress") -> "Progress":
        return Progress(
            max(self.done_ms, other.done_ms),
            max(self.made_ms, other.made_ms),
            max(self.paused_ms, other.paused_ms),
            max(self.missed, other.missed),
            max(self.closed, other.closed),
            max(self.set_back, other.set_back),
        )


class ScheduleState(Struct, frozen=True, array_like=True, gc=False):
    """With no `rule` it has been unscheduled, and stays to keep an older event from acting."""

    id: str
    stamp: bytes = b""  # of the latest event, which gave the rule
    rule: Rule | None = None
    since: bytes = b""  # of the first event that has had this timing since `changed`
    changed: bytes = b""  # of the latest event with another timing, or none
    progress: Progress = Progress()
    # Set on a *remnant*: a rule that was replaced at this time, and may still owe ticks up to it.
    ends_ms: int = LAST_MS
    # Events between `since` and `stamp` that ticks would count from, were a change to come late.
    repeats: tuple[bytes, ...] = ()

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
            event.tags,
        )
        return cls(event.id, stamp, rule, stamp)

    @property
    def timing(self) -> Timing | None:
        return self.rule.timing if self.rule else None

    @property
    def row_name(self) -> str:
        """A remnant is stored beside its schedule."""
        return self.id if self.ends_ms == LAST_MS else f"{self.id}\0{self.stamp.hex()}"

    @property
    def needed_until_ms(self) -> int:
        """Once it has been unscheduled, the last stamp time that it can still affect."""
        return max(stamp_ms(self.stamp), self.progress.done_ms)

    def merge(self, other: "ScheduleState") -> "ScheduleState":
        """The later event's rule holds. If the timing is as before, its ticks go on unbroken."""
        older, newer = sorted((self, other), key=lambda each: each.stamp)
        starts = {newer.since, *newer.repeats, newer.stamp}
        if older.timing == newer.timing:
            changed = max(older.changed, newer.changed)
            starts |= {older.since, *older.repeats, older.stamp}
        else:
            changed = max(older.stamp, newer.changed)
        since, *later = sorted(each for each in starts if each > changed) or [b""]
        merged = replace(newer, since=since, changed=changed, repeats=tuple(later[:-1]))
        return merged.with_progress(older.progress)

    def with_progress(self, more: Progress) -> "ScheduleState":
        """It keeps only the last of its `repeats` before each tick that it may yet make."""
        new = replace(self, progress=self.progress.merge(more))
        if not self.repeats:
            return new
        pairs = pairwise((*self.repeats, self.stamp))
        kept = [stamp for stamp, following in pairs if new._may_owe(stamp, following)]
        return replace(new, repeats=tuple(kept[-_CAUGHT_UP["all"] :]))

    def _may_owe(self, after: bytes, until: bytes) -> bool:
        after_ms, until_ms = max(stamp_ms(after), self.progress.done_ms), stamp_ms(until)
        try:
            return bool(self.timing and any(self.timing.between(after_ms, until_ms)))
        except ZoneInfoNotFoundError:
            return after_ms < until_ms

    def due_ms(self, name: FunctionName, time_ms: int) -> int:
        """When the tick of this time is due."""
        return self._on_clock(time_ms + self._offset_ms(name))

    def last_due_ms(self, name: FunctionName, now_ms: int) -> int:
        """Ticks up to this time are due. It undoes `due_ms`."""
        reached_ms, step_ms = self._set_back
        if step_ms:
            passed_ms = now_ms - (reached_ms - step_ms)
            now_ms = max(now_ms, reached_ms + ((passed_ms + 1) * _SLEW - 1) // (_SLEW + 1))
        return min(self.ends_ms, now_ms - self._offset_ms(name))

    def next_ms(self) -> int | None:
        """The time of its next tick."""
        time_ms = next(self.rule.timing.after(self._start_ms), None) if self.rule else None
        return time_ms if time_ms and time_ms <= self.ends_ms else None

    def next_due_ms(self, name: FunctionName) -> int | None:
        time_ms = self.next_ms()
        return time_ms and self.due_ms(name, time_ms)

    def known_due_ms(self, name: FunctionName) -> int | None:
        """Likewise, but None on a host that lacks its time zone."""
        try:
            return self.next_due_ms(name)
        except ZoneInfoNotFoundError:
            return None

    def clock_step(self, now_ms: int) -> Progress | None:
        """What keeps it ticking, if the clock has stepped back by more than its `every`.

        A tick's time is its id, so no time can come twice. It goes on from the time that it had
        reached, ahead of the clock, and a little slower until the clock has caught up.
        """
        every_ms = self.rule.timing.every_ms if self.rule else 0
        start_ms = self._start_ms
        if every_ms and self._on_clock(start_ms) - now_ms > max(every_ms, CLOCK_STEP_MS):
            return Progress(set_back=(start_ms, start_ms - now_ms))
        return None

    def has_missed(self, name: FunctionName, now_ms: int) -> bool:
        """Whether a pause or an outage has held back its next tick, so that `catch_up` decides."""
        time_ms = self.next_ms()
        return time_ms is not None and (
            time_ms <= self.progress.paused_ms or self.due_ms(name, time_ms) < now_ms - OUTAGE_MS
        )

    def due_times(self, name: FunctionName, now_ms: int) -> list[int]:
        assert self.rule is not None
        return list(self.rule.timing.between(self._start_ms, self.last_due_ms(name, now_ms)))

    def caught_up(
        self, name: FunctionName, now_ms: int, at_least: CatchUp
    ) -> tuple[list[int], Progress]:
        """Of the ticks that it has missed, the times of those to make, and a step past the others.

        It makes `at_least`, if that is more than its `catch_up`.
        """
        assert self.rule is not None
        timing, start_ms = self.rule.timing, self._start_ms
        count = max(_CAUGHT_UP[self.rule.catch_up], _CAUGHT_UP[at_least])
        last = timing.last_between(start_ms, self.last_due_ms(name, now_ms), max(1, count))
        done_ms = last[0] - 1 if count else last[0]
        missed = self.progress.missed + timing.count(start_ms, done_ms)
        return last[:count], Progress(done_ms, missed=missed)

    def tick_id(self, time_ms: int) -> str:
        moment = to_datetime(time_ms).isoformat(
            "T", "milliseconds" if time_ms % 1000 else "seconds"
        )
        return f"{self.id}@{moment.removesuffix('+00:00')}Z"

    def tick(self, name: FunctionName, time_ms: int) -> Copy:
        """The same item, with the same stamp, in whichever database or replay makes it."""
        rule, at_ms = self.rule, time_ms + self._offset_ms(name)
        assert rule is not None
        stamp = at_ms.to_bytes(6) + _digest(STAMP_BYTES - 6, self.stamp.hex(), self.id)
        due_ms = self._on_clock(at_ms)
        sent_ms = due_ms if due_ms < at_ms else 0
        options = Options(rule.priority, sent_ms=sent_ms) if rule.priority or sent_ms else None
        item = ItemState(stamp, due_ms, len(rule.data), rule.key, options=options)
        return Copy(Record(self.tick_id(time_ms), item, tags=rule.tags), rule.data)

    def as_replayed(
        self, name: FunctionName, times: list[int]
    ) -> tuple[list[Copy], "ScheduleState"]:
        """What a replay takes from the log's word that these ticks were made.

        Not the rule, since that word may reach the log after the rule's `unschedule` is forgotten.
        """
        copies = [self.tick(name, time_ms) for time_ms in times]
        return copies, ScheduleState(self.id, progress=self.progress)

    @property
    def _start_ms(self) -> int:
        return max(stamp_ms(self.since), self.progress.done_ms)

    @property
    def _set_back(self) -> tuple[int, int]:
        """A cron expression or a long interval keeps to the clock."""
        set_back = self.progress.set_back
        return set_back if self.rule and 0 < self.rule.timing.every_ms < set_back[1] else (0, 0)

    def _on_clock(self, time_ms: int) -> int:
        reached_ms, step_ms = self._set_back
        if not step_ms:
            return time_ms
        return min(time_ms, reached_ms - step_ms + (time_ms - reached_ms) * (_SLEW + 1) // _SLEW)

    def _offset_ms(self, name: FunctionName) -> int:
        if not (self.rule and self.rule.jitter_ms):
            return 0
        return int.from_bytes(_digest(8, *name, self.id)) % self.rule.jitter_ms


def _digest(size: int, *names: str) -> bytes:
    return blake2b("\0".join(names).encode(), digest_size=size).digest()
