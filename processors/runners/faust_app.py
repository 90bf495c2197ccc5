"""The runner on faust-streaming: an app for each database, whose agent feeds the workers.

faust's acknowledgements are off, because it acknowledges what an agent failed on and restarts
an agent without seeking. Positions come from the database, and are committed for show.
faust's cost is for each message, so a message holds all that a fetch brought for one partition.
"""

import asyncio
import threading
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import aiokafka
import faust
from aiokafka import TopicPartition
from aiokafka.coordinator.assignors.roundrobin import RoundRobinPartitionAssignor
from aiokafka.errors import KafkaError, NoOffsetForPartitionError, OffsetOutOfRangeError
from faust.transport.drivers import aiokafka as driver
from faust.types import TP

from fairlane.ingest.log import open_log
from fairlane.ingest.log.kafka import METADATA_MS
from fairlane.ingest.log.seam import LogRecord, filler
from fairlane.processors.runners.applier import Applier
from fairlane.processors.runners.faust_security import aiokafka_security
from fairlane.processors.runners.feeds import Feed
from fairlane.processors.runners.pacing import CALL_BYTES
from fairlane.processors.runners.topics import await_topics, watch_topics
from fairlane.processors.runners.workers import (
    COMMIT_SECONDS,
    HEARTBEAT_MS,
    SESSION_MS,
    STOP_SECONDS,
    Workers,
    group_name,
)
from fairlane.runtime.supervisor import Supervisor
from fairlane.schemas.config import Config
from fairlane.schemas.errors import ConfigError, Refused, Unavailable

_WATCH_SECONDS = 1.0
# A broker answers at once when a record arrives. But a fetch leaves out the partitions that are
# paused or have unread records, and they wait this long for the next.
_FETCH_WAIT_MS = 50
# Empty fetches are most of an idle runner's cost. A rebalance may have to wait for one.
_QUIET_FETCH_WAIT_MS = SESSION_MS // 2
_REQUEST_MS = SESSION_MS + 3_000  # for a frozen broker; joining the group may take a session


async def run_faust(config: Config, appliers: Sequence[Applier], stop: threading.Event) -> None:
    """Apply the appliers' topics until `stop`, or raise what went wrong."""
    if config.log.kafka is None:
        raise ConfigError("the faust runner needs `log.kafka`; use `--runner direct`")
    security = aiokafka_security(config.log)
    supervisor = Supervisor()
    with closing(open_log(config)) as log:
        if ids := await asyncio.to_thread(await_topics, log, appliers, stop):
            supervisor.start("topics", partial(watch_topics, log, ids, supervisor.halted))
            await _run_apps(config, security, appliers, supervisor, stop)


async def _run_apps(
    config: Config,
    security: dict[str, Any],
    appliers: Sequence[Applier],
    supervisor: Supervisor,
    stop: threading.Event,
) -> None:
    apps: list[_App] = []
    starts: list[asyncio.Task[None]] = []
    try:
        for applier in appliers:
            apps.append(_App(config, security, Workers(applier, supervisor), supervisor))
            starts.append(asyncio.create_task(apps[-1].launch()))
        while not stop.is_set() and not supervisor.halted.is_set():
            await asyncio.sleep(_WATCH_SECONDS)
            for app in apps:
                if app.crashed:
                    raise Unavailable(f"faust stopped: {app.crash_reason!r}")
    finally:
        supervisor.halted.set()
        await asyncio.gather(*map(_shut_down, apps, starts))
        await asyncio.to_thread(supervisor.finish, STOP_SECONDS)


async def _shut_down(app: "_App", start: asyncio.Task[None]) -> None:
    with suppress(TimeoutError):
        await asyncio.wait_for(app.stop(), STOP_SECONDS)
    start.cancel()
    await asyncio.wait([start], timeout=1)


