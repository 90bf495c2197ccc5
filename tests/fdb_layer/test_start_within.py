"""An item that has not first started within `start_within` of its due time is dropped."""

import pytest

from fairlane.fdb_layer import layout
from tests.fdb_layer.test_debounce import ids, told
from tests.support.moving import HOUR, MovingRig

DROPPED = ("skipped", "start_within", None)


@pytest.fixture
def rig(engine):
    rig = MovingRig({"free": engine})
    yield rig
    assert rig.operations.check().problems == []
    assert not [key for key in rig.rows("free") if key[:1] in (layout.TIMERS, layout.PAYLOADS)]


@pytest.mark.parametrize("key", [None, "k"])
def test_it_counts_from_the_due_time_and_needs_no_executor(rig, key):
    rig.enqueue("acme", id="a", key=key, delay=100, start_within=20, data="x" * 3_000)
    rig.wait(120)
    found = rig.operations.explain("acme", "f", "a")
    assert (found.state, (found.start_by - found.due_at).total_seconds()) == ("queued", 20)
    rig.wait(0.001)
    assert (told(rig, "a"), rig.service.skips) == (DROPPED, {("free", "start_within"): 1})


@pytest.mark.parametrize("key", [None, "k"])
@pytest.mark.parametrize("ordered", [False, True])
def test_a_lease_drops_it_if_the_timer_is_behind(rig, key, ordered):
    rig.command("configure", "acme", function="f", ordered=ordered)
    for n, seconds in enumerate((60, 5, 5, 60, 5)):
        rig.enqueue("acme", id=str(n), key=key, start_within=seconds)
    rig.advance(10)
    ran = []
    for _ in range(6):
        leases = rig.lease(10)
        rig.settle(leases)
        ran += ids(leases)
    assert (ran, [told(rig, id) for id in "124"]) == (["0", "3"], [DROPPED] * 3)


@pytest.mark.parametrize("end", ["fail", "snooze", "expiry", "release", "replay", "forced move"])
def test_once_it_has_started_it_is_never_dropped(end):
    rig = MovingRig()
    rig.enqueue("acme", id="a", start_within=5)
    leases = rig.lease(ttl=30)
    rig.wait(10)
    if end == "replay":
        rig.lose("free")
        rig.replay("free")
    elif end == "forced move":
        rig.move("pro", force=True)
    elif end != "expiry":
        assert rig.settle(leases, end, held=10, delay=1) == ["ok"]
    rig.wait(40)
    rig.wait(HOUR)
    rig.finish()
    assert rig.run_all() == {"a": 1}


def test_a_lease_that_is_handed_back_unused_is_no_start(rig):
    rig.enqueue("acme", count=2, id="a", start_within=5)
    unused, failed = rig.lease(2)
    rig.settle([failed], "fail", delay=0)
    rig.settle([unused, *rig.lease()], "release")
    rig.wait(10)
    assert (ids(rig.drain()), told(rig, unused.id)) == ([failed.id], DROPPED)


def test_a_reschedule_moves_the_deadline_and_a_cancel_removes_it(rig):
    rig.enqueue("acme", count=2, id="a", start_within=5)
    rig.command("reschedule", "acme", function="f", id="a0", delay=HOUR)
    rig.command("cancel", "acme", function="f", id="a1")
    rig.wait(HOUR + 5)
    assert (rig.run_all(), told(rig, "a1")[0]) == ({"a0": 1}, "cancelled")


def test_a_dropped_item_frees_its_key(rig):
    rig.command("configure", "acme", paused=True)
    rig.enqueue("acme", id="a", key="k", singleton="skip", start_within=5)
    rig.wait(6)
    rig.enqueue("acme", id="b", key="k", singleton="skip")
    rig.command("configure", "acme", paused=False)
    assert (rig.run_all(), told(rig, "a")) == ({"b": 1}, DROPPED)
