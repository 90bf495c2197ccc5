"""Stand-ins that lead the public clients to the testing kit's queue, and to no real one."""

import inspect
import secrets
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any, NoReturn
from unittest.mock import patch

from msgspec import Struct
from msgspec.structs import replace

from fairlane._admin import Admin
from fairlane._admin.maintenance import Maintenance
from fairlane._memory import MemorySystem
from fairlane._operations import Operations
from fairlane._operations.definition import Operation
from fairlane.executor.client import LeaseCalls, LeaseClient
from fairlane.executor.waiting import TICK_SECONDS
from fairlane.ingest.encoding import to_event
from fairlane.ingest.producer import Producer, _Base
from fairlane.ingest.publisher import Publisher
from fairlane.outbox import Outbox
from fairlane.schemas.config import Secret
from fairlane.schemas.errors import Refused
from fairlane.schemas.events import Event
from fairlane.schemas.leases import Lease, LeaseRequest, Result, ResultStatus

Pump = Callable[[], None]


class MemoryAdmin(Admin):
    """`pump` applies what has been published, so each answer is up to date."""

    def __init__(self, system: MemorySystem, pump: Pump) -> None:
        self._system, self._pump = system, pump
        server = replace(system.config.server, signing_key=Secret(secrets.token_hex(32)))
        self._config = replace(system.config, server=server)
        self._in_memory = Operations(system.backend)

    def close(self) -> None:
        pass

    @property
    def _operations(self) -> Operations:
        self._pump()
        return self._in_memory

    def _answer(self, call: Operation, arguments: Struct) -> Any:
        return self._operations._perform(call, arguments)

    def _publish(self, kind: str, fields: Iterable[Mapping[str, Any]]) -> None:
        events = [to_event({**each, "type": kind}) for each in fields]
        self._system.backend.directory.check_tiers(events)
        # These go by time, so they need a millisecond to themselves.
        margin = 0.001 if kind in ("purge", "erase") else 0
        self._system.clock.advance(margin)
        with closing(self._system.backend.publisher()) as publisher:
            publisher.publish(events)
        self._system.clock.advance(margin)


class _MemoryLeaseCalls:
    """It never waits for an item, since the queue's clock stands still."""

    def __init__(self, system: MemorySystem, pump: Pump) -> None:
        self._system, self._pump = system, pump

    def lease(self, request: LeaseRequest) -> list[Lease]:
        self._pump()
        return self._system.service.lease(request).leases

    def report(self, results: list[Result]) -> list[ResultStatus]:
        self._pump()
        return self._system.service.settle(results)

    def close(self) -> None:
        pass


@contextmanager
def capture(admin: MemoryAdmin, producer: Callable[[], Producer]) -> Iterator[None]:
    system, pump = admin._system, admin._pump
    # Any call on the servers themselves is refused, unless it is known to make sense in memory.
    on_servers: dict[str, Any] = {
        name: partial(_refuse, name) for name in vars(Maintenance) if name[0] != "_"
    }
    on_servers |= {"init": _do_nothing, "check": partial(Maintenance.check, admin)}
    calls = {"_config": admin._config, "_answer": admin._answer, "_publish": admin._publish}
    leasing = {"_calls": _MemoryLeaseCalls(system, pump)}
    with ExitStack() as stack:
        publisher = stack.enter_context(closing(system.backend.publisher()))
        publishing = {"_publisher": publisher, "_results": producer()._reader}
        for each in (
            *_redirect(_Base, publishing, lambda: vars(producer())),
            *_redirect(
                Admin, calls | on_servers, lambda: calls | on_servers | {"close": _do_nothing}
            ),
            *_redirect(LeaseClient, leasing, lambda: leasing),
            patch.object(LeaseCalls, "lease", _lease_nothing),
            patch.object(Outbox, "_insert", staticmethod(partial(_skip_the_table, publisher))),
        ):
            stack.enter_context(each)
        yield


def _redirect(
    kind: type, attributes: Mapping[str, Any], state: Callable[[], Mapping[str, Any]]
) -> Iterator[Any]:
    """Patches under which every object of `kind` has these attributes, whenever it was made.

    One that is made meanwhile opens nothing and gets `state`, so it stays in memory for good.
    """

    def open_nothing(made: object, *arguments: Any, **options: Any) -> None:
        vars(made).update(state())

    yield patch.object(kind, "__init__", open_nothing)
    for name, value in attributes.items():
        # A property, since that hides what an older object has under the same name.
        yield patch.object(kind, name, property(partial(_always, value)), create=True)


def _always(value: Any, owner: object) -> Any:
    return value


def _refuse(name: str, *arguments: Any, **options: Any) -> NoReturn:
    raise Refused(f"`Admin.{name}` works on real servers, and a MemoryQueue is capturing")


def _do_nothing(**options: Any) -> None:
    pass


def _lease_nothing(calls: LeaseCalls, request: LeaseRequest) -> list[Lease]:
    """For a running executor, which would otherwise race with the test's `drain`."""
    time.sleep(min(request.wait, TICK_SECONDS))
    return []


def _skip_the_table(publisher: Publisher, connection: Any, event: Event) -> Awaitable[None] | None:
    def publish() -> None:
        publisher.publish([event], accepted=True)

    async def publish_when_awaited() -> None:
        publish()

    if inspect.iscoroutinefunction(getattr(connection, "execute", None)):
        return publish_when_awaited()
    publish()
    return None
