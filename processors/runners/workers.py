"""What the runners share: buffers of fetched records, and the threads that apply them.

A runner only fetches. It never waits for a database, so an outage cannot cost it its partitions.
"""

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from fairlane.ingest.log.seam import LogRecord
from fairlane.processors.reading import record_size
from fairlane.processors.runners.applier import Applier, Rewound
from fairlane.processors.runners.feeds import Feed, Lane, is_free, share_call
from fairlane.processors.runners.pacing import CALL_BYTES, GATHER_SECONDS, CallTimes, fetch_pause
from fairlane.runtime.retries import RetryPacer
from fairlane.runtime.supervisor import Supervisor
from fairlane.schemas.config import Config
from fairlane.schemas.errors import Refused, Unavailable
from fairlane.schemas.routes import INPUT_LANES, Topic

# With small calls, each quiet item inside a flood would need a commit of its own, and the head
# would fall behind the log.
_PASSING_CALL_BYTES = 4 << 20
OVERLAP = 2  # transactions of one lane: one can compute while the other commits
MAINTAIN_SECONDS = 0.5

# A runner that has had no record for this long looks around less often, to save CPU.
_QUIET_SECONDS = 5.0
_QUIET_MAINTAIN_SECONDS = 2.0

# In a stream, a small call waits for the lane's call under way, for at most this long.
_SLOW_CALL_SECONDS = 0.1

# The longest that a flood gives way to other records, so that it is never starved.
_FLOOD_PATIENCE_SECONDS = 0.1
_OWNER_PATIENCE_SECONDS = 1.0  # likewise, to an owner that is behind
# A large account keeps falling behind and catching up. It then gathers a turn's worth of events.
_TURN_GATHER_SECONDS = 0.05
_OWNER_POLL_SECONDS = (0.005, 0.1)  # the first pause and the longest

# Fetching pauses at a partition's share of the lane's buffer, and resumes at half of that: enough
# work to outlast the fetch that is waiting on the other partitions.
PARTITION_BUFFER_BYTES = 8 << 20
LANE_BUFFER_BYTES = 32 << 20

# Consumer groups. The session is the shortest that a broker allows by default.
SESSION_MS = 6_000
HEARTBEAT_MS = 1_500
COMMIT_SECONDS = 1.0

