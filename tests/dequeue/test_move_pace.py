"""A large move leaves the owners time for other accounts."""

from fairlane.dequeue.scheduler.rounds import next_round_ms
from tests.support.moving import MovingRig


def unfiled(rig, database):
    return rig.service.owners[database].state.unfiled


def test_beside_running_work_a_backlog_is_filed_a_page_at_a_time_and_still_served():
    rig = MovingRig()
    rig.enqueue("acme", count=802)
    leases = rig.lease()
    rig.move("pro")
    assert (rig.home("free").state, unfiled(rig, "free")) == ("preparing", 701)
    state = rig.service.owners["free"].state
    assert 0 < next_round_ms(state, expiring=True) - rig.clock.now_ms() <= 30
    leases += rig.lease()
    assert rig.settle(leases) == ["ok", "ok"]
    rig.finish()
    assert rig.place().startswith("pro")
    assert len(rig.run_all()) == 800


def test_the_destination_files_a_backlog_as_it_comes():
    rig = MovingRig()
    rig.enqueue("acme", count=800)
    rig.move("pro")
    assert rig.place().startswith("pro")
    assert unfiled(rig, "pro") <= 100
    assert len(rig.run_all()) == 800
