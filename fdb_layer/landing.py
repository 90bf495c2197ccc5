"""Handing the events of accounts that live here to the owner, and creating their new records."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.arrivals import Arrival, Created
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.defaults import defaults_in, store_defaults
from fairlane.fdb_layer.moves.requests import request_move
from fairlane.fdb_layer.records import store_payload
from fairlane.schemas.events import (
    DEFAULT_ENV,
    Configure,
    Defaults,
    Enqueue,
    Erase,
    Move,
    Purge,
    Schedule,
    Unschedule,
)
from fairlane.schemas.messages import Part, Rules, pack
from fairlane.schemas.records import Copy, FunctionName, copy_of
from fairlane.schemas.schedules import ScheduleState
from fairlane.schemas.settings import Configured
from fairlane.schemas.stamps import Stamped

# Of one arrival, which must fit a round whatever the records that it meets.
_MOST_CREATED = 1_000
_MOST_MERGED = 200


def land(unit: UnitOfWork, events: Sequence[Stamped], *, replaying: bool = False) -> None:
    """An enqueue whose identity has no row gets one now: that is the idempotent apply.

    Any other event goes to the owner whole, since only it may change a row that exists.
    """
    window_ms, tx = unit.window_ms, unit.tx
    enqueues: list[tuple[bytes, FunctionName, Copy] | None] = []
    for each in events:
        event = each.event
        if type(event) is Enqueue and not replaying:
            name = FunctionName(event.account, event.env, event.function)
            copy = copy_of(event, each.stamp, window_ms, unit.now_ms)
            enqueues.append((layout.function_id(name) + layout.digest(copy.record.id), name, copy))
        else:
            enqueues.append(None)
    keys = {each[0]: layout.RECORDS + each[0] for each in enqueues if each}
    values = tx.get_many(list(keys.values()))
    absent = {identity for identity, value in zip(keys, values, strict=True) if value is None}
    arrival = Arrival(from_events=True, replaying=replaying)
    for each, enqueue in zip(events, enqueues, strict=True):
        if len(arrival.created) == _MOST_CREATED or len(arrival.parts) == _MOST_MERGED:
            unit.arrivals.append(arrival)
            arrival = Arrival(from_events=True, replaying=replaying)
        if enqueue and enqueue[0] in absent:
            identity, name, copy = enqueue
            absent.remove(identity)
            assert copy.record.item and copy.data is not None
            function = identity[: layout.FUNCTION_BYTES]
            copy.data = store_payload(tx, function, copy.record.item, copy.data)
            tx.set(keys[identity], pack(copy))
            arrival.created.append(Created(identity, name, copy))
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
        arrival.parts.append(Part(name, [Rules(node, Configured.by(event, stamp))]))
    else:
        node = layout.account_id(event.account)
        node = node if event.env is None else layout.environment_id(event.account, event.env)
        arrival.rules.append(Rules(node, Configured.by(event, stamp)))
