"""The list of accounts: those that have a figure in its order, and then the rest by name."""

import threading
import time
from collections.abc import Callable, Container, Iterable, Iterator
from functools import partial
from heapq import nlargest, nsmallest
from itertools import chain, islice
from operator import gt, lt
from typing import NamedTuple

from fairlane._operations.accounts import account_summaries
from fairlane._operations.fanout import Fanout
from fairlane._operations.holdups import Holdups
from fairlane._operations.paging import read_cursor, write_cursor
from fairlane._operations.waits import waiting_since
from fairlane.dequeue.views.totals import Totals, account_totals, active_totals, dead_totals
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

# Only some accounts have these figures. For more such accounts, one pass over all is quicker.
_HOLDERS = dict.fromkeys(("queued", "running", "oldest_wait"), active_totals) | {
    "dead": dead_totals
}
_FEW_ACTIVE = 5_000

# One request reads so many of each database's accounts, and then gives a cursor to go on from.
_MOST_READ = 20_000

# With this many accounts, a reading of them all is reused for 20 times as long as it took.
_MANY_ACCOUNTS = 10_000
_REUSE = 20
_ABANDONED_SECONDS = 60


class _Pass(NamedTuple):
    found: list[tuple[Home, Totals]]
    rest: Iterator[tuple[Home, Totals]]


class AccountLister:
    """Safe to share between threads. Only the order may be out of date, never a row's figures."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: dict[str, Totals] = {}
        self._passes: dict[str, _Pass] = {}  # by database, until all of them are through
        self._kept_until = self._read_at = self._spent = 0.0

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
        shards = fanout.each(lambda each: each.engine.read(read_shard_totals)).values()
        accounts = sum(each.accounts for own in shards for each in own.values())
        total = None if search else accounts
        if (ranks := self._ranks(fanout, order)) is None:
            again = write_cursor((last_rank, last_name))
            return AccountList(accounts=[], total=total, next=again, unreachable=[*fanout.errors])
        if search and accounts <= _MOST_READ:
            names, stops = _unranked(fanout, (), search, "", accounts + 1, reverse)
            total = len(names)
        else:
            # Going backwards, a cursor that has a rank has passed all of those without one.
            start, count = "" if last_rank else last_name, 0 if reverse and last_rank else limit + 1
            names, stops = _unranked(fanout, ranks, search, start, count, reverse)
            names |= {name for name in ranks if search in name.casefold()}
        is_before, first = (gt, max) if reverse else (lt, min)
        last = (last_rank, name_key(last_name), last_name)
        stop = first(((0, name_key(name), name) for name in stops), default=None)
        places = ((ranks.get(name, 0), name_key(name), name) for name in names)
        ahead = (x for x in places if not last_name or is_before(last, x))
        known = (x for x in ahead if not (stop and is_before(stop, x)))
        page = nlargest(limit + 1, known) if reverse else nsmallest(limit + 1, known)
        end = page[limit - 1] if len(page) > limit else stop
        return AccountList(
            accounts=account_summaries(holdups, [layout.account_id(x[2]) for x in page[:limit]]),
            total=total,
            next=write_cursor(end[::2]) if end else None,
            unreachable=list(fanout.errors),
        )

    def _ranks(self, fanout: Fanout, order: str) -> dict[str, int] | None:
        """None if it takes more requests to read them."""
        if order == "name":
            return {}
        totals = _of_holders(fanout, order) if order in _HOLDERS else None
        if totals is None and (totals := self._all_totals(fanout)) is None:
            return None
        rank = _RANKS.get(order) or _by_wait(fanout)
        return {name: x for name, own in totals.items() if (x := rank(name, own))}

    def _all_totals(self, fanout: Fanout) -> dict[str, Totals] | None:
        with self._lock:
            began = time.monotonic()
            if began < self._kept_until:
                return self._kept
            if not self._passes or began > self._read_at + _ABANDONED_SECONDS:
                self._passes, self._spent = {}, 0
            through = fanout.each(self._read_on)
            self._read_at = time.monotonic()
            self._spent += self._read_at - began
            if not all(through.values()):
                return None
            found, self._passes = _added(self._passes[name].found for name in through), {}
            if len(found) >= _MANY_ACCOUNTS and not fanout.errors:
                self._kept, self._kept_until = found, self._read_at + _REUSE * self._spent
            return found

    def _read_on(self, database: Database) -> bool:
        """Say whether its pass is through. One that fails begins again."""
        own = self._passes.pop(database.name, None) or _Pass([], account_totals(database))
        own.found.extend(some := list(islice(own.rest, _MOST_READ)))
        self._passes[database.name] = own
        return len(some) < _MOST_READ


def _of_holders(fanout: Fanout, order: str) -> dict[str, Totals] | None:
    pages = fanout.each(lambda each: each.view(partial(_HOLDERS[order], most=_FEW_ACTIVE))).values()
    return None if None in pages else _added(filter(None, pages))


def _added(databases: Iterable[list[tuple[Home, Totals]]]) -> dict[str, Totals]:
    found: dict[str, Totals] = {}
    for home, totals in chain.from_iterable(databases):
        if not home.vacated:
            other = found.get(home.account)  # the other side of its move
            found[home.account] = Totals.sum([totals, other]) if other else totals
    return found


def _unranked(
    fanout: Fanout, ranked: Container[str], search: str, after: str, count: int, reverse: bool
) -> tuple[set[str], list[str]]:
    """So many matches from each database; and the last name read in any that has stopped short."""

    def read(database: Database) -> tuple[list[str], str | None]:
        found: list[str] = []
        for number, name in enumerate(_names(database, after, min(count, _NAME_ROWS), reverse)):
            if name not in ranked and search in name.casefold():
                found.append(name)
            if len(found) == count or number == _MOST_READ:
                return found, None if len(found) == count else name
        return found, None

    pages = fanout.each(read).values() if count else ()
    return {name for found, _ in pages for name in found}, [stop for _, stop in pages if stop]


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
