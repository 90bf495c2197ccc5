"""The holding area: events whose offset has been passed, but that cannot be applied yet."""

from itertools import groupby

import msgspec

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Transaction
from fairlane.schemas.event_json import encode_event
from fairlane.schemas.events import VERSION, Configure, Defaults, Erase, Move, Purge
from fairlane.schemas.messages import HeldEvent, pack
from fairlane.schemas.records import FunctionName
from fairlane.schemas.stamps import STAMP_BYTES, Stamped

# Where events newer than this release wait. A later release has another place, and empties this.
NEWER = layout.function_id(FunctionName("", "", f"v{VERSION}"))

# Small, so that a page of rows is bounded in bytes too.
_CHUNK_BYTES = 4_000
_MAX_CHUNKS = 1 << 16

_decode = msgspec.msgpack.Decoder(HeldEvent).decode


def settings_place(account: str) -> bytes:
    """Where the events that are about no item wait: ahead of all the account's functions."""
    return layout.account_id(account).ljust(layout.FUNCTION_BYTES, b"\0")


def _place(stamped: Stamped) -> bytes:
    event = stamped.event
    if isinstance(event, Configure | Defaults | Move | Purge | Erase):
        return settings_place(event.account)
    return layout.function_id(FunctionName(event.account, event.env, event.function))


def without_overtakers(tx: Transaction, events: list[Stamped]) -> list[Stamped]:
    """Drop repeats of events that are held with their past. They would run as if new."""
    prefixes = [_place(each) + each.stamp for each in events]
    firsts = tx.get_many([layout.HELD + prefix + bytes(2) for prefix in prefixes])
    return [
        each
        for each, prefix, first in zip(events, prefixes, firsts, strict=True)
        if first is None or not read_held(tx, prefix, 1)[0][1].past
    ]


def hold(tx: Transaction, stamped: Stamped) -> None:
    node, text = _place(stamped), encode_event(stamped.event)
    write_held(tx, node, HeldEvent(stamped.stamp, text, stamped.bulk, stamped.via, stamped.past))


def write_held(tx: Transaction, node: bytes, event: HeldEvent) -> None:
    value = pack(event)
    remove_held(tx, layout.HELD + node + event.stamp)  # another copy of it may have had more rows
    for number, start in enumerate(range(0, len(value), _CHUNK_BYTES)):
        key = layout.HELD + node + event.stamp + number.to_bytes(2)
        tx.set(key, value[start : start + _CHUNK_BYTES])


def read_held(
    tx: Transaction, prefix: bytes, limit: int, begin: bytes = b""
) -> list[tuple[bytes, HeldEvent]]:
    """The events that begin in the first `limit` rows, each with the prefix of its rows."""
    rows = tx.scan(layout.under(layout.HELD + prefix, limit, begin), snapshot=True)
    if len(rows) == limit and len(rows[-1][1]) == _CHUNK_BYTES:
        last = rows[-1][0]
        rows += tx.scan(layout.under(last[:-2], _MAX_CHUNKS, layout.after(last)), snapshot=True)
    return [
        (key, _decode(b"".join(value for _, value in chunks)))
        for key, chunks in groupby(rows, lambda row: row[0][:-2])
    ]


def remove_held(tx: Transaction, key: bytes) -> None:
    tx.clear_range(key, layout.end_of(key))


def has_held(tx: Transaction, prefix: bytes, *, snapshot: bool = False) -> bool:
    return bool(tx.scan(layout.under(layout.HELD + prefix, 1), snapshot=snapshot))


def accounts_with_held(tx: Transaction, accounts: list[str]) -> set[str]:
    """In one round trip."""
    pages = tx.scan_many([layout.under(layout.HELD + layout.account_id(x), 1) for x in accounts])
    return {account for account, rows in zip(accounts, pages, strict=True) if rows}


def stamp_of(key: bytes) -> bytes:
    return key[len(layout.HELD) + layout.FUNCTION_BYTES :][:STAMP_BYTES]
