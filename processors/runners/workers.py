"""What the runners share: buffers of fetched records, and the threads that apply them.

A runner only fetches. It never waits for a database, so an outage cannot cost it its partitions.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from fairlane.ingest.log.seam import Log, LogRecord
from fairlane.runtime.retries import RetryPacer
from fairlane.runtime.supervisor import Supervisor
from fairlane.schemas.config import Config
from fairlane.schemas.errors import Refused, Unavailable
from fairlane.schemas.routes import INPUT_LANES, Topic

CALL_BYTES = 256 * 1024
OVERLAP = 2  # transactions of one lane: one can compute while the other commits
MAINTAIN_SECONDS = 0.5

# A runner that has had no record for this long looks around less often, to save CPU.
_QUIET_SECONDS = 5.0
_QUIET_MAINTAIN_SECONDS = 2.0

# While records come in a stream, a call that would be small waits this long after the last one,
# since much of a transaction's cost is the same whatever it holds. A lone record never waits.
GATHER_SECONDS = 0.01
# A small call also waits for the lane's call under way, unless that takes longer than this.
_SLOW_CALL_SECONDS = 0.1

# The longest that a bulk batch gives way to the other lanes, so that it is never starved.
BULK_PATIENCE_SECONDS = 0.1

# Fetching pauses at a partition's share of the lane's buffer, and resumes at half of that: enough
# work to outlast the fetch that is waiting on the other partitions.
PARTITION_BUFFER_BYTES = 8 << 20
LANE_BUFFER_BYTES = 32 << 20
_RECORD_BYTES = 150  # about what a record costs beside its value

# Consumer groups. The session is the shortest that a broker allows by default.
SESSION_MS = 6_000
HEARTBEAT_MS = 1_500
FETCH_WAIT_MS = 400  # a broker answers at once when a record arrives; a resumed feed waits this
COMMIT_SECONDS = 1.0
WATCH_TOPICS_SECONDS = 5.0


class Applier(Protocol):
    """Any call may raise Unavailable, which is retried, or Refused, which stops the runner."""

    database: str

    def position(self, topic: Topic, partition: int) -> int:
        """The stored next offset: the truth."""

    def apply_many(
        self, topic: Topic, batches: Mapping[int, Sequence[LogRecord]]
    ) -> dict[int, int]:
        """Return each partition's next offset. Safe to call for other partitions meanwhile.

        It skips records below the stored offset, and itself reads any gap before the first.
        """

    def maintain(self) -> bool:
        """Do some background work, and say whether more are waiting."""


@dataclass(eq=False)
class Feed:
    """One partition, for as long as this process holds it."""

    topic: Topic
    partition: int
    pacer: RetryPacer
    position: int | None = None  # the stored next offset, once it is known
    fetched: int = 0  # the next offset to fetch
    wants_records: bool = False  # whether to fetch
    records: deque[LogRecord] = field(default_factory=deque)
    size: int = 0
    retry_at: float = 0.0


@dataclass
class _Lane:
    changed: threading.Condition
    feeds: dict[int, Feed] = field(default_factory=dict)  # in the order of their turns
    busy: set[int] = field(default_factory=set)
    gather_until: float = 0.0


class Workers:
    """Applies what is offered for one database. Each lane has threads of its own."""

    def __init__(self, applier: Applier, supervisor: Supervisor) -> None:
        self.database = applier.database
        self.topics = [Topic(applier.database, lane) for lane in INPUT_LANES]
        self.on_demand_change: Callable[[], object] = lambda: (
            None
        )  # a feed's `wants_records` has changed
        self._applier = applier
        self._active_at = time.monotonic()
        self._halted = supervisor.halted
        self._lock = threading.Lock()
        self._lanes = {topic: _Lane(threading.Condition(self._lock)) for topic in self.topics}
        self._bulk = self._lanes[Topic(applier.database, "bulk")]
        supervisor.wake_at_finish(self._wake)
        supervisor.start(f"maintain-{self.database}", self._maintain)
        for topic, lane in self._lanes.items():
            for _ in range(OVERLAP):
                supervisor.start(f"apply-{self.database}-{topic.lane}", partial(self._work, lane))

    def hold(self, partitions: Iterable[tuple[Topic, int]]) -> None:
        """Start afresh with just these. Each wants records once its stored offset has been read."""
        with self._lock:
            self._active_at = time.monotonic()
            for lane in self._lanes.values():
                lane.feeds.clear()
            for topic, number in partitions:
                pacer = RetryPacer(f"applying {topic.database}.{topic.lane}[{number}]")
                self._lanes[topic].feeds[number] = Feed(topic, number, pacer)
        self._wake()

    def feeds(self) -> list[Feed]:
        with self._lock:
            return [feed for lane in self._lanes.values() for feed in lane.feeds.values()]

    def quiet(self) -> bool:
        """Whether every feed wants records, and none has had any for a while."""
        rested = time.monotonic() - self._active_at > _QUIET_SECONDS
        return rested and all(feed.wants_records for feed in self.feeds())

    def offer(self, topic: Topic, partition: int, records: Sequence[LogRecord]) -> None:
        """Never blocks: the runner stops fetching for a feed that wants no records."""
        lane = self._lanes[topic]
        with self._lock:
            feed = lane.feeds.get(partition)
            if feed is None or feed.position is None:
                return
            self._active_at = time.monotonic()
            was_waiting = any(f.records for f in lane.feeds.values() if _is_free(lane, f))
            for record in records:
                if record.offset >= feed.fetched:
                    feed.records.append(record)
                    feed.size += record_size(record)
                    feed.fetched = record.offset + 1
            self._weigh(lane, feed)
            if partition not in lane.busy and (not was_waiting or feed.size >= CALL_BYTES):
                lane.changed.notify()

    def _work(self, lane: _Lane) -> None:
        while turn := self._take_turn(lane):
            first = next(iter(turn))
            positions: dict[int, int] = {}
            try:
                if first.position is None:
                    positions[first.partition] = self._applier.position(
                        first.topic, first.partition
                    )
                else:
                    batches = {feed.partition: batch for feed, batch in turn.items()}
                    positions = self._applier.apply_many(first.topic, batches)
                for feed in turn:
                    feed.retry_at = 0
                    feed.pacer.succeeded()
            except Unavailable as error:
                for feed in turn:
                    feed.retry_at = time.monotonic() + feed.pacer.failed(error)
            self._end_turn(lane, turn, positions)

    def _take_turn(self, lane: _Lane) -> dict[Feed, list[LogRecord]]:
        with self._lock:
            patient_until = None
            while not self._halted.is_set():
                now = time.monotonic()
                waiting = [
                    feed
                    for feed in lane.feeds.values()
                    if (feed.records or feed.position is None) and feed.partition not in lane.busy
                ]
                ready = [feed for feed in waiting if feed.retry_at <= now]
                if not ready:
                    lane.changed.wait(min((f.retry_at - now for f in waiting), default=None))
                    continue
                if now < lane.gather_until and sum(feed.size for feed in ready) < CALL_BYTES:
                    lane.changed.wait(lane.gather_until - now)
                    continue
                if lane is self._bulk and self._urgent():
                    patient_until = patient_until or now + BULK_PATIENCE_SECONDS
                    if now < patient_until:
                        lane.changed.wait(patient_until - now)
                        continue
                turn = _share_call(ready)
                for feed in turn:
                    lane.busy.add(feed.partition)
                    lane.feeds[feed.partition] = lane.feeds.pop(feed.partition)
                lane.gather_until = now + _SLOW_CALL_SECONDS
                if len(waiting) > len(turn):
                    lane.changed.notify()
                return turn
            return {}

    def _end_turn(
        self, lane: _Lane, turn: dict[Feed, list[LogRecord]], positions: dict[int, int]
    ) -> None:
        with self._lock:
            for feed in turn:
                lane.busy.remove(feed.partition)
                if (position := positions.get(feed.partition)) is not None:
                    while feed.records and feed.records[0].offset < position:
                        feed.size -= record_size(feed.records.popleft())
                    feed.fetched = max(feed.fetched, position)
                    feed.position = position
                    self._weigh(lane, feed)
            stream = sum(map(len, turn.values())) > 1 or any(f.records for f in lane.feeds.values())
            lane.gather_until = time.monotonic() + GATHER_SECONDS if stream else 0
            if lane is not self._bulk and any(f.records for f in self._bulk.feeds.values()):
                self._bulk.changed.notify_all()

    def _urgent(self) -> bool:
        return any(lane.busy for lane in self._lanes.values() if lane is not self._bulk)

    def _weigh(self, lane: _Lane, feed: Feed) -> None:
        share = min(PARTITION_BUFFER_BYTES, LANE_BUFFER_BYTES // (len(lane.feeds) or 1))
        wants_records = feed.size < (share if feed.wants_records else share // 2)
        if wants_records != feed.wants_records:
            feed.wants_records = wants_records
            self.on_demand_change()

    def _maintain(self) -> None:
        pacer = RetryPacer(f"maintaining {self.database}")
        pause = 0.0
        while not self._halted.wait(pause):
            try:
                rest = _QUIET_MAINTAIN_SECONDS if self.quiet() else MAINTAIN_SECONDS
                pause = 0 if self._applier.maintain() else rest
                pacer.succeeded()
            except Unavailable as error:
                pause = max(MAINTAIN_SECONDS, pacer.failed(error))

    def _wake(self) -> None:
        with self._lock:
            for lane in self._lanes.values():
                lane.changed.notify_all()


def group_name(config: Config, database: str) -> str:
    """A group for each database, so that one's rebalances do not pause another."""
    return f"{config.namespace}.{database}.processors"


