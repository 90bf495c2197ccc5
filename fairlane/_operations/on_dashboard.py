"""Operations that the dashboard needs. They have routes, but no method in `Admin`."""

from typing import Annotated

from fairlane._operations.definition import About, Operable, operation
from fairlane._operations.parameters import Account, After, Cursor, Env, Function, Limit, OnlyKey
from fairlane.schemas import reports
from fairlane.schemas.events import DEFAULT_ENV, Discard, Redrive
from fairlane.schemas.functions import name_of
from fairlane.schemas.records import FunctionName
from fairlane.schemas.reports import DEFAULT_PAGE

_Seen = Annotated[Cursor, About("The `seen` of a group from /v1/dead/groups.")]


class OnDashboard(Operable):
    @operation("/v1/keys")
    def keys(
        self,
        account: Account,
        function: Function,
        *,
        env: Env = DEFAULT_ENV,
        key: OnlyKey = None,
        after: After = None,
        limit: Limit = DEFAULT_PAGE,
    ) -> reports.KeyList:
        """List a function's keys, or show one, whether or not it has items or settings."""
        from fairlane._operations.listings import list_keys

        name = FunctionName(account, env, name_of(function))
        return list_keys(self._local.holdups(), name, key, after, limit)

    @operation("/v1/queue", id="items")
    def queue(
        self,
        account: Account,
        function: Function,
        *,
        env: Env = DEFAULT_ENV,
        key: OnlyKey = None,
        limit: Limit = DEFAULT_PAGE,
    ) -> reports.ItemList:
        """List the front of a function or a key."""
        from fairlane._operations.listings import list_items

        return list_items(
            self._local.fanout(), FunctionName(account, env, name_of(function)), key, limit
        )

    @operation("/v1/moves")
    def moves(self) -> reports.MoveList:
        """List the moves under way, and the latest that have ended."""
        from fairlane._operations.status import list_moves

        return list_moves(self._local.fanout())

    @operation("/v1/dead/redrive", "POST")
    def redrive_dead(self, seen: _Seen) -> reports.Published:
        """Queue a group of dead letters again."""
        from fairlane._operations.dead import act_on_dead

        return reports.Published(published=act_on_dead(self._local.fanout(), Redrive, seen))

    @operation("/v1/dead/discard", "POST")
    def discard_dead(self, seen: _Seen) -> reports.Published:
        """Remove a group of dead letters."""
        from fairlane._operations.dead import act_on_dead

        return reports.Published(published=act_on_dead(self._local.fanout(), Discard, seen))
