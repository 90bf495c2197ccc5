"""Reading records, and the report of an item's runs."""

from collections.abc import Iterable
from typing import Any

from msgspec import Raw

from fairlane.dequeue.scheduler.purged import with_purge
from fairlane.dequeue.views.look import look_at
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.records import decode_record
from fairlane.schemas import reports
from fairlane.schemas.records import Record
from fairlane.schemas.stamps import stamp_ms
from fairlane.schemas.times import to_datetime


def records_of(unit: UnitOfWork, identities: list[bytes]) -> dict[bytes, Record]:
    keys = [layout.RECORDS + each for each in identities]
    return _decoded(unit, zip(keys, unit.tx.get_many(keys, snapshot=True), strict=True))


def _decoded(unit: UnitOfWork, rows: Iterable[tuple[bytes, bytes | None]]) -> dict[bytes, Record]:
    """With the cancels of a purge that has yet to be cleared."""
    look, records = look_at(unit), {key[1:]: decode_record(value) for key, value in rows if value}
    live = {identity: record for identity, record in records.items() if record.item}
    look.load_accounts(identity[: layout.ACCOUNT_BYTES] for identity in live)
    for identity, record in live.items():
        if look.account(identity[: layout.ACCOUNT_BYTES]).purged_within:
            function = look.function(identity[: layout.FUNCTION_BYTES])
            records[identity] = with_purge(look, function, record) if function.exists else record
    return records


def past_of(record: Record) -> dict[str, Any]:
    """The fields that an explanation and a listing share. An item that never ran has fewer."""
    fields: dict[str, Any] = {"tags": list(record.tags)}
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
        fields |= {"history": runs, "key": history.key or None, "error": history.error}
        fields["progress"] = Raw(history.progress or b"null")
    if item := record.item:
        fields |= {"key": item.key, "error": item.error, "due_at": to_datetime(record.due_ms(item))}
        if record.follows and record.follows.awaits_group:
            del fields["due_at"]
    if known := record.item or history:
        fields |= {"attempts": known.attempts, "expiries": known.expiries}
        fields["enqueued_at"] = to_datetime(stamp_ms(known.stamp))
    return fields
