"""Listing items: those that run, those at the front of a queue, dead letters and held events."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import TypeVar

from msgspec import Raw

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.engines.seam import Span
from fairlane.fdb_layer.held import read_held
from fairlane.fdb_layer.queue.function import Function
from fairlane.fdb_layer.queue.grants import Grant, Leased, grants_under
from fairlane.fdb_layer.queue.item_queue import decode_copy
from fairlane.fdb_layer.queue.items import fill_payloads
from fairlane.schemas.errors import InvalidInput
from fairlane.schemas.event_json import parse_event
from fairlane.schemas.events import Event
from fairlane.schemas.failures import error_group
from fairlane.schemas.records import Copy, ItemState
from fairlane.schemas.reports import DeadLetter, RunningItem, WaitingItem
from fairlane.schemas.times import to_datetime

T = TypeVar("T")

# A page by id, and the last id that it covers if there may be more.
Listed = tuple[dict[bytes, T], bytes | None]

_MAX_GRANTS = 5_000
_HELD_ROWS = 2_000
_DEAD_PAGE_BYTES = 4_000_000
_FRONT_KEYS = 20
_SEARCHED_ENTRIES = 2_000


def leases_under(unit: UnitOfWork, node: bytes) -> Iterator[tuple[bytes, Grant, Leased]]:
    """The leases of an account or a function, each with its function's id."""
    for reference, grant in islice(grants_under(unit, node), _MAX_GRANTS):
        for lease in grant.leases.values():
            yield reference[: layout.FUNCTION_BYTES], grant, lease


def running_items(
    unit: UnitOfWork, node: bytes, limit: int, key: str | None = None
) -> list[RunningItem]:
    leases = (each for each in leases_under(unit, node) if key in (None, each[2].item.key))
    return [running_item(unit, *each) for each in islice(leases, limit)]


def running_item(unit: UnitOfWork, function: bytes, grant: Grant, lease: Leased) -> RunningItem:
    name = unit.function(function).info.name
    return RunningItem(
        env=name.env,
        function=name.function,
        id=lease.record.id,
        key=lease.item.key,
        executor=grant.executor,
        attempt=lease.item.attempts + 1,
        started_at=to_datetime(grant.started_ms),
        expires_at=to_datetime(lease.expires_ms),
    )


def waiting_items(
    unit: UnitOfWork, function: Function, limit: int, key: str | None = None
) -> list[WaitingItem]:
    """Without `key`: of its own queue, the keys that are next, and the first few keys."""

    def front(queue: bytes, priority: int, count: int) -> Span:
        return Span(*layout.band_range(layout.scope_prefix(queue) + layout.ITEMS, priority), count)

    own = function.id if key is None else layout.key_queue_id(function.id, key)
    spans = [front(own, priority, limit + _FRONT_KEYS) for priority in function.fronts]
    if key is None and function.info.keyed:
        spans.append(layout.under(layout.KEY_QUEUES + function.id, limit + _FRONT_KEYS))
        pages = unit.tx.scan_many(function.first_children(_FRONT_KEYS))
        spans += [
            front(layout.key_queue_of_child(child), priority, 1 + limit // _FRONT_KEYS)
            for priority, children in zip(function.fronts, pages, strict=True)
            for child, _ in children
        ]
    rows = {at: value for rows in unit.tx.scan_many(spans) for at, value in rows}
    records = [decode_copy(value).record for at, value in rows.items() if layout.is_item(at)]
    listed = islice(
        unit.inbox.listed_under(function.id), limit if key is None else _SEARCHED_ENTRIES
    )
    entries = unit.inbox.entries(listed, function.id)
    records += [entry.record for entry in entries if key in (None, entry.item.key)]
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
    unit.load_functions({layout.function_of(key): 0 for key, _, _ in page})
    fill_payloads(unit.tx, ((layout.function_of(key), copy) for key, copy, _ in page))
    letters = {
        key: DeadLetter(
            **unit.functions[layout.function_of(key)].info.name._asdict(),
            id=copy.record.id,
            key=item.key,
            data=Raw(copy.data or b"null"),
            error=item.error,
            attempts=item.attempts,
            expiries=item.expiries,
            death=item.death or "",
            died_at=to_datetime(item.died_ms),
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
