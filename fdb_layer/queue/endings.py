"""Tells a dequeue service how long its leases ran, when their results went to another service.

Each service shares out the time of the leases that it granted, so it must learn what each used.
A lost row costs only accuracy: the service also sees that the lease is gone.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.engines.seam import Transaction
from fairlane.schemas.messages import pack

# A claim's id, and so each of its grants' ids, begins with this much of its service's id.
SERVICE_BYTES = 4

_ROW_ENDINGS = 500
PAGE_ROWS = 100
_KEPT_MS = 60_000  # by then its service has stopped


class Ending(NamedTuple):
    reference: bytes
    item: bytes  # the digest of its id
    at_ms: int
    held: float | None  # seconds, if the holder said


_decode_endings = msgspec.msgpack.Decoder(list[Ending]).decode


def granted_by(reference: bytes) -> bytes:
    return reference[layout.FUNCTION_BYTES : layout.FUNCTION_BYTES + SERVICE_BYTES]


def write_endings(unit: UnitOfWork, endings: Iterable[Ending]) -> None:
    by_service: dict[bytes, list[Ending]] = defaultdict(list)
    for ending in endings:
        by_service[granted_by(ending.reference)].append(ending)
    for service, own in by_service.items():
        prefix = layout.ENDINGS + service + layout.time(unit.now_ms)
        for start in range(0, len(own), _ROW_ENDINGS):
            key = prefix + unit.database.rng.randbytes(8)
            unit.tx.set(key, pack(own[start : start + _ROW_ENDINGS]))


def read_endings(tx: Transaction, service: bytes) -> dict[bytes, list[Ending]]:
    """The oldest rows for this service, by key. The reader clears them."""
    rows = tx.scan(layout.under(layout.ENDINGS + service, PAGE_ROWS), snapshot=True)
    return {key: _decode_endings(value) for key, value in rows}


def clear_endings(unit: UnitOfWork, keys: Iterable[bytes]) -> None:
    for key in keys:
        unit.tx.clear(key)


def sweep_endings(unit: UnitOfWork) -> bool:
    """Remove rows that no service has come for. Say whether another call may find more."""
    rows = unit.tx.scan(layout.under(layout.ENDINGS, PAGE_ROWS), snapshot=True)
    start = len(layout.ENDINGS) + SERVICE_BYTES
    old = [key for key, _ in rows if layout.time_at(key, start) < unit.now_ms - _KEPT_MS]
    clear_endings(unit, old)
    return bool(old) and len(rows) == PAGE_ROWS
