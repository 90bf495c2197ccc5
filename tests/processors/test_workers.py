"""How the workers gather fetched records into calls, and whose turn it is."""

import threading

import pytest

from fairlane.ingest.log.seam import LogRecord
from fairlane.processors.runners import workers
from fairlane.processors.runners.workers import Workers
from fairlane.runtime.supervisor import Supervisor
from fairlane.schemas.errors import Unavailable
from fairlane.schemas.routes import Topic
from tests.support.runners import Recorder, until

EVENTS, BULK = Topic("free", "events"), Topic("free", "bulk")


@pytest.fixture
def pool():
    supervisor, recorder = Supervisor(), Recorder("free")
    workers = Workers(recorder, supervisor)
    workers.hold((topic, n) for topic in workers.topics for n in range(4))
    until(lambda: all(feed.wants_records for feed in workers.feeds()))
    yield workers, recorder
    supervisor.finish()


def test_partitions_take_turns_two_at_a_time_in_bounded_calls(pool):
    workers, recorder = pool
    pair, offered, calls = threading.Barrier(2), threading.Event(), []

    def meet(topic, records):
        calls.append([record.value[0] for record in records])
        offered.wait(10)
        if len(calls) <= 4:
            pair.wait(10)
        return records

    recorder.before = meet
    for n in range(4):
        workers.offer(BULK, n, [LogRecord(i, 0, bytes([n]) * 100_000) for i in range(6)])
    until(lambda: len(calls) == 2)
    offered.set()
    until(lambda: len(recorder.values[BULK]) == 24)
    assert sorted(calls[:4]) == [[0, 0], [1, 1], [2, 2], [3, 3]]


@pytest.mark.parametrize(("passing_over", "sizes"), [(False, [2] * 10), (True, [2, 18])])
def test_what_lies_within_a_flood_shares_a_call(pool, passing_over, sizes):
    running, recorder = pool
    calls = []
    recorder.passing_over = lambda *_: passing_over
    recorder.before = lambda topic, records: calls.append(len(records)) or records
    running.offer(EVENTS, 0, [LogRecord(n, 0, b"x" * 100_000) for n in range(20)])
    until(lambda: len(recorder.values[EVENTS]) == 20)
    assert calls == sizes


def test_what_arrives_during_a_call_shares_the_next(pool, monkeypatch):
    monkeypatch.setattr(workers, "_SLOW_CALL_SECONDS", 30)
    running, recorder = pool
    offered = threading.Event()
    recorder.before = lambda topic, records: offered.wait(10) and records
    running.offer(EVENTS, 0, [LogRecord(0, 0, b"1")])
    until(lambda: recorder.calls)
    for offset in (1, 2):
        for partition in range(4):
            running.offer(EVENTS, partition, [LogRecord(offset, 0, b"2")])
    offered.set()
    until(lambda: len(recorder.values[EVENTS]) == 9)
    assert recorder.calls == [[0], [0, 1, 2, 3]]


def test_a_partition_in_trouble_does_not_hold_up_those_that_shared_its_call(pool):
    running, recorder = pool

    def fail(topic, records):
        if records[0].value == b"0":
            raise Unavailable("its forward failed")
        return records

    recorder.before = fail
    for offset in range(20):
        for partition in range(4):
            running.offer(EVENTS, partition, [LogRecord(offset, 0, b"%d" % partition)])
    until(lambda: len(recorder.values[EVENTS]) == 60)


def test_one_lane_does_not_hold_up_another(pool):
    workers, recorder = pool
    busy = threading.Event()

    def hog(topic, records):
        if topic == EVENTS:
            busy.set()
            until(lambda: recorder.values[BULK])
        return records

    recorder.before = hog
    workers.offer(EVENTS, 0, [LogRecord(0, 0, b"1")])
    assert busy.wait(10)
    workers.offer(BULK, 0, [LogRecord(0, 0, b"2")])
    until(lambda: recorder.values[EVENTS])
