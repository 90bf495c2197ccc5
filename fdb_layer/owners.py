"""The row that says which process owns a database's shards, and the fence that it makes.

Only the owner changes records that exist, queues, settings and leases. Each of its commits reads
this row and raises its round, so an owner that has been replaced commits nothing.
"""

from collections.abc import Callable

import msgspec
from msgspec import Struct

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Transaction
from fairlane.fdb_layer.meta import check_format
from fairlane.fdb_layer.round_rows import RoundRows
from fairlane.schemas.errors import Unavailable
from fairlane.schemas.messages import pack

# Another process may take over this long after the last commit.
TERM_MS = 3_500


class Ownership(Struct, frozen=True, array_like=True):
    epoch: bytes  # random, and new each time that the shards are loaded
    process: str
    address: str  # where other services reach it
    until_ms: int  # another may take over after this
    round: int = 0
    started_ms: int = 0  # when its process did
    serves: bool = True  # a command only applies arrivals


class Deposed(Unavailable):
    """The database has another owner, or has lost what this one wrote."""


_decode = msgspec.msgpack.Decoder(Ownership).decode


def read_owner(tx: Transaction) -> Ownership | None:
    value = tx.get(layout.OWNER)
    return _decode(value) if value else None


def serving_owner(tx: Transaction, now_ms: int) -> Ownership | None:
    """The dequeue service that owns the database, if one does."""
    holder = read_owner(tx)
    return holder if holder and holder.serves and holder.until_ms > now_ms else None


def take_ownership(
    tx: Transaction, new: Ownership, is_gone: Callable[[Ownership], bool]
) -> Ownership:
    """Return the ownership that holds afterwards."""
    old = read_owner(tx)
    if old and not is_gone(old):
        return old
    tx.set(layout.OWNER, pack(new))
    tx.add(layout.OWNER_SIGNAL, 1)
    return new


def commit_round(tx: Transaction, database: str, mine: Ownership, rows: RoundRows) -> None:
    """`mine` has this round's number. Safe to repeat after an unknown result."""
    tx.begin_early()
    version, value = tx.get_many([layout.FORMAT, layout.OWNER])
    check_format(version, database)
    stored = _decode(value) if value else None
    if stored == mine:
        return
    if stored is None or (stored.epoch, stored.round + 1) != (mine.epoch, mine.round):
        raise Deposed(f"this service no longer owns database `{database}`")
    rows.apply(tx)
    tx.set(layout.OWNER, pack(mine))


def release_ownership(tx: Transaction, process: str) -> None:
    if (old := read_owner(tx)) and old.process == process:
        tx.clear(layout.OWNER)
        tx.add(layout.OWNER_SIGNAL, 1)
