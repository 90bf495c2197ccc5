"""Each reason that `explain` gives is checked against what the scheduler then does."""

from random import Random

import pytest

from fairlane._operations import Operations
from fairlane.schemas.times import to_ms
from tests.support.rig import Rig

SCOPES = {"account": {}, "function": {"function": "f"}, "key": {"function": "f", "key": "k"}}
SETTINGS = {"paused": "paused", "concurrency": "concurrency", "throttled": "throttle"}


def why(rig, id):
    rig.report()
    return Operations(rig.backend, with_executors=True).explain("acme", "f", id)


@pytest.mark.parametrize("settings", [{}, {"key_concurrency": 5}])
@pytest.mark.parametrize("serial_by", ["ordered", "debounce"])
def test_a_key_that_runs_one_at_a_time_is_not_blamed_on_a_limit(serial_by, settings):
    rig = Rig()
    rig.command("configure", "acme", function="f", ordered=serial_by == "ordered", **settings)
    rig.enqueue("acme", id="a", key="k", count=30)
    if serial_by == "debounce":
        rig.enqueue("acme", key="k", debounce=600)
    for _ in range(20):
        leases = rig.lease(10)
        rig.advance(0.1)
        rig.settle(leases)
    assert why(rig, "a20").reason == "turn"
    rig.lease(10)
    assert why(rig, "a21").reason == ("ordered" if serial_by == "ordered" else "key_busy")


@pytest.mark.parametrize("since_last_start", [0, 0.001, 2])
def test_a_throttle_that_is_barely_used_is_not_blamed_for_a_full_executor(since_last_start):
    rig = Rig()
    rig.command("configure", "acme", throttle={"limit": 100, "period": 1})
    rig.enqueue("acme", id="a", count=10)
    for free in (3, 2, 1):
        rig.advance(0.01)
        assert len(rig.lease(free, ttl=600)) == 1
    rig.advance(since_last_start)
    assert why(rig, "a9").reason == "turn"
    rig.advance(6)
    assert why(rig, "a9").reason == "executors_busy"


def test_a_slow_throttle_is_named_from_its_first_start():
    rig = Rig()
    rig.command("configure", "acme", throttle={"limit": 1, "period": 60})
    rig.enqueue("acme", id="a", count=2)
    rig.lease()
    assert why(rig, "a1").reason == "throttled"


def test_an_item_behind_purged_ones_says_so():
    rig = Rig()
    rig.enqueue("acme", count=5)
    rig.advance(1)
    rig.publish(
        {"type": "purge", "account": "acme"}, {"account": "acme", "function": "f", "id": "a"}
    )
    rig.apply("free")
    rig.service.scan()
    assert rig.lease(10) == []
    assert why(rig, "a").reason == "purging"
    assert [lease.id for lease in rig.drain()] == ["a"]


def story(seed):
    """Random settings, items and leases. Returns what was set, and the items that wait."""
    rig, rng, given = Rig(), Random(seed), {}
    choices = {
        "paused": [True],
        "concurrency": [0, 1, 1, 2, 2],
        "throttle": [{"limit": 1, "period": period} for period in (3, 5, 7, 11)],
    }
    for _ in range(rng.randrange(3)):
        level, name = rng.choice(list(SCOPES)), rng.choice(list(choices))
        given[level, name] = rng.choice(choices[name])
        rig.command("configure", "acme", **SCOPES[level], **{name: given[level, name]})
    rig.command("configure", "acme", function="f", ordered=rng.random() < 0.4)
    ids = [f"a{number}" for number in range(6)]
    for id in ids:
        options = {"key": rng.choice([None, "k", "k", "j"]), "priority": rng.choice([0, 0, 1])}
        rig.enqueue("acme", id=id, delay=rng.choice([0, 0, 0, 4]), **options)
    leases = rig.lease(rng.randrange(1, 4), ttl=600)
    rig.settle(leases[: rng.randrange(2)], "fail", delay=2)
    if rng.random() < 0.5:
        rig.file_pending()
    rig.advance(rng.choice([0, 1, 3]))
    return rig, given, ids


@pytest.mark.parametrize("seed", range(80))
def test_each_reason_is_true(seed):
    rig, given, ids = story(seed)
    operations = Operations(rig.backend)

    def explain():
        told = {id: operations.explain("acme", "f", id) for id in ids}
        return {id: each for id, each in told.items() if each.state == "queued"}

    while told := explain():
        for each in told.values():
            if name := SETTINGS.get(each.reason):
                assert (each.level, name) in given
            if each.reason == "ordered":
                assert operations.explain("acme", "f", each.behind).key == each.key
        next_up = {id for id, each in told.items() if each.reason == "turn"}
        leases = rig.lease(ttl=600)
        assert bool(leases) == bool(next_up) and {lease.id for lease in leases} <= next_up
        ends = [to_ms(each.until) for each in told.values() if each.until]
        if not leases and not ends:
            break
        if not leases:
            rig.advance((min(ends) - 1 - rig.clock.now_ms()) / 1000)
            assert rig.lease() == []
            rig.advance(0.001)
