"""The wall clock steps back. Later work runs, and limits, leases and terms stay safe."""

import pytest

from fairlane.dequeue.service import DequeueService
from tests.support.timed import Timed

STEP = 120


def step_back(rig):
    rig.clock._now_ms -= STEP * 1000


def stepped(*given):
    rig = Timed(*given)
    rig.enqueue("acme", key="k")
    rig.drain()
    step_back(rig)
    return rig


def ids(leases):
    return [each.id for each in leases]


@pytest.mark.parametrize("filed", [False, True])
@pytest.mark.parametrize(
    ("options", "wait"),
    [
        ({}, 0),
        ({"key": "k"}, 0),
        ({"key": "k", "priority": 1}, 0),
        ({"key": "k", "singleton": "skip"}, 0),
        ({"key": "k", "delay": 5}, 5),
        ({"key": "k", "debounce": 5, "max_delay": 9}, 5),
    ],
)
def test_work_that_is_enqueued_afterwards_runs_when_it_is_due(engine, options, wait, filed):
    rig = stepped({"free": engine})
    rig.enqueue("acme", id="a", **options)
    if filed:
        rig.file_pending()
        rig.restart()
    if wait:
        rig.advance(wait - 0.001)
        assert rig.drain() == []
        rig.advance(0.001)
    assert rig.settle(rig.lease(), "fail", delay=1) == ["ok"]
    rig.advance(1)
    assert ids(rig.drain()) == ["a"]
    assert rig.operations.check().ok


@pytest.mark.parametrize("filed", [False, True])
@pytest.mark.parametrize("earlier", [0, 3])
def test_an_ordered_key_keeps_its_order_across_the_step(earlier, filed):
    rig = Timed()
    rig.command("configure", "acme", function="f", ordered=True)
    rig.enqueue("acme", id="before", key="k", count=earlier)
    step_back(rig)
    rig.enqueue("acme", id="after", key="k", count=50)
    if filed:
        rig.file_pending()
        rig.restart()
    ran = ids(rig.drain())
    if earlier:
        rig.advance(STEP)
        ran += ids(rig.drain())
    assert ran == [f"before{n}" for n in range(earlier)] + [f"after{n}" for n in range(50)]


@pytest.mark.parametrize("more", [{}, {"key": "k"}, {"overlap": "skip"}])
@pytest.mark.parametrize("when", ["before", "before a restart", "afterwards"])
def test_a_short_interval_goes_on_ticking_and_returns_to_the_clock(when, more):
    rig = Timed()
    rig.enqueue("acme", "other", delay=100_000)
    if when != "afterwards":
        rig.schedule(every=1, **more)
    ran = rig.ran(1)
    rig.enqueue("acme", "other", delay=100_000)
    step_back(rig)
    if when == "before a restart":
        rig.restart()
    if when == "afterwards":
        rig.schedule(every=1, **more)
    rig.pump()
    later = [second for _ in range(21) for second in rig.ran(1)]
    assert later == list(range(2, 22))
    rig.undergo("replay")
    assert rig.ran(1.05) == [22] and ran in ([], [1])
    rig.ran(3_000)
    assert rig.ran(1) == [(rig.clock.now_ms() - rig.start_ms) // 1000]


@pytest.mark.parametrize("timing", [{"every": 600}, {"cron": "*/10 * * * *"}])
def test_a_long_interval_or_a_cron_keeps_to_the_clock_and_repeats_no_tick(timing):
    rig = Timed()
    rig.schedule(**timing)
    assert rig.ran(600) == [600]
    step_back(rig)
    assert rig.ran() == rig.ran(STEP) == rig.ran(599) == []
    assert rig.ran(1) == [1_200]


@pytest.mark.parametrize("scope", [{}, {"function": "f"}, {"function": "f", "key": "k"}])
def test_a_throttle_goes_on_at_its_rate(scope):
    rig = Timed()
    rig.command("configure", "acme", throttle={"limit": 1, "period": 2}, **scope)
    rig.enqueue("acme", key="k")
    assert len(rig.drain()) == 1
    step_back(rig)
    rig.enqueue("acme", key="k", count=10)
    starts = [len(rig.drain())]
    for _ in range(6):
        rig.advance(1)
        starts.append(len(rig.drain()))
    assert starts == [0, 0, 1, 0, 1, 0, 1]


@pytest.mark.parametrize("renewed", [False, True])
def test_a_lease_lasts_its_ttl_and_not_much_longer(renewed):
    rig = Timed()
    rig.enqueue("acme", id="a")
    leases = rig.lease(ttl=10)
    step_back(rig)
    rig.advance(0)
    if renewed:
        assert rig.settle(leases, "extend") == ["ok"]
    rig.advance(9)
    assert rig.operations.explain("acme", "f", "a").state == "running"
    rig.advance(2)
    assert rig.operations.explain("acme", "f", "a").expiries == 1


@pytest.mark.parametrize("alive", [False, True])
def test_a_standby_takes_over_only_from_an_owner_that_has_stopped(alive):
    rig = stepped()
    standby = DequeueService(rig.backend)
    for _ in range(12):
        rig.clock.advance(1)
        standby.scan()
        if alive:
            rig.service.scan()
    assert (standby.owners["free"].state is None) == alive


@pytest.mark.parametrize("scope", [{}, {"function": "f"}])
def test_a_timed_pause_that_is_set_afterwards_lasts_as_long_as_it_says(scope):
    rig = stepped()
    rig.command("configure", "acme", paused=True, duration=10, **scope)
    rig.enqueue("acme", id="a")
    rig.advance(9.9)
    assert rig.drain() == []
    rig.advance(0.1)
    assert ids(rig.drain()) == ["a"]
