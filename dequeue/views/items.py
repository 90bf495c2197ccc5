"""Listing items: those that run, those at the front of a queue, dead letters and held events."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple, TypeVar

from msgspec import Raw

from fairlane.dequeue.scheduler.leasing import first_terms
from fairlane.dequeue.scheduler.scopes import Function
from fairlane.dequeue.views.look import look_at
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.held import read_held
from fairlane.fdb_layer.queues import key_pointers, line_span, split_key_pointer
from fairlane.fdb_layer.records import decode_copy, fill_payloads, read_copies
from fairlane.fdb_layer.rosters import Holder
from fairlane.schemas.errors import InvalidInput
from fairlane.schemas.event_json import parse_event
from fairlane.schemas.events import Event
from fairlane.schemas.failures import error_group
from fairlane.schemas.records import Copy, ItemState, Record
from fairlane.schemas.reports import DeadLetter, RunningItem, WaitingItem
from fairlane.schemas.times import to_datetime

T = TypeVar("T")

# A page by id, and the last id that it covers if there may be more.
Listed = tuple[dict[bytes, T], bytes | None]

_MOST_LEASES = 20_000
_LEASE_PAGE = 500
_HELD_ROWS = 2_000
_DEAD_PAGE_BYTES = 4_000_000
_FRONT_KEYS = 20
_SEARCHED_ENTRIES = 2_000


class Leased(NamedTuple):
    function: bytes
    record: Record
    item: ItemState
    holder: Holder
    expires_ms: int


def leases_under(unit: UnitOfWork, node: bytes) -> Iterator[Leased]:
    """Of an account, a function or an item, read as they are needed. The oldest are first."""
    members = [
        (x.roster.holder, x) for x in look_at(unit).lease_roll.under(node) if x.roster.holder
    ]
    members.sort(key=lambda each: (each[0].started_ms, each[1].roster.id, each[1].slot))
    start = 0
    while start < _MOST_LEASES and (page := members[start : start + min(start + 10, _LEASE_PAGE)]):
        start += len(page)
        copies = read_copies(unit.tx, [each.identity for _, each in page])
        for holder, each in page:
            if (copy := copies.get(each.identity)) and (item := copy.record.item):
                terms = each.roster.terms.get(each.slot) or first_terms(holder, copy.record, item)
                yield Leased(each.function, copy.record, item, holder, terms.expires_ms)


def running_items(
    unit: UnitOfWork, node: bytes, limit: int, key: str | None = None
) -> list[RunningItem]:
    leases = (each for each in leases_under(unit, node) if key in (None, each.item.key))
    found, look = list(islice(leases, limit)), look_at(unit)
    look.load_functions(each.function for each in found)
    return [
        RunningItem(
            env=name.env,
            function=name.function,
            id=lease.record.id,
            key=lease.item.key,
            executor=lease.holder.executor,
            attempt=lease.item.attempts + 1,
            started_at=to_datetime(lease.holder.started_ms),
            expires_at=to_datetime(lease.expires_ms),
        )
        for lease in found
        for name in [look.function(lease.function).info.name]
    ]


def waiting_items(
    unit: UnitOfWork, function: Function, limit: int, key: str | None = None
) -> list[WaitingItem]:
    """Without `key`: of its own queue, the keys that are next, and the first few keys."""
    priorities = 0, *function.info.priorities
    own = function.id if key is None else layout.key_queue_id(function.id, key)
    spans = [line_span(own, priority, b"", limit + _FRONT_KEYS) for priority in priorities]
    if key is None and function.info.keyed:
        spans.append(layout.under(layout.KEY_QUEUES + function.id, limit + _FRONT_KEYS))
        firsts = [key_pointers(function.id, priority, b"", _FRONT_KEYS) for priority in priorities]
        spans += [
            line_span(split_key_pointer(pointer)[1], priority, b"", 1 + limit // _FRONT_KEYS)
            for priority, pointers in zip(priorities, unit.tx.scan_many(firsts), strict=True)
            for pointer, _ in pointers
        ]
    rows = {at: value for rows in unit.tx.scan_many(spans) for at, value in rows}
    records = [decode_copy(value).record for at, value in rows.items() if layout.is_item(at)]
    pending = look_at(unit).oldest_pending(function.id, limit if key is None else _SEARCHED_ENTRIES)
    copies = read_copies(unit.tx, [each.identity for each in pending]).values()
    records += [x.record for x in copies if x.record.item and key in (None, x.record.item.key)]
    found = [(each.due_ms(each.item), each.item, each.id) for each in records if each.item]
    found.sort(key=lambda each: (each[0], each[1].stamp))
    return [
        WaitingItem(
            id=id, key=item.key, due_at=to_datetime(due), attempts=item.attempts, error=item.error
        )
        for due, item, id in found[:limit]
    ]


def dead_page(
    unit: UnitOfWork, node: bytes, after: bytes, limit: int, error: str | None = None
) -> Listed[DeadLetter]:
    """Dead letters under a node, each function's oldest first. `error` is a group's."""
    searched = limit if error is None else _SEARCHED_ENTRIES
    rows = unit.tx.scan(layout.under(layout.DEAD + node, searched + 1, layout.after(after)))
    page: list[tuple[bytes, Copy, ItemState]] = []
    room, last = _DEAD_PAGE_BYTES, None
    for key, value in rows[:searched]:
        if room <= 0 or len(page) == limit:
            break
        copy, last = decode_copy(value), key
        if (item := copy.record.item) and (error is None or error == error_group(item.error)):
            page.append((key, copy, item))
            room -= item.size
    names = look_at(unit).names(layout.function_of(key) for key, _, _ in page)
    fill_payloads(unit.tx, ((layout.function_of(key), copy) for key, copy, _ in page))
    letters = {
        key: DeadLetter(
            **names[layout.function_of(key)]._asdict(),
            id=copy.record.id,
            key=item.key,
            data=Raw(copy.data or b"null"),
            error=item.error,
            attempts=item.attempts,
            expiries=item.expiries,
            death=item.death or "",
            died_at=to_datetime(item.died_ms),
            error_group=error_group(item.error),
        )
        for key, copy, item in page
    }
    return letters, last if rows and last != rows[-1][0] else None


def held_page(
    unit: UnitOfWork, node: bytes, begin: bytes
) -> tuple[list[tuple[bytes, Event]], bytes]:
    """Held events with their stamps, and where the next page begins: nowhere after an empty one."""
    page = read_held(unit.tx, node, _HELD_ROWS, begin)
    events = []
    for _, held in page:
        with suppress(InvalidInput):  # it will be rejected
            events.append((held.stamp, parse_event(held.text)))
    return events, layout.end_of(page[-1][0]) if page else b""
