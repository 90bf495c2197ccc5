"""Reading an account's records a page at a time, and the report of an item's runs."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from msgspec import Raw

from fairlane.dequeue.views.items import leases_under
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.queue.function import decode_name
from fairlane.fdb_layer.queue.items import decode_record
from fairlane.fdb_layer.queue.purged import with_purge
from fairlane.schemas import reports
from fairlane.schemas.records import FunctionName, Record
from fairlane.schemas.stamps import stamp_ms
from fairlane.schemas.times import to_datetime

_FUNCTION_ROWS = 500


class RecordPage(NamedTuple):
    records: dict[bytes, Record]  # by identity: the function's id, then the id's digest
    last: bytes | None  # the last identity that the page covers, if there may be more


def record_page(unit: UnitOfWork, node: bytes, after: bytes, limit: int) -> RecordPage:
    span = layout.under(layout.RECORDS + node, limit, layout.after(layout.RECORDS + after))
    rows = unit.tx.scan(span, snapshot=True)
    records = _decoded(unit, rows)
    return RecordPage(records, rows[-1][0][1:] if len(rows) == limit else None)


def records_with_id(unit: UnitOfWork, node: bytes, after: bytes, id: str) -> RecordPage:
    """One get for each function under `node`."""
    begin = layout.after(layout.NAMES + after[: layout.FUNCTION_BYTES])
    rows = unit.tx.scan(layout.under(layout.NAMES + node, _FUNCTION_ROWS, begin), snapshot=True)
    keys = [layout.record_key(layout.function_of(key), id) for key, _ in rows]
    found = zip(keys, unit.tx.get_many(keys, snapshot=True), strict=True)
    records = _decoded(unit, found)
    return RecordPage(records, keys[-1][1:] if len(rows) == _FUNCTION_ROWS else None)


def records_of(unit: UnitOfWork, identities: list[bytes]) -> dict[bytes, Record]:
    keys = [layout.RECORDS + each for each in identities]
    return _decoded(unit, zip(keys, unit.tx.get_many(keys, snapshot=True), strict=True))


def _decoded(unit: UnitOfWork, rows: Iterable[tuple[bytes, bytes | None]]) -> dict[bytes, Record]:
    """With the cancels of a purge that has yet to be cleared."""
    records = {key[1:]: decode_record(value) for key, value in rows if value}
    for identity, record in records.items():
        if record.item and unit.account(identity[: layout.ACCOUNT_BYTES]).purged_within:
            function = unit.function(identity[: layout.FUNCTION_BYTES])
            records[identity] = with_purge(unit, function, record)
    return records


def running_identities(unit: UnitOfWork, node: bytes) -> set[bytes]:
    leases = leases_under(unit, node)
    return {function + layout.digest(lease.record.id) for function, _, lease in leases}


def function_names(unit: UnitOfWork, functions: list[bytes]) -> dict[bytes, FunctionName]:
    values = unit.tx.get_many([layout.NAMES + each for each in functions], snapshot=True)
    found = zip(functions, values, strict=True)
    return {function: decode_name(value) for function, value in found if value}


def past_of(record: Record) -> dict[str, Any]:
    """The fields that an explanation and a listing share. An item that never ran has fewer."""
    fields: dict[str, Any] = {}
    if history := record.own_history:
        runs = [
            reports.Run(
                started_at=to_datetime(run.started_ms),
                ended_at=to_datetime(run.ended_ms),
                executor=run.executor,
                outcome=run.outcome,
                error=run.error or None,
            )
            for run in history.runs
        ]
        fields = {"history": runs, "key": history.key or None, "error": history.error}
        fields["progress"] = Raw(history.progress or b"null")
    if item := record.item:
        fields |= {"key": item.key, "error": item.error, "due_at": to_datetime(record.due_ms(item))}
        if record.follows and record.follows.awaits_group:
            del fields["due_at"]
    if known := record.item or history:
        fields |= {"attempts": known.attempts, "expiries": known.expiries}
        fields["enqueued_at"] = to_datetime(stamp_ms(known.stamp))
    return fields
