"""An identity's one row, which holds its record with a small payload, and large payloads' rows."""

from collections.abc import Iterable, Sequence

import msgspec

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Transaction
from fairlane.fdb_layer.results import fill_results, store_chunks
from fairlane.schemas.records import Copy, ItemState, Record
from fairlane.schemas.schedules import ScheduleState

# Larger payloads get rows of their own, so that leases and retries don't rewrite them.
INLINE_BYTES = 2_000

decode_copy = msgspec.msgpack.Decoder(Copy).decode
decode_schedule = msgspec.msgpack.Decoder(ScheduleState).decode


def decode_record(value: bytes) -> Record:
    return decode_copy(value).record


def read_copies(tx: Transaction, identities: Sequence[bytes]) -> dict[bytes, Copy]:
    values = tx.get_many([layout.RECORDS + each for each in identities], snapshot=True)
    return {each: decode_copy(x) for each, x in zip(identities, values, strict=True) if x}


def store_payload(tx: Transaction, function: bytes, item: ItemState, data: bytes) -> bytes | None:
    """Return it if it is small enough to go in the record's row."""
    if item.size <= INLINE_BYTES:
        return data
    store_chunks(tx, _payload_prefix(function, item), data)
    return None


def clear_payload(tx: Transaction, function: bytes, item: ItemState) -> None:
    if item.size > INLINE_BYTES:
        prefix = _payload_prefix(function, item)
        tx.clear_range(prefix, prefix + bytes([item.size // layout.CHUNK_BYTES + 1]))


def fill_payloads(tx: Transaction, copies: Iterable[tuple[bytes, Copy]]) -> None:
    """Give each (function, copy) its payload or result, where that has rows of its own."""
    copies = list(copies)
    fill_results(tx, copies)
    lacking = [
        (copy, layout.under(_payload_prefix(function, item), -(-item.size // layout.CHUNK_BYTES)))
        for function, copy in copies
        if copy.data is None and (item := copy.record.item)
    ]
    results = tx.scan_many([span for _, span in lacking], snapshot=True)
    for (copy, _), rows in zip(lacking, results, strict=True):
        copy.data = b"".join(value for _, value in rows)


def _payload_prefix(function: bytes, item: ItemState) -> bytes:
    return layout.PAYLOADS + function + item.stamp
