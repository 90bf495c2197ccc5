"""`fairlane check` finds damage to a group's rows, and after its repair the group ends rightly."""

import pytest
from msgspec.structs import replace

from fairlane.fdb_layer import groups as rows
from fairlane.fdb_layer import layout
from fairlane.ingest.groups import group_events
from fairlane.schemas.groups import Ending
from fairlane.schemas.messages import pack
from tests.fdb_layer.test_groups import members, send, summaries
from tests.support.moving import MovingRig

PREFIX = rows.group_prefix(layout.account_id("acme"), "g")


def clear(prefix):
    return lambda tx: tx.clear_range(prefix, layout.end_of(prefix))


def reseat(index, **changes):
    def damage(tx):
        key = rows.seat_key(PREFIX, index)
        tx.set(key, pack(replace(rows.decode_seat(tx.get(key)), **changes)))

    return damage


def started(engine):
    """Its first member has completed, the second waits, and the third waits for the second."""
    rig = MovingRig({"free": engine})
    items = [{"function": "row1"}, *[{"function": "row0", "key": "k", "singleton": "skip"}] * 2]
    send(rig, group_events("acme", items, "g", {"function": "done"}))
    rig.settle(rig.lease(functions=["row1"]))
    rig.pump()
    assert rig.operations.check().problems == []
    return rig


def expect_repair(rig, code):
    assert code in {each.code for each in rig.operations.check().problems}
    assert rig.operations.check(repair=True).ok
    assert rig.operations.check().problems == []
    rig.restart()


@pytest.mark.parametrize(
    ("damage", "code"),
    [
        (clear(PREFIX), "wrong_member"),
        (clear(PREFIX + rows.HEADER), "wrong_member"),
        (clear(PREFIX + rows.COUNTS), "wrong_group_count"),
        (clear(rows.seat_key(PREFIX, 0)), "wrong_member"),
        (clear(rows.seat_key(PREFIX, 1)), "wrong_member"),
        (reseat(0, ending=Ending.PENDING, final=False), "wrong_member"),
        (reseat(1, ending=Ending.COMPLETED, final=True), "wrong_member"),
        (clear(PREFIX + rows.THENS), "wrong_member"),
        (clear(layout.WAITERS), "wrong_member"),
    ],
)
def test_damage_is_found_and_repaired(engine, damage, code):
    rig = started(engine)
    engine.transact(damage)
    expect_repair(rig, code)
    assert summaries(rig) == []
    rig.settle(members(rig))
    assert summaries(rig) == [{"size": 3, "completed": 2, "skipped": 1}]


def test_a_group_that_is_over_but_has_lost_its_timer(engine):
    rig = started(engine)
    engine.transact(reseat(2, ending=Ending.SKIPPED, final=True, id="elsewhere"))
    rig.operations.check(repair=True)
    rig.restart()
    rig.settle(members(rig))
    engine.transact(clear(layout.TIMERS + rows.GROUP_TIMER))
    expect_repair(rig, "stalled_group")
    assert len(summaries(rig)) == 1


def test_a_member_that_has_lost_its_record_is_reported(engine):
    rig = started(engine)
    seat = rows.decode_seat(engine.read(lambda tx: tx.get(rows.seat_key(PREFIX, 2))))
    engine.transact(lambda tx: tx.clear(layout.RECORDS + seat.identity))
    assert [each.code for each in rig.operations.check().problems] == ["lost_member"]
