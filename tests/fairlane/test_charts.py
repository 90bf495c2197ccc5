"""The installation's history, the time to drain, and the age of the log's lag."""

import pytest

from fairlane._operations import Operations
from fairlane.dequeue.maintenance.history import take_sample
from fairlane.fdb_layer.activity import read_work
from fairlane.fdb_layer.history import read_samples
from fairlane.schemas.errors import InvalidInput, Unavailable
from tests.support.rig import Rig

HOUR = 3_600


def sample(rig, after=10):
    rig.advance(after)
    rig.report()
    for database in rig.databases.values():
        take_sample(rig.backend, database)


def test_the_history_adds_up_all_services_and_databases_and_outlasts_them(engine):
    rig = Rig({"free": engine})
    sample(rig)
    rig.enqueue("small", count=30)
    rig.enqueue("big", count=20, tier="pro")
    rig.advance(4)
    rig.settle(rig.lease(10))
    rig.report()
    rig.restart()
    rig.report()
    rig.pump()
    rig.settle(rig.lease(5))
    rig.settle(rig.lease(2), "fail", fatal=True)
    rig.lease(3)
    rig.publish({"account": "small", "function": "unread"})
    sample(rig, 6)
    rig.restart()
    first, point = Operations(rig.backend).history(900).points
    assert (first.applied, first.queued) == (0, 0)
    assert (point.applied, point.completed, point.failed) == pytest.approx((5, 1.5, 0.2))
    assert (point.mean_wait, point.p99_wait, point.oldest_wait) == (4, 5, 10)
    assert (point.queued, point.running, point.lag) == (30, 3, 1)


def test_a_long_window_keeps_peaks_and_gaps_and_a_day_is_all_that_is_kept():
    rig = Rig()
    operations = Operations(rig.backend)
    sample(rig)
    rig.enqueue("acme", count=7)
    sample(rig)
    rig.drain()
    sample(rig)
    rig.enqueue("acme", delay=30 * HOUR)
    sample(rig, 23 * HOUR)
    history = operations.history(24 * HOUR)
    assert history.step == 360
    assert [(x.queued, (x.at - x.since).seconds) for x in history.points] == [
        (7, 30),
        (1, 23 * HOUR),
    ]
    sample(rig, 2 * HOUR)
    assert len(list(read_samples(rig.databases["free"], 0))) == 3  # one is only counted from
    with pytest.raises(InvalidInput, match="`window`"):
        operations.history(25 * HOUR)


@pytest.mark.parametrize("stop", [45, 300, 2 * HOUR, 30 * HOUR])
def test_work_before_the_first_sample_and_around_a_stop_is_charted(engine, stop):
    rig = Rig({"free": engine})

    def charted():
        history = Operations(rig.backend).history(HOUR)
        area = sum(x.completed * (x.at - x.since).total_seconds() for x in history.points)
        assert area == pytest.approx(history.completed)
        return history.completed

    def run(count):
        rig.enqueue("acme", count=count)
        rig.drain()
        rig.report()

    run(5)
    sample(rig)
    assert charted() == 5
    run(7)
    rig.advance(stop)
    rig.restart()
    run(3)
    sample(rig)
    sample(rig)
    assert charted() == (15 if stop < HOUR else 10)


def test_work_counts_once_when_its_report_landed_but_seemed_to_fail(monkeypatch):
    rig = Rig()
    engine = rig.engines["free"]
    rig.report()
    rig.enqueue("acme", count=3)
    rig.settle(rig.lease(2))

    def lands_and_fails(work, transact=engine.transact, **options):
        transact(work, **options)
        if engine.read(read_work).ended:
            raise Unavailable("timed out")

    with monkeypatch.context() as patch, pytest.raises(Unavailable):
        patch.setattr(engine, "transact", lands_and_fails)
        rig.report()
    rig.settle(rig.lease())
    for ended in (2, 3, 3):
        rig.report()
        assert Operations(rig.backend).status().databases[0].leases_ended == ended


def test_a_backlog_has_a_time_to_drain_only_while_it_falls():
    rig = Rig()
    operations = Operations(rig.backend)

    def drains():
        status = operations.status()
        return status.drain_seconds, [x.drain_seconds for x in status.shards if x.queued]

    sample(rig)
    rig.enqueue("acme", count=100)
    sample(rig)
    rig.advance(5)
    assert drains() == (None, [None])
    rig.settle(rig.lease(20))
    assert drains() == (20, [20])
    sample(rig, 5)
    rig.advance(5)
    assert drains() == (None, [None])


@pytest.mark.parametrize("stop", [{"paused": True}, {"concurrency": 0}], ids=str)
@pytest.mark.parametrize("stopped", ["acme", "other"])
def test_a_backlog_that_has_stopped_in_any_part_has_no_time_to_drain(stopped, stop):
    rig = Rig()
    operations = Operations(rig.backend)
    rig.enqueue("acme", count=100)
    rig.enqueue("other", count=100, tier="pro")
    sample(rig)
    rig.advance(5)
    rig.settle(rig.lease(40))
    assert operations.status().drain_seconds == 20
    rig.command("configure", stopped, **stop)
    status = operations.status()
    drains = [x.drain_seconds is not None for x in status.shards if x.queued]
    assert (status.drain_seconds, drains) == (None, [stopped != "acme", stopped != "other"])


def test_the_lag_has_the_age_of_the_oldest_record_that_waits():
    rig = Rig()
    operations = Operations(rig.backend)
    rig.enqueue("acme")
    rig.advance(500)
    for account in ("acme", "other", "acme"):
        rig.publish({"type": "configure", "account": account, "paused": True})
        rig.advance(10)
    for _ in range(2):
        assert operations.status().databases[0].lag_seconds == {"events": 30, "moves": 0, "bulk": 0}
    rig.pump()
    assert set(operations.status().databases[0].lag_seconds.values()) == {0}
