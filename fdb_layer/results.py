"""What a completed item keeps, in rows of their own so that markers stay small.

Its result, followed by its data under `keep_data`, is its marker's payload: it lies among the
payloads, and travels as a copy's `data`.
"""

from collections.abc import Iterable

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Transaction
from fairlane.schemas.history import History
from fairlane.schemas.records import Copy, Record

_CHUNK = b"\xff"  # past those of any payload


def read_result(tx: Transaction, function: bytes, record: Record) -> bytes | None:
    key = result_key(function, record)
    return tx.get(key, snapshot=True) if key else None


def fill_results(tx: Transaction, copies: Iterable[tuple[bytes, Copy]]) -> None:
    """Give each (function, copy) of a marker its payload, if it has one."""
    wanted = [
        (copy, layout.under(kept_prefix(function, history), 256))
        for function, copy in copies
        if not copy.record.item and (history := copy.record.history) and history.kept_size
    ]
    pages = tx.scan_many([span for _, span in wanted], snapshot=True)
    for (copy, span), rows in zip(wanted, pages, strict=True):
        rows.sort(key=lambda row: row[0] != span.begin + _CHUNK)
        copy.data = b"".join(value for _, value in rows) or None


def store_kept(tx: Transaction, function: bytes, history: History, payload: bytes) -> None:
    """An outcome has only the result. A replay finds the data among the events."""
    if history.result_size:
        tx.set(kept_prefix(function, history) + _CHUNK, payload[: history.result_size])
    store_chunks(tx, kept_prefix(function, history), payload[history.result_size :])


def store_chunks(tx: Transaction, prefix: bytes, data: bytes) -> None:
    for number, start in enumerate(range(0, len(data), layout.CHUNK_BYTES)):
        tx.set(prefix + bytes([number]), data[start : start + layout.CHUNK_BYTES])


def kept_prefix(function: bytes, history: History) -> bytes:
    """Also that of the item's payload, if it was large."""
    return layout.PAYLOADS + function + history.stamp


def result_key(function: bytes, record: Record) -> bytes | None:
    if record.item or record.history is None or not record.history.result_size:
        return None
    return kept_prefix(function, record.history) + _CHUNK