class _App(faust.App):
    def __init__(
        self, config: Config, security: dict[str, Any], workers: Workers, supervisor: Supervisor
    ):
        super().__init__(
            group_name(config, workers.database),
            loop=asyncio.get_running_loop(),
            key_serializer="raw",
            value_serializer="raw",
            store="memory://",
            web_enabled=False,
            topic_allow_declare=False,
            topic_disable_leader=True,
            stream_wait_empty=False,
            stream_recovery_delay=0,
            broker_commit_interval=3600,  # it has nothing to commit
        )
        self.boot_strategy.enable_kafka_producer = False
        self.boot_strategy.enable_sensors = False
        self.servers = [server.strip() for server in str(config.log.kafka).split(",")]
        self.security = security
        self.workers = workers
        self.threads = supervisor  # faust has a `supervisor` attribute of its own
        self.namespace = config.namespace
        self.inputs = {topic.name(config.namespace): topic for topic in workers.topics}
        self.agent(self.topic(*self.inputs, acks=False), name="feed")(self._feed)

    async def launch(self) -> None:
        try:
            await self.start()
        except KafkaError as error:
            self.threads.fail(Unavailable(f"faust could not start: {error}"))
        except Exception as error:
            self.threads.fail(error)

    async def _feed(self, stream: Any) -> None:
        try:
            async for event in stream.noack().events():
                message = event.message
                self.workers.offer(self.inputs[message.topic], message.partition, message.value)
        except Exception as error:  # faust would restart the agent past the record
            self.threads.fail(error)

    def _new_transport(self) -> driver.Transport:
        return _Transport(self.conf.broker_consumer, self)

    def _create_directories(self) -> None:
        """There are no tables to store."""


