"""Receipts: how leases ended, so that a result which is sent again gets its first answer.

A record has the receipt of its last lease. One gets a row here only when its record is about to
drop it, or to leave the database.
"""

from collections.abc import Iterable, Sequence

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Span, Transaction
from fairlane.schemas.messages import Part
from fairlane.schemas.records import Record

# Rows are grouped by the hour, and kept until the end of the next.
_HOUR_MS = 3_600_000


def keep_receipts(tx: Transaction, now_ms: int, receipts: Sequence[bytes]) -> None:
    """Each is an identity, followed by its record's `receipt`."""
    for each in receipts:
        tx.set(_hour(now_ms) + each, b"")


def clear_old_receipts(tx: Transaction, now_ms: int) -> None:
    if tx.scan(old := Span(layout.RECEIPTS, _hour(now_ms - _HOUR_MS), 1)):
        tx.clear_range(old.begin, old.end)


def keep_receipts_of(tx: Transaction, now_ms: int, parts: Iterable[Part]) -> None:
    """Of records that are moving to another database."""
    receipts = [
        layout.function_id(part.name) + layout.digest(record.id) + record.receipt
        for part in parts
        for copy in part.copies
        if _is_recent(record := copy.record, now_ms)
    ]
    keep_receipts(tx, now_ms, receipts)


def keep_dropped_receipts(
    tx: Transaction, now_ms: int, identity: bytes, merged: Record, views: Iterable[Record]
) -> None:
    dropped = (x for x in views if x.receipt != merged.receipt and _is_recent(x, now_ms))
    keep_receipts(tx, now_ms, [identity + each.receipt for each in dropped])


def kept_receipts(tx: Transaction, now_ms: int, receipts: Sequence[bytes]) -> set[bytes]:
    """Those of them that have a row."""
    keys = {_hour(at_ms) + x: x for x in receipts for at_ms in (now_ms, now_ms - _HOUR_MS)}
    values = tx.get_many(list(keys))
    return {each for each, value in zip(keys.values(), values, strict=True) if value is not None}


def _is_recent(record: Record, now_ms: int) -> bool:
    return bool(record.receipt and record.history and record.history.at_ms > now_ms - _HOUR_MS)


def _hour(time_ms: int) -> bytes:
    return layout.RECEIPTS + layout.time(time_ms - time_ms % _HOUR_MS)
