"""Gives accounts, functions and keys their longest wait, and the reason for it."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from fairlane._operations.fanout import Fanout
from fairlane._operations.holdups import Holdups
from fairlane.dequeue.scheduler.limits import UNLIMITED
from fairlane.dequeue.views.explain import ItemView, view_item
from fairlane.dequeue.views.look import look_at
from fairlane.dequeue.views.totals import totals_of
from fairlane.dequeue.views.waits import Wait, longest_waits
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.schemas.reports import Explanation, Usage

U = TypeVar("U", bound=Usage)

_NOTABLE_MS = 2_000  # a shorter wait needs no reason
_EXPLAINED = 50  # in each database
_STOPS = ("paused", "no_executor", "no_owner", "set_aside")


class _Waiting(NamedTuple):
    waited_ms: int
    item: ItemView | None


def with_waits(holdups: Holdups, rows: Mapping[bytes, U]) -> list[U]:
    """`rows` are of one level, by id. It asks the databases that they were read from."""
    fanout = holdups.fanout
    read = partial(_read, [node for node, row in rows.items() if row.queued])
    found = fanout.each(lambda database: database.view(read), list(fanout.statuses)).values()

    def complete(node: bytes, row: U) -> U:
        waits = [own[node] for own in found if node in own]
        if not waits:
            return row
        waited_ms, item = max(waits, key=lambda each: each.waited_ms)
        return replace(row, oldest_wait=waited_ms / 1000, why=_why(holdups, item))

    return [complete(node, row) for node, row in rows.items()]


def waiting_since(
    fanout: Fanout, limit: int = UNLIMITED, most_checks: int = UNLIMITED
) -> dict[bytes, int]:
    """By account, since when its oldest item has been due. Those that waited longest are first."""
    read = partial(longest_waits, limit=limit, most_checks=most_checks)
    found = fanout.each(lambda database: database.view(read)).values()
    since: dict[bytes, int] = {}
    for since_ms, node in sorted((x.since_ms, node) for own in found for node, x in own.items()):
        if len(since) < limit:
            since.setdefault(node, since_ms)
    return since


def stopped_shards(holdups: Holdups) -> set[str]:
    """Those where one of the longest waits will not end unless someone acts."""

    def read(unit: UnitOfWork) -> list[ItemView]:
        return list(_explained(unit, longest_waits(unit, limit=_EXPLAINED).values()).values())

    found = holdups.fanout.each(lambda database: database.view(read)).values()
    whys = ((item.shard, _why(holdups, item)) for own in found for item in own)
    return {shard for shard, why in whys if why and (why.reason in _STOPS or why.limit == 0)}


def _why(holdups: Holdups, item: ItemView | None) -> Explanation | None:
    told = item.explanation if item else None
    return holdups.explain(item, told) if item and told and told.state == "queued" else None


def _read(nodes: list[bytes], unit: UnitOfWork) -> dict[bytes, _Waiting]:
    accounts = list({node[: layout.ACCOUNT_BYTES] for node in nodes})
    here = {node for node, totals in totals_of(unit, accounts).items() if totals.queued}
    nodes = [node for node in nodes if node[: layout.ACCOUNT_BYTES] in here]
    waits = longest_waits(unit, len(nodes[0]), among=nodes) if nodes else {}
    items = _explained(unit, waits.values())
    return {node: _Waiting(unit.now_ms - x.since_ms, items.get(x)) for node, x in waits.items()}


def _explained(unit: UnitOfWork, waits: Iterable[Wait]) -> dict[Wait, ItemView]:
    notable = [x for x in waits if x.since_ms <= unit.now_ms - _NOTABLE_MS][:_EXPLAINED]
    look = look_at(unit)
    look.load_functions(wait.function for wait in notable)
    return {
        wait: item
        for wait in notable
        if wait.item is not None
        and (item := view_item(unit, look.functions[wait.function].info.name, wait.item))
    }
