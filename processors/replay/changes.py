"""Schedules' events, which a replay stores as it reads them and then lands in their order.

It reads one partition after another, and a rule's ticks end where the next rule's begin.
"""

from collections.abc import Container, Iterable, Iterator

import msgspec

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import Database, all_rows
from fairlane.fdb_layer.engines.seam import Transaction
from fairlane.fdb_layer.intake import unhold
from fairlane.schemas.event_json import encode_event
from fairlane.schemas.messages import HeldEvent, pack
from fairlane.schemas.stamps import Stamped

_PAGE_ROWS = 100

_decode = msgspec.msgpack.Decoder(HeldEvent).decode


def put_off(tx: Transaction, events: Iterable[Stamped]) -> None:
    for each in events:
        tx.set(_key(each), pack(HeldEvent(each.stamp, encode_event(each.event), each.bulk)))


def in_order(database: Database, accounts: Container[str]) -> Iterator[list[Stamped]]:
    """Pages of these accounts' events."""
    for rows in all_rows(database, layout.CHANGES, _PAGE_ROWS):
        events = (unhold(_decode(value)) for _, value in rows)
        if own := [each for each in events if each.event.account in accounts]:
            yield own


def remove(tx: Transaction, events: Iterable[Stamped]) -> None:
    for each in events:
        tx.clear(_key(each))


def _key(each: Stamped) -> bytes:
    return layout.CHANGES + layout.account_id(each.event.account) + each.stamp
