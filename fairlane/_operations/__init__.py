"""The operator's read side, the audit and the rebalance plan."""

import time
from functools import partial

from fairlane._operations import listings
from fairlane._operations.account_items import check_state, list_account_items
from fairlane._operations.account_list import AccountLister
from fairlane._operations.accounts import account_status, list_waits
from fairlane._operations.check import check
from fairlane._operations.dead import act_on_dead, group_dead
from fairlane._operations.defaults import read_defaults
from fairlane._operations.erasures import erasure_status
from fairlane._operations.executors import list_executors
from fairlane._operations.explain import explain_item
from fairlane._operations.fanout import Fanout
from fairlane._operations.finding import find_items, item_data
from fairlane._operations.history import read_history
from fairlane._operations.holdups import Holdups
from fairlane._operations.paging import check_limit, check_names
from fairlane._operations.status import list_moves, system_status
from fairlane.dequeue.maintenance.rebalancer import Meter, plan, shard_loads, start_moves
from fairlane.dequeue.views.groups import view_group
from fairlane.processors.backend import Backend
from fairlane.processors.lag import LagAges
from fairlane.schemas import reports
from fairlane.schemas.errors import InvalidInput, NotFound
from fairlane.schemas.events import DEFAULT_ENV, Discard, Redrive
from fairlane.schemas.limits import MAX_WAIT_SECONDS
from fairlane.schemas.records import FunctionName
from fairlane.schemas.reports import DEFAULT_PAGE, AccountOrder


