"""`start_within`: dropping an item that has not started in time, at its timer or at a claim."""

from collections.abc import Iterable

from msgspec.structs import replace

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.queue.function import Function
from fairlane.fdb_layer.queue.grants import Leased
from fairlane.fdb_layer.queue.items import deadline_timer, decode_record, write_record
from fairlane.fdb_layer.queue.skipping import Dropped, skip_items
from fairlane.fdb_layer.timers import Timer
from fairlane.schemas.records import ItemState, Record


def is_late(record: Record, now_ms: int) -> bool:
    start_by_ms = record.start_by_ms
    return start_by_ms is not None and now_ms > start_by_ms


def skip_late(unit: UnitOfWork, records: Iterable[tuple[bytes, Record]]) -> None:
    """Drop those of these waiting items that are late. Each is given with its function's id."""
    dropped = [
        Dropped(unit.function(node).info.name, record.id, record.item.stamp, "start_within")
        for node, record in records
        if record.item and is_late(record, unit.now_ms)
    ]
    skip_items(unit, dropped)


def check_deadlines(unit: UnitOfWork, timers: list[Timer]) -> None:
    keys = [layout.RECORDS + timer.subject for timer in timers]
    late = []
    for key, value in zip(keys, unit.tx.get_many(keys), strict=True):
        if value and not (record := decode_record(value)).lacks_payload:
            if is_late(record, unit.now_ms):
                late.append((layout.function_of(key), record))
            elif timer := deadline_timer(layout.function_of(key), record):
                unit.timers.set(*timer)
    unit.load_functions({node: 0 for node, _ in late})
    skip_late(unit, late)


def note_starts(unit: UnitOfWork, function: Function, leases: Iterable[Leased]) -> None:
    """Store and log that these have started in time, or a replay would drop them half done."""
    started = []
    for lease in leases:
        item = lease.item
        if item.options and (timer := deadline_timer(function.id, lease.record)):
            unit.timers.cancel(*timer)
            revision = item.revision + 1
            item = replace(item, revision=revision, options=replace(item.options, started=revision))
            lease.record = replace(lease.record, item=item)
            write_record(unit, function, layout.RECORDS + timer.subject, lease.record)
            started.append(lease.record)
    if started:
        unit.outbox.add_records(function.info.name, function.account.known_home.since, started)


def handed_back(item: ItemState) -> ItemState:
    """A leased item that no handler has seen. If that lease was its start, it has not started."""
    if item.options and item.options.started == item.revision:
        return replace(item, options=replace(item.options, started=0))
    return item
