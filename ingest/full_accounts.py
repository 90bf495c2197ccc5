"""What a producer knows of the accounts at their `max_queued`, and of full mailboxes.

Publishing does not depend on it: when nothing can be learned, no account counts as full.
"""

import asyncio
import logging
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from random import Random

from fairlane.fdb_layer.database import Database
from fairlane.fdb_layer.engines import open_engine
from fairlane.fdb_layer.full_accounts import all_full
from fairlane.runtime.clock import Clock
from fairlane.runtime.service_client import ServiceClient
from fairlane.schemas.assignments import FullAccountsReply
from fairlane.schemas.config import Config
from fairlane.schemas.decoding import decode_json
from fairlane.schemas.errors import FairlaneError, QueueFull
from fairlane.schemas.events import Enqueue, Event, Signal
from fairlane.schemas.flows import Full, full_of

logger = logging.getLogger(__name__)

# A producer may get a service's oldest answer, so the two together stay well under 2 s.
PRODUCER_TTL_MS = 800
SERVICE_TTL_MS = 300
_USABLE_TTLS = 1.5  # up to this age an answer still serves while the next is being asked for
_OLDEST_MS = 2_000  # while a source is down no caller waits, and an older answer refuses nobody
_TIMEOUT_SECONDS = 1.0
_REST_MS = 5_000

REFUSABLE = (Enqueue, Signal)

Source = Callable[[], Full]


class FullAccounts:
    """Asks its sources when it is used, at most once in `ttl_ms`. Safe to share between threads."""

    def __init__(self, sources: Sequence[Source], clock: Clock, ttl_ms: int) -> None:
        self._sources = dict.fromkeys(sources, 0)  # until when each rests, after a failure
        self._clock = clock
        self._ttl_ms = ttl_ms
        self._asking = threading.Lock()
        self._limits: Full = {}
        self._asked_ms = 0
        self._task: asyncio.Task[Full] | None = None
        self._awaited = False

    def limits(self) -> Full:
        """Of the accounts and mailboxes that are full."""
        if not self._fresh and self._asking.acquire(blocking=not self._usable):
            try:
                if not self._fresh:
                    self._limits = self._ask()
                    self._asked_ms = self._clock.now_ms()
            finally:
                self._asking.release()
        return self._recent

    async def limits_async(self) -> Full:
        """Either no caller waits for an answer or all do, so that calls keep their order."""
        task = self._task
        if task is None or task.done():
            if self._fresh:
                return self._limits
            self._awaited = not self._usable
            self._task = task = asyncio.create_task(asyncio.to_thread(self.limits))
        return await asyncio.shield(task) if self._awaited else self._recent

    def close(self) -> None:
        """Wait for a question that is under way, and ask no more."""
        with self._asking:
            self._sources = {}

    @property
    def _fresh(self) -> bool:
        return 0 <= self._clock.now_ms() - self._asked_ms < self._ttl_ms

    @property
    def _recent(self) -> Full:
        return self._limits if 0 <= self._clock.now_ms() - self._asked_ms < _OLDEST_MS else {}

    @property
    def _usable(self) -> bool:
        """A source that is down holds up only the caller that tries it again."""
        age_ms = self._clock.now_ms() - self._asked_ms
        return age_ms < _USABLE_TTLS * self._ttl_ms or any(self._sources.values())

    def _ask(self) -> Full:
        limits: Full = {}
        for source, resting_until_ms in self._sources.items():
            if self._clock.now_ms() >= resting_until_ms:
                try:
                    limits = {**limits, **source()}
                    self._sources[source] = 0
                except FairlaneError as error:
                    logger.info("publishing without regard to `max_queued`: %s", error)
                    self._sources[source] = self._clock.now_ms() + _REST_MS
        return limits


class ProducersFullAccounts(FullAccounts):
    """Once its sources have failed, it tries them again on a thread, so that no publish waits."""

    def limits(self) -> Full:
        if not (rests := list(self._sources.values())) or not all(rests):
            return super().limits()
        if self._clock.now_ms() >= min(rests) and not self._asking.locked():
            threading.Thread(target=super().limits, name="full accounts", daemon=True).start()
        return {}


def check_room(events: Iterable[Event], full: Full) -> None:
    for event in events if full else ():
        if isinstance(event, Enqueue) and event.account in full:
            raise QueueFull(
                f"account `{event.account}` has reached its `max_queued` of "
                f"{full[event.account]:,} waiting items, so this call published nothing; "
                "try again when some have run, or raise the limit"
            )
        if isinstance(event, Signal) and (
            limit := full.get((event.account, event.env, event.function, event.id))
        ):
            raise QueueFull(
                f"run `{event.id}` of function `{event.function}` of account `{event.account}` has "
                f"{limit:,} signals waiting, which fills its mailbox, so this call published "
                "nothing; try again when it has received some"
            )


def from_databases(databases: Iterable[Database]) -> list[Source]:
    return [partial(all_full, each, _TIMEOUT_SECONDS) for each in databases]


def producer_sources(
    config: Config, client: ServiceClient, clock: Clock, owned: ExitStack
) -> list[Source]:
    """The metadata service; or the databases themselves, where all is on this machine."""
    if not (config.log.path and all(place.path for place in config.databases.values())):
        return [partial(_ask_service, client)]
    opened: dict[str, Database] = {}
    engines = owned.enter_context(ExitStack())

    def read(name: str) -> Full:
        place = config.databases[name]
        if name not in opened:
            if not os.path.exists(str(place.path)):
                return {}
            engine = engines.enter_context(closing(open_engine(place, config.namespace)))
            opened[name] = Database(name, engine, config, clock, Random())
        return all_full(opened[name], _TIMEOUT_SECONDS)

    return [partial(read, name) for name in config.databases]


def _ask_service(client: ServiceClient) -> Full:
    reply = client.call("GET", "/v1/full", timeout=_TIMEOUT_SECONDS)
    full = decode_json(reply, FullAccountsReply)
    return full_of(full.accounts, full.mailboxes)
