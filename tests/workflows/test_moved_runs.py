"""A run's lease reaches its new database ahead of the other functions of its account."""

import pytest
from msgspec import Raw

from fairlane.schemas.leases import Result
from fairlane.schemas.steps import StepChange
from tests.support.moving import HOUR, MovingRig


def call(rig, lease):
    change = StepChange(name="child", kind="call", function="g", size=1, datas=[Raw(b"1")])
    return rig.service.settle([Result(lease.token, "step", steps=[change])])[0]


@pytest.mark.parametrize("turn", range(2, 14, 2))
def test_a_child_does_not_start_ahead_of_its_functions_pause(turn, monkeypatch):
    monkeypatch.setattr("fairlane.dequeue.scheduler.rounds._MOST_ITEMS", 1)
    rig = MovingRig()
    rig.command("configure", "acme", function="g", paused=True)
    rig.enqueue("acme", "flow", id="r", data="x" * 400_000)
    (run,) = rig.lease(ttl=HOUR, workflows=["flow"])
    rig.ask_move("pro")
    rig.step_to("free", "leaving")
    turns = [rig.service.owners["free"].step, rig.movers["free"].step, lambda: rig.apply("pro")]
    turns += [rig.service.owners["pro"].step] * 2 + [lambda: rig.apply("free")]
    for each in (turns * 3)[:turn]:
        each()
    call(rig, run)
    assert rig.lease(functions=["g"]) == []
    rig.finish()
    assert call(rig, run).status == "ok"
    rig.command("configure", "acme", function="g", paused=None)
    assert len(rig.lease(5, functions=["g"])) == 1
