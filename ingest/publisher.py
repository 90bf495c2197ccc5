"""Packs parsed events into records and sees them into the log."""

import asyncio
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from copy import copy
from functools import partial
from typing import NamedTuple, Self

from fairlane.ingest.batching import Batcher
from fairlane.ingest.cache import open_producer_cache
from fairlane.ingest.full_accounts import (
    PRODUCER_TTL_MS,
    FullAccounts,
    ProducersFullAccounts,
    check_room,
    producer_sources,
)
from fairlane.ingest.lanes import CallShape
from fairlane.ingest.log import open_log
from fairlane.ingest.log.embedded import EmbeddedLog
from fairlane.ingest.log.partitioning import partition_of
from fairlane.ingest.log.seam import Entry, Log
from fairlane.ingest.routing import Router, service_lookup
from fairlane.runtime.clock import Clock, SystemClock
from fairlane.runtime.service_client import ServiceClient
from fairlane.runtime.tracing import current_traceparent
from fairlane.schemas.config import Config
from fairlane.schemas.cron import check_steps
from fairlane.schemas.defaults import wildcard_warning
from fairlane.schemas.errors import InvalidInput, PublishError, Refused, Unavailable
from fairlane.schemas.event_json import encode_event
from fairlane.schemas.events import Configure, Enqueue, Event, Schedule
from fairlane.schemas.limits import MAX_RECORD_BYTES
from fairlane.schemas.placement import check_targets
from fairlane.schemas.routes import Lane, Topic

logger = logging.getLogger(__name__)

# Enough to make a record's own cost vanish, few enough for one or two transactions.
RECORD_EVENTS = 1_000
_PARTITIONS_TTL_MS = 10_000
_ID_BYTES = 16
_GATHER_SECONDS = 0.002

# Beyond these, an event loop prepares events on a thread, and callers wait their turn.
_LOOP_EVENTS = 16
_LOOP_CALLS = 10_000

_Failures = dict[str, Unavailable]  # by account


class _Call(NamedTuple):
    lane: Lane
    large: bool
    ids: list[str | None]
    texts: dict[str, list[bytes]]  # each account's events, in order
    tiers: dict[str, str]


