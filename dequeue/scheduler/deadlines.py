"""`start_within`: dropping an item that is late, at its timer or when it is about to be leased."""

from collections.abc import Iterable

from msgspec.structs import replace

from fairlane.dequeue.scheduler.items import current_copies, deadline_timer, write_record
from fairlane.dequeue.scheduler.scopes import Function, Running
from fairlane.dequeue.scheduler.skipping import Dropped, skip_items
from fairlane.dequeue.scheduler.state import State
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.timers import Timer
from fairlane.schemas.records import ItemState, Record


def is_late(record: Record, now_ms: int) -> bool:
    start_by_ms = record.start_by_ms
    return start_by_ms is not None and now_ms > start_by_ms


def skip_late(state: State, records: Iterable[tuple[bytes, Record]]) -> None:
    """Drop those of these waiting items that are late. Each is given with its function's id."""
    dropped = [
        Dropped(state.function(node).info.name, record.id, record.item.stamp, "start_within")
        for node, record in records
        if record.item and is_late(record, state.now_ms)
    ]
    skip_items(state, dropped)


def check_deadlines(state: State, timers: list[Timer]) -> None:
    late = []
    for identity, copy in current_copies(state, [timer.subject for timer in timers]).items():
        node, record = identity[: layout.FUNCTION_BYTES], copy.record
        if record.lacks_payload:
            continue
        if is_late(record, state.now_ms):
            late.append((node, record))
        elif timer := deadline_timer(node, record):
            state.timers.set(*timer)
    state.load_functions(node for node, _ in late)
    skip_late(state, late)


def note_starts(state: State, function: Function, leases: Iterable[Running]) -> None:
    """Store and log that these have started in time, or a replay would drop them half done."""
    started = []
    for lease in leases:
        entry, item = lease.entry, lease.entry.item
        if item.options and (timer := deadline_timer(function.id, entry.record)):
            state.timers.cancel(*timer)
            revision = item.revision + 1
            item = replace(item, revision=revision, options=replace(item.options, started=revision))
            entry.record, entry.item = replace(entry.record, item=item), item
            write_record(state, function, entry.identity, entry.record, entry.data)
            started.append(entry.record)
    if started:
        state.outbox.add_records(function.info.name, function.account.known_home.since, started)


def handed_back(item: ItemState) -> ItemState:
    """A leased item that no handler has seen. If that lease was its start, it has not started."""
    if item.options and item.options.started == item.revision:
        return replace(item, options=replace(item.options, started=0))
    return item
