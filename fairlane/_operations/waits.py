"""Gives accounts, functions and keys their longest wait, and the reason for it."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from fairlane._operations.fanout import Fanout
from fairlane._operations.holdups import Holdups
from fairlane.dequeue.scheduler.limits import UNLIMITED
from fairlane.dequeue.views.explain import ItemView, view_item
from fairlane.dequeue.views.look import look_at
from fairlane.dequeue.views.totals import totals_of
from fairlane.dequeue.views.waits import longest_waits
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.schemas.reports import Usage

U = TypeVar("U", bound=Usage)

_NOTABLE_MS = 2_000  # a shorter wait needs no reason
_EXPLAINED = 50  # in each database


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
        told = item.explanation if item else None
        why = holdups.explain(item, told) if item and told and told.state == "queued" else None
        return replace(row, oldest_wait=waited_ms / 1000, why=why)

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


def _read(nodes: list[bytes], unit: UnitOfWork) -> dict[bytes, _Waiting]:
    accounts = list({node[: layout.ACCOUNT_BYTES] for node in nodes})
    here = {node for node, totals in totals_of(unit, accounts).items() if totals.queued}
    nodes = [node for node in nodes if node[: layout.ACCOUNT_BYTES] in here]
    waits = longest_waits(unit, len(nodes[0]), among=nodes) if nodes else {}
    notable = [x for x in waits.values() if x.since_ms <= unit.now_ms - _NOTABLE_MS][:_EXPLAINED]
    look = look_at(unit)
    look.load_functions(wait.function for wait in notable)
    items = {
        wait: view_item(unit, look.functions[wait.function].info.name, wait.item)
        for wait in notable
        if wait.item is not None
    }
    return {node: _Waiting(unit.now_ms - x.since_ms, items.get(x)) for node, x in waits.items()}
