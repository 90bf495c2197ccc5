"""Handing the events of accounts that live here to the owner, and creating their new records."""

from collections.abc import Iterable, Mapping, Sequence
from typing import cast

from msgspec import Raw, Struct
from msgspec.structs import replace

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.arrivals import Arrival, Created
from fairlane.fdb_layer.database import Opening, UnitOfWork
from fairlane.fdb_layer.defaults import defaults_in, store_defaults
from fairlane.fdb_layer.engines.seam import Transaction
from fairlane.fdb_layer.journals import signal_copies
from fairlane.fdb_layer.moves.overtakers import with_its_past
from fairlane.fdb_layer.moves.requests import request_move
from fairlane.fdb_layer.records import INLINE_BYTES, store_payload
from fairlane.schemas.events import (
    DEFAULT_ENV,
    Configure,
    Defaults,
    Enqueue,
    Erase,
    Move,
    Purge,
    Schedule,
    Signal,
    Unschedule,
)
from fairlane.schemas.merging import copy_of
from fairlane.schemas.messages import Part, Rules, pack
from fairlane.schemas.records import Copy, FunctionName, ItemState
from fairlane.schemas.schedules import ScheduleState
from fairlane.schemas.settings import Configured
from fairlane.schemas.stamps import Stamped

# Of one arrival, which must fit a round whatever the records that it meets.
_MOST_CREATED = 1_000
_MOST_MERGED = 200

_FEW_EVENTS = 30


class _Rows(Struct, gc=False):
    """What an enqueue writes if its identity is new."""

    key: bytes
    value: bytes
    created: Created
    large: tuple[ItemState, bytes] | None  # a payload that needs rows of its own


def prepare_rows(events: Iterable[Stamped], now_ms: int) -> None:
    """Do all that needs no transaction. Embedded, one holds up every other writer."""
    for each in events:
        event = each.event
        if type(event) is Enqueue and each.rows is None:
            name = FunctionName(event.account, event.env, event.function)
            copy, large = copy_of(event, each.stamp, 0, now_ms), None
            record = copy.record
            if record.item and copy.data and record.item.size > INLINE_BYTES:
                large, copy.data = (record.item, copy.data), None
            identity, value = layout.function_id(name) + layout.digest(record.id), pack(copy)
            created = Created(identity, name, cast(Copy, Raw(value)))  # so it is encoded once
            each.rows = _Rows(layout.RECORDS + identity, value, created, large)


def opening_for(events: Sequence[Stamped], partitions: Iterable[bytes]) -> Opening:
    """Cut the round trips of a transaction that applies prepared events and stores its cursors."""
    keys = [layout.FORMAT, layout.HOMES_VERSION, layout.SEQUENCE]
    keys += [layout.CURSORS + partition for partition in partitions]
    # For more, a round trip counts for less than the CPU that these hints may cost.
    if few := len(events) <= _FEW_EVENTS:
        keys += [each.rows.key for each in events if each.rows]

    def opening(tx: Transaction) -> None:
        if few:
            tx.begin_early()
        tx.prefetch(keys)

    return opening


def land(unit: UnitOfWork, events: Sequence[Stamped], *, replaying: bool = False) -> None:
    """An enqueue whose identity has no row gets one now: that is the idempotent apply.

    Any other event goes to the owner whole, since only it may change a row that exists.
    """
    tx, keys = unit.tx, []
    if not replaying:
        prepare_rows(events, unit.now_ms)
        keys = [each.rows.key for each in events if each.rows]
    absent = {key for key, value in zip(keys, tx.get_many(keys), strict=True) if value is None}
    arrival = Arrival(from_events=True, replaying=replaying)
    for each in events:
        if len(arrival.created) == _MOST_CREATED or len(arrival.parts) == _MOST_MERGED:
            unit.arrivals.append(arrival)
            arrival = Arrival(from_events=True, replaying=replaying)
        rows: _Rows | None = each.rows
        if each.past:
            absent.discard(rows.key if rows else b"")
            arrival.parts.append(with_its_past(unit, each))
        elif rows and rows.key in absent:
            absent.remove(rows.key)
            if rows.large:
                store_payload(tx, layout.function_of(rows.key), *rows.large)
            tx.set(rows.key, rows.value)
            arrival.created.append(rows.created)
        else:
            _add_command(unit, each, arrival)
    if arrival.created or arrival.parts or arrival.rules:
        unit.arrivals.append(arrival)


def hand_over(
    unit: UnitOfWork,
    rules: Sequence[Rules],
    parts: Sequence[Part],
    *,
    replaying: bool = False,
    copying: Mapping[bytes, bool] = {},
) -> None:
    """Have the owner merge state from a move or a replay, settings first."""
    begun = dict.fromkeys(copying, True)  # until the last, since a round may end after any
    arrivals = [Arrival(rules=list(rules), replaying=replaying, copying=begun)]
    room = _MOST_MERGED
    for part in parts:
        for start in range(0, max(1, len(part.copies)), _MOST_MERGED):
            if room <= 0:
                arrivals.append(Arrival(replaying=replaying, copying=begun))
                room = _MOST_MERGED
            copies = part.copies[start : start + _MOST_MERGED]
            piece = Part(part.name, copies=copies) if start else replace(part, copies=copies)
            arrivals[-1].parts.append(piece)
            room -= 1 + len(copies)
    arrivals[-1].copying = dict(copying)
    unit.arrivals += arrivals


def _add_command(unit: UnitOfWork, each: Stamped, arrival: Arrival) -> None:
    event, stamp = each.event, each.stamp
    if isinstance(event, Defaults):
        store_defaults(unit, defaults_in([each]))
    elif isinstance(event, Move):
        request_move(unit, event, stamp)
    elif isinstance(event, Erase):
        raise TypeError("an erase does not land, since it applies wherever its account lives")
    elif isinstance(event, Schedule | Unschedule):
        name = FunctionName(event.account, event.env, event.function)
        arrival.parts.append(Part(name, schedules=[ScheduleState.by(event, stamp)]))
    elif isinstance(event, Signal):
        name = FunctionName(event.account, event.env, event.function)
        arrival.parts.append(Part(name, copies=signal_copies(event, stamp, unit.window_ms)))
    elif not isinstance(event, Configure | Purge):
        name = FunctionName(event.account, event.env, event.function)
        copy = copy_of(event, stamp, unit.window_ms, unit.now_ms)
        arrival.parts.append(Part(name, copies=[copy]))
    elif not event.changes():
        return  # its `tier` has placed the account
    elif event.function is not None:
        name = FunctionName(event.account, event.env or DEFAULT_ENV, event.function)
        node = layout.function_id(name)
        node = node if event.key is None else layout.key_queue_id(node, event.key)
        arrival.parts.append(Part(name, [Rules(node, Configured.by(event, stamp, unit.now_ms))]))
    else:
        node = layout.account_id(event.account)
        node = node if event.env is None else layout.environment_id(event.account, event.env)
        arrival.rules.append(Rules(node, Configured.by(event, stamp, unit.now_ms)))
