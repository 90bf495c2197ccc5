"""What an event says about an identity, and the merge that apply, copy and replay share."""

from msgspec.structs import replace

from fairlane.schemas.events import (
    LAST_MS,
    Cancel,
    CancelGroup,
    Enqueue,
    ItemEvent,
    Redrive,
    Reschedule,
    due_ms,
)
from fairlane.schemas.flows import NO_FLOW, merged_flows
from fairlane.schemas.groups import CANCEL, THEN, Ending, Membership, joined
from fairlane.schemas.records import (
    Copy,
    DeadLetterAction,
    ItemState,
    Mark,
    NewDueTime,
    Options,
    Record,
    with_endings,
)
from fairlane.schemas.stamps import CLOCK_STEP_MS, stamp_ms

# The fields of a record that the merge takes from whichever side has the later value.
_LATEST_WINS = (
    "completed",
    "cancelled",
    "skipped",
    "schedule",
    "redrive",
    "discard",
    "history",
    "newest",
    "forced",
    "spare",
)


def options_of(event: Enqueue) -> Options | None:
    if not (event.priority or event.debounce or event.singleton or event.start_within):
        return None
    return Options(
        event.priority,
        "debounce" if event.debounce else event.singleton,
        max_delay_ms=round((event.max_delay or 0) * 1000),
        start_within_ms=round((event.start_within or 0) * 1000),
    )


def _ahead_of_clock(item: ItemState, event: Enqueue, now_ms: int) -> ItemState:
    """Stamps never go back, and an item with a key would otherwise wait for its stamp's time."""
    options = replace(item.options or Options(), sent_ms=now_ms)
    if event.debounce:
        return replace(
            item, due_ms=due_ms(event, now_ms), options=replace(options, first_ms=now_ms)
        )
    return replace(item, options=options)


def copy_of(event: ItemEvent, stamp: bytes, window_ms: int, now_ms: int = LAST_MS) -> Copy:
    """Say what an event knows about its identity."""
    time_ms = stamp_ms(stamp)
    if isinstance(event, Enqueue):
        data = bytes(event.data)
        item = ItemState(
            stamp,
            due_ms(event, time_ms),
            len(data),
            event.key,
            event.max_attempts,
            traceparent=event.traceparent,
            options=options_of(event),
        )
        if event.key is not None and time_ms > now_ms + CLOCK_STEP_MS:
            item = _ahead_of_clock(item, event, now_ms)
        record = Record(event.id or stamp.hex(), item)
        if event.tags:
            record = replace(record, tags=event.tags)
        if place := event.group:
            index = THEN if place.index is None else place.index
            record = replace(record, groups=(Membership(place.id, index, place.size, stamp),))
        return Copy(record, data)
    until_ms = time_ms + window_ms
    if isinstance(event, Cancel):
        mark = Mark(until_ms, time_ms)
        return Copy(Record(event.id, cancelled=mark, forced=mark if event.force else None))
    if isinstance(event, CancelGroup):
        places = (Membership(event.id, CANCEL, 0, stamp, Ending.CANCELLED),)
        return Copy(Record(f"cancel {event.id}", cancelled=Mark(until_ms, time_ms), groups=places))
    if isinstance(event, Reschedule):
        return Copy(Record(event.id, schedule=NewDueTime(stamp, due_ms(event, time_ms), until_ms)))
    action = DeadLetterAction(stamp, event.death or "", until_ms)
    if isinstance(event, Redrive):
        return Copy(Record(event.id, redrive=action))
    return Copy(Record(event.id, discard=action))


def merge(ours: Record, theirs: Record, *, running: bool = False) -> Record:
    """Combine two views of an identity; neither order nor repetition changes the result.

    The exception is a redrive and a discard of one death: the first to meet it settles it.

    With `running`, our item is leased. It stays, and learns of the rest when its lease ends.
    """
    record = _merged(ours, theirs, running)
    if theirs.flow:
        record = replace(record, flow=merged_flows(ours.flow or NO_FLOW, theirs.flow))
    if ours.tags or theirs.tags or ours.earlier_tags or theirs.earlier_tags:
        record = _with_tags(record, ours, theirs, running)
    if ours.groups or theirs.groups:
        return with_endings(replace(record, groups=joined(ours.groups + theirs.groups)))
    return record


def _merged(ours: Record, theirs: Record, running: bool) -> Record:
    latest = {
        name: max(value, getattr(ours, name) or value)
        for name in _LATEST_WINS
        if (value := getattr(theirs, name))
    }
    receipt = max((x.history is not None, x.history, x.receipt) for x in (ours, theirs))[2]
    record = replace(ours, lacks_payload=False, receipt=receipt, **latest)
    if running:
        return record
    items = [item for item in (ours.item, theirs.item) if item and not record.closes(item)]
    item = min(items, key=_precedence, default=None)
    if item is None:
        return replace(record, item=None)
    if record.redrive and _acts_on(record.redrive, item):
        item = replace(
            item,
            revision=item.revision + 1,
            dead=False,
            attempts=0,
            expiries=0,
            due_ms=item.died_ms,
        )
    elif record.discard and _acts_on(record.discard, item):
        mark = Mark(record.discard.until_ms, stamp_ms(record.discard.stamp))
        return replace(record, item=None, cancelled=mark)
    return replace(record, item=item)


def _with_tags(record: Record, ours: Record, theirs: Record, running: bool) -> Record:
    """A completed item's are kept beside a later item's, since a late cancel may close that one."""
    views = [
        replace(x, tags=(), earlier_tags=x.tags, history=None) if _shows_completion(x) else x
        for x in (ours, theirs)
    ]
    earlier = max(((x.completed, x.earlier_tags) for x in views if x.completed), default=(0, ()))[1]
    if _shows_completion(record):
        return replace(record, tags=earlier, earlier_tags=())
    holder = ours if running else max(views, key=lambda x: _claim(x, record.item))
    return replace(record, tags=holder.tags, earlier_tags=earlier)


def _shows_completion(view: Record) -> bool:
    return view.item is None and view.ending == "completed"


def _claim(view: Record, kept: ItemState | None) -> tuple[object, ...]:
    """Whose tags hold: those of the item that is kept, or else of the last that is known to end."""
    own = bool(kept and view.item and view.item.stamp == kept.stamp)
    ended = view.item is None and bool(view.tags or view.own_history)
    return own, view.closed_until_ms if ended else -1, view.tags


def _precedence(item: ItemState) -> tuple[bool, bytes, int, bool, int, int, int, int]:
    # Two outcomes share a revision if a database that was lost had also run the item.
    # And a debounced item keeps its revision when `max_delay` brings it forward.
    ties = item.dead, item.attempts, item.expiries, item.due_ms, item.first_ms
    return item.revision == 0, item.stamp, -item.revision, *ties


def _acts_on(action: DeadLetterAction, item: ItemState) -> bool:
    return (
        item.dead
        and action.death in ("", item.death)
        and action.stamp > max(item.acted_on, item.stamp)
    )