def await_topics(
    log: Log, appliers: Sequence[Applier], stop: threading.Event
) -> dict[Topic, bytes]:
    """Each topic's id once the log answers, or none after `stop`. Refused if it lacks one."""
    topics = [Topic(applier.database, lane) for applier in appliers for lane in INPUT_LANES]
    pacer = RetryPacer("reaching the log")
    while not stop.is_set():
        try:
            return {topic: log.describe(topic).id for topic in topics}
        except Unavailable as error:
            stop.wait(pacer.failed(error))
    return {}


def watch_topics(log: Log, ids: dict[Topic, bytes], halted: threading.Event) -> None:
    """A consumer knows topics by name, and would read a recreated one from the old offsets."""
    while not halted.wait(WATCH_TOPICS_SECONDS):
        with suppress(Unavailable):  # the fetching reports an outage
            for topic, known in ids.items():
                if log.describe(topic).id != known:
                    raise Refused(
                        f"the `{topic.lane}` topic of database `{topic.database}` was recreated; "
                        "restart the processor, which then reads the new one from its start"
                    )


def outside_log(place: str) -> Refused:
    return Refused(
        f"the log no longer holds the next offset of {place}: retention has passed it, or the "
        "topic was recreated. Restart for a new topic; else run `fairlane accept-gap`"
    )


def record_size(record: LogRecord) -> int:
    return len(record.value or b"") + _RECORD_BYTES


def _is_free(lane: _Lane, feed: Feed) -> bool:
    return feed.partition not in lane.busy and not feed.retry_at


def _share_call(ready: list[Feed]) -> dict[Feed, list[LogRecord]]:
    """The first feed's records, and those of each other feed that fit in the call whole.

    A feed whose last call failed goes alone, so that its trouble does not hold up the others.
    """
    first, *others = ready
    turn = {first: _first_batch(first.records)}
    room = CALL_BYTES - first.size
    if first.records and not first.retry_at:
        for feed in others:
            if feed.records and not feed.retry_at and feed.size <= room:
                turn[feed] = list(feed.records)
                room -= feed.size
    return turn


def _first_batch(records: Iterable[LogRecord]) -> list[LogRecord]:
    batch: list[LogRecord] = []
    size = 0
    for record in records:
        size += record_size(record)
        if batch and size > CALL_BYTES:
            break
        batch.append(record)
    return batch
