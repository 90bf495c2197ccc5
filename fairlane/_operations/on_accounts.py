"""Operations on accounts."""

from typing import Annotated

from msgspec import Meta

from fairlane._operations.definition import About, Operable, operation
from fairlane._operations.parameters import Account, After, Limit, OnlyAccount
from fairlane.schemas import reports
from fairlane.schemas.limits import MAX_NAME_BYTES
from fairlane.schemas.reports import DEFAULT_PAGE

_Search = Annotated[
    str, Meta(max_length=MAX_NAME_BYTES), About("Only names that hold this, in any case.")
]
_Order = Annotated[reports.AccountOrder, About("By name, or by a figure with the highest first.")]
_Reverse = Annotated[bool, About("In the opposite order.")]


class OnAccounts(Operable):
    @operation("/v1/accounts")
    def accounts(
        self,
        search: _Search = "",
        *,
        order: _Order = "name",
        reverse: _Reverse = False,
        after: After = None,
        limit: Limit = DEFAULT_PAGE,
    ) -> reports.AccountList:
        """List the accounts, or search their names."""
        local = self._local
        return local.accounts.page(local.holdups(), search, after, limit, order, reverse)

    @operation("/v1/waits")
    def waits(self, *, limit: Limit = DEFAULT_PAGE) -> reports.WaitList:
        """List the accounts whose due items have waited longest, and why."""
        from fairlane._operations.accounts import list_waits

        return list_waits(self._local.holdups(), limit)

    @operation("/v1/account")
    def account(self, account: Account) -> reports.AccountStatus:
        """Show one account."""
        from fairlane._operations.accounts import account_status

        return account_status(self._local.holdups(), account)

    @operation("/v1/functions")
    def functions(
        self, account: Account, *, after: After = None, limit: Limit = DEFAULT_PAGE
    ) -> reports.FunctionList:
        """List an account's functions."""
        from fairlane._operations.listings import list_functions

        return list_functions(self._local.holdups(), account, after, limit)

    @operation("/v1/schedules", customers=True)
    def schedules(
        self, account: OnlyAccount = None, *, after: After = None, limit: Limit = DEFAULT_PAGE
    ) -> reports.ScheduleList:
        """List schedules, with each one's last and next tick."""
        from fairlane._operations.listings import list_schedules

        return list_schedules(self._local.fanout(), account, after, limit)

    @operation("/v1/erasure")
    def erasure(self, account: Account) -> reports.ErasureStatus:
        """Say how far an account's erase has come."""
        from fairlane._operations.erasures import erasure_status

        return erasure_status(self._local.fanout(), account)
