"""Each reason that an item can have for being where it is."""

from datetime import timedelta

import pytest

from fairlane._operations import Operations
from fairlane.schemas.errors import NotFound, Unavailable
from fairlane.schemas.times import to_datetime
from tests.support.rig import Rig


@pytest.fixture
def rig():
    return Rig()


def why(rig, id, function="f"):
    return Operations(rig.backend).explain("acme", function, id)


def later(rig, seconds):
    return to_datetime(rig.clock.now_ms()) + timedelta(seconds=seconds)


def test_an_item_is_followed_through_its_life(engine):
    rig = Rig({"free": engine})
    rig.enqueue("acme", id="a", delay=10, max_attempts=2)
    told = why(rig, "a")
    assert (told.state, told.reason, told.until) == ("queued", "not_due", later(rig, 10))
    rig.advance(10)
    assert why(rig, "a").reason == "turn"
    leases = rig.lease(executor="worker-7", ttl=20)
    told = why(rig, "a")
    assert (told.state, told.executor, told.expires_at) == ("running", "worker-7", later(rig, 20))
    rig.settle(leases, "fail", error="boom", delay=5)
    told = why(rig, "a")
    assert (told.reason, told.attempts, told.error) == ("not_due", 1, "boom")
    rig.advance(5)
    rig.settle(rig.lease(), "fail", error="bang")
    told = why(rig, "a")
    assert (told.state, told.reason, told.attempts, told.error) == ("dead", "failed", 2, "bang")
    rig.command("redrive", "acme", function="f", id="a", death=told.death)
    rig.drain()
    assert (why(rig, "a").state, why(rig, "a").ended_at) == ("completed", later(rig, 0))


def test_a_cancel_shows_on_a_running_item_and_then_ends_it(rig):
    rig.enqueue("acme", id="a")
    leases = rig.lease()
    rig.command("cancel", "acme", function="f", id="a")
    told = why(rig, "a")
    assert (told.state, told.reason, told.cancelled) == ("running", "cancelling", True)
    rig.settle(leases, "release")
    assert why(rig, "a").state == "cancelled"


def test_a_death_by_expiry_says_so(rig):
    rig.command("configure", "acme", function="f", max_expiries=1)
    rig.enqueue("acme", id="a")
    rig.lease(ttl=1)
    for _ in range(4):
        rig.advance(1)
    assert (why(rig, "a").state, why(rig, "a").reason) == ("dead", "expired")


def test_unknown_items_are_not_found(rig):
    with pytest.raises(NotFound, match="unknown account"):
        why(rig, "a")
    rig.command("reschedule", "acme", function="f", id="early", delay=1)
    for id, function in [("early", "f"), ("a", "f"), ("a", "g")]:
        with pytest.raises(NotFound, match="has no item"):
            why(rig, id, function)
    rig.engines["free"].down = True
    with pytest.raises(Unavailable, match="`free`"):
        why(rig, "a")


LEVELS = {
    "account": {},
    "function": {"function": "f"},
    "key": {"function": "f", "key": "k"},
    "environment": {"env": "default"},
}


@pytest.mark.parametrize("level", LEVELS)
def test_a_pause_names_its_level(rig, level):
    rig.enqueue("acme", id="a", key="k")
    rig.command("configure", "acme", paused=True, **LEVELS[level])
    assert (why(rig, "a").reason, why(rig, "a").level) == ("paused", level)


@pytest.mark.parametrize("level", ["account", "function", "key"])
def test_a_throttle_says_until_when(rig, level):
    rig.command("configure", "acme", throttle={"limit": 1, "period": 60}, **LEVELS[level])
    rig.enqueue("acme", count=2, id="a", key="k")
    rig.drain()
    told = why(rig, "a1")
    assert (told.reason, told.level, told.until) == ("throttled", level, later(rig, 60))
    rig.advance(60)
    assert why(rig, "a1").reason == "turn"


@pytest.mark.parametrize(
    ("level", "holders"), [("account", "xyz"), ("function", "yz"), ("key", "z")]
)
def test_a_concurrency_limit_names_who_holds_its_slots(rig, level, holders):
    rig.enqueue("acme", "g", id="x")
    rig.enqueue("acme", id="y", key="other")
    rig.enqueue("acme", id="z", key="k")
    assert len(rig.lease(3, executor="slow")) == 3
    rig.command("configure", "acme", concurrency=len(holders), **LEVELS[level])
    rig.enqueue("acme", id="a", key="k")
    told = why(rig, "a")
    assert (told.reason, told.level, told.limit) == ("concurrency", level, len(holders))
    assert {(each.id, each.executor) for each in told.holders} == {(x, "slow") for x in holders}


def test_an_ordered_key_names_the_item_ahead(rig):
    rig.command("configure", "acme", function="f", ordered=True)
    rig.enqueue("acme", count=2, id="a", key="k")
    assert (why(rig, "a0").reason, why(rig, "a1").behind) == ("turn", "a0")
    leases = rig.lease()
    assert why(rig, "a1").behind == "a0"
    rig.settle(leases, "fail", delay=3600)
    assert (why(rig, "a1").reason, why(rig, "a1").behind) == ("ordered", "a0")


def test_items_are_explained_on_both_sides_of_a_move(rig):
    rig.enqueue("acme", count=2, id="a")
    leases = rig.lease()
    with rig.moving_slowly("pro"):
        rig.enqueue("acme", id="new")
    assert [why(rig, id).reason for id in ("a0", "a1", "new")] == ["moving", "moving", "held"]
    for _ in range(12):
        assert [why(rig, id).state for id in ("a1", "new")] == ["queued"] * 2
        rig.step()
    assert [why(rig, id).reason for id in ("a0", "a1", "new")] == ["running", "turn", "turn"]
    assert rig.settle(leases) == ["ok"]


def test_an_event_that_cannot_be_routed_is_held(rig):
    rig.engines["free"].down = True
    rig.send("pro", {"account": "acme", "function": "f", "id": "a"})
    rig.pump()
    assert (why(rig, "a").state, why(rig, "a").reason) == ("queued", "held")
    assert Operations(rig.backend).status().databases[1].held == 1
