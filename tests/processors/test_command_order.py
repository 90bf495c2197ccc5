"""What overtakes a flood, or is applied beyond the stored cursor, ends as the log's order would."""

import pytest

from fairlane.schemas.routes import Topic
from tests.processors.test_floods import PARTITION, events
from tests.processors.test_overtaking import Partition, command, wide

CANCELS = [command("cancel", function="f", id=f"i{n}") for n in range(300)]
POSTPONEMENTS = [command("reschedule", function="f", id=f"i{n}", delay=600) for n in range(300)]
PURGES = [command("purge", account) for account in ("noisy", *(f"a{n}" for n in range(200)))]
KEY_PAUSES = [command("configure", function="f", key=f"k{n}", paused=True) for n in range(300)]


def with_items(paused=False, **fields):
    partition = Partition()
    partition.rig.command("configure", "noisy", paused=paused)
    partition.rig.enqueue("noisy", count=5, id="i", key="k0", **fields)
    partition.restart()
    return partition


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize(
    "stops",
    [CANCELS, POSTPONEMENTS, PURGES, KEY_PAUSES],
    ids=["cancels", "postponements", "purges", "pauses"],
)
def test_a_resume_does_not_overtake_what_was_to_stop_its_items(stops, restart):
    partition = with_items(paused=True)
    partition.send([*stops, *events("quiet", [0], function="g")])
    if restart:
        partition.restart()
    partition.send([command("configure", paused=False)])
    assert partition.rig.lease(10, functions=["f"]) == []
    partition.turns()
    assert partition.rig.lease(10, functions=["f"]) == []
    partition.send(events("noisy", [0]))
    partition.rig.wait(1)
    assert len(partition.rig.lease(10, functions=["f"])) == 1


def test_a_reschedule_does_not_overtake_its_items_cancel():
    partition = with_items(delay=600)
    partition.send([*CANCELS, command("reschedule", function="f", id="i0", delay=0)])
    assert partition.rig.lease(10) == []
    partition.turns()
    assert partition.rig.lease(10) == []


def test_a_limit_overtakes_again_once_the_earlier_commands_are_applied():
    partition = Partition()
    partition.send([*CANCELS[:200], *events("noisy", range(2_500))])
    partition.turns(4)
    partition.send([command("configure", concurrency=2)])
    assert partition.applied < 2_000
    assert len(partition.rig.lease(10)) == 2


def test_a_command_after_an_erase_leaves_the_next_account_the_tier_that_it_names():
    partition = Partition()
    partition.send(events("noisy", range(200), tier="free"))
    partition.send([command("erase"), *events("noisy", [0], tier="pro")])
    partition.send([command("configure", concurrency=5)])
    partition.turns()
    partition.rig.finish()
    assert partition.rig.place("noisy").startswith("pro")


@pytest.mark.parametrize("steps", range(6))
@pytest.mark.parametrize("upset", ["none", "ran", "ran, and met again"])
def test_an_item_that_overtakes_an_erase_beside_a_wide_call_runs_once(upset, steps):
    partition = Partition("bulk")
    rig, lane = partition.rig, Topic("free", "events")
    rig.enqueue("acme", "g", id="old")
    rig.advance(1)
    rig.send("free", {"type": "erase", "account": "acme"})
    rig.advance(1)
    partition.send(wide(200, function="g"))
    partition.send([{"account": "acme", "function": "f", "id": "new"}])
    ran = [] if upset == "none" else rig.lease(functions=["f"])
    rig.settle(ran)
    partition.processor.apply(lane, PARTITION, rig.log.read(lane, PARTITION, 0))
    for _ in range(steps):
        rig.service.catch_up("free")
        rig.movers["free"].step()
    if upset == "ran, and met again":
        partition.restart()
        partition.read()
        ran += rig.lease(functions=["f"])
    partition.turns()
    rig.finish()
    assert [lease.id for lease in ran + rig.lease(10, functions=["f"])] == ["new"]


@pytest.mark.parametrize("owner", ["prompt", "late"])
@pytest.mark.parametrize("first", ["applied", "in the flood"])
@pytest.mark.parametrize("option", [{"debounce": 5}, {"singleton": "replace"}])
def test_a_cancel_that_overtakes_its_item_still_lets_it_replace_the_last(option, first, owner):
    partition = Partition()
    rig = partition.rig
    a, b, c = (events("noisy", [0], id=x, key="k", function="g", **option) for x in "abc")
    partition.send(a if first == "applied" else [*events("noisy", range(200)), *a])
    partition.send([*events("noisy", range(200)), *b])
    rig.advance(1)
    partition.send([command("cancel", function="g", id="b")])
    if owner == "prompt":
        rig.service.catch_up("free")
    partition.turns()
    for _ in range(2):
        rig.wait(10)
        assert rig.lease(10, functions=["g"]) == []
        states = [rig.operations.explain("noisy", "g", id).state for id in "ab"]
        assert states == ["skipped", "cancelled"]
        assert rig.operations.check().problems == []
        rig.lose("free")
        rig.replay("free")
    rig.send("free", c)
    rig.wait(10)
    assert [lease.id for lease in rig.lease(10, functions=["g"])] == ["c"]


@pytest.mark.parametrize("option", [{"debounce": 5}, {"singleton": "replace"}])
def test_so_does_one_that_is_applied_together_with_its_item(option):
    rig = Partition().rig
    rig.enqueue("noisy", id="a", key="k", **option)
    rig.send("free", events("noisy", [0], id="b", key="k", **option))
    rig.advance(0.01)
    rig.send("free", command("cancel", function="f", id="b"))
    rig.wait(10)
    assert rig.run_all() == {}


@pytest.mark.parametrize("option", [{"debounce": 5}, {"singleton": "replace"}])
def test_an_item_that_was_cancelled_before_it_was_sent_replaces_nothing(option):
    rig = Partition().rig
    rig.command("cancel", "noisy", function="f", id="b")
    for id in "ab":
        rig.advance(1)
        rig.enqueue("noisy", id=id, key="k", **option)
    rig.wait(10)
    assert rig.run_all() == {"a": 1}
