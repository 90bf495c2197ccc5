"""One account, and the list of them."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from heapq import nsmallest
from typing import Any, NamedTuple

from fairlane._operations.fanout import Fanout, unknown_account
from fairlane._operations.paging import read_cursor, write_cursor
from fairlane._operations.status import by_account, leading_view, read_account_totals
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import Database, UnitOfWork
from fairlane.fdb_layer.queue.purging import is_clearing
from fairlane.fdb_layer.views.items import held_page
from fairlane.fdb_layer.views.moves import ended_moves, move_status
from fairlane.fdb_layer.views.totals import Totals, totals_of
from fairlane.fdb_layer.views.usage import account_usage, counts_of, environment_settings
from fairlane.schemas.erasures import counted_epoch
from fairlane.schemas.errors import InvalidInput, unknown_name
from fairlane.schemas.events import Enqueue
from fairlane.schemas.homes import KEPT_MOVES
from fairlane.schemas.reports import AccountList, AccountStatus, AccountSummary, MoveStatus
from fairlane.schemas.routes import Assignment
from fairlane.schemas.stamps import stamp_ms
from fairlane.schemas.times import to_datetime

_ORDERS: dict[str, Callable[[Totals], int]] = {
    "name": lambda totals: 0,
    "queued": lambda totals: -totals.queued,
    "running": lambda totals: -totals.running,
    "dead": lambda totals: -totals.dead,
    "executor_time": lambda totals: -totals.spent_ms,
}
_USAGES_AT_ONCE = 100


class _Part(NamedTuple):
    totals: Totals
    held: int
    usage: dict[str, Any]
    environments: dict[str, dict[str, Any]]
    move: MoveStatus | None
    purged: bytes
    purging: bool


def account_status(fanout: Fanout, account: str) -> AccountStatus:
    node = layout.account_id(account)

    def read(unit: UnitOfWork) -> _Part:
        held, _ = held_page(unit, node, b"")
        return _Part(
            totals_of(unit, unit.account(node)),
            sum(isinstance(event, Enqueue) for _, event in held),
            account_usage(unit, [node])[0],
            environment_settings(unit, node),
            move_status(unit, node),
            unit.account(node).purged_within,
            is_clearing(unit, node),
        )

    at, sides, missing = fanout.follow(account, read)
    parts = [side.found for side in sides.values() if side.holds]
    held = sum(side.found.held for side in sides.values())
    totals = Totals.sum([Totals(queued=held), *(part.totals for part in parts)])
    if missing and not (parts and totals.queued):
        raise fanout.unavailable(missing)
    if at is None:
        raise unknown_account(account)
    moves = [side.found.move for side in sides.values() if side.found.move]
    parts = parts or [sides[at.database].found]
    purged = max(part.purged for part in parts)
    return AccountStatus(
        **_summary(account, at, totals, [part.usage for part in parts]),
        moving=bool(moves),
        move=leading_view(moves) if moves else None,
        environments={name: x for part in parts for name, x in part.environments.items()},
        unreachable=missing,
        purged_at=to_datetime(stamp_ms(purged)) if purged else None,
        purging=any(part.purging for part in parts),
        recent_moves=ended_moves(
            (account, move) for side in sides.values() if side.home for move in side.home.history
        )[:KEPT_MOVES],
    )


def _summary(
    account: str, at: Assignment, totals: Totals, usages: list[dict[str, Any]]
) -> dict[str, Any]:
    waits = [usage["oldest_wait"] for usage in usages if usage["oldest_wait"] is not None]
    # A move's destination has no settings until they have been copied.
    limits = next((usage for usage in reversed(usages) if usage["settings"]), usages[-1])
    place = {
        "account": account,
        "shard": at.shard,
        "database": at.database,
        "epoch": counted_epoch(at.epoch),
    }
    return place | counts_of(totals) | limits | {"oldest_wait": max(waits, default=None)}


def list_accounts(
    fanout: Fanout, search: str, after: str | None, limit: int, order: str
) -> AccountList:
    if order not in _ORDERS:
        raise InvalidInput(f"`order`: {unknown_name('order', order, _ORDERS)}")
    start = read_cursor(after, (-(1 << 63), ""), tuple[int, str])
    totals_in, rank, search = read_account_totals(fanout), _ORDERS[order], search.casefold()
    accounts = by_account(totals_in)
    places = [
        (rank(totals), name) for name, (_, totals) in accounts.items() if search in name.casefold()
    ]
    page = nsmallest(limit + 1, (place for place in places if place > start))
    names = {name: None for _, name in page[:limit]}

    def read_usages(database: Database) -> list[tuple[str, dict[str, Any]]]:
        own = [
            home.account
            for home, _ in totals_in[database.name]
            if home.account in names and not home.vacated
        ]
        found = []
        for first in range(0, len(own), _USAGES_AT_ONCE):
            nodes = [layout.account_id(name) for name in own[first : first + _USAGES_AT_ONCE]]
            found += database.view(partial(account_usage, accounts=nodes))
        return list(zip(own, found, strict=True))

    usages: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for found in fanout.each(read_usages, totals_in).values():
        for name, usage in found:
            usages[name].append(usage)
    return AccountList(
        accounts=[
            AccountSummary(**_summary(name, home.at, totals, usages[name]), moving=home.unsettled)
            for name in names
            if name in usages
            for home, totals in [accounts[name]]
        ],
        total=len(places),
        next=write_cursor(page[limit - 1]) if len(page) > limit else None,
        unreachable=list(fanout.errors),
    )
