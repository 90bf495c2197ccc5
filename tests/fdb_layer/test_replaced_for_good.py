"""An item that a newer one has replaced stays replaced, however long after the dedupe window."""

import pytest

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.records import decode_record
from fairlane.processors.replay.snapshot import take_snapshot
from tests.fdb_layer.test_debounce import told
from tests.support.moving import HOUR, MovingRig
from tests.support.sweeping import sweep


def send(rig, id, key="k", **fields):
    rig.publish({"account": "acme", "function": "f", "id": id, "key": key} | fields)
    rig.wait(2)


def upset_by(rig, upset):
    if upset == "restart":
        rig.restart()
        rig.service.scan()
    elif upset == "move":
        rig.move("pro")
        rig.finish()
        sweep(rig, 700)
    elif upset == "replay":
        take_snapshot(rig.backend, "free")
        rig.lose("free")
        rig.replay("free")


def newest_kept(rig):
    rows = (row for name in rig.databases for row in rig.rows(name).items())
    records = (decode_record(value) for key, value in rows if key[:1] == layout.RECORDS)
    return sorted(each.newest.id for each in records if each.newest)


@pytest.mark.parametrize("upset", [None, "restart", "move", "replay"])
@pytest.mark.parametrize("end", ["too late", "cancelled"])
def test_a_long_run_is_not_retried_after_a_newer_debounced_item(end, upset):
    rig = MovingRig(dedupe_window=2)
    send(rig, "old", debounce=1)
    leases = rig.lease(ttl=HOUR)
    send(rig, "new", debounce=1, start_within=1 if end == "too late" else None)
    if end == "cancelled":
        rig.command("cancel", "acme", function="f", id="new")
    sweep(rig, 700)
    upset_by(rig, upset)
    if upset != "replay":
        rig.settle(leases, "fail", delay=0)
    assert told(rig, "old") == ("skipped", "debounce", "new")
    assert "old" not in rig.run_all()
    sweep(rig, 2_000)
    assert newest_kept(rig) == []


@pytest.mark.parametrize("upset", [None, "move", "replay"])
@pytest.mark.parametrize("crowd", [0, 60])
def test_an_old_dead_letter_is_not_redriven_after_a_newer_singleton(crowd, upset):
    rig = MovingRig(dedupe_window=2)
    rig.enqueue("acme", count=crowd)
    rig.settle(rig.lease(100), "fail", fatal=True)
    send(rig, "old", singleton="replace")
    rig.settle(rig.lease(), "fail", fatal=True)
    send(rig, "new", singleton="replace")
    send(rig, "other", key="other", singleton="replace")
    assert rig.run_all() == {"new": 1, "other": 1}
    sweep(rig, 700)
    assert crowd or newest_kept(rig) == ["new"]
    upset_by(rig, upset)
    rig.command("redrive", "acme", function="f", id="old")
    assert told(rig, "old") == ("skipped", "singleton", "new")
    sweep(rig, 2_000)
    assert crowd or newest_kept(rig) == []
