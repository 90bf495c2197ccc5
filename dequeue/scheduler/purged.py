"""Whether a purge covers an item. One that it does counts as cancelled before it is cleared.

A purge is a stamp among its scope's settings, so it moves and replays as they do. Its account also
has the stamp of its latest purge of any scope, and an item that is newer costs no further look.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from fairlane.dequeue.scheduler.queues import Queue
from fairlane.dequeue.scheduler.scopes import Function
from fairlane.dequeue.scheduler.state import State
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.queues import queue_id
from fairlane.fdb_layer.timers import PURGE_PAGE
from fairlane.schemas.flows import NO_FLOW
from fairlane.schemas.records import Copy, ItemState, Mark, Record
from fairlane.schemas.stamps import stamp_ms

# How long leases stay away from a queue whose first item waits to be cleared.
_REST_MS = 500


def covering_purge(state: State, function: Function, item: ItemState) -> bytes:
    """The stamp of the latest purge that covers the item, or nothing."""
    if item.stamp > function.account.purged_within:
        return b""
    stamp = _whole_function(function)
    if item.key is not None and function.info.keyed:
        stamp = max(stamp, state.queue(function, queue_id(function.id, item)).purged)
    return stamp if item.stamp <= stamp else b""


def load_purges(state: State, items: Iterable[tuple[Function, ItemState | None]]) -> None:
    """Read in one round trip the keys that `covering_purge` would read one by one."""
    state.load_queues(
        queue_id(function.id, item)
        for function, item in items
        if item and item.stamp <= function.account.purged_within
    )


def with_purge(state: State, function: Function, record: Record) -> Record:
    """The record with the cancel that a purge amounts to, if one covers its item."""
    mark = _cancel_of(state, function, record.item, record)
    return _cancelled(function, record, mark, record) if mark else record


def copy_with_purge(state: State, function: Function, old: Record | None, copy: Copy) -> Copy:
    """What to merge in place of `copy`, so that neither side's item outlives a purge."""
    new = copy.record
    known = (new, old) if old else (new,)
    if mark := _cancel_of(state, function, new.item, *known):
        return Copy(_cancelled(function, new, mark, *known))
    if old and (mark := _cancel_of(state, function, old.item, *known)):
        return Copy(_cancelled(function, new, mark, *known), copy.data)
    return copy


def start_clearing(state: State, node: bytes) -> None:
    """Have the scope's purged items removed, by `purging.py`."""
    state.tx.set(layout.PURGES + node, b"")
    state.timers.set(PURGE_PAGE, state.now_ms, node)


def waits_for_clearing(state: State, queue: Queue, item: ItemState) -> bool:
    """Whether a queue's next item is purged. If so, have the queue cleared ahead of its turn.

    A lease does not clear it, since other accounts' items wait for that round.
    """
    function = queue.function
    if not covering_purge(state, function, item):
        return False
    queue.resting_until_ms = state.now_ms + _REST_MS
    node = queue.id
    if item.stamp <= _whole_function(function):
        node, function.resting_until_ms = function.id, queue.resting_until_ms
    if state.tx.get(layout.PURGES + node) is None:
        start_clearing(state, node)
    return True


def _cancelled(function: Function, record: Record, mark: Mark, *known: Record) -> Record:
    """A workflow's run is also flagged, so that its timer removes what belongs to it."""
    if function.info.signalled or any(each.flow for each in known):
        record = replace(record, flow=replace(record.flow or NO_FLOW, purged_ms=mark.at_ms))
    return replace(record, cancelled=mark)


def _whole_function(function: Function) -> bytes:
    environment = function.environment
    return max(function.account.purged, environment.purged if environment else b"", function.purged)


def _cancel_of(
    state: State, function: Function, item: ItemState | None, *records: Record
) -> Mark | None:
    if item is None or not (stamp := covering_purge(state, function, item)):
        return None
    if any(record.closes(item) for record in records):
        return None
    return Mark(stamp_ms(stamp) + state.window_ms, stamp_ms(stamp))
