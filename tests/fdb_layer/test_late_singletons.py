"""A `skip` singleton goes by what its key had when it was sent, however late it is applied."""

import pytest

from fairlane import Executor
from fairlane.testing import MemoryQueue
from tests.fdb_layer.test_debounce import told
from tests.fdb_layer.test_singleton import HOLDERS, holder, send, sync
from tests.support.moving import MovingRig

ENDS = pytest.mark.parametrize("end", [{}, {"outcome": "fail", "fatal": True}], ids=["ok", "dead"])


def send_as_it_runs(rig, kind, end):
    leases = holder(rig, kind, "running")
    rig.advance(0.01)
    rig.publish(sync("next", "skip"))
    rig.advance(0.001)
    rig.settle(leases, **end)


@HOLDERS
@ENDS
def test_it_is_skipped_though_the_result_overtakes_it(engine, kind, end):
    rig = MovingRig({"free": engine})
    send_as_it_runs(rig, kind, end)
    assert (rig.run_all(), told(rig, "next")) == ({}, ("skipped", "singleton", "old"))
    send(rig, "afterwards", "skip")
    assert rig.run_all() == {"afterwards": 1}


@HOLDERS
@ENDS
@pytest.mark.parametrize("upheaval", ["kill", "kill after shelving", "replay"])
def test_and_though_its_owner_is_lost_in_between(engine, kind, end, upheaval):
    rig = MovingRig({"free": engine})
    send_as_it_runs(rig, kind, end)
    if upheaval == "kill after shelving":
        rig.service.owners["free"].run(lambda x: x.catalog.shelve(x.tx, x.now_ms))
    if upheaval == "replay":
        rig.relays["free"].drain()
        rig.lose("free")
        rig.replay("free")
    rig.restart()
    rig.pump()
    ran = rig.run_all()
    assert (ran["next"], told(rig, "next")) == (0, ("skipped", "singleton", "old"))


def test_a_new_owner_runs_one_that_was_sent_after_its_key_was_free():
    rig = MovingRig()
    rig.settle(holder(rig, "plain", "running"))
    rig.enqueue("acme", id="other", key="other")
    leases = rig.lease()
    rig.advance(0.01)
    rig.publish(sync("later", "skip"))
    rig.advance(0.01)
    rig.settle(leases)
    rig.restart()
    assert rig.run_all() == {"later": 1}


@pytest.mark.parametrize("first", ["skip", None])
@pytest.mark.parametrize(("following", "runs"), [("skip", 1), (None, 3)])
def test_a_handlers_own_next_run_in_the_testing_kit(first, following, runs):
    queue, executor = MemoryQueue(), Executor()
    producer = queue.producer()

    @executor.function("poll")
    def poll(item):
        if item.data < 3:
            producer.enqueue("acme", "poll", item.data + 1, key="crm", singleton=following)

    for _ in range(2):  # the second is sent in the instant in which the first chain ends
        producer.enqueue("acme", "poll", 1, key="crm", singleton=first)
        assert len(queue.drain(executor)) == runs
