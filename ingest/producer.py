"""The producers that applications publish with."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from functools import partial
from typing import Any, Literal, Self, cast

from fairlane.ingest.encoding import to_event, to_events, to_events_async
from fairlane.ingest.groups import group_events
from fairlane.ingest.publisher import Publisher
from fairlane.ingest.results import ResultReader
from fairlane.runtime.config import ConfigSource, load_config
from fairlane.runtime.per_process import PerProcess
from fairlane.schemas.errors import Refused
from fairlane.schemas.events import DEFAULT_ENV, Cancel, CatchUp, Event, Overlap


class _Base:
    def __init__(self, config: ConfigSource = None) -> None:
        """`config` is a file's path: by default $FAIRLANE_CONFIG, ./fairlane.toml, or embedded."""
        settings = load_config(config)
        self._reader: ResultReader | None = ResultReader(settings.server)
        self._publishers = PerProcess(partial(Publisher.open, settings), Publisher.close)
        self._publishers.get()  # a wrong configuration fails here

    @property
    def _publisher(self) -> Publisher:
        return self._publishers.get()

    @property
    def _results(self) -> ResultReader:
        if self._reader is None:
            raise Refused("this producer has no service to ask for a result")
        return self._reader

    @classmethod
    def _on(cls, publisher: Publisher, reader: ResultReader | None = None) -> Self:
        producer = cls.__new__(cls)
        producer._reader = reader
        producer._publishers = PerProcess(lambda: publisher, Publisher.close)
        producer._publishers.get()
        return producer


