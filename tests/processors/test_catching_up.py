"""An older copy of a database, when something else has gone wrong too."""

from contextlib import suppress
from dataclasses import replace

import pytest
from msgspec import Raw, json

from fairlane.processors import reconcile
from fairlane.processors.outcomes import publish_outbox
from fairlane.processors.replay.snapshot import take_snapshot
from fairlane.runtime.clock import ManualClock
from fairlane.schemas.errors import Unavailable
from tests.processors.test_older_copy import copy_database
from tests.processors.test_rewinds import copy_log
from tests.support.moving import HOUR, MovingRig, once, rig_on


@pytest.mark.parametrize("kind", ["simulated", "lmdb", "fdb"])
def test_a_copy_gets_what_the_log_has_only_in_a_snapshot(kind, request):
    with rig_on(kind, request) as rig:
        rig.enqueue("acme", "early", id="done")
        put_database_back = copy_database(rig)
        put_log_back = copy_log(rig)
        rig.drain()
        rig.enqueue("acme", count=2, id="lost")
        rig.enqueue("newcomer", id="theirs")
        put_log_back()
        rig.restart()
        rig.pump()
        take_snapshot(rig.backend, "free")
        put_database_back()
        assert rig.run_all() == once("lost", 2) | {"theirs": 1}
        assert rig.operations.check().problems == []


def test_a_clock_that_was_once_ahead_hides_nothing_from_a_copy():
    rig = MovingRig()
    rig.enqueue("acme", id="first")
    ahead = ManualClock(rig.clock.now_ms() + 24 * HOUR * 1000)
    publish_outbox(rig.log, replace(rig.databases["free"], clock=ahead))
    rig.enqueue("acme", id="second")
    put_back = copy_database(rig)
    assert rig.run_all() == {"first": 1, "second": 1}
    rig.enqueue("newcomer", id="waiting")
    put_back()
    assert rig.run_all() == {"waiting": 1}


def test_no_timer_fires_in_a_copy_while_another_thread_catches_it_up():
    rig = MovingRig()
    rig.command("schedule", "acme", function="tick", id="removed", every=HOUR)
    rig.enqueue("acme", id="retried", start_within=60)
    put_back = copy_database(rig)
    rig.settle(rig.lease(), "fail", delay=2 * HOUR)
    rig.command("unschedule", "acme", function="tick", id="removed")
    rig.wait(HOUR)
    put_back()
    with reconcile._catching_up, suppress(Unavailable):
        rig.service.catch_up("free")
        rig.timers["free"].step()
    rig.restart()
    rig.wait(HOUR)
    assert rig.run_all() == {"retried": 1}


@pytest.mark.parametrize("kind", ["simulated", "lmdb", "fdb"])
def test_what_was_running_in_the_copy_ends_as_it_did_since(kind, request):
    with rig_on(kind, request) as rig:
        for id in ("dead", "retried", "done", "running"):
            rig.enqueue("acme", id=id)
        leases = {each.id: [each] for each in rig.lease(4, ttl=600)}
        put_back = copy_database(rig)
        rig.settle(leases["dead"], "fail", fatal=True)
        rig.settle(leases["retried"], "fail", delay=HOUR)
        rig.settle(leases["done"], result=Raw(b"42"))
        rig.pump()
        put_back()
        rig.pump()
        status = rig.operations.account("acme")
        assert (status.queued, status.running, status.dead) == (1, 1, 1)
        assert rig.settle(leases["running"]) == ["ok"]
        for _ in range(3):
            rig.wait(600)
            assert rig.drain() == []
        assert json.encode(rig.operations.explain("acme", "f", "done").result) == b"42"
        rig.wait(HOUR)
        assert [(each.id, each.attempt) for each in rig.drain()] == [("retried", 2)]
        assert rig.operations.check().problems == []


def test_a_copy_from_before_a_name_was_used_again_says_so():
    rig = MovingRig()
    rig.enqueue("acme", id="old")
    put_back = copy_database(rig)
    rig.command("erase", "acme")
    rig.wait(HOUR)
    rig.enqueue("acme", id="new")
    put_back()
    with pytest.raises(Unavailable, match="`acme` has been erased and used again since"):
        reconcile.reconcile(rig.backend, rig.databases["free"])
    rig.lose("free")
    rig.replay("free")
    assert rig.run_all() == {"new": 1}
