"""The calls of `Admin` that only report."""

from datetime import timedelta

from fairlane._admin.connection import Connection, item_fields
from fairlane.schemas import reports
from fairlane.schemas.errors import NotFound
from fairlane.schemas.events import DEFAULT_ENV
from fairlane.schemas.reports import DEFAULT_PAGE, AccountOrder
from fairlane.schemas.times import seconds


class Reading(Connection):
    def status(self) -> reports.SystemStatus:
        return self._ask("status", reports.SystemStatus)

    def accounts(
        self,
        search: str = "",
        *,
        order: AccountOrder = "name",
        after: str | None = None,
        limit: int = DEFAULT_PAGE,
        reverse: bool = False,
    ) -> reports.AccountList:
        chosen = {"search": search, "order": order, "reverse": reverse}
        return self._ask("accounts", reports.AccountList, **chosen, after=after, limit=limit)

    def waits(self, *, limit: int = DEFAULT_PAGE) -> reports.WaitList:
        """The accounts whose due items have waited longest, each with the reason."""
        return self._ask("waits", reports.WaitList, limit=limit)

    def executors(
        self, *, after: str | None = None, limit: int = DEFAULT_PAGE
    ) -> reports.ExecutorList:
        return self._ask("executors", reports.ExecutorList, after=after, limit=limit)

    def history(self, window: float | timedelta = 3_600) -> reports.History:
        """The whole installation's rates and backlog over the last `window`, up to a day."""
        return self._ask("history", reports.History, window=seconds(window))

    def account(self, account: str) -> reports.AccountStatus:
        return self._ask("account", reports.AccountStatus, account=account)

    def functions(
        self, account: str, *, after: str | None = None, limit: int = DEFAULT_PAGE
    ) -> reports.FunctionList:
        return self._ask(
            "functions", reports.FunctionList, account=account, after=after, limit=limit
        )

    def items(
        self,
        account: str,
        function: str | None = None,
        *,
        env: str | None = None,
        state: reports.State | None = None,
        id: str | None = None,
        after: str | None = None,
        limit: int = DEFAULT_PAGE,
    ) -> reports.AccountItemList:
        """Those that have not ended, and then the others, the newest end first."""
        narrowed = {"account": account, "function": function, "env": env, "state": state, "id": id}
        try:
            return self._ask(
                "account_items", reports.AccountItemList, **narrowed, after=after, limit=limit
            )
        except NotFound as error:
            if not str(error).startswith("unknown account"):  # the service lacks the route
                raise
            return reports.AccountItemList(items=[], next=None)

    def group(self, account: str, id: str) -> reports.GroupStatus:
        return self._ask("group", reports.GroupStatus, account=account, id=id)

    def explain(
        self, account: str, function: str, id: str, *, env: str = DEFAULT_ENV
    ) -> reports.Explanation:
        return self._ask("explain", reports.Explanation, **item_fields(account, env, function, id))

    def find(
        self, id: str, *, after: str | None = None, limit: int = DEFAULT_PAGE
    ) -> reports.FoundList:
        """The items that have this id, in any account. It makes one read for every function."""
        while True:
            page = self._ask("find", reports.FoundList, id=id, after=after, limit=limit)
            if page.items or page.next is None or page.unreachable:
                return page
            after = page.next

    def item_data(
        self, account: str, function: str, id: str, *, env: str = DEFAULT_ENV
    ) -> reports.ItemData:
        """Of an item that is queued, running or a dead letter."""
        return self._ask("item_data", reports.ItemData, **item_fields(account, env, function, id))

    def dead(
        self,
        account: str | None = None,
        function: str | None = None,
        *,
        env: str | None = None,
        error: str | None = None,
        after: str | None = None,
        limit: int = DEFAULT_PAGE,
    ) -> reports.DeadList:
        """`error` is that of a group from `dead_groups`."""
        narrowed = {"account": account, "function": function, "env": env, "error": error}
        return self._ask("dead", reports.DeadList, **narrowed, after=after, limit=limit)

    def dead_groups(
        self, account: str | None = None, function: str | None = None, *, env: str | None = None
    ) -> reports.DeadGroups:
        narrowed = {"account": account, "function": function, "env": env}
        return self._ask("dead_groups", reports.DeadGroups, **narrowed)

    def schedules(
        self, account: str | None = None, *, after: str | None = None, limit: int = DEFAULT_PAGE
    ) -> reports.ScheduleList:
        return self._ask(
            "schedules", reports.ScheduleList, account=account, after=after, limit=limit
        )

    def rejected(
        self, database: str | None = None, *, limit: int = DEFAULT_PAGE
    ) -> reports.RejectedList:
        return self._ask("rejected", reports.RejectedList, database=database, limit=limit)

    def defaults(
        self, *, tier: str | None = None, function: str | None = None
    ) -> reports.DefaultList:
        """All that are set, or those that can hold for a tier or a function."""
        return self._ask("defaults", reports.DefaultList, tier=tier, function=function)

    def erasure(self, account: str) -> reports.ErasureStatus:
        return self._ask("erasure", reports.ErasureStatus, account=account)
