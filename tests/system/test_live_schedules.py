"""Schedules and a timed pause between real processes, through a move, a kill and a replay."""

import time
from collections import Counter, defaultdict
from datetime import datetime

import pytest

from fairlane import Producer
from tests.support.live import site_on

NAMES = ("plain", "keyed", "shifted")


def set_schedules(producer):
    options = ({}, {"key": "k", "priority": 1}, {"jitter": 1})
    for name, own in zip(NAMES, options, strict=True):
        producer.schedule("acme", "tick", {"sleep": 0}, id=name, every=1, catch_up="all", **own)


def seconds_run(site):
    seconds = defaultdict(list)
    for run in site.runs("end"):
        name, _, moment = run.id.partition("@")
        if moment:
            seconds[name].append(round(datetime.fromisoformat(moment).timestamp()))
    return seconds


def await_ticks_of_now(site):
    now = time.time()
    site.until(
        lambda: all(max(seconds_run(site)[name], default=0) > now for name in NAMES),
        "a new tick of each schedule",
        timeout=120,
    )


@pytest.mark.parametrize("engines", ["embedded", "servers"])
def test_each_tick_runs_once_through_a_move_a_kill_and_a_replay(engines, request):
    with site_on(engines, request, fragile=["pro"]) as site, Producer(site.config) as producer:
        set_schedules(producer)
        site.admin.pause("acme", function="held", duration=3_600)
        producer.enqueue("acme", "held", {"sleep": 0}, id="held")
        site.work(functions=["tick", "held"], ttl=60)
        await_ticks_of_now(site)
        until = site.admin.explain("acme", "held", "held").until

        site.admin.move("acme", "pro")
        set_schedules(producer)  # as a deploy does
        site.admin.move("acme", "pro", wait=True, timeout=120)
        await_ticks_of_now(site)
        site.service.kill()
        site.service.start()
        await_ticks_of_now(site)
        assert site.admin.explain("acme", "held", "held").until == until is not None
        site.admin.pause("acme", function="held", duration=1)
        site.until(lambda: "held" in {run.id for run in site.runs("end")}, "the pause to end")

        # Only an item whose result has reached the log is sure not to run again.
        site.admin.pause("acme")
        site.applied()
        site.until(lambda: not site.admin.account("acme").running, "the last results", timeout=120)
        site.applied()
        with site.loss("pro"):
            site.run("replay", "--into", "pro")
        site.admin.resume("acme")
        await_ticks_of_now(site)

        for name in NAMES:
            producer.unschedule("acme", "tick", name)
        site.applied()
        site.drain(timeout=120)
        site.check()
        assert site.admin.schedules().schedules == []
        for own in seconds_run(site).values():
            assert Counter(own) == Counter(range(min(own), max(own) + 1))
