"""The producers that applications publish with."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from functools import partial, wraps
from typing import Any, Self, TypeVar, cast

from fairlane.ingest.calls import Fields, ProducerCalls
from fairlane.ingest.encoding import to_event, to_events, to_events_async
from fairlane.ingest.groups import group_events
from fairlane.ingest.publisher import Publisher
from fairlane.ingest.results import ResultReader, Wanted
from fairlane.runtime.config import ConfigSource, load_config
from fairlane.runtime.per_process import PerProcess
from fairlane.schemas.errors import Refused
from fairlane.schemas.events import DEFAULT_ENV
from fairlane.schemas.functions import Duration, Named, Out

R = TypeVar("R")

Later = Coroutine[Any, Any, R]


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


class Producer(_Base, ProducerCalls[None, str, list[str | None], list[str]]):
    """Publishes events. Share one between threads: their concurrent calls share records.
    A child process may inherit it, or be passed it, and then makes connections of its own.

    Every call returns once the log has its events. InvalidInput means that nothing was published.
    PublishError means that some may have been, and that repeating the call with its `ids` is safe.
    """

    def result(
        self,
        account: str,
        function: Named[Any, Out],
        id: str,
        *,
        env: str = DEFAULT_ENV,
        wait: Duration = 0,
    ) -> Out:
        """What an item's handler returned under `keep_result`, waiting up to `wait` for its end.

        Raises TimeoutError if it has not ended, and ItemFailed if it has ended in any other way
        or its value could not be kept. It asks the service at `server.url`.
        """
        return cast(Out, self._results.read(Wanted.of(account, env, function, id), wait))

    def close(self) -> None:
        """Wait for the calls under way, and disconnect."""
        self._publishers.close()
        if self._reader:
            self._reader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _send(self, event: Fields) -> None:
        self._send_item(event)

    def _send_item(self, event: Fields) -> str:
        return cast(str, self._publisher.publish([to_event(event)])[0])

    def _send_many(self, events: Iterable[Fields], bulk: bool | None) -> list[str | None]:
        return self._publisher.publish(to_events(events), bulk)

    def _send_group(
        self, account: str, items: Iterable[Fields], id: str, then: Fields | None, bulk: bool | None
    ) -> list[str]:
        events = group_events(account, items, id, then, self._publisher.check)
        ids = self._publisher.publish_parts(events, bulk)
        return cast(list[str], ids if then is None else ids[:-1])


def _awaited(method: Callable[..., Later[R]]) -> Callable[..., Later[R]]:
    """The call as an `async def`, which is what mocks and frameworks look for."""

    @wraps(method)
    async def call(*args: Any, **kwargs: Any) -> R:
        return await method(*args, **kwargs)

    return call


class AsyncProducer(
    _Base, ProducerCalls[Later[None], Later[str], Later[list[str | None]], Later[list[str]]]
):
    """`Producer` for asyncio. Share one between the tasks of a loop."""

    # Only this one is stated twice, as a type parameter cannot stand for "an awaitable of".
    async def result(
        self,
        account: str,
        function: Named[Any, Out],
        id: str,
        *,
        env: str = DEFAULT_ENV,
        wait: Duration = 0,
    ) -> Out:
        """See `Producer.result`."""
        wanted = Wanted.of(account, env, function, id)
        return cast(Out, await self._results.read_async(wanted, wait))

    async def close(self) -> None:
        """See `Producer.close`."""
        await asyncio.to_thread(self._publishers.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _send(self, event: Fields) -> None:
        await self._send_item(event)

    async def _send_item(self, event: Fields) -> str:
        return cast(str, (await self._publisher.publish_async([to_event(event)]))[0])

    async def _send_many(self, events: Iterable[Fields], bulk: bool | None) -> list[str | None]:
        return await self._publisher.publish_async(await to_events_async(events), bulk)

    async def _send_group(
        self, account: str, items: Iterable[Fields], id: str, then: Fields | None, bulk: bool | None
    ) -> list[str]:
        events = group_events(account, items, id, then, self._publisher.check)
        ids = await self._publisher.publish_parts_async(events, bulk)
        return cast(list[str], ids if then is None else ids[:-1])


for _name in dir(ProducerCalls):
    if not _name.startswith("_"):
        setattr(AsyncProducer, _name, _awaited(getattr(ProducerCalls, _name)))
