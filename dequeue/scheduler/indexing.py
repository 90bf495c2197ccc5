"""The owner's part in search: listing waiting items, and taking old entries off the shelves.

A record that is written is listed then. An item that runs or is pending needs no entry, since
search reads the rosters. So a plain item has one entry, for its end, which the sweeper shares.
"""

from collections.abc import Iterable

from fairlane.dequeue.scheduler.queues import Entry
from fairlane.dequeue.scheduler.state import State
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.records import read_copies
from fairlane.fdb_layer.search.shelves import (
    LIVE,
    PLACE_BYTES,
    SPILLED,
    Shelf,
    read_shelves,
    remove_shelf,
    standing,
)
from fairlane.fdb_layer.shard_totals import read_shard_totals
from fairlane.schemas.events import LAST_MS
from fairlane.schemas.stamps import stamp_ms

_IDENTITY = slice(layout.TIME_BYTES, PLACE_BYTES)


def list_new_items(state: State) -> None:
    """Those that a roster would not lead to: it has no tags, and only the time that each is due."""
    list_items(
        state,
        [
            entry
            for entry in state.new
            if (record := entry.record).tags
            or record.groups
            or (entry.waits and (record.history or entry.due_ms > stamp_ms(entry.item.stamp)))
        ],
    )


def list_items(state: State, entries: Iterable[Entry]) -> None:
    for entry in entries:
        if function := state.functions.get(entry.identity[: layout.FUNCTION_BYTES]):
            state.catalog.add(function.info.name.function, entry.identity, entry.record)


def take_expired(state: State, before_ms: int, limit: int) -> tuple[dict[bytes, int], bool]:
    """The keys of markers whose windows ended by then, with those times; and if more are due."""
    state.catalog.shelve(state.tx, state.now_ms)
    expired: dict[bytes, int] = {}
    for shelf in read_shelves(state.tx):
        if shelf.state in LIVE and _has_none(state, shelf.state):
            remove_shelf(state.tx, shelf)
            continue
        if shelf.state not in LIVE:
            taken = _take(state, shelf, before_ms - state.window_ms, limit)
            for each in taken:
                expired[layout.RECORDS + each[_IDENTITY]] = (
                    layout.time_at(each, 0) + state.window_ms
                )
        elif shelf.end_ms <= state.now_ms:
            _keep_current(state, shelf, taken := _take(state, shelf, LAST_MS, limit))
        else:
            continue
        if (limit := limit - len(taken)) <= 0:
            return expired, True
    return expired, False


def _take(state: State, shelf: Shelf, before_ms: int, limit: int) -> list[bytes]:
    taken = shelf.entries.take(state.tx, layout.time(max(0, before_ms)), limit)
    if taken and not state.tx.scan(layout.under(shelf.entries.base, 1)):
        remove_shelf(state.tx, shelf)
    return taken


def _has_none(state: State, kind: str) -> bool:
    """Whether the database has no such item, so that no entry needs checking."""
    if kind == SPILLED or state.backlogs or state.aside:
        return False
    if kind == "queued" and (state.unfiled or state.grants):
        return False
    totals = read_shard_totals(state.tx).values()
    return not any(dead if kind == "dead" else filed for filed, dead, _ in totals)


def _keep_current(state: State, shelf: Shelf, entries: list[bytes]) -> None:
    copies = read_copies(state.tx, list({each[_IDENTITY]: None for each in entries}))
    state.catalog.new[shelf.state] += (
        each
        for each in entries
        if (copy := copies.get(each[_IDENTITY]))
        and standing(copy.record) == (shelf.state, layout.time_at(each, 0))
    )
