"""The list of accounts: those that have a figure in its order, and then the rest by name."""

import threading
import time
from collections.abc import Callable, Container, Iterable, Iterator
from functools import partial
from heapq import nlargest, nsmallest
from itertools import chain, islice

from fairlane._operations.accounts import account_summaries
from fairlane._operations.fanout import Fanout
from fairlane._operations.holdups import Holdups
from fairlane._operations.paging import read_cursor, write_cursor
from fairlane._operations.waits import waiting_since
from fairlane.dequeue.views.totals import Totals, account_totals, active_totals
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.account_names import name_key, read_names
from fairlane.fdb_layer.database import Database
from fairlane.fdb_layer.shard_totals import read_shard_totals
from fairlane.schemas.events import LAST_MS
from fairlane.schemas.homes import Home
from fairlane.schemas.reports import AccountList

# The lowest rank comes first. None is above 0, which is that of an account without the figure.
_RANKS: dict[str, Callable[[str, Totals], int]] = {
    "queued": lambda _, totals: -totals.queued,
    "running": lambda _, totals: -totals.running,
    "dead": lambda _, totals: -totals.dead,
    "executor_time": lambda _, totals: -totals.spent_ms,
}
_CHECKED_WAITS = 10_000
_NAME_ROWS = 5_000

# Only an account with work has these figures. For more such accounts, one pass over all is quicker.
_OF_ACTIVE = ("queued", "running", "oldest_wait")
_FEW_ACTIVE = 5_000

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
        fanout, search = holdups.fanout, search.casefold()
        last_rank, last_name = read_cursor(after, (0, ""), tuple[int, str])
        ranks = self._ranks(fanout, order)
        if search:
            names = _matching(fanout, search)
            total = len(names)
        else:
            # Going backwards, a cursor that has a rank has passed all of those without one.
            start, count = "" if last_rank else last_name, 0 if reverse and last_rank else limit + 1
            names = {*ranks, *_unranked(fanout, ranks, start, count, reverse)}
            shards = fanout.each(lambda each: each.engine.read(read_shard_totals)).values()
            total = sum(each.accounts for own in shards for each in own.values())
        last = (last_rank, name_key(last_name), last_name)
        places = ((ranks.get(name, 0), name_key(name), name) for name in names)
        ahead = (x for x in places if not after or (x < last if reverse else x > last))
        page = nlargest(limit + 1, ahead) if reverse else nsmallest(limit + 1, ahead)
        return AccountList(
            accounts=account_summaries(holdups, [layout.account_id(x[2]) for x in page[:limit]]),
            total=total,
            next=write_cursor(page[limit - 1][::2]) if len(page) > limit else None,
            unreachable=list(fanout.errors),
        )

    def _ranks(self, fanout: Fanout, order: str) -> dict[str, int]:
        if order == "name":
            return {}
        rank = _RANKS.get(order) or _by_wait(fanout)
        totals = _active_totals(fanout) if order in _OF_ACTIVE else None
        totals = self._all_totals(fanout) if totals is None else totals
        return {name: x for name, own in totals.items() if (x := rank(name, own))}

    def _all_totals(self, fanout: Fanout) -> dict[str, Totals]:
        with self._lock:
            began = time.monotonic()
            if began < self._kept_until:
                return self._kept
            found = _added(fanout.each(lambda each: list(account_totals(each))).values())
            if len(found) >= _MANY_ACCOUNTS and not fanout.errors:
                self._kept, self._kept_until = found, began + _REUSE * (time.monotonic() - began)
            return found


def _active_totals(fanout: Fanout) -> dict[str, Totals] | None:
    pages = fanout.each(lambda each: each.view(partial(active_totals, most=_FEW_ACTIVE))).values()
    return None if None in pages else _added(filter(None, pages))


def _added(databases: Iterable[list[tuple[Home, Totals]]]) -> dict[str, Totals]:
    found: dict[str, Totals] = {}
    for home, totals in chain.from_iterable(databases):
        if not home.vacated:
            other = found.get(home.account)  # the other side of its move
            found[home.account] = Totals.sum([totals, other]) if other else totals
    return found


def _matching(fanout: Fanout, search: str) -> set[str]:
    """It reads every name: a match may lie anywhere in one, and `total` counts them all."""

    def read(database: Database) -> list[str]:
        return [x for x in _names(database, "", _NAME_ROWS, False) if search in x.casefold()]

    return set(chain.from_iterable(fanout.each(read).values()))


def _unranked(
    fanout: Fanout, ranked: Container[str], after: str, count: int, reverse: bool
) -> Iterable[str]:
    def read(database: Database) -> list[str]:
        names = _names(database, after, count, reverse)
        return list(islice((name for name in names if name not in ranked), count))

    return chain.from_iterable(fanout.each(read).values())


def _names(database: Database, after: str, rows: int, reverse: bool) -> Iterator[str]:
    while True:
        page = database.engine.read(partial(read_names, after=after, limit=rows, reverse=reverse))
        yield from page
        if len(page) < rows:
            return
        after, rows = page[-1], min(2 * rows, _NAME_ROWS)


def _by_wait(fanout: Fanout) -> Callable[[str, Totals], int]:
    since = waiting_since(fanout, most_checks=_CHECKED_WAITS)
    return lambda name, _: since.get(layout.digest(name), LAST_MS) - LAST_MS
