"""Whether a purge covers an item. One that it does counts as cancelled before it is cleared.

A purge is a stamp among its scope's settings, so it moves and replays as they do. Its account also
has the stamp of its latest purge of any scope, and an item that is newer costs no further read.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.queue.function import Function
from fairlane.fdb_layer.queue.item_queue import Queue
from fairlane.schemas.records import Copy, ItemState, Mark, Record
from fairlane.schemas.stamps import stamp_ms

# How long leases stay away from a queue whose first item waits to be cleared.
_REST_MS = 500


def covering_purge(unit: UnitOfWork, function: Function, item: ItemState) -> bytes:
    """The stamp of the latest purge that covers the item, or nothing."""
    if item.stamp > function.account.purged_within:
        return b""
    stamp = _whole_function(unit, function)
    if item.key is not None and function.info.tailored:
        stamp = max(stamp, unit.key_queue(layout.key_queue_id(function.id, item.key)).purged)
    return stamp if item.stamp <= stamp else b""


def load_purges(unit: UnitOfWork, items: Iterable[tuple[Function, ItemState | None]]) -> None:
    """Read in one round trip the keys that `covering_purge` would read one by one."""
    unit.load_key_queues(
        {
            layout.key_queue_id(function.id, item.key): 0
            for function, item in items
            if item and item.key is not None and item.stamp <= function.account.purged_within
            if function.info.tailored
        }
    )


def with_purge(unit: UnitOfWork, function: Function, record: Record) -> Record:
    """The record with the cancel that a purge amounts to, if one covers its item."""
    mark = _cancel_of(unit, function, record.item, record)
    return replace(record, cancelled=mark) if mark else record


def copy_with_purge(unit: UnitOfWork, function: Function, old: Record | None, copy: Copy) -> Copy:
    """What to merge in place of `copy`, so that neither side's item outlives a purge."""
    new = copy.record
    known = (new, old) if old else (new,)
    if mark := _cancel_of(unit, function, new.item, *known):
        return Copy(replace(new, cancelled=mark))
    if old and (mark := _cancel_of(unit, function, old.item, *known)):
        return Copy(replace(new, cancelled=mark), copy.data)
    return copy


def waits_for_clearing(unit: UnitOfWork, queue: Queue, item: ItemState) -> bool:
    """Whether a queue's next item is purged. If so, have the queue cleared ahead of its turn.

    A lease does not clear it, since other accounts' items share that transaction.
    """
    function = unit.functions[queue.id[: layout.FUNCTION_BYTES]]
    if not covering_purge(unit, function, item):
        return False
    if item.stamp <= _whole_function(unit, function):
        queue = function
    if not queue.resting_until_ms:
        queue.resting_until_ms = unit.now_ms + _REST_MS
        if unit.tx.get(layout.PURGES + queue.id, snapshot=True) is None:
            unit.start_clearing(queue.id)
    return True


def _whole_function(unit: UnitOfWork, function: Function) -> bytes:
    account, node = function.account, function.id[: layout.ENVIRONMENT_BYTES]
    if node not in account.environment_purges:
        account.environment_purges[node] = unit.environment(node).purged
    return max(account.purged, account.environment_purges[node], function.purged)


def _cancel_of(
    unit: UnitOfWork, function: Function, item: ItemState | None, *records: Record
) -> Mark | None:
    if item is None or not (stamp := covering_purge(unit, function, item)):
        return None
    if any(record.closes(item) for record in records):
        return None
    return Mark(stamp_ms(stamp) + unit.window_ms, stamp_ms(stamp))
