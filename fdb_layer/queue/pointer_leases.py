"""Pointer leases, by which services that contend for a function take turns at it."""

from collections.abc import Sequence

import msgspec
from msgspec import Struct

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import Database, UnitOfWork
from fairlane.fdb_layer.queue.visits import CLAIM_TIMEOUT_SECONDS
from fairlane.schemas.messages import pack

_POINTER_LEASE_MS = 1_000


class _PointerLease(Struct, array_like=True):
    service: bytes
    until_ms: int


_decode_pointer_lease = msgspec.msgpack.Decoder(_PointerLease).decode


def lease_pointers(database: Database, service: bytes, functions: Sequence[bytes]) -> set[bytes]:
    """Reserve functions for one round, and return those reserved.

    A claim is safe without this. Where services contend for a function, it lets them clash over
    this small transaction and not over a whole claim.
    """

    def reserve(unit: UnitOfWork) -> set[bytes]:
        keys = [layout.scope_prefix(function) + layout.POINTER_LEASE for function in functions]
        won = set()
        for function, key, value in zip(functions, keys, unit.tx.get_many(keys), strict=True):
            if not is_reserved(value, service, unit.now_ms):
                unit.tx.set(key, pack(_PointerLease(service, unit.now_ms + _POINTER_LEASE_MS)))
                won.add(function)
        return won

    return database.change(reserve, CLAIM_TIMEOUT_SECONDS)


def is_reserved(pointer_lease: bytes | None, service: bytes, now_ms: int) -> bool:
    held = _decode_pointer_lease(pointer_lease) if pointer_lease else None
    return held is not None and held.service != service and held.until_ms > now_ms
