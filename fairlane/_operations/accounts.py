"""The reports of one account, and of several that have been chosen."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from fairlane._operations.fanout import unknown_account
from fairlane._operations.holdups import Holdups
from fairlane._operations.status import leading_view
from fairlane._operations.waits import waiting_since, with_waits
from fairlane.dequeue.scheduler.purging import is_clearing
from fairlane.dequeue.views.items import held_page
from fairlane.dequeue.views.look import look_at
from fairlane.dequeue.views.moves import ended_moves, move_status
from fairlane.dequeue.views.totals import Totals, totals_of
from fairlane.dequeue.views.usage import account_limits, counts_of, environment_settings
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import Database, UnitOfWork
from fairlane.schemas.erasures import counted_epoch
from fairlane.schemas.events import Enqueue
from fairlane.schemas.homes import KEPT_MOVES, Home
from fairlane.schemas.reports import (
    AccountStatus,
    AccountSummary,
    MoveStatus,
    WaitList,
)
from fairlane.schemas.routes import Assignment
from fairlane.schemas.stamps import stamp_ms
from fairlane.schemas.times import to_datetime

_SUMMARIES_AT_ONCE = 250


class _Side(NamedTuple):
    home: Home
    totals: Totals
    usage: dict[str, Any]


class _Part(NamedTuple):
    totals: Totals
    held: int
    usage: dict[str, Any]
    environments: dict[str, dict[str, Any]]
    move: MoveStatus | None
    purged: bytes
    purging: bool


def account_status(holdups: Holdups, account: str) -> AccountStatus:
    fanout, node = holdups.fanout, layout.account_id(account)

    def read(unit: UnitOfWork) -> _Part:
        held, _ = held_page(unit, node, b"")
        return _Part(
            totals_of(unit, [node])[node],
            sum(isinstance(event, Enqueue) for _, event in held),
            account_limits(unit, node),
            environment_settings(unit, node),
            move_status(unit, node),
            look_at(unit).account(node).purged_within,
            is_clearing(unit.tx, node),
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
    status = AccountStatus(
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
    return with_waits(holdups, {node: status})[0]


def _summary(
    account: str, at: Assignment, totals: Totals, usages: list[dict[str, Any]]
) -> dict[str, Any]:
    # A move's destination has no settings until they have been copied.
    limits = next((usage for usage in reversed(usages) if usage["settings"]), usages[-1])
    place = {
        "account": account,
        "shard": at.shard,
        "database": at.database,
        "epoch": counted_epoch(at.epoch),
    }
    return place | counts_of(totals) | limits


def account_summaries(holdups: Holdups, nodes: Sequence[bytes]) -> list[AccountSummary]:
    """In the order given, of those that a database which answers holds."""

    def read(some: Sequence[bytes], unit: UnitOfWork) -> list[tuple[bytes, _Side]]:
        unit.load_accounts(some)
        look_at(unit).load_accounts(some)
        totals = totals_of(unit, some)
        return [
            (node, _Side(account.home, totals[node], account_limits(unit, node)))
            for node, account in unit.accounts.items()
            if account.home and not account.home.vacated
        ]

    sides: dict[bytes, list[_Side]] = defaultdict(list)
    for first in range(0, len(nodes), _SUMMARIES_AT_ONCE):
        work = partial(read, nodes[first : first + _SUMMARIES_AT_ONCE])
        for found in holdups.fanout.each(partial(Database.view, work=work)).values():
            for node, side in found:
                sides[node].append(side)
    rows = {}
    for node in filter(sides.__contains__, nodes):
        homes, totals, usages = map(list, zip(*sides[node], strict=True))
        home = max(homes, key=lambda each: (each.at.epoch, each.unsettled))
        fields = _summary(home.account, home.at, Totals.sum(totals), usages)
        rows[node] = AccountSummary(**fields, moving=home.unsettled)
    return with_waits(holdups, rows)


def list_waits(holdups: Holdups, limit: int) -> WaitList:
    """Reads no account but those that it lists."""
    rows = account_summaries(holdups, list(waiting_since(holdups.fanout, limit)))
    waiting = [row for row in rows if row.oldest_wait is not None]
    waiting.sort(key=lambda row: row.oldest_wait or 0, reverse=True)
    return WaitList(accounts=waiting, unreachable=list(holdups.fanout.errors))
