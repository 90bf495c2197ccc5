"""What the CLI does, for programs."""

import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from fairlane._admin.connection import ignore
from fairlane._admin.maintenance import Maintenance
from fairlane._admin.matching import Matching
from fairlane._http.tokens import make_token
from fairlane._operations.definition import Operation
from fairlane.ingest.calls import Calls, Fields
from fairlane.runtime.clock import SystemClock
from fairlane.schemas import reports
from fairlane.schemas.errors import NotFound, Refused, Unavailable
from fairlane.schemas.events import DEFAULT_ENV
from fairlane.schemas.functions import Named, name_of
from fairlane.schemas.times import seconds, to_datetime

_POLL_SECONDS = 0.1


def _is_target(to: str, shard: str) -> bool:
    return to in (shard, shard.rpartition("-")[0])


def _has_only_a_cursor(operation: Operation, report: Any) -> bool:
    if operation.name == "accounts":
        return bool(report.next and not report.accounts)
    return operation.name == "find" and report.next and not (report.items or report.unreachable)


class Admin(Maintenance, Matching, Calls[None]):
    """Operates an installation through the service at `server.url`, with an admin token.

    `init`, `check`, `snapshot`, `replay`, `backup`, `restore`, `accept_gap`, `export_rejected` and
    those that retire reach the servers themselves. So does every call when all is embedded and no
    local service answers.

    A change is an event: its call returns once the log has it, and it takes effect when a
    processor has applied it.
    """

    def configure(
        self,
        account: str,
        *,
        env: str | None = None,
        function: Named | None = None,
        key: str | None = None,
        tier: str | None = None,
        **settings: Any,
    ) -> None:
        """Change the settings of a `configure` event. `tier` places a new account.

        It raises Refused if the account is on another tier, since only `move` changes that.
        None unsets a setting, which uncovers its default. "none" lifts a default limit.
        """
        level = {"account": account, "env": env, "function": function, "key": key}
        self._publish("configure", [settings | level | {"tier": tier}])

    def set_defaults(
        self, *, tier: str | None = None, function: Named | None = None, **settings: Any
    ) -> None:
        """Change what a tier's accounts, or a function in each account, inherit. None unsets."""
        self._publish("defaults", [settings | {"tier": tier, "function": function}])

    def pause(
        self,
        account: str,
        *,
        env: str | None = None,
        function: Named | None = None,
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
        function: Named | None = None,
        key: str | None = None,
    ) -> None:
        self.configure(account, env=env, function=function, key=key, paused=None)

    def purge(
        self,
        account: str,
        *,
        env: str | None = None,
        function: Named | None = None,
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
        progress: Callable[[str], object] = ignore,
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

    def move(
        self,
        account: str,
        to: str,
        *,
        force: bool = False,
        epoch: int | None = None,
        wait: bool = False,
        timeout: float | timedelta | None = None,
        progress: Callable[[reports.MoveStatus | None, str], object] = ignore,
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

    def token(
        self,
        account: str,
        *,
        ttl: float | timedelta,
        publish: Sequence[Named] = (),
        env: str = DEFAULT_ENV,
    ) -> str:
        """A token for a customer's pages, signed with `server.signing_key`. It makes no request.

        It reads the account's items, groups, schedules and usage. It may also enqueue, signal and
        cancel for the functions in `publish`, in the environment `env`.
        """
        server, namespace = self._config.server, self._config.namespace
        now = SystemClock().now_ms() / 1000
        names = publish if isinstance(publish, str) else list(map(name_of, publish))
        return make_token(server, namespace, account, seconds(ttl), names, env, now)

    def _send(self, event: Fields) -> None:
        self._publish(event["type"], [event])

    def _perform(self, operation: Operation, arguments: Struct) -> Any:
        try:
            report = super()._perform(operation, arguments)
        except NotFound as error:
            # Any other NotFound is from a service that lacks the route.
            if operation.name == "items" and str(error).startswith("unknown account"):
                return reports.AccountItemList(items=[], next=None)
            raise
        # One request reads only so much.
        while _has_only_a_cursor(operation, report):
            report = super()._perform(operation, replace(arguments, after=report.next))
        return report
