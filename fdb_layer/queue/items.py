"""Storing items.

An identity has a record row. While its item waits, a second row holds the record with the payload,
in a queue or among the dead letters. A lease takes that row into a grant and leaves the record row
alone, so an item whose second row is missing is running, unless the inbox has it.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import msgspec
from msgspec.structs import replace

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.engines.seam import Transaction
from fairlane.fdb_layer.groups.spilling import make_room
from fairlane.fdb_layer.queue.exclusives import Exclusives
from fairlane.fdb_layer.queue.function import Function
from fairlane.fdb_layer.queue.item_queue import Queue, decode_copy, filed_ms
from fairlane.fdb_layer.queue.purged import copy_with_purge, load_purges
from fairlane.fdb_layer.queue.results import fill_results, write_result
from fairlane.fdb_layer.timers import Timer
from fairlane.schemas.messages import pack
from fairlane.schemas.records import Copy, FunctionName, ItemState, Record, merge, own_function

# Larger payloads get rows of their own, so that leases and retries don't rewrite them.
INLINE_BYTES = 2_000

DEADLINE_TIMER = b"d"

decode_record = msgspec.msgpack.Decoder(Record).decode


def waiting_key(function: bytes, record: Record, item: ItemState) -> bytes:
    if item.dead:
        return layout.DEAD + function + layout.time(item.died_ms) + item.stamp
    node = function if item.key is None else layout.key_queue_id(function, item.key)
    return layout.scope_prefix(node) + layout.ITEMS + _place_in_queue(record, item)


def _place_in_queue(record: Record, item: ItemState) -> bytes:
    return layout.band(item.priority) + layout.time(filed_ms(record, item)) + item.stamp


def merge_copies(
    unit: UnitOfWork, incoming: Mapping[FunctionName, Sequence[Copy]], *, replaying: bool = False
) -> list[Record]:
    """Merge records into functions of accounts that live here.

    Returns the records that the log is told of; see `_is_turning_point`.
    """
    tx = unit.tx
    unit.load_functions({layout.function_id(name): 0 for name in incoming})
    work = [
        (function, layout.record_key(function.id, copy.record.id), copy)
        for name, copies in incoming.items()
        for function in [unit.named(name)]
        for copy in copies
    ]
    keys = [key for _, key, _ in work]
    stored = {
        key: decode_record(value)
        for key, value in zip(keys, tx.get_many(keys), strict=True)
        if value
    }
    if any(unit.named(name).account.purged_within for name in incoming):
        load_purges(unit, ((function, copy.record.item) for function, _, copy in work))
        work = [
            (function, key, copy_with_purge(unit, function, stored.get(key), copy))
            for function, key, copy in work
        ]
    changing = {
        key: (function, old, old.item)
        for function, key, copy in work
        if (old := stored.get(key))
        and old.item
        and not old.lacks_payload
        and merge(old, copy.record) != old
    }
    waiting_keys = [
        waiting_key(function.id, old, item) for function, old, item in changing.values()
    ]
    waiting = dict(zip(waiting_keys, tx.get_many(waiting_keys), strict=True))
    # The others run, or are in the inbox. One round trip then reads all the rows that have any.
    unit.inbox.entries(
        listed
        for key, place in zip(changing, waiting_keys, strict=True)
        if waiting[place] is None
        for listed in unit.inbox.listed_under(key[len(layout.RECORDS) :])
    )
    load_key_queues(unit, ((function, copy.record.item) for function, _, copy in work))
    load_key_queues(unit, ((function, item) for function, _, item in changing.values()))
    turned = []
    spilled: dict[FunctionName, list[Copy]] = defaultdict(list)
    for function, key, copy in work:
        old = stored.get(key)
        if old and old.groups and copy.record.groups:
            old, copy, stand_ins = make_room(old, copy, unit.window_ms)
            for each in stand_ins:
                spilled[own_function(function.info.name.account)].append(each)
        if old is None and copy.data is not None and copy.record.item:
            stored[key] = copy.record
            write_record(unit, function, key, copy.record)
            file_item(unit, function, copy.record, copy.data, new=True)
        else:
            stored[key] = new = _merge_one(unit, function, key, old, copy, waiting, replaying)
            if copy.data is not None and copy.record.item is None:
                write_result(unit, function.id, copy.record, copy.data)
            if not replaying and _is_turning_point(old, new):
                # The log has had its history since the last lease ended.
                since = function.account.known_home.since
                unit.outbox.add_records(function.info.name, since, [replace(new, history=None)])
                turned.append(new)
    if spilled:
        merge_copies(unit, spilled, replaying=replaying)
    return turned


def _is_turning_point(old: Record | None, new: Record) -> bool:
    """Whether a cancel, skip, discard or redrive has acted, or a key has a newer exclusive item.

    A replay must know before any enqueue. It reads partitions one after another, and so could
    else take the next item of the identity for a repeat of the one that had ended.
    """
    old = old or Record(new.id)
    ended = (new.cancelled, new.skipped, new.newest) != (old.cancelled, old.skipped, old.newest)
    ended |= new.groups != old.groups and any(each.ending or each.release for each in new.groups)
    return ended or bool(old.item and old.item.dead and new != old)


def _merge_one(
    unit: UnitOfWork,
    function: Function,
    key: bytes,
    old: Record | None,
    copy: Copy,
    prefetched: dict[bytes, bytes | None],
    replaying: bool,
) -> Record:
    ours = old or Record(copy.record.id)
    if ours.lacks_payload and not replaying and function.account.known_home.state != "replaying":
        ours = replace(ours, item=None)
    new = merge(ours, copy.record)
    if new == old:
        unit.groups.note(function.id, new)  # its group's rows may have been swept
        return new
    data = None
    was = None if ours.lacks_payload else ours.item
    if was:
        place = waiting_key(function.id, ours, was)
        value = prefetched.pop(place) if place in prefetched else unit.tx.get(place)
        if value is not None:
            data = decode_copy(value).data
            _unfile_item(unit, function, place, was)
            if was.options and (timer := deadline_timer(function.id, ours)):
                unit.timers.cancel(*timer)
        elif entry := unit.inbox.find(key[len(layout.RECORDS) :]):
            data = entry.data
            unit.inbox.remove(entry)
        else:
            new = merge(ours, copy.record, running=True)
            if new.groups != ours.groups:
                function.update(regrouped=True)
                unit.revise(function.account.id)  # which a completion from a shared grant notices
            write_record(unit, function, key, new)
            return new
    item, theirs = new.item, copy.record.item
    if item and was and item.stamp == was.stamp:
        file_item(unit, function, new, data)
    else:
        if was:
            drop_item(unit, function, was)
        if item and theirs and item.stamp == theirs.stamp and copy.data is not None:
            file_item(unit, function, new, copy.data, new=True)
        elif item:
            new = replace(new, lacks_payload=True)
    write_record(unit, function, key, new)
    return new


def load_key_queues(unit: UnitOfWork, items: Iterable[tuple[Function, ItemState | None]]) -> None:
    unit.load_key_queues(
        {
            layout.key_queue_id(function.id, item.key): 0
            for function, item in items
            if item and item.key is not None
        }
    )


def write_record(unit: UnitOfWork, function: Function, key: bytes, record: Record) -> None:
    value = pack(record)
    function.tx.set(key, value)
    if record.groups:
        unit.groups.note(function.id, record)
    if record.item is None or record.lacks_payload:
        unit.sweep_index.add(key, record.needed_until_ms)
    if record.item is None and function.account.known_home.copies_markers:
        function.tx.set(layout.NEW_MARKERS + key[len(layout.RECORDS) :], value)


def file_item(
    unit: UnitOfWork, function: Function, record: Record, data: bytes | None, *, new: bool = False
) -> None:
    """Put an item in its queue or among the dead. A `new` one's large payload is stored too."""
    item = record.item
    if item is None:
        return
    if item.size > INLINE_BYTES:
        if new and data is not None:
            _write_chunks(unit.tx, _payload_prefix(function.id, item), data)
        data = None
    value = pack(Copy(record, data))
    if item.dead:
        unit.tx.set(waiting_key(function.id, record, item), value)
        function.count(dead=1)
    else:
        function.use_priority(item.priority)
        queue = queue_of(unit, function, item)
        queue.put(queue.items + _place_in_queue(record, item), value)
        function.count(1)
    if item.key is not None and (item.rule or function.info.tailored):
        list_exclusive(unit, function, record.id, item)
    if item.options and (timer := deadline_timer(function.id, record)):
        unit.timers.set(*timer)


