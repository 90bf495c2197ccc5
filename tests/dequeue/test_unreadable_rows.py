"""A row that belongs to no one account, and cannot be decoded, stops only its database."""

import pytest

from fairlane.fdb_layer import layout
from fairlane.processors.replay.snapshot import take_snapshot
from fairlane.schemas.errors import Unavailable
from tests.support.aside import last_key, put
from tests.support.moving import MovingRig


@pytest.fixture
def rig(engine):
    return MovingRig({"free": engine})


@pytest.mark.parametrize("space", [layout.ARRIVALS, layout.PENDING, layout.LEASES])
def test_other_databases_go_on_and_nothing_is_lost(rig, space):
    rig.enqueue("paying", id="other", tier="pro")
    rig.enqueue("acme", id="running")
    rig.enqueue("acme", "g", id="pending")
    (running,) = rig.lease(9, functions=["f"], shards=[rig.place()])
    rig.publish({"account": "acme", "function": "g", "id": "arriving"})
    rig.apply("free")
    old = put(rig, key := last_key(rig, space), b"\xc1")
    with pytest.raises(Unavailable, match=f"row {key.hex()} cannot be decoded"):
        rig.service.owners["free"].forget()
        rig.service.owners["free"].step()
    assert [each.id for each in rig.drain()] == ["other"]
    assert "unreadable" in {each.code for each in rig.operations.check().problems}
    assert len(rig.operations.status().databases) == 2
    put(rig, key, old)
    rig.pump()
    assert rig.settle([running]) == ["ok"]
    assert sorted(each.id for each in rig.drain()) == ["arriving", "pending"]


def test_check_reports_an_assignment(rig):
    rig.enqueue("acme")
    put(rig, layout.ASSIGNMENTS + layout.account_id("acme"), b"\xc1")
    found = rig.operations.check().problems
    assert [(each.code, each.account) for each in found] == [("unreadable", "acme")]


@pytest.mark.parametrize("space", [layout.ASSIGNMENTS, layout.RECORDS])
def test_a_snapshot_that_meets_one_is_tried_again_and_ends_no_service(rig, space):
    rig.enqueue("acme")
    rig.drain()
    put(rig, last_key(rig, space), b"\xc1")
    with pytest.raises(Unavailable, match="cannot be decoded"):
        take_snapshot(rig.backend, "free")
