"""Acting on all the items that a search finds."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any, TypedDict, Unpack

from msgspec import UNSET, UnsetType

from fairlane._admin.connection import Connection, item_fields
from fairlane._operations.on_search import When
from fairlane.schemas.errors import InvalidInput, NotFound, Unavailable
from fairlane.schemas.events import DEFAULT_ENV
from fairlane.schemas.failures import error_group
from fairlane.schemas.functions import Named
from fairlane.schemas.reports import MAX_PAGE, SearchItem

# An item that starts or is queued again passes a search's cursor, so a cancel looks again.
_CANCEL_PASSES = 5


class Narrowing(TypedDict, total=False):
    """As `search` takes them."""

    state: str | Sequence[str] | None
    tag: str | None
    group: str | None
    executor: str | None
    since: When | None
    until: When | None


class Matching(Connection):
    def redrive(
        self,
        account: str | UnsetType = UNSET,
        function: Named | None = None,
        id: str | None = None,
        *,
        env: str | None = None,
        error: str | None = None,
        **filters: Unpack[Narrowing],
    ) -> int:
        """Queue again the dead letters that `search` finds, and return how many.

        With both `account` and `function`, `env` is `default` unless it is given.
        """
        return self._act_on_dead("redrive", _one(account), function, id, env, error, filters)

    def discard(
        self,
        account: str | UnsetType = UNSET,
        function: Named | None = None,
        id: str | None = None,
        *,
        env: str | None = None,
        error: str | None = None,
        **filters: Unpack[Narrowing],
    ) -> int:
        """Remove dead letters, chosen as for `redrive`, and return how many."""
        return self._act_on_dead("discard", _one(account), function, id, env, error, filters)

    def cancel_matching(
        self,
        account: str | UnsetType = UNSET,
        function: Named | None = None,
        id: str | None = None,
        *,
        env: str | None = None,
        **filters: Unpack[Narrowing],
    ) -> int:
        """Cancel the items that `search` finds, and return how many.

        Unless `state` is given, they are those that are queued or running.
        """
        wanted: dict[str, Any] = {"account": _one(account), "env": env, "function": function}
        wanted |= {"id": id, **filters}
        if all(value is None for value in wanted.values()):
            raise InvalidInput("give a filter; to cancel every item, give `state`")
        wanted["state"] = _states(filters, ("queued", "running"), ("queued", "running", "dead"))
        seen: set[tuple[str, str, str, str]] = set()
        newest: datetime | None = None  # what was published after the call began is left alone
        # Looking again for what can come to match would cancel the items that take the freed slots.
        steady = {"queued", "running"} <= {*wanted["state"]}
        steady &= wanted.get("executor") is None and wanted.get("since") is None
        for _ in range(_CANCEL_PASSES if steady else 1):
            before = len(seen)
            for items in self._pages(wanted):
                newest = newest or max((each.since for each in items), default=None)
                old = (x for x in items if newest and (x.enqueued_at or newest) <= newest)
                new = [x for x in map(_name, old) if x not in seen]
                self._publish("cancel", [item_fields(*name) for name in new])
                seen.update(new)
            if len(seen) == before:
                break
        return len(seen)

    def _act_on_dead(
        self,
        kind: str,
        account: str | None,
        function: Named | None,
        id: str | None,
        env: str | None,
        error: str | None,
        filters: Narrowing,
    ) -> int:
        if id is not None and error is not None:
            raise InvalidInput("give `id` or `error`, not both")
        wanted: dict[str, Any] = {"account": account, "env": env, "function": function, "id": id}
        wanted |= filters
        wanted["state"] = _states(filters, ("dead",), ("dead",))
        if account and function:
            wanted["env"] = env or DEFAULT_ENV
        if account and function and id:
            if (state := self.explain(account, function, id, env=wanted["env"]).state) != "dead":
                raise NotFound(f"item `{id}` is {state}, not a dead letter")
        elif account:
            self.account(account)  # a misspelt one is an error
        count = 0
        # One that dies again is later than the cursor, so none is met twice.
        for items in self._pages(wanted):
            chosen = [each for each in items if error is None or error == error_group(each.error)]
            self._publish(kind, [item_fields(*_name(each), death=each.death) for each in chosen])
            count += len(chosen)
        return count

    def _pages(self, wanted: dict[str, Any]) -> Iterator[list[SearchItem]]:
        after, count = None, 0
        while True:
            page = self.search(**wanted, after=after, limit=MAX_PAGE)
            yield page.items
            count, after = count + len(page.items), page.next
            if page.unreachable:
                raise Unavailable(
                    f"database `{page.unreachable[0]}` did not answer after {count} items; "
                    "repeat this when it is back"
                )
            if after is None:
                return


def _one(account: str | UnsetType) -> str | None:
    """None is refused, since a lookup that found no customer must not mean all of them."""
    if account is None:
        raise InvalidInput("`account` is None; to act on all accounts, leave it out")
    return None if account is UNSET else account


def _name(item: SearchItem) -> tuple[str, str, str, str]:
    return item.account, item.env, item.function, item.id


def _states(filters: Narrowing, usual: Sequence[str], allowed: Sequence[str]) -> Sequence[str]:
    if (state := filters.get("state")) is None:
        return usual
    states = ",".join([state] if isinstance(state, str) else state).split(",")
    if not {*states} <= {*allowed}:
        raise InvalidInput(f"this acts only on items whose `state` is {' or '.join(allowed)}")
    return states