class _ConsumerThread(driver.AIOKafkaConsumerThread):
    """Seeks, pauses and commits as the workers need. All of it runs on the consumer's own loop."""

    app: _App

    def __post_init__(self) -> None:
        super().__post_init__()
        self._flowing: dict[Feed, bool] = {}  # the feeds that have been started

    def _create_consumer(self, loop: asyncio.AbstractEventLoop) -> aiokafka.AIOKafkaConsumer:
        # faust has no setting for the fetch wait, nor for leaving out aborted transactions.
        return aiokafka.AIOKafkaConsumer(
            bootstrap_servers=self.app.servers,
            client_id="fairlane",
            group_id=self.app.conf.id,
            partition_assignment_strategy=[RoundRobinPartitionAssignor],
            enable_auto_commit=False,
            auto_offset_reset="none",
            isolation_level="read_committed",
            session_timeout_ms=SESSION_MS,
            heartbeat_interval_ms=HEARTBEAT_MS,
            fetch_max_wait_ms=_FETCH_WAIT_MS,
            fetch_max_bytes=8 << 20,
            metadata_max_age_ms=METADATA_MS,
            request_timeout_ms=_REQUEST_MS,
            retry_backoff_ms=500,  # it logs every attempt
            **self.app.security,
        )

    async def on_start(self) -> None:
        self._committing = asyncio.create_task(self._keep_committing())
        self.app.workers.on_demand_change = self._steer_soon
        await super().on_start()

    async def on_thread_stop(self) -> None:
        self._committing.cancel()
        try:
            await asyncio.wait_for(super().on_thread_stop(), STOP_SECONDS / 2)
        except (TimeoutError, asyncio.CancelledError):
            # With the broker down, aiokafka's stop() leaks the cancellation of its own retry.
            with suppress(TimeoutError, asyncio.CancelledError):  # a frozen broker never answers
                await asyncio.wait_for(self._ensure_consumer()._client.close(), 1)

    async def on_partitions_assigned(self, assigned: set[TP], generation_id: int = 0) -> None:
        self._ensure_consumer().pause(*map(TopicPartition._make, assigned))
        await super().on_partitions_assigned(assigned, generation_id)

    async def on_partitions_revoked(self, revoked: set[TP]) -> None:
        self.app.workers.hold([])
        self._flowing = {}
        self._set_fetch_wait(_FETCH_WAIT_MS)
        await super().on_partitions_revoked(revoked)

    async def seek_to_committed(self) -> Mapping[TP, int]:
        """faust calls this after every rebalance, and whenever it has dropped fetched records."""
        return dict.fromkeys(await self.call_thread(self._start_afresh), -1)

    def verify_event_path(self, now: float, tp: TP) -> None:
        """faust would report every quiet partition as stuck."""

    async def _keepalive2(self) -> None:
        """It would only wake the app's loop, as `_run_apps` does."""

    def _set_fetch_wait(self, wait_ms: int) -> None:
        fetcher = self._ensure_consumer()._fetcher
        fetcher._fetch_max_wait_ms, fetcher._fetch_min_bytes = wait_ms, 1
        fetcher._fetcher_timeout = wait_ms / 2000  # how often it looks around without being woken

    def _gather(self, seconds: float) -> None:
        """Have the broker hold the next fetch, which the client is about to send by itself."""
        self._set_fetch_wait(_FETCH_WAIT_MS)
        if seconds:
            fetcher = self._ensure_consumer()._fetcher
            fetcher._fetch_max_wait_ms, fetcher._fetch_min_bytes = round(seconds * 1000), CALL_BYTES
            self.thread_loop.call_later(seconds / 2, self._set_fetch_wait, _FETCH_WAIT_MS)

    async def _fetch_records(self, *args: Any, **kwargs: Any) -> Any:
        if self.app.workers.quiet():
            self._set_fetch_wait(_QUIET_FETCH_WAIT_MS)
            kwargs["timeout"] = _QUIET_FETCH_WAIT_MS / 1000
        try:
            return self._bundle(await super()._fetch_records(*args, **kwargs))
        except NoOffsetForPartitionError:
            pass  # it is paused until its stored offset is known
        except OffsetOutOfRangeError as error:
            try:
                for name, partition in error.args[0]:
                    self.app.workers.outside_log(self.app.inputs[name], partition)
            except Refused as refusal:
                self.app.threads.fail(refusal)
        return {}

    def _bundle(self, fetched: Mapping[TP, list[Any]]) -> dict[TP, list[Any]]:
        bundles = {
            place: [LogRecord(each.offset, each.timestamp, each.value) for each in messages]
            for place, messages in fetched.items()
            if messages
        }
        if bundles:
            self._gather(self.app.workers.pause_after(bundles.values()))
        return {place: [replace(fetched[place][-1], value=each)] for place, each in bundles.items()}

    async def _start_afresh(self) -> set[TP]:
        consumer = self._ensure_consumer()
        consumer.pause(*consumer.assignment())
        self._flowing = {}
        self._set_fetch_wait(_FETCH_WAIT_MS)
        held = self.assignment()
        self.app.workers.hold((self.app.inputs[name], partition) for name, partition in held)
        return held

    def _steer_soon(self) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self.thread_loop.call_soon_threadsafe(self._steer)

    def _steer(self) -> None:
        consumer = self._ensure_consumer()
        held, feeds = consumer.assignment(), self.app.workers.feeds()
        for replaced in self._flowing.keys() - feeds:
            del self._flowing[replaced]
            consumer.pause(*held & {self._place(replaced)})
        for feed in feeds:
            place, wants_records = self._place(feed), feed.wants_records
            if place in held and wants_records != self._flowing.get(feed, False):
                if feed not in self._flowing:
                    consumer.seek(place, feed.fetched)
                (consumer.resume if wants_records else consumer.pause)(place)
                self._flowing[feed] = wants_records

    async def _keep_committing(self) -> None:
        committed: dict[TopicPartition, int | None] = {}
        reached: dict[Feed, int] = {}
        while True:
            await asyncio.sleep(COMMIT_SECONDS)
            reached = self._pass_markers(reached)
            positions = {self._place(feed): feed.stored for feed in self._flowing}
            if positions and positions != committed:
                with suppress(KafkaError):  # tried again next time
                    await self._ensure_consumer().commit(positions)
                    committed = positions

    def _pass_markers(self, earlier: dict[Feed, int]) -> dict[Feed, int]:
        """Offsets that the consumer passed a while ago, and that never arrived, held no record."""
        subscription = self._ensure_consumer()._subscription.subscription
        assignment = subscription and subscription.assignment
        reached = {}
        for feed in self._flowing if assignment else ():
            if records := filler(feed.topic, feed.fetched, earlier.get(feed, 0)):
                self.app.workers.offer(feed.topic, feed.partition, records)
            state = assignment.state_value(self._place(feed))
            if state and state.has_valid_position:
                reached[feed] = state.position
        return reached

    def _place(self, feed: Feed) -> TopicPartition:
        return TopicPartition(feed.topic.name(self.app.namespace), feed.partition)


class _Consumer(driver.Consumer):
    def _new_consumer_thread(self) -> _ConsumerThread:
        return _ConsumerThread(self, loop=self.loop, beacon=self.beacon)


class _Transport(driver.Transport):
    Consumer = _Consumer