# A stop waits no longer for a thread. Whatever that was applying is applied again.
STOP_SECONDS = 10.0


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
        self._calls = CallTimes()
        self._halted = supervisor.halted
        self._lock = threading.Lock()
        self._lanes = {topic: Lane(threading.Condition(self._lock)) for topic in self.topics}
        self._may_catch_up = threading.Condition(self._lock)
        supervisor.wake_at_finish(self._wake)
        supervisor.start(f"maintain-{self.database}", self._maintain)
        supervisor.start(f"catch-up-{self.database}", self._catch_up)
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

    def outside_log(self, topic: Topic, partition: int) -> None:
        """The log lacks the next offset to fetch. If it has lost its tail, the position goes back.

        Raises Refused if the position has stayed where it was.
        """
        with self._lock:
            feed = self._lanes[topic].feeds.get(partition)
            if feed is None or feed.position is None:
                return
            if feed.fetched == feed.outside:
                raise Refused(
                    f"the log no longer holds offset {feed.fetched} of partition {partition} of "
                    f"`{topic.database}.{topic.lane}`: retention has passed it, or the topic was "
                    "recreated. Restart for a new topic; else run `fairlane accept-gap`"
                )
            self._begin_again(feed).outside = feed.fetched

    def _fetch_again(self) -> None:
        with self._lock:
            for lane in self._lanes.values():
                for feed in list(lane.feeds.values()):
                    self._begin_again(feed)

    def _begin_again(self, old: Feed) -> Feed:
        """Drop what was fetched. A runner seeks for a new feed once its position is known."""
        lane = self._lanes[old.topic]
        lane.feeds[old.partition] = feed = Feed(old.topic, old.partition, old.pacer)
        self._active_at = time.monotonic()
        lane.changed.notify_all()
        self.on_demand_change()
        return feed

    def feeds(self) -> list[Feed]:
        with self._lock:
            return [feed for lane in self._lanes.values() for feed in lane.feeds.values()]

    def quiet(self) -> bool:
        """Whether every feed wants records, and none has had any for a while."""
        rested = time.monotonic() - self._active_at > _QUIET_SECONDS
        return rested and all(feed.wants_records for feed in self.feeds())

    def pause_after(self, fetched: Iterable[Sequence[LogRecord]]) -> float:
        """How long to wait before the next fetch."""
        sizes = [record_size(record) for records in fetched for record in records]
        flooded = any(feed.call_bytes > CALL_BYTES for feed in self.feeds())
        return fetch_pause(sizes, flooded, self._calls.seconds(time.monotonic()))

    def offer(self, topic: Topic, partition: int, records: Sequence[LogRecord]) -> None:
        """Never blocks: the runner stops fetching for a feed that wants no records."""
        lane = self._lanes[topic]
        with self._lock:
            feed = lane.feeds.get(partition)
            if feed is None or feed.position is None:
                return
            self._active_at = time.monotonic()
            was_waiting = any(f.records for f in lane.feeds.values() if is_free(lane, f))
            for record in records:
                if record.offset >= feed.fetched:
                    feed.records.append(record)
                    feed.size += record_size(record)
                    feed.fetched, feed.outside = record.offset + 1, None
            self._weigh(lane, feed)
            if partition not in lane.busy and (not was_waiting or feed.size >= CALL_BYTES):
                lane.changed.notify()

    def _work(self, lane: Lane) -> None:
        while turn := self._take_turn(lane):
            first = next(iter(turn))
            positions: dict[int, int] = {}
            began = time.monotonic()
            try:
                if first.position is None:
                    positions[first.partition] = self._applier.position(
                        first.topic, first.partition
                    )
                else:
                    if first.topic.lane == "moves":
                        self._await_owner()
                    batches = {feed.partition: batch for feed, batch in turn.items()}
                    positions = self._applier.apply_many(first.topic, batches)
                for feed in turn:
                    feed.retry_at = 0
                    feed.pacer.succeeded()
            except Unavailable as error:
                for feed in turn:
                    feed.retry_at = time.monotonic() + feed.pacer.failed(error)
            except Rewound:
                self._fetch_again()
            self._end_turn(lane, turn, positions, time.monotonic() - began)

    def _take_turn(self, lane: Lane) -> dict[Feed, list[LogRecord]]:
        with self._lock:
            while not self._halted.is_set():
                now = time.monotonic()
                waiting = [
                    feed
                    for feed in lane.feeds.values()
                    if (feed.records or feed.position is None)
                    and feed.partition not in lane.busy
                    and not feed.catches_up_next(now)
                ]
                ready = [feed for feed in waiting if feed.retry_at <= now]
                if not ready:
                    lane.changed.wait(min((f.retry_at - now for f in waiting), default=None))
                    continue
                if now < lane.gather_until and sum(feed.size for feed in ready) < CALL_BYTES:
                    lane.changed.wait(lane.gather_until - now)
                    continue
                turn = share_call(ready)
                for feed in turn:
                    lane.busy.add(feed.partition)
                    lane.feeds[feed.partition] = lane.feeds.pop(feed.partition)
                if lane.gather_until or sum(map(len, turn.values())) > 1:
                    lane.gather_until = now + _SLOW_CALL_SECONDS
                if len(waiting) > len(turn):
                    lane.changed.notify()
                return turn
            return {}

    def _end_turn(
        self,
        lane: Lane,
        turn: dict[Feed, list[LogRecord]],
        positions: dict[int, int],
        seconds: float,
    ) -> None:
        with self._lock:
            for feed in turn:
                lane.busy.remove(feed.partition)
                if (position := positions.get(feed.partition)) is not None:
                    while feed.records and feed.records[0].offset < position:
                        feed.size -= record_size(feed.records.popleft())
                    feed.fetched = max(feed.fetched, position)
                    feed.position, feed.head_went_last = position, True
                    feed.stored = self._applier.stored(feed.topic, feed.partition)
                    passing = self._applier.passing_over(feed.topic, feed.partition)
                    feed.call_bytes = _PASSING_CALL_BYTES if passing else CALL_BYTES
                    self._weigh(lane, feed)
                if self._is_behind(feed):
                    self._may_catch_up.notify()
            left = (f for f in lane.feeds.values() if f.records and f.partition not in lane.busy)
            stream = sum(map(len, turn.values())) > 1 or any(left)
            # Passing over a flood needs no transaction, so there is none to save.
            stream &= any(feed.call_bytes == CALL_BYTES for feed in turn)
            # Slow transactions show a busy database, which fewer and larger ones relieve.
            seconds = min(seconds, _SLOW_CALL_SECONDS)
            if next(iter(turn)).topic.lane == "events":  # the other lanes must not delay this one
                size = sum(record_size(record) for batch in turn.values() for record in batch)
                self._calls.add(seconds, size, time.monotonic())
            lane.gather_until = time.monotonic() + max(seconds, GATHER_SECONDS) if stream else 0

    def _catch_up(self) -> None:
        """On a thread of its own, so that reading a flood from the log again holds nobody up."""
        pacer = RetryPacer(f"catching up on the floods of {self.database}")
        while feed := self._next_behind():
            lane = self._lanes[feed.topic]
            try:
                self._applier.read_behind(feed.topic, feed.partition)
                waited = self._await_owner()
                if not self._take_from_head(feed):
                    return
                try:
                    self._applier.catch_up(feed.topic, feed.partition, waited)
                finally:
                    with self._lock:
                        lane.busy.remove(feed.partition)
                        feed.stored = self._applier.stored(feed.topic, feed.partition)
                        if not self._is_behind(feed):
                            feed.turn_at = time.monotonic() + _TURN_GATHER_SECONDS
                        lane.changed.notify()
                pacer.succeeded()
            except Unavailable as error:
                self._halted.wait(pacer.failed(error))

    def _await_owner(self) -> float:
        """Arrivals are one line for all accounts, so a backlog must wait in the log instead.

        Returns the seconds that the owner took, or 0 if it is still behind.
        """
        began, sequence = time.monotonic(), 0
        pause, longest = _OWNER_POLL_SECONDS
        pause = max(pause, min(2 * self._calls.seconds(time.monotonic()), longest))
        while sequence := self._applier.crowded(sequence):
            if time.monotonic() - began >= _OWNER_PATIENCE_SECONDS or self._halted.wait(pause):
                return 0
            pause = min(1.5 * pause, longest)  # each look takes time from the database
        return time.monotonic() - began

    def _next_behind(self) -> Feed | None:
        with self._lock:
            while not self._halted.is_set():
                feeds = (feed for lane in self._lanes.values() for feed in lane.feeds.values())
                feed = min(filter(self._is_behind, feeds), key=lambda x: x.turn_at, default=None)
                now = time.monotonic()
                if feed and feed.turn_at <= now:
                    feed.turn_at = self._active_at = now
                    return feed
                self._may_catch_up.wait(feed.turn_at - now if feed else None)
            return None

    def _is_behind(self, feed: Feed) -> bool:
        return feed.position is not None and self._applier.behind(feed.topic, feed.partition)

    def _take_from_head(self, feed: Feed) -> bool:
        """Wait until the partition is this thread's. False if the runner has stopped."""
        with self._lock:
            busy = self._lanes[feed.topic].busy
            feed.patient_until = time.monotonic() + _FLOOD_PATIENCE_SECONDS
            while feed.partition in busy or not feed.catches_up_next(time.monotonic()):
                if self._halted.is_set():
                    return False
                self._may_catch_up.wait(_FLOOD_PATIENCE_SECONDS)
            feed.patient_until, feed.head_went_last = None, False
            busy.add(feed.partition)
            return True

    def _weigh(self, lane: Lane, feed: Feed) -> None:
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
                holding = {(feed.topic, feed.partition) for feed in self.feeds()}
                pause = 0 if self._applier.maintain(holding) else rest
                if not pause:
                    self._await_owner()
                pacer.succeeded()
                with self._lock:
                    self._may_catch_up.notify()  # it may have found accounts that are behind
            except Unavailable as error:
                pause = max(MAINTAIN_SECONDS, pacer.failed(error))
            except Rewound:
                self._fetch_again()
                pause = MAINTAIN_SECONDS

    def _wake(self) -> None:
        with self._lock:
            for lane in self._lanes.values():
                lane.changed.notify_all()
            self._may_catch_up.notify()


def group_name(config: Config, database: str) -> str:
    """A group for each database, so that one's rebalances do not pause another."""
    return f"{config.namespace}.{database}.processors"
