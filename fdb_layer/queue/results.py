"""Results, each in a row of its own so that markers stay small.

A result is its marker's payload: it lies among the payloads, and travels as a copy's `data`.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.engines.seam import Transaction
from fairlane.schemas.history import History
from fairlane.schemas.leases import Result, fault_in, json_of
from fairlane.schemas.limits import MAX_ERROR_CHARS, MAX_PROGRESS_BYTES, MAX_RESULT_BYTES
from fairlane.schemas.records import Copy, Record

_CHUNK = b"\xff"  # past those of any payload


def with_values(history: History, result: Result) -> History:
    """Add what an executor has sent. A value that cannot be kept never undoes a completion."""
    progress = json_of(result.progress)
    if result.outcome != "complete":
        return replace(history, progress=progress) if progress else history
    if not (history.progress or result.has_values):
        return history
    value = json_of(result.result)
    error = result.result_error or fault_in("result", value, MAX_RESULT_BYTES)
    return replace(
        history,
        # Never the stored one, which a completion does not read.
        progress=b"" if fault_in("progress", progress, MAX_PROGRESS_BYTES) else progress,
        result_size=0 if error else len(value),
        result_error=error[:MAX_ERROR_CHARS],
    )


def write_result(unit: UnitOfWork, function: bytes, record: Record, value: bytes) -> None:
    if record.completed and (key := _key(function, record)):
        unit.tx.set(key, value)
        unit.sweep_index.add(key, record.completed.until_ms)


def read_result(tx: Transaction, function: bytes, record: Record) -> bytes | None:
    key = _key(function, record)
    return tx.get(key, snapshot=True) if key else None


def fill_results(tx: Transaction, copies: Iterable[tuple[bytes, Copy]]) -> None:
    """Give each (function, copy) of a marker its result, if it has one."""
    wanted = [(copy, key) for function, copy in copies if (key := _key(function, copy.record))]
    values = tx.get_many([key for _, key in wanted], snapshot=True)
    for (copy, _), value in zip(wanted, values, strict=True):
        copy.data = value


def _key(function: bytes, record: Record) -> bytes | None:
    if record.item or record.history is None or not record.history.result_size:
        return None
    return layout.PAYLOADS + function + record.history.stamp + _CHUNK
