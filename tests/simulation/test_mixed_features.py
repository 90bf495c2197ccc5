"""What went wrong where features met, as the simulation showed."""

import re
from collections import Counter

import pytest

from fairlane.fdb_layer.layout import CURSORS, end_of
from fairlane.fdb_layer.outbox import read_outbox
from fairlane.processors.apply import Processor
from fairlane.processors.replay.rebuild import replay
from fairlane.schemas.routes import Topic
from tests.support.rig import Rig

JOB = {"account": "acme", "function": "f"}


@pytest.fixture
def rig():
    return Rig()


@pytest.mark.parametrize("slots", [1, 3])
def test_a_limit_that_leaves_no_slot_idle_costs_an_account_none_of_its_weight(rig, slots):
    for account in ("heavy", "light"):
        rig.enqueue(account, count=60 * slots)
    rig.publish({"type": "configure", "account": "heavy", "weight": 9, "concurrency": slots})
    rig.pump()
    served = Counter()
    for _ in range(60):
        leases = rig.lease(slots)
        served.update(lease.account for lease in leases)
        rig.clock.advance(0.2)
        rig.settle(leases)
    assert served["heavy"] / served.total() == pytest.approx(0.9, abs=0.08)


def member_of_a_cancelled_group(rig, rule):
    """Not sent yet. Its key has a member of another group."""

    def member(group):
        place = {"id": group, "size": 1, "index": 0}
        return JOB | {"id": f"{group}/0", "key": "k", "group": place} | rule

    rig.publish(member("kept"), {"type": "cancel_group", "account": "acme", "id": "dropped"})
    rig.pump()
    return member("dropped")


@pytest.mark.parametrize("rule", [{"debounce": 1}, {"singleton": "replace"}])
def test_a_cancelled_groups_late_member_replaces_nothing_however_often_it_comes(rig, rule):
    late = member_of_a_cancelled_group(rig, rule)
    rig.advance(0.1)
    rig.send("free", late)
    rig.pump()
    topic = Topic("free", "events")
    rig.engines["free"].transact(lambda tx: tx.clear_range(CURSORS, end_of(CURSORS)))
    for partition in range(len(rig.log.bounds(topic))):  # as if it had been forwarded twice
        if records := rig.log.read(topic, partition, 0):
            Processor(rig.backend, "free").apply(topic, partition, records)
    rig.pump()
    rig.advance(2)
    assert [lease.id for lease in rig.drain()] == ["kept/0"]


def test_a_second_replay_makes_no_tick_of_a_rule_that_the_first_has_ended(rig):
    name = JOB | {"id": "s"}

    def rebuild():
        rig.engines["free"].wipe()
        replay(rig.backend, "free")
        rig.restart()
        rig.advance(1)
        return [lease.id for lease in rig.drain()]

    rig.enqueue("acme", "other")
    rig.drain()
    for event, bulk in (({}, False), ({"every": 1, "catch_up": "all"}, True), ({}, False)):
        rig.publish({"type": "schedule" if event else "unschedule"} | name | event, bulk=bulk)
        rig.clock.advance(2)
    assert len(rebuild()) == 2
    rig.advance(20)
    rig.publish({"type": "unschedule"} | name)
    rig.pump()
    assert rebuild() == []


def test_outcomes_reach_the_log_in_the_order_of_their_rounds(rig):
    """Or a lost database's log could have a run's journal, and lack the children that it names."""
    ids = [f"item {n:02}" for n in range(12)]
    for id in ids:
        rig.enqueue("acme", id=id)
    leases = sorted(rig.lease(len(ids)), key=lambda each: each.id)
    for lease in leases[:6]:  # all in one millisecond
        rig.settle([lease])
    rig.clock._now_ms -= 200  # as the next owner has it
    rig.restart()
    for lease in leases[6:]:
        assert rig.settle([lease]) == ["ok"]
    rows = rig.engines["free"].read(lambda tx: read_outbox(tx, 100))
    found = re.findall(rb"item \d\d", b"".join(value for _, value in rows))
    assert [each.decode() for each in found] == ids


@pytest.mark.parametrize("rule", [{"debounce": 1}, {"singleton": "replace"}])
def test_a_cancelled_groups_member_replaces_nothing_after_its_own_repeat(rig, rule):
    late = member_of_a_cancelled_group(rig, rule)
    for lane in ("bulk", "events"):  # applied in the other order
        rig.clock.advance(0.1)
        rig.send("free", late, lane=lane)
    rig.pump()
    rig.advance(2)
    assert [each.id for each in rig.drain()] == ["kept/0"]