class Operations:
    """Blocking, and safe to share between threads.

    Raises InvalidInput for a bad argument, NotFound for an unknown account, function or item, and
    Unavailable when the answer lies in a database that is down.
    """

    def __init__(self, backend: Backend, *, with_executors: bool = False) -> None:
        """Without `with_executors`, as in the testing kit, no wait is put down to executors."""
        self._backend = backend
        self._with_executors = with_executors
        self._lag_ages = LagAges(backend.log)
        self._accounts = AccountLister()

    def status(self) -> reports.SystemStatus:
        return system_status(Fanout(self._backend), self._lag_ages)

    def account(self, account: str) -> reports.AccountStatus:
        check_names(account=account)
        return account_status(self._holdups(), account)

    def accounts(
        self,
        search: str = "",
        after: str | None = None,
        limit: int = DEFAULT_PAGE,
        order: AccountOrder = "name",
        reverse: bool = False,
    ) -> reports.AccountList:
        """Those whose name contains `search` in any case; by a figure, the highest first."""
        check_limit(limit)
        return self._accounts.page(self._holdups(), search, after, limit, order, reverse)

    def waits(self, limit: int = DEFAULT_PAGE) -> reports.WaitList:
        check_limit(limit)
        return list_waits(self._holdups(), limit)

    def executors(
        self, after: str | None = None, limit: int = DEFAULT_PAGE
    ) -> reports.ExecutorList:
        check_limit(limit)
        return list_executors(Fanout(self._backend), after, limit)

    def history(self, window: float = 3_600) -> reports.History:
        if not 1 <= window <= reports.MAX_HISTORY_SECONDS:
            raise InvalidInput(
                f"`window` must be between 1 and {reports.MAX_HISTORY_SECONDS} seconds"
            )
        return read_history(Fanout(self._backend), round(window * 1000))

    def functions(
        self, account: str, after: str | None = None, limit: int = DEFAULT_PAGE
    ) -> reports.FunctionList:
        check_names(account=account)
        check_limit(limit)
        return listings.list_functions(self._holdups(), account, after, limit)

    def keys(
        self,
        account: str,
        function: str,
        env: str = DEFAULT_ENV,
        after: str | None = None,
        limit: int = DEFAULT_PAGE,
        key: str | None = None,
    ) -> reports.KeyList:
        """With `key` only that one, whether or not it has items or settings."""
        check_names(account=account, function=function, env=env, key=key)
        check_limit(limit)
        name = FunctionName(account, env, function)
        return listings.list_keys(self._holdups(), name, key, after, limit)

    def items(
        self,
        account: str,
        function: str,
        env: str = DEFAULT_ENV,
        key: str | None = None,
        limit: int = DEFAULT_PAGE,
    ) -> reports.ItemList:
        check_names(account=account, function=function, env=env, key=key)
        check_limit(limit)
        name = FunctionName(account, env, function)
        return listings.list_items(Fanout(self._backend), name, key, limit)

    def account_items(
        self,
        account: str,
        function: str | None = None,
        env: str | None = None,
        state: reports.State | None = None,
        id: str | None = None,
        after: str | None = None,
        limit: int = DEFAULT_PAGE,
    ) -> reports.AccountItemList:
        """With `function`, `env` has its default."""
        check_names(account=account, function=function, env=env, id=id)
        check_limit(limit)
        check_state(state)
        fanout = Fanout(self._backend)
        return list_account_items(fanout, account, function, env, state, id, after, limit)

    def explain(
        self, account: str, function: str, id: str, env: str = DEFAULT_ENV
    ) -> reports.Explanation:
        check_names(account=account, function=function, id=id, env=env)
        return explain_item(self._holdups(), FunctionName(account, env, function), id)

    def find(
        self, id: str, after: str | None = None, limit: int = DEFAULT_PAGE
    ) -> reports.FoundList:
        check_names(id=id)
        check_limit(limit)
        return find_items(Fanout(self._backend), id, after, limit)

    def item_data(
        self, account: str, function: str, id: str, env: str = DEFAULT_ENV
    ) -> reports.ItemData:
        check_names(account=account, function=function, id=id, env=env)
        return item_data(Fanout(self._backend), FunctionName(account, env, function), id)

    def group(self, account: str, id: str) -> reports.GroupStatus:
        check_names(account=account, id=id)
        read = partial(view_group, account=account, id=id)
        found = filter(None, listings.account_parts(Fanout(self._backend), account, read))
        # During a move each database has counted the members that it has seen end.
        status = max(found, key=lambda each: each.size - each.pending, default=None)
        if status is None:
            raise NotFound(
                f"account `{account}` has no group `{id}`: it was never enqueued, has not yet been "
                "applied from the log, or ended before the dedupe window"
            )
        return status

    def dead(
        self,
        account: str | None = None,
        function: str | None = None,
        env: str | None = None,
        after: str | None = None,
        limit: int = DEFAULT_PAGE,
        error: str | None = None,
    ) -> reports.DeadList:
        """Function by function, the oldest first. With `function`, `env` has its default."""
        check_names(account=account, function=function, env=env)
        check_limit(limit)
        fanout = Fanout(self._backend)
        return listings.list_dead(fanout, account, function, env, after, limit, error)

    def dead_groups(
        self,
        account: str | None = None,
        function: str | None = None,
        env: str | None = None,
        error: str | None = None,
    ) -> reports.DeadGroups:
        check_names(account=account, function=function, env=env)
        return group_dead(Fanout(self._backend), account, function, env, error)

    def redrive_dead(self, seen: str) -> reports.Published:
        return reports.Published(published=act_on_dead(Fanout(self._backend), Redrive, seen))

    def discard_dead(self, seen: str) -> reports.Published:
        return reports.Published(published=act_on_dead(Fanout(self._backend), Discard, seen))

    def schedules(
        self, account: str | None = None, after: str | None = None, limit: int = DEFAULT_PAGE
    ) -> reports.ScheduleList:
        check_names(account=account)
        check_limit(limit)
        return listings.list_schedules(Fanout(self._backend), account, after, limit)

    def rejected(
        self, database: str | None = None, limit: int = DEFAULT_PAGE
    ) -> reports.RejectedList:
        """The newest first."""
        check_limit(limit)
        return listings.list_rejected(self._backend, database, limit)

    def defaults(self, tier: str | None = None, function: str | None = None) -> reports.DefaultList:
        """With `tier` or `function`, only those that can hold for it."""
        check_names(function=function)
        if tier is not None:
            self._backend.config.shards_of(tier)
        fanout = Fanout(self._backend)
        found = [
            each
            for each in read_defaults(fanout)
            if (tier is None or each.tier in (None, tier)) and function in (None, each.function)
        ]
        if len(fanout.errors) == len(self._backend.databases):
            raise fanout.unavailable(list(fanout.errors))
        return reports.DefaultList(defaults=found, unreachable=list(fanout.errors))

    def moves(self) -> reports.MoveList:
        return list_moves(Fanout(self._backend))

    def erasure(self, account: str) -> reports.ErasureStatus:
        check_names(account=account)
        return erasure_status(Fanout(self._backend), account)

    def check(self, repair: bool = False) -> reports.CheckReport:
        return check(Fanout(self._backend), repair)

    def rebalance(self, apply: bool = False, window: float = 2) -> reports.RebalancePlan:
        """Measures lease rates over `window` seconds."""
        if not 0 <= window <= MAX_WAIT_SECONDS:
            raise InvalidInput(f"`window` must be between 0 and {MAX_WAIT_SECONDS} seconds")
        backend, fanout = self._backend, Fanout(self._backend)
        meters = {name: Meter(database) for name, database in backend.databases.items()}
        if window:
            fanout.each(lambda database: meters[database.name].read())
            time.sleep(window)
        measured = fanout.each(lambda database: meters[database.name].read())
        loads = [load for own in measured.values() for load in own]
        moves = plan(backend.config, loads)
        if apply:
            moves = start_moves(backend, moves)
        return reports.RebalancePlan(
            shards=shard_loads(backend.config, loads),
            moves=moves,
            applied=apply,
            unreachable=list(fanout.errors),
        )

    def _holdups(self) -> Holdups:
        return Holdups(Fanout(self._backend), self._with_executors)
