"""All that is known of one identity. `merging.py` combines two views of one.

Fields are stored by position: add new ones at the end, with a default.
"""

from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from fairlane.schemas.events import (
    LAST_MS,
    CancelGroup,
)
from fairlane.schemas.flows import Flow, Journal, Parked
from fairlane.schemas.groups import THEN, Ending, Membership, Memberships
from fairlane.schemas.history import MAX_RUNS, History, Run
from fairlane.schemas.spares import Spare
from fairlane.schemas.stamps import stamp_ms


class FunctionName(NamedTuple):
    account: str
    env: str
    function: str


def own_function(account: str) -> FunctionName:
    """Where an account keeps the markers of its groups that belong to no item."""
    return FunctionName(account, CancelGroup.env, CancelGroup.function)


class Mark(Struct, frozen=True, array_like=True, order=True, gc=False):
    """An end. It removes every enqueue stamped up to `until_ms`."""

    until_ms: int
    at_ms: int


SkipReason = Literal["debounce", "singleton", "start_within", "overlap"]


class Skip(Mark, frozen=True, array_like=True, order=True, gc=False):
    """The end of an item that one of its own options has dropped."""

    reason: SkipReason
    by: str = ""  # the id of the item that caused it, if one did


class NewDueTime(Struct, frozen=True, array_like=True, order=True, gc=False):
    """A reschedule. It waits for an item stamped up to `until_ms`."""

    stamp: bytes
    due_ms: int
    until_ms: int


class DeadLetterAction(Struct, frozen=True, array_like=True, order=True, gc=False):
    """A redrive or discard of one death, or with no `death` of the one that it finds."""

    stamp: bytes
    death: str
    until_ms: int


# How an exclusive item treats the others of its key: `debounce`, or the value of `singleton`.
Rule = Literal["debounce", "skip", "replace"]


class Newest(Struct, frozen=True, array_like=True, order=True, gc=False):
    """The last item that a key has taken under one rule. It is needed up to `until_ms`."""

    stamp: bytes
    id: str
    until_ms: int = 0


