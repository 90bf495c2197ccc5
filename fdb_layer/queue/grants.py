"""Grants: the rows that hold running items, their expiry index, and the tokens that name them."""

from collections.abc import Iterator
from functools import lru_cache

import msgspec
from msgspec import Struct

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Transaction
from fairlane.schemas.messages import pack
from fairlane.schemas.records import ItemState, Record

GRANT_ID_BYTES = 14

# A function id and a grant id: a grant's key without its space.
REFERENCE_BYTES = layout.FUNCTION_BYTES + GRANT_ID_BYTES


class Leased(Struct, array_like=True, gc=False):
    record: Record  # as it was when leased
    data: bytes | None
    expires_ms: int
    alone: bool = False  # its holder has said that it runs nothing else

    @property
    def item(self) -> ItemState:
        if self.record.item is None:
            raise LookupError(f"the lease of `{self.record.id}` has no item")
        return self.record.item


class Grant(Struct, array_like=True):
    executor: str
    started_ms: int
    ttl_ms: int
    expires_ms: int  # its entry in the expiry index; no later than any of its leases
    leases: dict[bytes, Leased]  # by digest of the item's id
    alone_from: int = 0  # an item with this many expiries is to run alone; 0 if the holder can't


decode_grant = msgspec.msgpack.Decoder(Grant).decode


def write_grant(tx: Transaction, reference: bytes, grant: Grant) -> None:
    """Store a new or changed grant, or remove an emptied one."""
    expires_ms = min((lease.expires_ms for lease in grant.leases.values()), default=0)
    if expires_ms != grant.expires_ms:
        if grant.expires_ms:
            tx.clear(expiry_key(grant.expires_ms, reference))
        if expires_ms:
            tx.set(expiry_key(expires_ms, reference), layout.time(grant.ttl_ms))
        grant.expires_ms = expires_ms
    if grant.leases:
        tx.set(layout.GRANTS + reference, pack(grant))
    else:
        tx.clear(layout.GRANTS + reference)


def expiry_key(expires_ms: int, reference: bytes) -> bytes:
    return layout.EXPIRIES + layout.time(expires_ms) + reference


def grants_under(tx: Transaction, node: bytes) -> Iterator[tuple[bytes, Grant]]:
    """The grants of an account or a function, with their references, read as they are needed."""
    begin = b""
    while rows := tx.scan(layout.under(layout.GRANTS + node, 50, begin), snapshot=True):
        for key, value in rows:
            yield key[len(layout.GRANTS) :], decode_grant(value)
        begin = layout.after(rows[-1][0])


def token_prefix(database: str, reference: bytes) -> str:
    """A token is this, then the digest of the item's id in hexadecimal."""
    return f"{database}.{reference.hex()}."


def parse_token(token: str) -> tuple[str, bytes, bytes] | None:
    """The database, the grant's reference and the item's digest."""
    prefix, _, item = token.rpartition(".")
    try:
        (database, reference), digest = _parse_prefix(prefix), bytes.fromhex(item)
    except ValueError:
        return None
    return (database, reference, digest) if len(digest) == 12 else None


@lru_cache(maxsize=1024)
def _parse_prefix(prefix: str) -> tuple[str, bytes]:
    database, grant = prefix.split(".")
    reference = bytes.fromhex(grant)
    if len(reference) != REFERENCE_BYTES:
        raise ValueError(prefix)
    return database, reference
