"""Grants: the rows that hold running items, their expiry index, and the tokens that name them."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import msgspec
from msgspec import Struct

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.engines.seam import Transaction
from fairlane.fdb_layer.inbox.rows import Holder, SharedItem
from fairlane.schemas.leases import Result
from fairlane.schemas.messages import pack
from fairlane.schemas.records import ItemState, Record

GRANT_ID_BYTES = 14

# A function id and a grant id: a grant's key without its space.
REFERENCE_BYTES = layout.FUNCTION_BYTES + GRANT_ID_BYTES


# A grant's id is its claim's, then a number whose first bit says whether it is shared.
_SHARED = 0x80

# Stands for the function in the expiry entry of a shared grant.
NO_FUNCTION = bytes(layout.FUNCTION_BYTES)


class Settlement(NamedTuple):
    reference: bytes
    item: bytes  # the digest of its id
    result: Result | None  # None for an expiry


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
    total: bytes = b""  # the `total_concurrency` that counts its leases, if one does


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


def shared_grant_id(claim_id: bytes, number: int) -> bytes:
    return claim_id + (_SHARED << 8 | number).to_bytes(2)


def is_shared(reference: bytes) -> bool:
    """Whether it began as part of a shared grant. It may have been split off since."""
    return reference[-2] >= _SHARED


def as_grants(grant_id: bytes, holder: Holder, entries: Iterable[SharedItem]) -> dict[bytes, Grant]:
    """Entries of a shared grant, as the grants that they would be if split off."""
    grants: dict[bytes, Grant] = {}
    executor, started_ms, ttl_ms = holder.executor, holder.started_ms, holder.ttl_ms
    expires_ms = started_ms + ttl_ms
    for entry in entries:
        reference = entry.identity[: layout.FUNCTION_BYTES] + grant_id
        if reference not in grants:
            grants[reference] = Grant(
                executor, started_ms, ttl_ms, expires_ms, {}, total=entry.total
            )
        leased = Leased(entry.record, entry.data, expires_ms)
        grants[reference].leases[entry.identity[layout.FUNCTION_BYTES :]] = leased
    return grants


def stored_as_grants(unit: UnitOfWork, entries: Iterable[SharedItem]) -> dict[bytes, Grant]:
    """`as_grants` for entries that have been read, row after row, from shared grants."""
    grants: dict[bytes, Grant] = {}
    for row, own in groupby(entries, lambda entry: entry.row):
        grants |= as_grants(row, unit.shared_grants.holder(row), own)
    return grants


def grants_under(unit: UnitOfWork, node: bytes) -> Iterator[tuple[bytes, Grant]]:
    """The grants of an account or a function, with their references, read as they are needed."""
    begin = b""
    while rows := unit.tx.scan(layout.under(layout.GRANTS + node, 50, begin), snapshot=True):
        for key, value in rows:
            yield key[len(layout.GRANTS) :], decode_grant(value)
        begin = layout.after(rows[-1][0])
    for _, listed in groupby(unit.shared_grants.listed_under(node), lambda each: each.row):
        yield from stored_as_grants(unit, unit.shared_grants.entries(listed, node)).items()


def receipt_of(reference: bytes, outcome: str) -> bytes:
    return reference[layout.FUNCTION_BYTES :] + outcome[0].encode()  # their first letters differ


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
