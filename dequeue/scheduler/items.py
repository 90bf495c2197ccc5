"""Merging what events, moves and replays know of an identity into its record, and placing its item.

A record's item is in exactly one place: running, waiting or among the dead letters. One that is in
none has only just been created, and its arrival is still to come.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from fairlane.dequeue.scheduler.exclusives import Exclusives
from fairlane.dequeue.scheduler.filing import (
    count_backlog,
    dequeue,
    dequeue_unread,
    enqueue,
    note_key_row,
)
from fairlane.dequeue.scheduler.groups.spilling import make_room
from fairlane.dequeue.scheduler.keep_data import data_to_keep, keep_data, sweep_kept_later
from fairlane.dequeue.scheduler.purged import copy_with_purge, load_purges
from fairlane.dequeue.scheduler.queues import Entry, Queue, new_entry
from fairlane.dequeue.scheduler.scopes import Function, Running
from fairlane.dequeue.scheduler.spares import Spares
from fairlane.dequeue.scheduler.state import State
from fairlane.dequeue.scheduler.workflows.notes import noted
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.queues import queue_id, waiting_key
from fairlane.fdb_layer.receipts import keep_dropped_receipts
from fairlane.fdb_layer.records import clear_payload, read_copies, store_payload
from fairlane.fdb_layer.results import store_kept
from fairlane.fdb_layer.timers import Timer
from fairlane.schemas.merging import merge
from fairlane.schemas.messages import pack
from fairlane.schemas.records import Copy, FunctionName, ItemState, Record, own_function

DEADLINE_TIMER = b"d"

_Work = list[tuple[Function, bytes, Copy]]


def current_copies(state: State, identities: Iterable[bytes]) -> dict[bytes, Copy]:
    """Of those that have a record. It reads only what is not in memory."""
    found, unknown = {}, []
    for identity in identities:
        function = state.functions.get(identity[: layout.FUNCTION_BYTES])
        if function and (entry := entry_of(function, identity)):
            found[identity] = Copy(entry.record, entry.data)
        else:
            unknown.append(identity)
    return found | read_copies(state.tx, unknown)


def entry_of(function: Function, identity: bytes) -> Entry | None:
    lease = function.leases.get(identity)
    return lease.entry if lease else function.waiting.get(identity)


def merge_copies(
    state: State,
    incoming: Mapping[FunctionName, Sequence[Copy]],
    *,
    replaying: bool = False,
    arriving: bool = False,
) -> list[Record]:
    """Returns the records that the log is told of; see `_is_turning_point`.

    With `arriving`, each copy is a new item whose arrival has come, and which must now be placed.
    """
    state.load_functions(map(layout.function_id, incoming))
    work: _Work = [
        (function, function.id + layout.digest(copy.record.id), copy)
        for name, copies in incoming.items()
        for function in [state.named(name)]
        for copy in copies
    ]
    stored = current_copies(state, {identity: None for _, identity, _ in work})
    records = {identity: copy.record for identity, copy in stored.items()}
    if any(state.named(name).account.purged_within for name in incoming):
        load_purges(state, ((function, copy.record.item) for function, _, copy in work))
        work = [(x, y, copy_with_purge(state, x, records.get(y), copy)) for x, y, copy in work]
    changing = {
        identity: function
        for function, identity, copy in work
        if (old := records.get(identity))
        and old.item
        and not old.lacks_payload
        and (arriving or merge(old, copy.record) != old)
    }
    load_queues(state, ((x, copy.record.item) for x, y, copy in work if y not in records))
    load_queues(state, ((function, records[x].item) for x, function in changing.items()))
    for identity in _in_no_place(state, changing, stored):
        early, function = stored[identity], changing[identity]
        state.unsure.add(identity)
        state.groups.note(function.id, early.record)
        place_item(state, function, identity, early.record, early.data)
    turned, spares = [], Spares(state)
    spilled: dict[FunctionName, list[Copy]] = defaultdict(list)
    for function, identity, copy in work:
        if (ours := stored.get(identity)) is None:
            state.unsure.add(identity)
        elif ours.record.groups and copy.record.groups:
            record, copy, stand_ins = make_room(function.id, ours.record, copy, state.window_ms)
            ours = Copy(record, ours.data)
            for each in stand_ins:
                spilled[own_function(function.info.name.account)].append(each)
        if ours is None and copy.data is not None and copy.record.item:
            data = store_payload(state.tx, function.id, copy.record.item, copy.data)
            stored[identity] = Copy(copy.record, data)
            write_record(state, function, identity, copy.record, data)
            place_item(state, function, identity, copy.record, data)
            continue
        spares.meet(function, ours, copy)
        kept = data_to_keep(state, function.id, copy.record, ours) if ours else b""
        stored[identity] = new = _merge_one(state, function, identity, ours, copy, replaying)
        if new.record.item is None:
            kept = kept or data_to_keep(state, function.id, new.record, copy)
            keep_data(state, function.id, new.record, kept)
        if copy.data is not None and copy.record.item is None:
            write_result(state, function.id, copy.record, copy.data)
        if not replaying and _is_turning_point(ours.record if ours else None, new.record):
            # The log has had its history since the last lease ended.
            since = function.account.known_home.since
            state.outbox.add_records(function.info.name, since, [replace(new.record, history=None)])
            turned.append(new.record)
    for name, copy in spares.to_merge():
        spilled[name].append(copy)
    if spilled:
        merge_copies(state, spilled, replaying=replaying)
    return turned


def load_queues(state: State, items: Iterable[tuple[Function, ItemState | None]]) -> None:
    state.load_queues(queue_id(x.id, item) for x, item in items if item and x.info.keyed)


def write_record(
    state: State, function: Function, identity: bytes, record: Record, data: bytes | None
) -> None:
    if record.flow:
        record = noted(state, function, identity, record, record.flow)
    key, value = layout.RECORDS + identity, pack(Copy(record, data if record.item else None))
    state.tx.set(key, value)
    if record.groups:
        state.groups.note(function.id, record)
    listed = state.catalog.add(function.info.name.function, identity, record)
    if record.lacks_payload or not (listed or record.item):  # else its entry brings the sweeper
        state.sweep_index.add(key, record.needed_until_ms)
    home = function.account.known_home
    if home.state != "owner" and record.item is None and home.copies_markers:
        state.tx.set(layout.NEW_MARKERS + identity, value)


def write_result(state: State, function: bytes, record: Record, value: bytes) -> None:
    if record.completed and record.history and record.history.kept_size:
        store_kept(state.tx, function, record.history, value)
        sweep_kept_later(state, function, record)


def store_terms(state: State, lease: Running) -> None:
    lease.grant.terms[lease.slot], state.rosters[lease.grant] = lease.terms, None


def place_item(
    state: State, function: Function, identity: bytes, record: Record, data: bytes | None
) -> None:
    """Put it in its queue, or among the dead letters."""
    item = record.item
    assert item is not None
    if item.dead:
        state.tx.set(waiting_key(function.id, record, item), pack(Copy(record, data)))
        count_backlog(state, function, dead=1)
        queue = state.scope(queue_id(function.id, item)) if item.rule else None
    else:
        entry = new_entry(identity, record, data)
        queue = enqueue(state, function, entry)
        state.new.append(entry)
    if isinstance(queue, Queue) and (item.options or queue.exclusives):
        list_exclusive(state, queue, record.id, item)
    if item.options and (timer := deadline_timer(function.id, record)):
        state.timers.set(*timer)


def drop_item(state: State, function: Function, item: ItemState) -> None:
    """Remove what an item that has ended has left outside its place."""
    _unlist(state, function, item)
    clear_payload(state.tx, function.id, item)


def take_out_early(state: State, function: Function, identity: bytes, stored: Copy) -> None:
    """An item that may have been placed ahead of its arrival, which will see to its payload."""
    record, item = stored.record, stored.record.item
    if item is None or record.lacks_payload:
        return
    if not _in_no_place(state, {identity: function}, {identity: stored}):
        _unplace(state, function, identity, record, item)
        _unlist(state, function, item)


def _unlist(state: State, function: Function, item: ItemState) -> None:
    if item.rule:
        queue = state.queue(function, queue_id(function.id, item))
        if queue.exclusives and queue.exclusives.listed.pop(item.stamp, None):
            _exclusives_changed(state, queue)


def deadline_timer(function: bytes, record: Record) -> Timer | None:
    """The timer that drops the item, if it has a `start_within` and has not started."""
    if (start_by_ms := record.start_by_ms) is None:
        return None
    return Timer(DEADLINE_TIMER, start_by_ms + 1, function + layout.digest(record.id))


def _in_no_place(
    state: State, live: dict[bytes, Function], stored: dict[bytes, Copy]
) -> list[bytes]:
    """Of these identities, those whose items wait for their arrivals."""
    rows = {
        identity: waiting_key(function.id, record, item)
        for identity, function in live.items()
        if (item := (record := stored[identity].record).item)
        and not (item.dead or entry_of(function, identity))
    }
    found = state.tx.get_many(list(rows.values()))
    return [identity for identity, row in zip(rows, found, strict=True) if row is None]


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
    state: State, function: Function, identity: bytes, old: Copy | None, copy: Copy, replaying: bool
) -> Copy:
    ours = old.record if old else Record(copy.record.id)
    if ours.lacks_payload and not replaying and function.account.known_home.state != "replaying":
        ours = replace(ours, item=None)
    lease = function.leases.get(identity)
    new = merge(ours, copy.record, running=lease is not None)
    if replaying:  # the log has each lease's receipt, and a record keeps only the last
        keep_dropped_receipts(state.tx, state.now_ms, identity, new, (ours, copy.record))
    if old and new == old.record:
        state.groups.note(function.id, new)  # its group's rows may have been swept
        return old
    if lease:
        store_terms(state, lease)  # which its record may no longer imply
        lease.entry.record = new
        write_record(state, function, identity, new, lease.entry.data)
        return Copy(new, lease.entry.data)
    data = None
    was, item, theirs = None if ours.lacks_payload else ours.item, new.item, copy.record.item
    if was:
        _unplace(state, function, identity, ours, was)
    if old and item and was and item.stamp == was.stamp:
        data = old.data
    else:
        if was:
            drop_item(state, function, was)
        if item and theirs and item.stamp == theirs.stamp and copy.data is not None:
            data = store_payload(state.tx, function.id, item, copy.data)
        elif item:
            new = replace(new, lacks_payload=True)
    write_record(state, function, identity, new, data)
    if item and not new.lacks_payload:
        place_item(state, function, identity, new, data)
    return Copy(new, data)


def _unplace(
    state: State, function: Function, identity: bytes, record: Record, item: ItemState
) -> None:
    if item.options and (timer := deadline_timer(function.id, record)):
        state.timers.cancel(*timer)
    if item.dead:
        state.tx.clear(waiting_key(function.id, record, item))
        count_backlog(state, function, dead=-1)
        return
    queue = state.queue(function, queue_id(function.id, item))
    queue.resting_until_ms = function.resting_until_ms = 0
    if entry := function.waiting.get(identity):
        dequeue(state, queue, [entry])
    else:
        dequeue_unread(state, function, new_entry(identity, record, None))


def list_exclusive(state: State, queue: Queue, item_id: str, item: ItemState) -> None:
    """Tell a key's list of exclusive items that one of the key's items has been placed."""
    if item.rule and queue.exclusives is None:
        queue.exclusives = Exclusives(queue.id, None)
        note_key_row(state, queue)
    if queue.exclusives:
        queue.exclusives.add(item_id, item)
        _exclusives_changed(state, queue)


def _exclusives_changed(state: State, queue: Queue) -> None:
    queue.resolve()
    state.exclusive[queue] = state.touched_queues[queue] = None
