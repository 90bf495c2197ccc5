"""The index from an item to the records that wait for it. It is derived from those records."""

from collections.abc import Iterator, Sequence

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Transaction
from fairlane.schemas.groups import AWAITED, Membership
from fairlane.schemas.records import Record

WAITERS_TIMER = b"a"  # the subject is the awaited item's identity, or as `awaited_items` begins

# After the account. Identities follow without theirs.
_UNTOLD = b"\x00"  # + item: it has died or been redriven, and some waiters may not know
_WAITS = b"\x01"  # + item + whether the waiter takes it for dead + waiter


def awaited_by(function: bytes, place: Membership) -> bytes | None:
    """The identity of the item that does a place's work, if that is not its record's own."""
    return (place.function or function) + layout.digest(place.awaits) if place.awaits else None


def wait_key(item: bytes, dead: bool, waiter: bytes) -> bytes:
    return _key(_WAITS, item) + bytes([dead]) + waiter[layout.ACCOUNT_BYTES :]


def untold_key(item: bytes) -> bytes:
    return _key(_UNTOLD, item)


def waiter_in(key: bytes) -> bytes:
    return key[1 : 1 + layout.ACCOUNT_BYTES] + key[layout.ACCOUNT_BYTES - layout.IDENTITY_BYTES :]


def write_waits(tx: Transaction, function: bytes, record: Record) -> Iterator[bytes]:
    """Bring a record's rows up to date, and yield the items whose waiters are to be looked at."""
    rows: dict[bytes, bool] = {}
    for place in record.groups:
        if not (place.awaits or place.index == AWAITED):
            continue
        own = function + layout.digest(record.id)
        items = [own] if place.index == AWAITED else []
        if item := awaited_by(function, place):
            for dead in (False, True):
                key = wait_key(item, dead, own)
                rows[key] = rows.get(key, False) or (not place.ending and place.dead == dead)
            items += [item] if place.left or not place.ending else []
        if place.turns:
            rows |= dict.fromkeys(map(untold_key, items), True)
        yield from items
    for key, wanted in rows.items():
        if wanted:
            tx.set(key, b"")
        else:
            tx.clear(key)


def read_waiters(
    tx: Transaction, items: Sequence[bytes], limit: int, dead: bool | None = None
) -> list[list[bytes]]:
    """The keys of each item's first rows: all, or those whose waiters take it for `dead` or not."""
    suffix = b"" if dead is None else bytes([dead])
    spans = [layout.under(_key(_WAITS, item) + suffix, limit) for item in items]
    pages = tx.scan_many(spans, snapshot=True) if spans else []
    return [[key for key, _ in page] for page in pages]


def awaited_items(tx: Transaction, begin: bytes, limit: int) -> list[bytes]:
    """One for each row. `begin` is an account's id, or begins with one."""
    account = begin[: layout.ACCOUNT_BYTES]
    prefix = _key(_WAITS, account)
    rows = tx.scan(layout.under(prefix, limit, _key(_WAITS, begin)), snapshot=True)
    return [(account + key[len(prefix) :])[: layout.IDENTITY_BYTES] for key, _ in rows]


def first_untold(tx: Transaction, account: bytes) -> bytes | None:
    prefix = layout.WAITERS + account + _UNTOLD
    found = tx.scan(layout.under(prefix, 1), snapshot=True)
    return account + found[0][0][len(prefix) :] if found else None


def _key(kind: bytes, item: bytes) -> bytes:
    return layout.WAITERS + item[: layout.ACCOUNT_BYTES] + kind + item[layout.ACCOUNT_BYTES :]
