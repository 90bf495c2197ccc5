"""What the CLI does, for programs."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from datetime import datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar
from urllib.parse import urlencode

import msgspec
from msgspec import Raw
from msgspec.structs import asdict

from fairlane._calls import CALLS, read_arguments
from fairlane._servers import Servers
from fairlane.ingest.encoding import to_event
from fairlane.runtime.addresses import Address
from fairlane.runtime.clock import SystemClock
from fairlane.runtime.config import ConfigSource, load_config
from fairlane.runtime.per_process import PerProcess
from fairlane.runtime.service_client import ServiceClient
from fairlane.schemas import reports
from fairlane.schemas.errors import FairlaneError, InvalidInput, NotFound, Refused, Unavailable
from fairlane.schemas.events import DEFAULT_ENV, encode_event
from fairlane.schemas.limits import MAX_WAIT_SECONDS
from fairlane.schemas.reports import DEFAULT_PAGE, MAX_PAGE, AccountOrder
from fairlane.schemas.times import seconds, to_datetime

if TYPE_CHECKING:
    from fairlane._operations import Operations
    from fairlane.processors.backend import Backend
    from fairlane.processors.replay.rebuild import ReplayReport

T = TypeVar("T")

_TIMEOUT_SECONDS = 30
_POLL_SECONDS = 0.1


def _is_target(to: str, shard: str) -> bool:
    return to in (shard, shard.rpartition("-")[0])


def _ignore(*_: object) -> None:
    pass


class Admin:
    """Operates an installation through the service at `server.url`, with an admin token.

    `init`, `check`, `snapshot`, `replay`, `accept_gap`, `export_rejected` and those that retire
    reach the servers themselves. So does every call when all is embedded and no local service
    answers. A change is an event: its call returns once the log has it, and it takes effect when a
    processor has applied it.
    """

    def __init__(self, config: ConfigSource = None) -> None:
        self._config = config = load_config(config)
        self._service = ServiceClient(config.server)
        self._servers = PerProcess(partial(Servers, config), Servers.close)
        places = [config.log.path, *(each.path for each in config.databases.values())]
        self._embedded = all(places) and Address.of_url(config.server.url).loopback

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
        return self._ask(
            "account_items", reports.AccountItemList, **narrowed, after=after, limit=limit
        )

    def group(self, account: str, id: str) -> reports.GroupStatus:
        return self._ask("group", reports.GroupStatus, account=account, id=id)

    def explain(
        self, account: str, function: str, id: str, *, env: str = DEFAULT_ENV
    ) -> reports.Explanation:
        return self._ask("explain", reports.Explanation, **_item(account, env, function, id))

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
        return self._ask("item_data", reports.ItemData, **_item(account, env, function, id))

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

    def export_rejected(self, database: str | None = None) -> Iterator[bytes | None]:
        """Each rejected event as a line to publish again, or None if the log no longer has it."""
        from fairlane.processors.rejections import rejected_lines

        if database is not None:
            self._config.check_database(database)
        names = self._config.databases if database is None else [database]
        return (line for name in names for line in rejected_lines(self._prepared, name))

    def configure(
        self,
        account: str,
        *,
        env: str | None = None,
        function: str | None = None,
        key: str | None = None,
        tier: str | None = None,
        **settings: Any,
    ) -> None:
        """Change the settings of a `configure` event. `tier` places a new account.

        None unsets a setting, which uncovers its default. "none" lifts a default limit.
        """
        level = {"account": account, "env": env, "function": function, "key": key}
        self._publish("configure", [settings | level | {"tier": tier}])

    def set_defaults(
        self, *, tier: str | None = None, function: str | None = None, **settings: Any
    ) -> None:
        """Change what a tier's accounts, or a function in each account, inherit. None unsets."""
        self._publish("defaults", [settings | {"tier": tier, "function": function}])

    def defaults(
        self, *, tier: str | None = None, function: str | None = None
    ) -> reports.DefaultList:
        """All that are set, or those that can hold for a tier or a function."""
        return self._ask("defaults", reports.DefaultList, tier=tier, function=function)

    def pause(
        self,
        account: str,
        *,
        env: str | None = None,
        function: str | None = None,
        key: str | None = None,
        duration: float | timedelta | None = None,
    ) -> None:
        """Start nothing of it until `resume`, or until `duration` has passed."""
        self.configure(account, env=env, function=function, key=key, paused=True, duration=duration)

    def resume(
        self,
        account: str,
        *,
        env: str | None = None,
        function: str | None = None,
        key: str | None = None,
    ) -> None:
        self.configure(account, env=env, function=function, key=key, paused=None)

    def cancel(self, account: str, function: str, id: str, *, env: str = DEFAULT_ENV) -> None:
        self._publish("cancel", [_item(account, env, function, id)])

    def cancel_group(self, account: str, id: str) -> None:
        self._publish("cancel_group", [{"account": account, "id": id}])

    def reschedule(
        self,
        account: str,
        function: str,
        id: str,
        *,
        env: str = DEFAULT_ENV,
        at: datetime | None = None,
        delay: float | timedelta | None = None,
    ) -> None:
        self._publish("reschedule", [_item(account, env, function, id, at=at, delay=delay)])

    def schedule(self, account: str, function: str, *, id: str, **fields: Any) -> None:
        """Takes the arguments of `Producer.schedule`."""
        self._publish("schedule", [fields | {"account": account, "function": function, "id": id}])

    def unschedule(self, account: str, function: str, id: str, *, env: str = DEFAULT_ENV) -> None:
        self._publish("unschedule", [_item(account, env, function, id)])

    def redrive(
        self,
        account: str,
        function: str | None = None,
        id: str | None = None,
        *,
        env: str | None = None,
        error: str | None = None,
    ) -> int:
        """Queue a dead letter again, or with no `id` all that match. Return how many."""
        return self._act_on_dead("redrive", account, function, id, env, error)

    def discard(
        self,
        account: str,
        function: str | None = None,
        id: str | None = None,
        *,
        env: str | None = None,
        error: str | None = None,
    ) -> int:
        """Remove a dead letter, or with no `id` all that match. Return how many."""
        return self._act_on_dead("discard", account, function, id, env, error)

    def purge(
        self,
        account: str,
        *,
        env: str | None = None,
        function: str | None = None,
        key: str | None = None,
    ) -> None:
        """Cancel all items of an account, or of a part of it, that have been published so far."""
        self._publish("purge", [{"account": account, "env": env, "function": function, "key": key}])

    def erase(
        self,
        account: str,
        *,
        wait: bool = False,
        timeout: float | timedelta | None = None,
        progress: Callable[[str], object] = _ignore,
    ) -> None:
        """Remove all that the databases and the cache hold of an account.

        With `wait`, return once every database has finished, or raise Unavailable after `timeout`;
        the erase goes on. Meanwhile `progress` gets what it waits for.
        """
        deadline = time.monotonic() + (float("inf") if timeout is None else seconds(timeout))
        earlier = self.erasure(account).erased_at if wait else None
        self._publish("erase", [{"account": account}])
        while wait:
            message = "waiting for a processor to read the erase event"
            try:
                found = self.erasure(account)
                if found.erased_at != earlier:
                    if found.finished:
                        return
                    message = f"waiting for database {', '.join(found.pending)}"
            except Unavailable as error:
                message = str(error)
            progress(message)
            if time.monotonic() >= deadline:
                raise Unavailable(f"the erase has not ended yet, and goes on: {message}")
            time.sleep(_POLL_SECONDS)

    def erasure(self, account: str) -> reports.ErasureStatus:
        return self._ask("erasure", reports.ErasureStatus, account=account)

    def move(
        self,
        account: str,
        to: str,
        *,
        force: bool = False,
        epoch: int | None = None,
        wait: bool = False,
        timeout: float | timedelta | None = None,
        progress: Callable[[reports.MoveStatus | None, str], object] = _ignore,
    ) -> None:
        """Move an account to a shard or a tier.

        With `wait`, return once it is there, or raise Unavailable after `timeout`; the move goes
        on. Meanwhile `progress` gets the move's status, if it has one, and what it waits for.
        If a later move takes the place of this one, raise Refused.

        With `force` and the `epoch` of a move's status, force that move, or raise Refused if it is
        no longer under way.
        """
        if epoch is not None and force:
            move = self.account(account).move
            if not (move and move.epoch == epoch and _is_target(to, move.to)):
                raise Refused(f"the move to `{to}` with epoch {epoch} is no longer under way")
        asked_at = to_datetime(SystemClock().now_ms())
        deadline = time.monotonic() + (float("inf") if timeout is None else seconds(timeout))
        self._publish("move", [{"account": account, "to": to, "force": force, "epoch": epoch}])
        begun = False
        while wait:
            move, message = None, "waiting for a processor to read the move event"
            try:
                found = self.account(account)
                ended = [each for each in found.recent_moves if _is_target(to, each.to)]
                last = ended[0] if ended and ended[0].ended_at >= asked_at else None
                if force and last and last.outcome == "completed":
                    return  # though a move that waited behind it may be under way by now
                begun |= last is not None and last.requested_at >= asked_at
                if move := found.move:
                    message = move.message
                    begun |= _is_target(to, move.to)
                elif _is_target(to, found.shard):
                    return
                elif begun:
                    raise Refused(f"a later move replaced this one; it ended on {found.shard}")
            except NotFound:
                pass
            except Unavailable as error:
                message = str(error)
            progress(move, message)
            if time.monotonic() >= deadline:
                raise Unavailable(f"the move has not ended yet, and goes on: {message}")
            time.sleep(_POLL_SECONDS)

    def rebalance(
        self, *, apply: bool = False, window: float | timedelta = 2
    ) -> reports.RebalancePlan:
        """Plan moves from the load measured over `window`, and with `apply` start them."""
        return self._ask("rebalance", reports.RebalancePlan, apply=apply, window=seconds(window))

    def init(self, *, progress: Callable[[str, str, int], object] = _ignore) -> None:
        """Create topics, and prepare or migrate databases. Safe to repeat.

        During a migration, `progress` gets the database, the step and how many rows that has read.
        """
        from fairlane.processors.prepare import prepare

        prepare(self._backend, progress)

    def check(self, *, repair: bool = False) -> reports.CheckReport:
        return self._operations.check(repair)

    def snapshot(
        self, database: str | None = None, *, progress: Callable[[str, int], object] = _ignore
    ) -> dict[str, int]:
        """Snapshot one database or all, and return how many records each wrote to the log."""
        from fairlane.processors.replay.snapshot import take_snapshot

        if database is not None:
            self._config.check_database(database)
        names = self._config.databases if database is None else [database]
        return {
            name: take_snapshot(self._prepared, name, partial(progress, name)) for name in names
        }

    def replay(
        self,
        into: str,
        *,
        source: str | None = None,
        accounts: Sequence[str] = (),
        source_lost: bool = False,
        progress: Callable[[str, int, int], object] = _ignore,
    ) -> "ReplayReport":
        """Rebuild accounts from the log. `progress` gets a phase, how much is done, and of what."""
        from fairlane.processors.gaps import refuse_gaps
        from fairlane.processors.replay.rebuild import replay

        if isinstance(accounts, str):
            raise InvalidInput("`accounts` must be a list of names")
        report = replay(self._backend, into, source, accounts, source_lost, progress)
        if not report.accounts:
            refuse_gaps(self._backend, into)
        return report

    def accept_gap(self, database: str | None = None) -> list[reports.LogGap]:
        """Let processors go on past events that retention removed unread, and list them."""
        from fairlane.processors.gaps import accept_gaps

        if database is not None:
            self._config.check_database(database)
        names = self._config.databases if database is None else [database]
        return [gap for name in names for gap in accept_gaps(self._prepared, name)]

    def retire(
        self,
        tier: str | None = None,
        *,
        database: str | None = None,
        to: str | None = None,
        keep: int = 0,
        timeout: float | timedelta | None = None,
        progress: Callable[[str], object] = _ignore,
    ) -> int:
        """Move all accounts of a tier or a database `to` a tier, or onto its first `keep` shards.

        Return how many it moved, once the configuration can leave the emptied shards out. Raise
        Unavailable after `timeout`; a second call goes on. `progress` gets what it waits for.
        """
        from fairlane.processors.retirement import Retirement

        limit = float("inf") if timeout is None else seconds(timeout)
        return Retirement(self._prepared, tier, database).run(to, keep, limit, progress)

    def cancel_retirement(self, tier: str | None = None, *, database: str | None = None) -> None:
        """Let its shards take accounts again. Those that have left stay where they are."""
        from fairlane.processors.retirement import Retirement

        Retirement(self._prepared, tier, database).cancel()

    def close(self) -> None:
        self._servers.close()
        self._service.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _backend(self) -> "Backend":
        return self._servers.get().backend

    @property
    def _prepared(self) -> "Backend":
        return self._servers.get().prepared

    @property
    def _operations(self) -> "Operations":
        return self._servers.get().operations

    def _ask(self, name: str, reply: type[T], /, **values: Any) -> T:
        call = CALLS[name]
        given = {name: value for name, value in values.items() if value is not None}
        arguments = read_arguments(call.arguments, given)
        try:
            if call.method == "GET":
                path = f"{call.path}?{urlencode(given)}"
                text = self._service.call("GET", path, timeout=_TIMEOUT_SECONDS)
            else:
                body, timeout = msgspec.json.encode(arguments), _TIMEOUT_SECONDS + MAX_WAIT_SECONDS
                text = self._service.call("POST", call.path, body, timeout=timeout)
        except Unavailable:
            if not self._embedded:
                raise
            found: T = getattr(self._operations, name)(**asdict(arguments))
            return found
        try:
            return msgspec.json.decode(text, type=reply)
        except msgspec.MsgspecError as error:
            raise FairlaneError(
                f"the reply to {call.path} is not Fairlane's ({error}); check `server.url`"
            ) from None

    def _publish(self, kind: str, fields: Iterable[Mapping[str, Any]]) -> None:
        events = [to_event({**each, "type": kind}) for each in fields]
        body = msgspec.json.encode({"events": [Raw(encode_event(event)) for event in events]})
        try:
            self._service.call("POST", "/v1/events", body, timeout=_TIMEOUT_SECONDS)
        except Unavailable as error:
            if not self._embedded:
                raise Unavailable(
                    f"{error}. If the {kind} reached the service, it may still take effect"
                ) from None
            with closing(self._prepared.publisher()) as publisher:
                publisher.publish(events)

    def _act_on_dead(
        self,
        kind: str,
        account: str,
        function: str | None,
        id: str | None,
        env: str | None,
        error: str | None,
    ) -> int:
        if id is not None:
            if error is not None:
                raise InvalidInput("give `id` or `error`, not both")
            if function is None:
                raise InvalidInput("`id` needs `function`")
            item = self.explain(account, function, id, env=env or DEFAULT_ENV)
            if item.state != "dead":
                raise NotFound(f"item `{id}` is {item.state}, not a dead letter")
            self._publish(kind, [_item(account, item.env, function, id, death=item.death)])
            return 1
        # Act on each once. A redriven item that dies again would otherwise be listed for ever.
        seen: set[tuple[str, str, str]] = set()
        after = None
        while True:
            page = self.dead(account, function, env=env, error=error, after=after, limit=MAX_PAGE)
            deaths = {(each.env, each.function, each.id): each.death for each in page.dead}
            new = [name for name in deaths if name not in seen]
            self._publish(kind, [_item(account, *name, death=deaths[name]) for name in new])
            seen.update(new)
            count, after = len(seen), page.next
            if page.unreachable:
                raise Unavailable(
                    f"database `{page.unreachable[0]}` did not answer after {count} dead letters; "
                    "repeat this when it is back"
                )
            if after is None:
                return count


def _item(account: str, env: str, function: str, id: str, **more: Any) -> dict[str, Any]:
    return {"account": account, "env": env, "function": function, "id": id} | more
