"""Packs parsed events into records and sees them into the log."""

import asyncio
import logging
import os
import threading
import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from copy import copy
from functools import partial
from itertools import accumulate
from typing import Literal, NamedTuple, Self, get_args

from fairlane.ingest.batching import Batcher
from fairlane.ingest.cache import open_producer_cache
from fairlane.ingest.erases import send_erases
from fairlane.ingest.full_accounts import (
    PRODUCER_TTL_MS,
    REFUSABLE,
    FullAccounts,
    ProducersFullAccounts,
    check_room,
    producer_sources,
)
from fairlane.ingest.log import open_log
from fairlane.ingest.log.embedded import EmbeddedLog
from fairlane.ingest.log.partitioning import partition_of
from fairlane.ingest.log.seam import Entry, Log, await_sent
from fairlane.ingest.routing import Router, service_lookup
from fairlane.runtime.clock import Clock, SystemClock
from fairlane.runtime.service_client import ServiceClient
from fairlane.runtime.tracing import current_traceparent
from fairlane.schemas.config import Config
from fairlane.schemas.cron import check_steps, check_timezone
from fairlane.schemas.defaults import wildcard_warning
from fairlane.schemas.errors import InvalidInput, PublishError, Refused, Unavailable
from fairlane.schemas.event_json import encode_event
from fairlane.schemas.events import Configure, Enqueue, Erase, Event, Schedule, WithSettings
from fairlane.schemas.limits import MAX_RECORD_BYTES
from fairlane.schemas.placement import check_targets
from fairlane.schemas.routes import EVENT_LANES, Lane, Topic
from fairlane.schemas.settings import check_backoff

logger = logging.getLogger(__name__)

# Enough to make a record's own cost vanish, few enough for one or two transactions.
RECORD_EVENTS = 1_000
_PARTITIONS_TTL_MS = 10_000
_ID_BYTES = 16
_GATHER_SECONDS = 0.002
_STAMP_SECONDS = 0.001  # the log's time goes in these steps
_LARGE_EVENTS = 1_000
_LARGE_BYTES = 4 << 20

# Beyond these, an event loop prepares events on a thread, and callers wait their turn.
_LOOP_EVENTS = 200
_LOOP_CALLS = 10_000

_Failures = dict[str, Unavailable]  # by account
_Kind = Literal["small", "large", "erasing"]


