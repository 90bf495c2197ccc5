"""Results, each in a row of its own so that markers stay small.

A result is its marker's payload: it lies among the payloads, and travels as a copy's `data`.
"""

from collections.abc import Iterable

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Transaction
from fairlane.schemas.records import Copy, Record

_CHUNK = b"\xff"  # past those of any payload


def read_result(tx: Transaction, function: bytes, record: Record) -> bytes | None:
    key = result_key(function, record)
    return tx.get(key, snapshot=True) if key else None


def fill_results(tx: Transaction, copies: Iterable[tuple[bytes, Copy]]) -> None:
    """Give each (function, copy) of a marker its result, if it has one."""
    wanted = [
        (copy, key) for function, copy in copies if (key := result_key(function, copy.record))
    ]
    values = tx.get_many([key for _, key in wanted], snapshot=True)
    for (copy, _), value in zip(wanted, values, strict=True):
        copy.data = value


def result_key(function: bytes, record: Record) -> bytes | None:
    if record.item or record.history is None or not record.history.result_size:
        return None
    return layout.PAYLOADS + function + record.history.stamp + _CHUNK