class Options(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """What an enqueue asked for about its place among others. Most items have none."""

    priority: int = 0
    rule: Rule | None = None
    max_delay_ms: int = 0
    first_ms: int = 0  # the time of the first debounced item that it has replaced
    start_within_ms: int = 0
    started: int = 0  # the item's revision at its first start, if it has `start_within_ms`
    sent_ms: int = 0  # when it came, if the clock had stepped back to before its stamp


class ItemState(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """One enqueue that has not ended. Whether it is running is known only to its grant."""

    stamp: bytes
    due_ms: int
    size: int
    key: str | None = None
    max_attempts: int | None = None
    revision: int = 0  # rises when a lease ends, on a redrive, and with `Options.started`
    attempts: int = 0
    expiries: int = 0
    error: str | None = None
    scheduled: bytes = b""  # reschedules up to this stamp applied to an earlier run
    acted_on: bytes = b""  # redrives and discards up to this stamp applied to an earlier death
    dead: bool = False
    death: str | None = None  # kept through a redrive, until the next lease ends
    died_ms: int = 0
    traceparent: str | None = None
    options: Options | None = None

    @property
    def priority(self) -> int:
        return self.options.priority if self.options else 0

    @property
    def rule(self) -> Rule | None:
        return self.options.rule if self.options else None

    @property
    def first_ms(self) -> int:
        """When its `max_delay` counts from."""
        return (self.options.first_ms if self.options else 0) or stamp_ms(self.stamp)


class Record(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """With no `item`, a marker."""

    id: str
    item: ItemState | None = None
    completed: Mark | None = None
    receipt: bytes = b""  # the last result taken, so that its repeat is recognised
    cancelled: Mark | None = None
    schedule: NewDueTime | None = None
    redrive: DeadLetterAction | None = None
    discard: DeadLetterAction | None = None
    lacks_payload: bool = False  # a replay has met the item's state but not yet its payload
    skipped: Skip | None = None
    newest: Newest | None = None  # only in a key's own record; see `dequeue/scheduler/exclusion.py`
    history: History | None = None
    groups: Memberships = ()
    tags: tuple[str, ...] = ()  # of its item, or of the one that has left this marker
    forced: Mark | None = None  # the last cancel that also ends a lease
    spare: Spare | None = None  # only in a record of its own; see `dequeue/scheduler/spares.py`
    flow: Flow | None = None  # of a workflow's run, or of what belongs to one
    # Those of the item that `completed`, while `tags` are a later one's.
    earlier_tags: tuple[str, ...] = ()

    @property
    def closed_until_ms(self) -> int:
        return max(
            self.completed.until_ms if self.completed else -1,
            self.cancelled.until_ms if self.cancelled else -1,
            self.skipped.until_ms if self.skipped else -1,
        )

    @property
    def needed_until_ms(self) -> int:
        """The last stamp time that a marker can still affect."""
        waiting = (self.schedule, self.redrive, self.discard, self.newest, self.spare, self.flow)
        return max([self.closed_until_ms] + [each.until_ms for each in waiting if each])

    @property
    def end(self) -> Mark | None:
        """The mark that ended a marker's item. One within the window of another came too late."""
        end = self.completed
        for mark in sorted(filter(None, (self.skipped, self.cancelled)), key=lambda x: x.at_ms):
            if end is None or mark.at_ms > end.until_ms:
                end = mark
        return end

    @property
    def ending(self) -> str | None:
        """How a marker's item ended: completed, cancelled or skipped."""
        end = self.end
        if end is None:
            return None
        if isinstance(end, Skip):
            return "skipped"
        return "completed" if end is self.completed else "cancelled"

    @property
    def own_history(self) -> History | None:
        """None if `history` is that of an earlier item of this identity."""
        history, done = self.history, self.completed
        if history is None:
            return None
        if self.item:
            return history if history.stamp == self.item.stamp else None
        earlier = done and self.end is not done and stamp_ms(history.stamp) <= done.until_ms
        return None if earlier else history

    @property
    def journal(self) -> Journal | None:
        """None too if it is that of an earlier item of this identity."""
        journal, own = self.flow and self.flow.journal, self.item or self.own_history
        return journal if journal and (own is None or own.stamp == journal.text.stamp) else None

    @property
    def parked(self) -> Parked | None:
        """What its item, a workflow's run, is waiting for."""
        parked, item = self.flow and self.flow.parked, self.item
        current = parked and item and (parked.stamp, parked.revision) == (item.stamp, item.revision)
        return parked if parked and current else None

    @property
    def start_by_ms(self) -> int | None:
        """The last time at which its item may first start, unless it has or there is none."""
        item = self.item
        if item and item.options and item.options.start_within_ms and not item.options.started:
            return min(LAST_MS, self.due_ms(item) + item.options.start_within_ms)
        return None

    @property
    def data_size(self) -> int:
        """Of its copy's `data`."""
        return self.item.size if self.item else self.history.kept_size if self.history else 0

    def closes(self, item: ItemState) -> bool:
        return stamp_ms(item.stamp) <= self.closed_until_ms

    def forces(self, item: ItemState) -> bool:
        return self.forced is not None and stamp_ms(item.stamp) <= self.forced.until_ms

    @property
    def follows(self) -> Membership | None:
        """If its item is a group's `then`, that place. Of several, one that it still awaits."""
        item = self.item
        places = (x for x in self.groups if x.index == THEN and item and x.stamp >= item.stamp)
        return max(places, key=lambda each: (each.awaits_group, each.stamp), default=None)

    def due_ms(self, item: ItemState) -> int:
        if self.groups and (place := self.follows):
            if place.awaits_group:
                return LAST_MS
            return max(self._own_due_ms(item), place.release.at_ms if place.release else 0)
        return self._own_due_ms(item)

    def _own_due_ms(self, item: ItemState) -> int:
        schedule = self.schedule
        if (
            schedule is not None
            and schedule.stamp > item.scheduled
            and stamp_ms(item.stamp) <= schedule.until_ms
            and stamp_ms(schedule.stamp) > self.closed_until_ms
        ):
            return schedule.due_ms
        return item.due_ms


def ending_mark(item: ItemState, now_ms: int, window_ms: int) -> Mark:
    # Never before the stamp, or a slow clock would leave the item outside its own window.
    at_ms = max(now_ms, stamp_ms(item.stamp))
    return Mark(at_ms + window_ms, at_ms)


def stopped(record: Record, mark: Mark) -> Record:
    """The marker left when the lease ends of an item that was cancelled or skipped as it ran."""
    if isinstance(skip := record.end, Skip):
        extended = replace(skip, until_ms=mark.until_ms, at_ms=mark.at_ms)
        return replace(record, item=None, skipped=max(skip, extended))
    return replace(record, item=None, cancelled=max(mark, record.cancelled or mark))


def completed(record: Record, mark: Mark, receipt: bytes, history: History | None = None) -> Record:
    """The marker that a completion leaves. It replaces all else that was known of the identity."""
    return Record(
        record.id,
        None,
        mark,
        receipt,
        history=history,
        groups=record.groups,
        tags=record.tags,
        flow=record.flow,
    )


def with_endings(record: Record) -> Record:
    """Bring its places in groups up to date with what has become of its item."""
    places = (each if each.ending else _after(record, each) for each in record.groups)
    return replace(record, groups=tuple(places))


def _after(record: Record, place: Membership) -> Membership:
    item, end = record.item, record.end
    if place.awaits:  # unless it was replaced as it ran, and has completed all the same
        ran = record.history is not None and record.history.stamp <= place.stamp
        done = ran and item is None and record.ending == "completed"
        return replace(place, ending=Ending.COMPLETED) if done else place
    if item and not record.closes(item):
        return place if place.index == THEN else place.with_death(item.dead)
    if isinstance(end, Skip) and end.by and place.index != THEN:
        return replace(place.with_death(False), awaits=end.by)
    how = None if item else record.ending
    return replace(place, ending=Ending[how.upper()]) if how else place


def history_after(record: Record, item: ItemState, run: Run) -> History:
    """The history once a lease has ended. `record` and `item` are as they were before that."""
    old = record.own_history
    return History(
        item.stamp,
        item.revision + 1,
        run.ended_ms,
        (*old.runs, run)[-MAX_RUNS:] if old else (run,),
        item.key or "",
        item.attempts + (run.outcome == "fail"),
        item.expiries + (run.outcome == "expired"),
        old.progress if old else b"",
    )


def with_progress(record: Record, item: ItemState, progress: bytes, now_ms: int) -> Record:
    """The record of a running item that has saved its progress."""
    old = record.own_history or History(item.stamp, 0, 0, key=item.key or "")
    at_ms = max(now_ms, old.at_ms + 1)
    history = replace(old, revision=item.revision, at_ms=at_ms, progress=progress)
    return replace(record, history=history)


class Copy(Struct, array_like=True, gc=False):
    """A record with its item's payload or its marker's result, if that is at hand."""

    record: Record
    data: bytes | None = None