class _Call(NamedTuple):
    lane: Lane
    kind: _Kind
    keyed: bool  # whether an event has a key, which may be `ordered`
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
        self._awaited: dict[Future[_Failures], asyncio.Event] = {}
        self._in_parts = 0  # how many calls in parts are under way
        self._parts_ended = threading.Condition()
        self._owned = ExitStack()
        # Slow calls have their own, so that a small one never waits behind them. A caller's
        # order still holds, as each of its calls returns only once the log has it.
        self._batchers = {
            (lane, kind): Batcher(partial(self._write, lane), _GATHER_SECONDS)
            for lane in EVENT_LANES
            for kind in get_args(_Kind)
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
        if self._full and not accepted and any(isinstance(x, REFUSABLE) for x in events):
            check_room(events, self._full.limits())
        written = self._batchers[call.lane, call.kind].submit(call, may_block=True)
        return _conclude(call, written.result())

    async def publish_async(
        self, events: Sequence[Event], bulk: bool | None = None, *, accepted: bool = False
    ) -> list[str | None]:
        async with self._loop_calls:
            if len(events) <= _LOOP_EVENTS:
                call = self._prepare(events, bulk)
            else:
                call = await asyncio.to_thread(self._prepare, events, bulk)
            if self._full and not accepted and any(isinstance(x, REFUSABLE) for x in events):
                check_room(events, await self._full.limits_async())
            written = self._batchers[call.lane, call.kind].submit(call)
            if written not in self._awaited:
                self._awaited[written] = asyncio.Event()
                written.add_done_callback(partial(self._wake, asyncio.get_running_loop()))
            await self._awaited[written].wait()
            return _conclude(call, written.result())

    def publish_parts(self, events: Iterator[Enqueue], bulk: bool | None) -> list[str | None]:
        """One call, with only a part in memory. Its events are one account's, and have ids."""
        with self._call_in_parts(events) as ids:
            while part := _take_part(events):
                ids += self.publish(part, bulk, accepted=bool(ids))
        return ids

    async def publish_parts_async(
        self, events: Iterator[Enqueue], bulk: bool | None
    ) -> list[str | None]:
        with self._call_in_parts(events) as ids:
            while part := await asyncio.to_thread(_take_part, events):
                ids += await self.publish_async(part, bulk, accepted=bool(ids))
        return ids

    def check(self, event: Event) -> None:
        """Raise InvalidInput for an unknown tier, shard or zone, or too long a step or backoff."""
        check_targets(self._config, event)
        if isinstance(event, Schedule) and event.cron:
            check_steps(event.cron)
            check_timezone(event.timezone or "UTC")
        elif isinstance(event, WithSettings) and event.backoff:
            check_backoff(event.backoff)

    def close(self) -> None:
        """Wait for the calls under way."""
        with self._parts_ended:
            self._parts_ended.wait_for(lambda: not self._in_parts)
        for batcher in self._batchers.values():
            batcher.close()
        self._owned.close()

    @contextmanager
    def _call_in_parts(self, rest: Iterator[Enqueue]) -> Iterator[list[str | None]]:
        ids: list[str | None] = []
        with self._parts_ended:
            self._in_parts += 1
        try:
            yield ids
        except PublishError as error:
            raise PublishError(str(error), [*ids, *error.ids, *(x.id for x in rest)]) from None
        finally:
            with self._parts_ended:
                self._in_parts -= 1
                self._parts_ended.notify_all()

    def _wake(self, loop: asyncio.AbstractEventLoop, written: Future[_Failures]) -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(lambda: self._awaited.pop(written).set())

    def _prepare(self, events: Sequence[Event], bulk: bool | None) -> _Call:
        ids: list[str | None] = []
        texts: dict[str, list[bytes]] = defaultdict(list)
        tiers: dict[str, str] = {}
        size, digits, fresh = 0, 2 * _ID_BYTES, ""
        keyed = erasing = False
        traceparent = current_traceparent()
        for index, event in enumerate(events):
            if not isinstance(event, Enqueue) or event.tier is not None:
                try:
                    self.check(event)
                except InvalidInput as error:
                    place = f"events[{index}]: " if len(events) > 1 else ""
                    raise InvalidInput(f"{place}{error}") from None
                if warning := wildcard_warning(event):
                    logger.warning("%s", warning)
                if isinstance(event, Enqueue | Configure) and event.tier is not None:
                    tiers.setdefault(event.account, event.tier)
                erasing |= isinstance(event, Erase)
            keyed = keyed or getattr(event, "key", None) is not None
            if isinstance(event, Enqueue) and (event.id is None or traceparent):
                event = copy(event)
                event.traceparent = event.traceparent or traceparent
                if event.id is None:
                    fresh = fresh or self._random_bytes(_ID_BYTES * len(events)).hex()
                    event.id = fresh[index * digits : (index + 1) * digits]
            ids.append(getattr(event, "id", None))
            texts[event.account].append(text := encode_event(event))
            size += len(text)
        kind: _Kind = "erasing" if erasing else "large" if _is_large(len(events), size) else "small"
        return _Call("bulk" if bulk else "events", kind, keyed, ids, texts, tiers)

    def _write(self, lane: Lane, calls: list[_Call]) -> _Failures:
        texts, tiers = defaultdict(list, calls[0].texts), calls[0].tiers
        for call in calls[1:]:
            for account, own in call.texts.items():
                texts[account] += own
            tiers = call.tiers | tiers
        databases: dict[str, dict[str, list[bytes]]] = defaultdict(dict)
        for account, database in self._router.databases(dict.fromkeys(texts) | tiers).items():
            databases[database][account] = texts[account]

        failures: _Failures = {}
        packed = [(list(own), self._pack(Topic(x, lane), own)) for x, own in databases.items()]
        if self._one_write and len(packed) > 1:
            packed = [(list(texts), [entry for _, entries in packed for entry in entries])]
        erasing = calls[0].kind == "erasing"
        send = (
            partial(send_erases, self._log, self._config.databases) if erasing else self._log.send
        )
        # Stamps of one millisecond sort by partition. So a write whose order matters, and that may
        # go another way than its accounts' other writes, shares its millisecond with none of them.
        keyed = {account for call in calls if call.keyed for account in call.texts}
        apart = erasing or (bool(keyed) and (lane == "bulk" or self._router.may_differ(keyed)))
        if apart:
            time.sleep(_STAMP_SECONDS)
        for senders, future in [(names, send(entries)) for names, entries in packed]:
            try:
                await_sent(future)
            except Unavailable as error:
                failures |= dict.fromkeys(senders, error)
        if apart:
            time.sleep(_STAMP_SECONDS)
        return failures

    def _pack(self, topic: Topic, accounts: dict[str, list[bytes]]) -> list[Entry]:
        # Accounts share a record only if it is known that they share a partition.
        partitions = self._count_partitions(topic) if len(accounts) > 1 else None
        groups: dict[int, tuple[str, list[bytes]]] = {}
        for account, texts in accounts.items():
            number = partition_of(account, partitions) if partitions else len(groups)
            if number not in groups:
                groups[number] = account, []
            groups[number][1].extend(texts)
        return [
            Entry(topic, key, record) for key, texts in groups.values() for record in _cut(texts)
        ]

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


def _is_large(events: int, size: int) -> bool:
    return events > _LARGE_EVENTS or size > _LARGE_BYTES


def _cut(texts: list[bytes]) -> Iterator[bytes]:
    room = MAX_RECORD_BYTES - RECORD_EVENTS - 1  # less the commas and brackets
    ends = [0, *accumulate(map(len, texts))]
    start = 0
    while start < len(texts):
        fitting = bisect_right(ends, ends[start] + room) - 1 - start
        stop = start + max(1, min(fitting, RECORD_EVENTS))
        yield b"[%b]" % b",".join(texts[start:stop])
        start = stop


def _take_part(events: Iterator[Enqueue]) -> list[Enqueue]:
    """Just enough to be a large call, which no small one waits behind."""
    part, size = [], 0
    for event in events:
        part.append(event)
        size += len(event.data)
        if _is_large(len(part), size):
            break
    return part


def _conclude(call: _Call, failures: _Failures) -> list[str | None]:
    for account in call.texts if failures else ():
        if account in failures:
            raise PublishError(str(failures[account]), call.ids)
    return call.ids
