"""A lease that is on its way keeps one holder, through kills and replays."""

from contextlib import suppress
from datetime import timedelta

import pytest

from fairlane.schemas.times import to_datetime
from tests.support.moving import HOUR, Killed, MovingRig, kill_points


def running():
    rig = MovingRig()
    rig.command("configure", "acme", concurrency=2)
    rig.enqueue("acme", count=4, id="i")
    leases = rig.lease(4, ttl=HOUR)
    rig.ask_move("pro")
    return rig, leases


def test_a_kill_at_any_point_keeps_its_token_its_slot_and_its_usage():
    for switch in kill_points(3):
        rig, leases = running()
        with suppress(Killed), rig.wired(switch):
            rig.pump()
        rig.restart()
        assert rig.lease(4) == []
        first = rig.settle(leases[:1])
        rig.finish()
        assert first in (["ok"], ["retry"])
        assert rig.settle(leases[:1]) == ["ok"]
        assert rig.run_all() == {"i2": 1, "i3": 1}
        assert rig.settle(leases) == ["ok", "ok"]
        now = to_datetime(rig.clock.now_ms())
        (used,) = rig.operations.usage(now - timedelta(days=1), now + timedelta(days=1)).rows
        assert (used.runs, used.completed) == (4, 4)


@pytest.mark.parametrize("lost", ["free", "pro"])
@pytest.mark.parametrize("steps", range(8))
def test_a_replay_meanwhile_leaves_each_item_one_lease(lost, steps):
    rig, leases = running()
    for _ in range(steps):
        rig.step()
    rig.lose(lost)
    rig.replay(lost)
    rig.finish()
    kept = [x for x, y in zip(leases, rig.settle(leases, "extend"), strict=True) if y == "ok"]
    again = rig.lease(4)
    assert len({each.id for each in kept + again}) == len(kept + again) == 2
    assert rig.settle(kept + again) == ["ok", "ok"]
    assert sorted([*(each.id for each in kept + again), *rig.run_all()]) == ["i0", "i1", "i2", "i3"]
    assert rig.operations.check().problems == []