class Producer(_Base):
    """Publishes events. Share one between threads: their concurrent calls share records.
    A child process may inherit it, or be passed it, and then makes connections of its own.

    Every call returns once the log has its events. InvalidInput means that nothing was published.
    PublishError means that some may have been, and that repeating the call with its `ids` is safe.
    """

    def enqueue(
        self,
        account: str,
        function: str,
        data: Any = None,
        *,
        id: str | None = None,
        env: str = DEFAULT_ENV,
        key: str | None = None,
        at: datetime | None = None,
        delay: float | timedelta | None = None,
        max_attempts: int | None = None,
        tier: str | None = None,
        priority: int = 0,
        debounce: float | timedelta | None = None,
        max_delay: float | timedelta | None = None,
        singleton: Literal["skip", "replace"] | None = None,
        start_within: float | timedelta | None = None,
        tags: Sequence[str] = (),
    ) -> str:
        """Add an item and return its id. `data` is any JSON value; `tier` places a new account."""
        events = _one(
            "enqueue",
            account,
            env,
            function,
            id=id,
            data=data,
            key=key,
            at=at,
            delay=delay,
            max_attempts=max_attempts,
            tier=tier,
            priority=priority,
            debounce=debounce,
            max_delay=max_delay,
            singleton=singleton,
            start_within=start_within,
            tags=tags,
        )
        return cast(str, self._publisher.publish(events)[0])

    def enqueue_many(
        self, events: Iterable[Mapping[str, Any]], *, bulk: bool | None = None
    ) -> list[str | None]:
        """Publish events of any type and return their ids, with None for a type that has none.

        With `bulk` they keep no order with other calls, so an account's later items need not wait.
        """
        return self._publisher.publish(to_events(events), bulk)

    def enqueue_group(
        self,
        account: str,
        items: Iterable[Mapping[str, Any]],
        *,
        id: str,
        then: Mapping[str, Any] | None = None,
        bulk: bool | None = None,
    ) -> list[str]:
        """Add items, and `then` to run once they have all ended. Return the members' ids.

        Each is given as in `enqueue_many`, with no `account`. After a PublishError, make the same
        call again: ids that are left out come from the group's, and `then` has the group's own.
        """
        events = group_events(account, items, id, then, self._publisher.check)
        ids = self._publisher.publish_parts(events, bulk)
        return cast(list[str], ids if then is None else ids[:-1])

    def cancel_group(self, account: str, id: str) -> None:
        """Cancel the members that have not ended. `then` still runs."""
        self._publisher.publish([to_event({"type": "cancel_group", "account": account, "id": id})])

    def cancel(
        self, account: str, function: str, id: str, *, env: str = DEFAULT_ENV, force: bool = False
    ) -> None:
        """End an item, and with `force` its lease. Its id stays cancelled for the dedupe window."""
        self._publisher.publish(_one("cancel", account, env, function, id=id, force=force))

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
        """Give an item a new due time."""
        events = _one("reschedule", account, env, function, id=id, at=at, delay=delay)
        self._publisher.publish(events)

    def signal(
        self,
        account: str,
        function: str,
        id: str,
        name: str,
        data: Any = None,
        *,
        env: str = DEFAULT_ENV,
        signal_id: str | None = None,
    ) -> None:
        """Send a workflow's run a signal. One that comes before the wait or the enqueue is kept.

        A repeated `signal_id` adds nothing, so give one if you may repeat the call.
        """
        events = _one(
            "signal", account, env, function, id=id, name=name, data=data, signal_id=signal_id
        )
        self._publisher.publish(events)

    def result(
        self,
        account: str,
        function: str,
        id: str,
        *,
        env: str = DEFAULT_ENV,
        wait: float | timedelta = 0,
    ) -> Any:
        """What an item's handler returned under `keep_result`, waiting up to `wait` for its end.

        Raises TimeoutError if it has not ended, and ItemFailed if it has ended in any other way
        or its value could not be kept. It asks the service at `server.url`.
        """
        return self._results.read(_named(account, env, function, id), wait)

    def schedule(
        self,
        account: str,
        function: str,
        data: Any = None,
        *,
        id: str,
        cron: str | None = None,
        timezone: str | None = None,
        every: float | timedelta | None = None,
        env: str = DEFAULT_ENV,
        key: str | None = None,
        priority: int = 0,
        jitter: float | timedelta = 0,
        overlap: Overlap = "allow",
        catch_up: CatchUp = "latest",
        tags: Sequence[str] = (),
    ) -> None:
        """Add an item at each time of `cron` in `timezone` (UTC), or `every` so many seconds.

        The same `id` replaces the schedule. Setting the same one again changes nothing.
        """
        timing = {"cron": cron, "timezone": timezone, "every": every, "jitter": jitter}
        ticks = {"data": data, "key": key, "priority": priority, "overlap": overlap, "tags": tags}
        events = _one(
            "schedule", account, env, function, id=id, catch_up=catch_up, **timing, **ticks
        )
        self._publisher.publish(events)

    def unschedule(self, account: str, function: str, id: str, *, env: str = DEFAULT_ENV) -> None:
        """Remove a schedule. The items that it has made stay."""
        self._publisher.publish(_one("unschedule", account, env, function, id=id))

    def close(self) -> None:
        """Wait for the calls under way, and disconnect."""
        self._publishers.close()
        if self._reader:
            self._reader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncProducer(_Base):
    """`Producer` for asyncio. Share one between the tasks of a loop."""

    async def enqueue(
        self,
        account: str,
        function: str,
        data: Any = None,
        *,
        id: str | None = None,
        env: str = DEFAULT_ENV,
        key: str | None = None,
        at: datetime | None = None,
        delay: float | timedelta | None = None,
        max_attempts: int | None = None,
        tier: str | None = None,
        priority: int = 0,
        debounce: float | timedelta | None = None,
        max_delay: float | timedelta | None = None,
        singleton: Literal["skip", "replace"] | None = None,
        start_within: float | timedelta | None = None,
        tags: Sequence[str] = (),
    ) -> str:
        """See `Producer.enqueue`."""
        events = _one(
            "enqueue",
            account,
            env,
            function,
            id=id,
            data=data,
            key=key,
            at=at,
            delay=delay,
            max_attempts=max_attempts,
            tier=tier,
            priority=priority,
            debounce=debounce,
            max_delay=max_delay,
            singleton=singleton,
            start_within=start_within,
            tags=tags,
        )
        return cast(str, (await self._publisher.publish_async(events))[0])

    async def enqueue_many(
        self, events: Iterable[Mapping[str, Any]], *, bulk: bool | None = None
    ) -> list[str | None]:
        """See `Producer.enqueue_many`."""
        return await self._publisher.publish_async(await to_events_async(events), bulk)

    async def enqueue_group(
        self,
        account: str,
        items: Iterable[Mapping[str, Any]],
        *,
        id: str,
        then: Mapping[str, Any] | None = None,
        bulk: bool | None = None,
    ) -> list[str]:
        """See `Producer.enqueue_group`."""
        events = group_events(account, items, id, then, self._publisher.check)
        ids = await self._publisher.publish_parts_async(events, bulk)
        return cast(list[str], ids if then is None else ids[:-1])

    async def cancel_group(self, account: str, id: str) -> None:
        """See `Producer.cancel_group`."""
        event = to_event({"type": "cancel_group", "account": account, "id": id})
        await self._publisher.publish_async([event])

    async def cancel(
        self, account: str, function: str, id: str, *, env: str = DEFAULT_ENV, force: bool = False
    ) -> None:
        """See `Producer.cancel`."""
        await self._publisher.publish_async(
            _one("cancel", account, env, function, id=id, force=force)
        )

    async def reschedule(
        self,
        account: str,
        function: str,
        id: str,
        *,
        env: str = DEFAULT_ENV,
        at: datetime | None = None,
        delay: float | timedelta | None = None,
    ) -> None:
        """See `Producer.reschedule`."""
        events = _one("reschedule", account, env, function, id=id, at=at, delay=delay)
        await self._publisher.publish_async(events)

    async def signal(
        self,
        account: str,
        function: str,
        id: str,
        name: str,
        data: Any = None,
        *,
        env: str = DEFAULT_ENV,
        signal_id: str | None = None,
    ) -> None:
        """See `Producer.signal`."""
        events = _one(
            "signal", account, env, function, id=id, name=name, data=data, signal_id=signal_id
        )
        await self._publisher.publish_async(events)

    async def result(
        self,
        account: str,
        function: str,
        id: str,
        *,
        env: str = DEFAULT_ENV,
        wait: float | timedelta = 0,
    ) -> Any:
        """See `Producer.result`."""
        return await self._results.read_async(_named(account, env, function, id), wait)

    async def schedule(
        self,
        account: str,
        function: str,
        data: Any = None,
        *,
        id: str,
        cron: str | None = None,
        timezone: str | None = None,
        every: float | timedelta | None = None,
        env: str = DEFAULT_ENV,
        key: str | None = None,
        priority: int = 0,
        jitter: float | timedelta = 0,
        overlap: Overlap = "allow",
        catch_up: CatchUp = "latest",
        tags: Sequence[str] = (),
    ) -> None:
        """See `Producer.schedule`."""
        timing = {"cron": cron, "timezone": timezone, "every": every, "jitter": jitter}
        ticks = {"data": data, "key": key, "priority": priority, "overlap": overlap, "tags": tags}
        events = _one(
            "schedule", account, env, function, id=id, catch_up=catch_up, **timing, **ticks
        )
        await self._publisher.publish_async(events)

    async def unschedule(
        self, account: str, function: str, id: str, *, env: str = DEFAULT_ENV
    ) -> None:
        """See `Producer.unschedule`."""
        await self._publisher.publish_async(_one("unschedule", account, env, function, id=id))

    async def close(self) -> None:
        """See `Producer.close`."""
        await asyncio.to_thread(self._publishers.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


def _named(account: str, env: str, function: str, id: str) -> Cancel:
    return cast(Cancel, _one("cancel", account, env, function, id=id)[0])


def _one(kind: str, account: str, env: str, function: str, **rest: Any) -> list[Event]:
    return [to_event({"type": kind, "account": account, "env": env, "function": function} | rest)]