class Publisher:
    """Safe to share between threads and one loop's tasks, whose concurrent calls share records.

    It closes nothing that it was given. A lone `publish` starts no thread.
    """

    def __init__(
        self,
        config: Config,
        log: Log,
        router: Router,
        *,
        full: FullAccounts | None = None,
        clock: Clock | None = None,
        random_bytes: Callable[[int], bytes] = os.urandom,
    ) -> None:
        self._config = config
        self._log = log
        self._router = router
        self._full = full
        # Kafka's topics fail apart. Embedded ones share a file, and each write waits for the disk.
        self._one_write = isinstance(log, EmbeddedLog)
        self._clock = clock or SystemClock()
        self._random_bytes = random_bytes
        self._partitions: dict[Topic, tuple[int, int]] = {}  # count, and when it goes stale
        self._loop_calls = asyncio.Semaphore(_LOOP_CALLS)
        # The loop is woken once for a batch, not once for each of its calls.
        self._awaited: dict[Future[_Failures], asyncio.Future[_Failures]] = {}
        self._owned = ExitStack()
        # Large calls have their own, so that a small one never waits behind them. A caller's
        # order still holds, as each of its calls returns only once the log has it.
        lanes: tuple[Lane, ...] = ("events", "bulk")
        self._batchers = {
            (lane, large): Batcher(partial(self._write, lane), _GATHER_SECONDS)
            for lane in lanes
            for large in (False, True)
        }

    @classmethod
    def open(cls, config: Config) -> Self:
        """With a log, a cache and a metadata client of its own."""
        clock = SystemClock()
        with ExitStack() as owned:
            client = ServiceClient(config.server)
            owned.callback(client.close)
            cache = open_producer_cache(config, clock)
            owned.callback(cache.close)
            log = open_log(config)
            owned.callback(log.close)
            router = Router(config, cache, service_lookup(client), clock)
            sources = producer_sources(config, client, clock, owned)
            full = ProducersFullAccounts(sources, clock, PRODUCER_TTL_MS)
            owned.callback(full.close)
            publisher = cls(config, log, router, full=full)
            publisher._owned = owned.pop_all()
        return publisher

    def publish(
        self, events: Sequence[Event], bulk: bool | None = None, *, accepted: bool = False
    ) -> list[str | None]:
        """Return each event's id once the log has them all.

        `max_queued` does not refuse events that their sender has been told are `accepted`.
        """
        call = self._prepare(events, bulk)
        if self._full and not accepted and any(isinstance(event, Enqueue) for event in events):
            check_room(events, self._full.limits())
        written = self._batchers[call.lane, call.large].submit(call, may_block=True)
        return _conclude(call, written.result())

    async def publish_async(
        self, events: Sequence[Event], bulk: bool | None = None
    ) -> list[str | None]:
        async with self._loop_calls:
            if len(events) <= _LOOP_EVENTS:
                call = self._prepare(events, bulk)
            else:
                call = await asyncio.to_thread(self._prepare, events, bulk)
            if self._full and any(isinstance(event, Enqueue) for event in events):
                check_room(events, await self._full.limits_async())
            written = self._batchers[call.lane, call.large].submit(call)
            if written not in self._awaited:
                self._awaited[written] = asyncio.wrap_future(written)
                self._awaited[written].add_done_callback(lambda _: self._awaited.pop(written))
            return _conclude(call, await asyncio.shield(self._awaited[written]))

    def check(self, event: Event) -> None:
        """Raise InvalidInput for an unknown tier or shard, or a cron step that is too long."""
        check_targets(self._config, event)
        if isinstance(event, Schedule) and event.cron:
            check_steps(event.cron)

    def close(self) -> None:
        """Wait for the calls under way."""
        for batcher in self._batchers.values():
            batcher.close()
        self._owned.close()

    def _prepare(self, events: Sequence[Event], bulk: bool | None) -> _Call:
        shape = CallShape(events)
        if bulk is None:
            bulk = shape.suits_bulk
        call = _Call("bulk" if bulk else "events", shape.large, [], defaultdict(list), {})
        digits = 2 * _ID_BYTES
        fresh = ""
        traceparent = current_traceparent()
        for index, event in enumerate(events):
            try:
                self.check(event)
            except InvalidInput as error:
                place = f"events[{index}]: " if len(events) > 1 else ""
                raise InvalidInput(f"{place}{error}") from None
            if isinstance(event, Enqueue):
                if event.id is None:
                    fresh = fresh or self._random_bytes(_ID_BYTES * len(events)).hex()
                    event = copy(event)
                    event.id = fresh[index * digits : (index + 1) * digits]
                if traceparent and event.traceparent is None:
                    event = copy(event)
                    event.traceparent = traceparent
            elif warning := wildcard_warning(event):
                logger.warning("%s", warning)
            if isinstance(event, Enqueue | Configure) and event.tier is not None:
                call.tiers.setdefault(event.account, event.tier)
            call.ids.append(getattr(event, "id", None))
            call.texts[event.account].append(encode_event(event))
        return call

    def _write(self, lane: Lane, calls: list[_Call]) -> _Failures:
        texts: dict[str, list[bytes]] = defaultdict(list)
        tiers: dict[str, str] = {}
        for call in calls:
            for account, own in call.texts.items():
                texts[account] += own
            for account, tier in call.tiers.items():
                tiers.setdefault(account, tier)
        topics: dict[Topic, dict[str, list[bytes]]] = defaultdict(dict)
        routes = self._router.databases({account: tiers.get(account) for account in texts})
        for account, database in routes.items():
            topics[Topic(database, lane)][account] = texts[account]

        failures: _Failures = {}
        packed = [(list(own), self._pack(topic, own)) for topic, own in topics.items()]
        if self._one_write and len(packed) > 1:
            packed = [(list(texts), [entry for _, entries in packed for entry in entries])]
        for senders, future in [(names, self._log.send(entries)) for names, entries in packed]:
            try:
                future.result()
            except Unavailable as error:
                failures |= dict.fromkeys(senders, error)
        return failures

    def _pack(self, topic: Topic, accounts: dict[str, list[bytes]]) -> list[Entry]:
        # Accounts share a record only if it is known that they share a partition.
        partitions = self._count_partitions(topic) if len(accounts) > 1 else None
        groups: dict[int, list[tuple[str, list[bytes]]]] = defaultdict(list)
        for number, (account, texts) in enumerate(accounts.items()):
            group = partition_of(account, partitions) if partitions else number
            groups[group].append((account, texts))
        return [entry for group in groups.values() for entry in _cut_records(topic, group)]

    def _count_partitions(self, topic: Topic) -> int | None:
        count, stale_ms = self._partitions.get(topic, (0, 0))
        if self._clock.now_ms() >= stale_ms:
            try:
                count = self._log.describe(topic).partitions
            except Refused:  # the write will create the topic, or say that it is missing
                return None
            except Unavailable:  # the write may yet succeed, as it waits out a broker's failover
                pass
            self._partitions[topic] = (count, self._clock.now_ms() + _PARTITIONS_TTL_MS)
        return count


def _cut_records(topic: Topic, accounts: list[tuple[str, list[bytes]]]) -> Iterator[Entry]:
    held: list[bytes] = []
    key, size = "", 1
    for account, texts in accounts:
        for text in texts:
            size += len(text) + 1
            if size > MAX_RECORD_BYTES or len(held) == RECORD_EVENTS:
                yield Entry(topic, key, b"[%b]" % b",".join(held))
                held, size = [], len(text) + 2
            held.append(text)
            key = account
    yield Entry(topic, key, b"[%b]" % b",".join(held))


def _conclude(call: _Call, failures: _Failures) -> list[str | None]:
    for account in call.texts if failures else ():
        if account in failures:
            raise PublishError(str(failures[account]), call.ids)
    return call.ids
