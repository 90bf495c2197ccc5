"""Executors that block, freeze and die, against a real dequeue service."""

import pytest

from tests.support.deployment import Deployment


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("executors")) as site:
        site.spawn("dev", url=site.url)
        yield site


@pytest.fixture
def site(running):
    yield running
    for executor in running.services[1:]:
        executor.kill()


def runs_of(site, what, function):
    return [run for run in site.runs(what) if run.function == function]


def await_state(site, function, id, state):
    site.until(lambda: site.admin.explain("acme", function, id).state == state, f"{id}: {state}")


def test_a_blocked_loop_keeps_its_lease_and_a_frozen_process_loses_it(site):
    for function in ["blocks", "blocks", "freezes", "freezes"]:
        site.work(functions=[function], ttl=2, wait=False)
    site.wait_until_ready()
    site.publish(
        [
            {"account": "acme", "function": "blocks", "id": "1", "data": {"block": 7}},
            {"account": "acme", "function": "freezes", "id": "1", "data": {"sleep": 2}},
        ]
    )
    (first,) = site.until(lambda: runs_of(site, "start", "freezes"), "a start", pause=0.02)
    frozen = next(each for each in site.services if each.name == first.executor)
    frozen.pause()
    (second,) = site.until(lambda: runs_of(site, "end", "freezes"), "the item to be handed on")
    assert second.executor != first.executor
    assert (second.attempt, second.token != first.token) == (1, True)
    await_state(site, "freezes", "1", "completed")
    frozen.resume()
    site.until(lambda: "before its `complete` arrived" in frozen.output(), "a lost result")

    await_state(site, "blocks", "1", "completed")
    (start,), (end,) = (runs_of(site, what, "blocks") for what in ("start", "end"))
    assert end.at - start.at >= 7
    assert len(runs_of(site, "start", "freezes")) == 2


def test_an_item_that_kills_its_executor_becomes_a_dead_letter(site):
    target = {"account": "acme", "function": "kills"}
    others = [f"other-{n}" for n in range(10)]
    executor = site.work(functions=["kills"], ttl=1, concurrency=1, wait=False)
    site.publish(
        [
            target | {"type": "configure", "max_expiries": 2},
            target | {"id": "poison", "data": {"die": True}},
            *(target | {"id": id} for id in others),
        ]
    )

    def supervise():
        executor.start(wait=False)
        return site.admin.dead().dead and site.drained()

    site.until(supervise, "a dead letter")
    (letter,) = site.admin.dead().dead
    assert (letter.id, letter.attempts, letter.expiries) == ("poison", 0, 2)
    assert "lease expired" in letter.error
    assert [run.id for run in runs_of(site, "start", "kills")].count("poison") == 2
    assert {run.id for run in runs_of(site, "end", "kills")} == set(others)
