"""The calls that publish events. Each is defined once, for both producers and for `Admin`.

A call returns what its class's own hook returns: a value, or in `AsyncProducer` a coroutine. The
type parameters say which.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from typing import Any, Generic, TypeVar, Unpack, get_args, overload

from msgspec.structs import fields

from fairlane.schemas.errors import InvalidInput, unknown_name
from fairlane.schemas.events import DEFAULT_ENV, Enqueue, Event, Schedule
from fairlane.schemas.functions import (
    Data,
    Duration,
    EnqueueOptions,
    In,
    Member,
    Named,
    ScheduleOptions,
    name_of,
)

Done = TypeVar("Done")
Id = TypeVar("Id")
Ids = TypeVar("Ids")
MemberIds = TypeVar("MemberIds")
Method = TypeVar("Method", bound=Callable[..., Any])

Fields = Mapping[str, Any]


def _spelt_out(event: type[Event]) -> Callable[[Method], Method]:
    """Shows `help` and `inspect` each of a method's `**options`, with the event's default."""
    defaults = {each.name: each.default for each in fields(event)}

    def decorate(method: Method) -> Method:
        signature = inspect.signature(method)
        *named, rest = signature.parameters.values()
        named += [
            inspect.Parameter(name, rest.KEYWORD_ONLY, default=defaults[name], annotation=kind)
            for name, kind in get_args(rest.annotation)[0].__annotations__.items()
        ]
        vars(method)["__signature__"] = signature.replace(parameters=[*named, rest])
        return method

    return decorate


def _check_options(options: Fields, known: frozenset[str]) -> None:
    if not known.issuperset(options):
        raise InvalidInput(unknown_name("option", min(options.keys() - known), sorted(known)))


def _about(kind: str, account: str, function: Named, /, **rest: Any) -> dict[str, Any]:
    return {"type": kind, "account": account, "function": name_of(function), **rest}


class Calls(Generic[Done]):
    """Those that `Admin` has too."""

    def _send(self, event: Fields) -> Done:
        raise NotImplementedError

    def cancel(
        self, account: str, function: Named, id: str, *, env: str = DEFAULT_ENV, force: bool = False
    ) -> Done:
        """End an item, and with `force` its lease. Its id stays cancelled for the dedupe window."""
        return self._send(_about("cancel", account, function, id=id, env=env, force=force))

    def cancel_group(self, account: str, id: str) -> Done:
        """Cancel the members that have not ended. `then` still runs."""
        return self._send({"type": "cancel_group", "account": account, "id": id})

    def reschedule(
        self,
        account: str,
        function: Named,
        id: str,
        *,
        env: str = DEFAULT_ENV,
        at: datetime | None = None,
        delay: Duration | None = None,
    ) -> Done:
        """Give an item a new due time."""
        event = _about("reschedule", account, function, id=id, env=env, at=at, delay=delay)
        return self._send(event)

    def signal(
        self,
        account: str,
        function: Named,
        id: str,
        name: str,
        data: Any = None,
        *,
        env: str = DEFAULT_ENV,
        signal_id: str | None = None,
    ) -> Done:
        """Send a workflow's run a signal. One that comes before the wait or the enqueue is kept.

        A repeated `signal_id` adds nothing, so give one if you may repeat the call.
        """
        own = {"name": name, "data": data, "signal_id": signal_id}
        return self._send(_about("signal", account, function, id=id, env=env, **own))

    @overload
    def schedule(
        self,
        account: str,
        function: Named[None, Any],
        *,
        id: str,
        **options: Unpack[ScheduleOptions],
    ) -> Done: ...

    @overload
    def schedule(
        self,
        account: str,
        function: Named[In, Any],
        data: Data[In],
        *,
        id: str,
        **options: Unpack[ScheduleOptions],
    ) -> Done: ...

    @_spelt_out(Schedule)
    def schedule(
        self,
        account: str,
        function: Named,
        data: Any = None,
        *,
        id: str,
        **options: Unpack[ScheduleOptions],
    ) -> Done:
        """Add an item at each time of `cron` in `timezone` (UTC), or `every` so many seconds.

        The same `id` replaces the schedule. Setting the same one again changes nothing.
        """
        _check_options(options, ScheduleOptions.__optional_keys__)
        return self._send(_about("schedule", account, function, id=id, data=data, **options))

    def unschedule(self, account: str, function: Named, id: str, *, env: str = DEFAULT_ENV) -> Done:
        """Remove a schedule. The items that it has made stay."""
        return self._send(_about("unschedule", account, function, id=id, env=env))


def enqueue_fields(account: str, function: Named, data: Any, options: Fields) -> dict[str, Any]:
    _check_options(options, EnqueueOptions.__optional_keys__)
    return {"account": account, "function": name_of(function), "data": data, **options}


class ProducerCalls(Calls[Done], Generic[Done, Id, Ids, MemberIds]):
    def _send_item(self, event: Fields) -> Id:
        raise NotImplementedError

    def _send_many(self, events: Iterable[Fields], bulk: bool | None) -> Ids:
        raise NotImplementedError

    def _send_group(
        self, account: str, items: Iterable[Fields], id: str, then: Fields | None, bulk: bool | None
    ) -> MemberIds:
        raise NotImplementedError

    @overload
    def enqueue(
        self, account: str, function: Named[None, Any], **options: Unpack[EnqueueOptions]
    ) -> Id: ...

    @overload
    def enqueue(
        self,
        account: str,
        function: Named[In, Any],
        data: Data[In],
        **options: Unpack[EnqueueOptions],
    ) -> Id: ...

    @_spelt_out(Enqueue)
    def enqueue(
        self, account: str, function: Named, data: Any = None, **options: Unpack[EnqueueOptions]
    ) -> Id:
        """Add an item and return its id. `data` is any JSON value; `tier` places a new account."""
        return self._send_item(enqueue_fields(account, function, data, options))

    def enqueue_many(self, events: Iterable[Fields], *, bulk: bool | None = None) -> Ids:
        """Publish events of any type and return their ids, with None for a type that has none.

        With `bulk` they keep no order with other calls, so an account's later items need not wait.
        """
        return self._send_many(events, bulk)

    def enqueue_group(
        self,
        account: str,
        items: Iterable[Member] | Iterator[Fields],  # a generator's dicts have no declared type
        *,
        id: str,
        then: Member | None = None,
        bulk: bool | None = None,
    ) -> MemberIds:
        """Add items, and `then` to run once they have all ended. Return the members' ids.

        Each is given as in `enqueue_many`, with no `account`. After a PublishError, make the same
        call again: ids that are left out come from the group's, and `then` has the group's own.
        """
        return self._send_group(account, items, id, then, bulk)
