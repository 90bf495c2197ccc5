"""The runner with no framework: a plain consumer group on Kafka, or all of a local log."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from fairlane.ingest.log.seam import LocalLog, Log
from fairlane.processors.reading import record_size
from fairlane.processors.runners.applier import Applier
from fairlane.processors.runners.pacing import BUSY_GATHER_SECONDS
from fairlane.processors.runners.topics import await_topics, watch_topics
from fairlane.processors.runners.workers import STOP_SECONDS, Workers
from fairlane.runtime.retries import RetryPacer
from fairlane.runtime.supervisor import Supervisor
from fairlane.schemas.config import Config
from fairlane.schemas.errors import Unavailable
from fairlane.schemas.routes import INPUT_LANES, Topic

_FULL_READ_BYTES = 1 << 20  # a read that returns this much may have left more
_EXPIRE_SECONDS = 60
_IDLE_SECONDS = 0.25  # it also looks this often, since a producer may die before it wakes us
_PAUSED_SECONDS = 0.01  # how soon a feed that wants records is noticed


def run_direct(
    config: Config, log: Log, appliers: Sequence[Applier], stop: threading.Event
) -> None:
    """Apply the appliers' topics until `stop`, or raise what went wrong."""
    supervisor = Supervisor()
    try:
        if isinstance(log, LocalLog):
            log.create([Topic(one.database, lane) for one in appliers for lane in INPUT_LANES])
            pools = [Workers(applier, supervisor) for applier in appliers]
            supervisor.start("fetch", partial(_follow, log, pools, supervisor.halted))
            supervisor.start("expire", partial(_expire, log, pools, supervisor.halted))
        elif ids := await_topics(log, appliers, stop):
            from fairlane.processors.runners.consumer_group import stay_in_group

            supervisor.start("topics", partial(watch_topics, log, ids, supervisor.halted))
            for applier in appliers:
                fetch = partial(stay_in_group, config, Workers(applier, supervisor))
                supervisor.start(f"fetch-{applier.database}", partial(fetch, supervisor.halted))
        while not supervisor.halted.is_set() and not stop.wait(_IDLE_SECONDS):
            pass
    finally:
        supervisor.finish(STOP_SECONDS)


def _follow(log: LocalLog, pools: list[Workers], halted: threading.Event) -> None:
    pacer = RetryPacer("reading the log")
    unassigned = list(pools)
    mark = None
    wait = 0.0
    while not halted.is_set():
        try:
            while unassigned:
                workers = unassigned[-1]
                counts = {topic: log.describe(topic).partitions for topic in workers.topics}
                workers.hold((topic, n) for topic, count in counts.items() for n in range(count))
                unassigned.pop()
            seen, mark = mark, log.await_write(mark, wait)
            if mark != seen or wait < _IDLE_SECONDS:
                wait = 0  # after a failure, look again whatever the mark
                wait = _fetch(log, pools, halted)
            pacer.succeeded()
        except Unavailable as error:
            halted.wait(pacer.failed(error))


def _expire(log: LocalLog, pools: list[Workers], halted: threading.Event) -> None:
    pause: float = min(5, _EXPIRE_SECONDS)
    while not halted.wait(pause):
        feeds = [feed for workers in pools for feed in workers.feeds()]
        pause = _EXPIRE_SECONDS
        with suppress(Unavailable):  # the fetching reports an outage
            if log.expire({(feed.topic, feed.partition): feed.stored or 0 for feed in feeds}):
                pause = _PAUSED_SECONDS


def _fetch(log: LocalLog, pools: list[Workers], halted: threading.Event) -> float:
    """Read once for each feed that wants records. Return how long to wait before the next."""
    feeds = [feed for workers in pools for feed in workers.feeds()]
    offsets = {(feed.topic, feed.partition): feed.fetched for feed in feeds if feed.wants_records}
    found = log.read_many(offsets)
    by_database = {workers.database: workers for workers in pools}
    for (topic, partition), records in found.items():
        by_database[topic.database].offer(topic, partition, records)
    if any(sum(map(record_size, records)) >= _FULL_READ_BYTES for records in found.values()):
        return 0
    if pause := max(workers.pause_after(found.values()) for workers in pools):
        halted.wait(min(pause, BUSY_GATHER_SECONDS))  # one slow database must hold up no other
    return _IDLE_SECONDS if len(offsets) == len(feeds) else _PAUSED_SECONDS