def list_exclusive(unit: UnitOfWork, function: Function, item_id: str, item: ItemState) -> None:
    """Tell a key's list of exclusive items that one of the key's items has been filed."""
    queue = unit.key_queue(layout.key_queue_id(function.id, item.key or ""))
    if item.rule:
        if not function.info.tailored:
            # From here on the function's items stay out of shared rows, where no key sees them.
            function.update(tailored=True, unfiled=True)
            unit.revise(function.account.id)
        queue.exclusives = queue.exclusives or Exclusives(queue.prefix + layout.INFO, None)
        queue.stale = True
    if queue.exclusives:
        queue.exclusives.add(item_id, item)


def deadline_timer(function: bytes, record: Record) -> Timer | None:
    """The timer that drops the item, if it has a `start_within` and has not started."""
    if (start_by_ms := record.start_by_ms) is None:
        return None
    return Timer(DEADLINE_TIMER, start_by_ms + 1, function + layout.digest(record.id))


def _unfile_item(unit: UnitOfWork, function: Function, key: bytes, item: ItemState) -> None:
    if item.dead:
        unit.tx.clear(key)
        function.count(dead=-1)
    else:
        queue_of(unit, function, item).remove(key)
        function.count(-1)


def queue_of(unit: UnitOfWork, function: Function, item: ItemState) -> Queue:
    return (
        function if item.key is None else unit.key_queue(layout.key_queue_id(function.id, item.key))
    )


def drop_item(unit: UnitOfWork, function: Function, item: ItemState) -> None:
    """Remove what an item that has ended has left outside its queue or grant."""
    if item.rule:
        unit.key_queue(layout.key_queue_id(function.id, item.key or "")).unlist(item.stamp)
    if item.size > INLINE_BYTES:
        prefix = _payload_prefix(function.id, item)
        function.tx.clear_range(prefix, layout.end_of(prefix))


def fill_payloads(tx: Transaction, copies: Iterable[tuple[bytes, Copy]]) -> None:
    """Give each (function, copy) its payload or result, where that has rows of its own."""
    copies = list(copies)
    fill_results(tx, copies)
    lacking = [
        (copy, layout.under(_payload_prefix(function, item), item.size // layout.CHUNK_BYTES + 1))
        for function, copy in copies
        if copy.data is None and (item := copy.record.item)
    ]
    results = tx.scan_many([span for _, span in lacking], snapshot=True)
    for (copy, _), rows in zip(lacking, results, strict=True):
        copy.data = b"".join(value for _, value in rows)


def _write_chunks(tx: Transaction, prefix: bytes, data: bytes) -> None:
    for number, start in enumerate(range(0, len(data), layout.CHUNK_BYTES)):
        tx.set(prefix + bytes([number]), data[start : start + layout.CHUNK_BYTES])


def _payload_prefix(function: bytes, item: ItemState) -> bytes:
    return layout.PAYLOADS + function + item.stamp
