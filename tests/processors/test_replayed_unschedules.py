"""A replay reads partitions one after another, and may meet a schedule's changes in any order."""

import pytest

from tests.support.moving import MovingRig


@pytest.mark.parametrize("lanes", [("events", "bulk"), ("bulk", "events")])
@pytest.mark.parametrize("rule_lane", ["events", "bulk"])
def test_no_tick_is_made_after_the_first_of_two_unschedules(rule_lane, lanes):
    rig = MovingRig()
    name = {"account": "acme", "function": "f", "id": "s"}
    rig.enqueue("acme", "other")
    rig.drain()
    rig.send("free", name | {"type": "schedule", "every": 1, "catch_up": "all"}, lane=rule_lane)
    for seconds, lane in zip((2.5, 20), lanes, strict=True):
        rig.clock.advance(seconds)
        rig.send("free", name | {"type": "unschedule"}, lane=lane)
    rig.lose("free")
    rig.replay("free")
    for _ in range(3):
        rig.wait(3)
    assert len(rig.drain()) == 2
