"""The list of accounts: a page by name, or searching and ordering all of them."""

import threading
import time
from collections.abc import Callable
from heapq import nlargest, nsmallest
from typing import get_args

from fairlane._operations.accounts import account_summaries
from fairlane._operations.fanout import Fanout
from fairlane._operations.holdups import Holdups
from fairlane._operations.paging import read_cursor, write_cursor
from fairlane._operations.waits import waiting_since
from fairlane.dequeue.views.totals import Totals, account_totals
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.account_names import name_key, read_names
from fairlane.fdb_layer.engines.seam import Transaction
from fairlane.fdb_layer.shard_totals import read_shard_totals
from fairlane.schemas.errors import InvalidInput, unknown_name
from fairlane.schemas.reports import AccountList, AccountOrder

_RANKS: dict[str, Callable[[str, Totals], int]] = {
    "name": lambda _, totals: 0,
    "queued": lambda _, totals: -totals.queued,
    "running": lambda _, totals: -totals.running,
    "dead": lambda _, totals: -totals.dead,
    "executor_time": lambda _, totals: -totals.spent_ms,
}
_NOT_WAITING = 1 << 62
_CHECKED_WAITS = 10_000

# With this many accounts, a reading of them all is reused for 20 times as long as it took.
_MANY_ACCOUNTS = 10_000
_REUSE = 20


class AccountLister:
    """Safe to share between threads. Only the order may be out of date, never a row's figures."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: dict[str, Totals] = {}
        self._kept_until = 0.0

    def page(
        self,
        holdups: Holdups,
        search: str,
        after: str | None,
        limit: int,
        order: str,
        reverse: bool,
    ) -> AccountList:
        if order not in get_args(AccountOrder):
            raise InvalidInput(f"`order`: {unknown_name('order', order, get_args(AccountOrder))}")
        last_rank, last_name = read_cursor(after, (0, ""), tuple[int, str])
        if order == "name" and not search:
            return _page_by_name(holdups, last_name, limit, reverse)
        start, fanout = (last_rank, last_name.casefold(), last_name), holdups.fanout
        rank, search = _RANKS.get(order) or _by_wait(fanout), search.casefold()
        places = [
            (rank(name, totals), folded, name)
            for name, totals in self._all_totals(fanout).items()
            if search in (folded := name.casefold())
        ]
        ahead = (x for x in places if not after or (x < start if reverse else x > start))
        page = nlargest(limit + 1, ahead) if reverse else nsmallest(limit + 1, ahead)
        return AccountList(
            accounts=account_summaries(holdups, [layout.account_id(x[2]) for x in page[:limit]]),
            total=len(places),
            next=write_cursor(page[limit - 1][::2]) if len(page) > limit else None,
            unreachable=list(fanout.errors),
        )

    def _all_totals(self, fanout: Fanout) -> dict[str, Totals]:
        with self._lock:
            began = time.monotonic()
            if began < self._kept_until:
                return self._kept
            found: dict[str, Totals] = {}
            for accounts in fanout.each(lambda each: list(account_totals(each))).values():
                for home, totals in accounts:
                    if not home.vacated:
                        other = found.get(home.account)  # the other side of its move
                        found[home.account] = Totals.sum([totals, other]) if other else totals
            if len(found) >= _MANY_ACCOUNTS and not fanout.errors:
                self._kept, self._kept_until = found, began + _REUSE * (time.monotonic() - began)
            return found


def _page_by_name(holdups: Holdups, after: str, limit: int, reverse: bool) -> AccountList:
    def read(tx: Transaction) -> tuple[list[str], int]:
        total = sum(each.accounts for each in read_shard_totals(tx).values())
        return read_names(tx, after, limit + 1, reverse), total

    pages = holdups.fanout.each(lambda database: database.engine.read(read)).values()
    names = sorted({name for own, _ in pages for name in own}, key=name_key, reverse=reverse)
    return AccountList(
        accounts=account_summaries(holdups, list(map(layout.account_id, names[:limit]))),
        total=sum(total for _, total in pages),
        next=write_cursor((0, names[limit - 1])) if len(names) > limit else None,
        unreachable=list(holdups.fanout.errors),
    )


def _by_wait(fanout: Fanout) -> Callable[[str, Totals], int]:
    since = waiting_since(fanout, most_checks=_CHECKED_WAITS)
    return lambda name, _: since.get(layout.digest(name), _NOT_WAITING)
