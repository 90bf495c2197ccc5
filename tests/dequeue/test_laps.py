"""An account with more due functions than stand-ins lets its owner come to rest."""

import pytest

from fairlane.dequeue.scheduler import finding
from fairlane.dequeue.scheduler.rounds import is_behind
from tests.support.rig import Rig


@pytest.mark.parametrize("functions", range(3, 9))
def test_laps_that_lease_nothing_do_not_keep_a_replay_waiting(functions, monkeypatch):
    monkeypatch.setattr(finding, "_MOST_UNLOADED", 2)
    monkeypatch.setattr(finding, "_LAP_ROWS", 2)
    rig = Rig()
    for number in range(functions):
        rig.enqueue("acme", f"f{number}")
        rig.advance(0.01)
    rig.file_pending()
    rig.restart()
    owner = rig.service.owners["free"]
    for _ in range(20):
        rig.clock.advance(0.25)
        for _ in range(10):
            owner.step()
        assert not is_behind(owner.state)
    assert len(rig.drain()) == functions
