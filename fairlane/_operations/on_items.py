"""Operations on items, groups and dead letters."""

from typing import Annotated

from fairlane._operations.definition import About, Operable, operation
from fairlane._operations.parameters import (
    Account,
    After,
    Env,
    Function,
    Id,
    Limit,
    OnlyAccount,
    OnlyEnv,
    OnlyError,
    OnlyFunction,
    OnlyId,
    name,
)
from fairlane.schemas import reports
from fairlane.schemas.events import DEFAULT_ENV
from fairlane.schemas.functions import name_of
from fairlane.schemas.records import FunctionName
from fairlane.schemas.reports import DEFAULT_PAGE

_State = Annotated[reports.State | None, About("Only those in this state.")]
_GroupId = Annotated[str, name("The group's id.")]


class OnItems(Operable):
    @operation("/v1/items", customers=True)
    def explain(
        self, account: Account, function: Function, id: Id, *, env: Env = DEFAULT_ENV
    ) -> reports.Explanation:
        """Say what has happened to an item, and why it waits."""
        from fairlane._operations.explain import explain_item

        return explain_item(
            self._local.holdups(), FunctionName(account, env, name_of(function)), id
        )

    @operation("/v1/account/items", id="account_items", customers=True)
    def items(
        self,
        account: Account,
        function: OnlyFunction = None,
        *,
        env: OnlyEnv = None,
        state: _State = None,
        id: OnlyId = None,
        after: After = None,
        limit: Limit = DEFAULT_PAGE,
    ) -> reports.AccountItemList:
        """List an account's items: those that have not ended, then the newest ends."""
        from fairlane._operations.account_items import list_account_items

        fanout = self._local.fanout()
        return list_account_items(fanout, account, name_of(function), env, state, id, after, limit)

    @operation("/v1/items/find")
    def find(
        self, id: Id, *, after: After = None, limit: Limit = DEFAULT_PAGE
    ) -> reports.FoundList:
        """Say which accounts and functions have an item with this id."""
        from fairlane._operations.finding import find_items

        return find_items(self._local.fanout(), id, after, limit)

    @operation("/v1/items/data", customers=True)
    def item_data(
        self, account: Account, function: Function, id: Id, *, env: Env = DEFAULT_ENV
    ) -> reports.ItemData:
        """Give the data of an item that is queued, running or dead, or was kept by `keep_data`."""
        from fairlane._operations.finding import item_data

        return item_data(self._local.fanout(), FunctionName(account, env, name_of(function)), id)

    @operation("/v1/groups", customers=True)
    def group(self, account: Account, id: _GroupId) -> reports.GroupStatus:
        """Show how many of a group's members have ended, and how."""
        from fairlane._operations.groups import group_status

        return group_status(self._local.fanout(), account, id)

    @operation("/v1/dead")
    def dead(
        self,
        account: OnlyAccount = None,
        function: OnlyFunction = None,
        *,
        env: OnlyEnv = None,
        error: OnlyError = None,
        after: After = None,
        limit: Limit = DEFAULT_PAGE,
    ) -> reports.DeadList:
        """List dead letters, function by function, the oldest first."""
        from fairlane._operations.listings import list_dead

        return list_dead(self._local.fanout(), account, name_of(function), env, after, limit, error)

    @operation("/v1/dead/groups")
    def dead_groups(
        self,
        account: OnlyAccount = None,
        function: OnlyFunction = None,
        *,
        env: OnlyEnv = None,
        error: OnlyError = None,
    ) -> reports.DeadGroups:
        """Count dead letters by error."""
        from fairlane._operations.dead import group_dead

        return group_dead(self._local.fanout(), account, name_of(function), env, error)
