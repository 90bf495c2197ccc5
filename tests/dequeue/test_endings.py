"""What one dequeue service tells another of the leases whose results it took."""

import pytest

from fairlane.dequeue.maintenance.sweeper import Sweeper
from fairlane.dequeue.service import DequeueService
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.queue import endings
from tests.support.moving import MovingRig


def rows(rig):
    return [key for key in rig.rows("free") if key.startswith(layout.ENDINGS)]


def account_node(rig):
    (pool,) = rig.service.scheduler.due_index.pools.values()
    (node,) = pool.root.children.values()
    return node


@pytest.mark.parametrize(
    ("fields", "used_ms"), [({"held": 0.04}, 40), ({}, 100), ({"held": 9}, 600)]
)
def test_the_granting_service_charges_what_each_lease_used(engine, fields, used_ms, monkeypatch):
    monkeypatch.setattr(endings, "PAGE_ROWS", 2)
    rig = MovingRig({"free": engine})
    other = DequeueService(rig.backend)
    rig.enqueue("acme", count=5)
    leases = rig.lease(5)
    rig.clock.advance(0.1)
    for lease in leases:
        assert rig.settle([lease], service=other, **fields) == ["ok"]
    assert len(rows(rig)) == 5
    rig.clock.advance(0.5)
    rig.service.scan()
    assert (account_node(rig).running, account_node(rig).used) == (0, 5 * used_ms)
    assert rows(rig) == []


def test_a_services_own_results_and_renewals_write_no_row():
    rig = MovingRig()
    rig.enqueue("acme", count=2)
    first, second = rig.lease(2)
    assert rig.settle([first]) == ["ok"]
    assert rig.settle([second], "extend", service=DequeueService(rig.backend)) == ["ok"]
    assert rows(rig) == []


def test_the_rows_of_a_service_that_has_stopped_are_swept():
    rig = MovingRig()
    rig.enqueue("acme")
    rig.settle(rig.lease(), service=DequeueService(rig.backend))
    sweeper = Sweeper(rig.backend, rig.backend.databases["free"])
    for left in (1, 0):
        rig.clock.advance(59 if left else 61)
        while sweeper.step():
            pass
        assert len(rows(rig)) == left
