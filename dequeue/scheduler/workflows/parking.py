"""Ending a run's lease while it waits, and waking it. A parked run is an item that is not due."""

from msgspec.structs import replace

from fairlane.dequeue.scheduler.items import current_copies, merge_copies
from fairlane.dequeue.scheduler.scopes import Function
from fairlane.dequeue.scheduler.state import State
from fairlane.dequeue.scheduler.workflows.children import waiter_id
from fairlane.dequeue.scheduler.workflows.journal import Writer
from fairlane.dequeue.scheduler.workflows.notes import has_gathered, has_its_markers
from fairlane.dequeue.scheduler.workflows.signals import oldest_mail
from fairlane.dequeue.scheduler.workflows.steps import decisions
from fairlane.fdb_layer import layout
from fairlane.schemas.events import LAST_MS
from fairlane.schemas.flows import NO_FLOW, Parked
from fairlane.schemas.leases import Result
from fairlane.schemas.records import Copy, ItemState, Record
from fairlane.schemas.steps import MAX_UNCAUGHT, Step
from fairlane.schemas.times import to_ms

_NAMED_WAITS = 8  # in a record
_MOVE_WAIT_MS = 1_000

_RANK = {"signal": 0, "call": 1, "map": 1, "sleep": 2, "step": 3}  # for `explain` to name one


def after_lease(state: State, function: Function, record: Record, result: Result) -> Record:
    """The record of a run that has parked, or has failed for want of catching a step's failure."""
    item = record.item
    if item is None:
        return record
    writer = Writer(state, function, record, item)
    seen = result.cursor == writer.journal.text.size
    entries = [writer.following(each) for each in result.steps if each.last]
    if result.outcome == "park":
        waits = entries if seen and len(entries) == len(result.steps) else []
        return _parked(writer, item, waits)
    if not (item.dead and entries):
        return record
    for entry in entries[:MAX_UNCAUGHT]:
        writer.add(replace(entry, state="uncaught"))
    return writer.written()


def wake(state: State, function: Function, record: Record, parked: Parked) -> None:
    """If what it waits for has come."""
    item, run = record.item, function.id + layout.digest(record.id)
    # During a move each parking leads here, and the run may not be able to decide its waits yet.
    may_spin = function.account.known_home.arriving and parked.more
    due_ms = state.now_ms + _MOVE_WAIT_MS * (may_spin or not has_its_markers(function))
    if item is None or run in function.leases or item.due_ms <= due_ms:
        return
    waiters = [function.id + layout.digest(waiter_id(group)) for group in parked.groups]
    if (
        parked.more
        or oldest_mail(state, function, run, item, list(parked.signals))
        or any(has_gathered(each.record) for each in current_copies(state, waiters).values())
    ):
        item = replace(item, revision=item.revision + 1, due_ms=due_ms)
        merge_copies(state, {function.info.name: [Copy(Record(record.id, item))]})


def _parked(writer: Writer, item: ItemState, waits: list[Step]) -> Record:
    now_ms, home = writer.state.now_ms, writer.function.account.known_home
    again_ms = now_ms + _MOVE_WAIT_MS * (home.arriving or home.departed)
    # Any of these may have ended since the run last asked.
    if not waits or any(x.created < x.size for x in waits) or decisions(writer, waits):
        return replace(writer.record, item=replace(item, due_ms=again_ms))
    due_ms = min(map(_until_ms, waits))
    if not has_its_markers(writer.function):
        due_ms = max(due_ms, again_ms)  # a timeout cannot be decided yet
    first = min(waits, key=lambda x: (_RANK[x.kind], _until_ms(x)))
    signals = tuple({each.signal: None for each in (first, *waits) if each.signal})
    groups = tuple(each.group for each in waits if each.group)
    parked = Parked(
        item.stamp,
        item.revision,
        first.kind,
        first.name,
        signals[:_NAMED_WAITS],
        groups[:_NAMED_WAITS],
        max(len(signals), len(groups)) > _NAMED_WAITS,
        _until_ms(first),
    )
    flow = replace(writer.record.flow or NO_FLOW, parked=parked)
    return replace(writer.record, item=replace(item, due_ms=due_ms), flow=flow)


def _until_ms(wait: Step) -> int:
    return min(to_ms(wait.until), LAST_MS) if wait.until else LAST_MS
