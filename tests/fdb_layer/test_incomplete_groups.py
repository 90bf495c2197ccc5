"""A group that was only partly published is reported, and its `then` does not wait for ever."""

import pytest

from fairlane.dequeue.scheduler.items import merge_copies
from fairlane.dequeue.scheduler.workflows.children import waiter_id
from fairlane.dequeue.views.groups import incomplete_groups
from fairlane.schemas.merging import copy_of
from fairlane.schemas.records import Copy, FunctionName, Record
from fairlane.schemas.stamps import STAMP_BYTES
from tests.fdb_layer.test_group_stand_ins import shake
from tests.fdb_layer.test_groups import DAY, group, members, send, status, summaries, sweep
from tests.support.moving import HOUR, MovingRig


def warnings(rig):
    return [x for each in rig.databases.values() for x in each.view(incomplete_groups)]


def given_up(rig, upheaval="none"):
    *rows, then = group(3)
    send(rig, [rows[0], then])
    shake(rig, upheaval)
    rig.settle(members(rig))
    sweep(rig, DAY / 2)
    assert rig.operations.dead().dead == []
    sweep(rig, DAY)
    rig.pump()
    shake(rig, upheaval)


@pytest.mark.parametrize("with_then", [False, True])
@pytest.mark.parametrize("remedy", ["publish", "cancel"])
def test_it_is_reported_until_it_is_whole_or_cancelled(engine, with_then, remedy):
    rig = MovingRig({"free": engine})
    *rows, then = group(3)
    send(rig, [rows[0], *[then] * with_then])
    assert (status(rig).missing, warnings(rig)) == (2, [])
    rig.wait(HOUR)
    shake(rig, "move")
    (warning,) = warnings(rig)
    assert "group `g` of account `acme` lacks 2 of its 3" in warning
    if with_then:
        assert "2 have not been published" in rig.operations.explain("acme", "done", "g").message
    if remedy == "publish":
        send(rig, group(3))
    else:
        rig.command("cancel_group", "acme", id="g")
    assert warnings(rig) == []


@pytest.mark.parametrize("upheaval", ["none", "kill", "move", "snapshot"])
def test_then_becomes_a_dead_letter_that_can_be_redriven(upheaval):
    rig = MovingRig()
    given_up(rig, upheaval)
    (letter,) = rig.operations.dead().dead
    assert (letter.id, summaries(rig)) == ("g", [])
    assert "2 of its 3 members never came" in letter.error
    assert "only partly published" in rig.operations.explain("acme", "done", "g").message
    rig.command("redrive", "acme", function="done", id="g")
    assert summaries(rig) == [{"size": 3, "completed": 1, "cancelled": 2}]
    sweep(rig, 6 * DAY)
    assert (warnings(rig), rig.operations.check().problems) == ([], [])


def test_publishing_it_again_brings_then_back():
    rig = MovingRig()
    given_up(rig)
    send(rig, group(3))
    assert summaries(rig) == []
    rig.settle(members(rig))
    assert summaries(rig) == [{"size": 3, "completed": 3}]


def test_members_that_are_behind_in_the_log_are_not_given_up():
    rig = MovingRig()
    *rows, then = group(2)
    send(rig, [rows[0], then])
    rig.settle(members(rig))
    rig.publisher.publish(rows[1:])
    rig.advance(3 * DAY)
    sweep(rig, 3 * DAY)
    rig.settle(members(rig))
    assert summaries(rig) == [{"size": 2, "completed": 2}]


def test_a_late_redrive_does_not_make_a_whole_group_look_incomplete():
    rig = MovingRig()
    send(rig, group(2))
    rig.settle(rig.lease(functions=["row0"]), "fail", fatal=True)
    rig.drain()
    sweep(rig, 6 * DAY)
    rig.command("redrive", "acme", function="row0", id="g/0")
    assert (len(members(rig)), warnings(rig)) == (1, [])


def test_a_workflows_children_are_not_given_up_while_it_has_more_to_make():
    rig = MovingRig()
    *rows, then = group(2)
    send(rig, rows[:1])
    waiter = copy_of(then, rig.clock.now_ms().to_bytes(6).ljust(STAMP_BYTES, b"\0"), 0).record
    waiter = Record(waiter_id("g"), groups=waiter.groups)
    name = FunctionName("acme", "default", "run")
    rig.service.owners["free"].run(lambda state: merge_copies(state, {name: [Copy(waiter)]}))
    rig.settle(members(rig))
    sweep(rig, 6 * DAY)
    rig.pump()
    assert (status(rig).pending, warnings(rig)) == (1, [])
