"""Search, kept data and usage beside groups, workflows, moves and erases."""

import pytest

from fairlane import Snooze
from fairlane.fdb_layer import layout
from fairlane.processors.replay.snapshot import take_snapshot
from tests.dequeue.test_sweeper import sweep
from tests.fdb_layer.test_group_stand_ins import shake, share
from tests.fdb_layer.test_search import DAY, found, ids
from tests.support.moving import HOUR, MovingRig, rig_on
from tests.support.traces import traces
from tests.workflows.support import RigApp


@pytest.mark.parametrize("engine", ["simulated", "fdb"])
def test_an_item_is_found_by_each_of_any_number_of_groups(request, engine):
    def members(group, **filters):
        items, after = [], None
        while True:
            page = rig.operations.search(group=group, **filters, after=after, limit=1)
            items, after = items + page.items, page.next
            if after is None:
                return [each for each in items if each.function != "done"]

    def expect(state):
        [item] = found(rig, id="row")
        for name in names:
            assert members(name) == members(name, function="row0") == [item], name
        for filters in ({"state": state}, {"account": "acme", "id": "row"}, {"since": item.since}):
            assert members(names[-1], **filters) == [item]
        for filters in ({"state": "skipped"}, {"account": "other"}, {"until": item.since}):
            assert members(names[-1], **filters) == []
        assert item.state == state

    with rig_on(engine, request) as rig:
        names = [f"g{number}" for number in range(18)]
        share(rig, "id", *names)
        expect("queued")
        for upheaval in ("replay", "move"):
            shake(rig, upheaval)
        for _ in range(2):
            rig.advance(DAY + HOUR)
            sweep(rig, "pro")
        expect("queued")
        leases = rig.lease(functions=["row0"])
        expect("running")
        assert ids(rig, group=names[-1], executor="e1") == ["row"]
        assert ids(rig, group=names[-1], executor="e2") == []
        rig.settle(leases)
        rig.pump()
        share(rig, "id", "late")  # a place that has ended makes room for it
        names.append("late")
        expect("completed")
        for _ in range(4):
            rig.drain()
            rig.advance(DAY + HOUR)
            sweep(rig, "pro")
        assert not any(key.startswith(layout.SHELVES) for key in rig.rows("pro"))


def test_a_child_that_keeps_its_data_keeps_its_result_for_its_parent():
    app = RigApp(rig := MovingRig())
    rig.command("configure", "acme", function="child", keep_data=True)

    @app.executor.function("child")
    async def child(item):
        if item.data == "slow" and not app.ran["slow"]:
            app.ran["slow"] += 1
            raise Snooze(3 * DAY)
        return item.data * 2

    @app.workflow
    async def flow(run):
        return await run.map("both", "child", ["a", "slow"])

    app.start()
    app.sweep(3 * DAY + 60)
    app.drain()
    assert app.result() == ["aa", "slowslow"]
    app.sweep(6 * DAY)
    assert not any(key.startswith(layout.PAYLOADS) for key in rig.rows("free"))


@pytest.mark.parametrize("snapshot", ["none", "before", "after"])
@pytest.mark.parametrize("steps", [0, 1, 2, 4])
def test_a_run_that_ends_during_an_erase_leaves_no_usage_even_after_a_replay(steps, snapshot):
    rig = MovingRig()
    rig.enqueue("acme", count=3, tags=["t"])
    rig.settle(rig.lease())
    rig.move("pro")
    rig.finish()
    leases = rig.lease(2, ttl=HOUR)
    for name in rig.databases if snapshot == "before" else ():
        take_snapshot(rig.backend, name)
    rig.advance(1)
    rig.publish({"type": "erase", "account": "acme"})
    for _ in range(steps):
        rig.step()
    rig.settle(leases[:1])
    rig.finish()
    rig.wait(2 * HOUR)
    for name in (None, *rig.databases):
        if name:
            if snapshot == "after":
                take_snapshot(rig.backend, name)
            rig.lose(name)
            rig.replay(name)
        rig.finish()
        assert rig.operations.erasure("acme").finished
        assert rig.operations.usage("30d", "2100-01-01").rows == []
        assert traces(rig.engines, "acme") == [] and found(rig) == []


@pytest.mark.parametrize("steps", range(8))
def test_a_sweep_in_the_middle_of_a_move_loses_no_entry_and_keeps_no_marker(steps):
    rig = MovingRig()
    rig.furnish()
    rig.enqueue("acme", "held", id="held", tags=["t"])
    rig.lease(functions=["held"], ttl=DAY)
    rig.advance(DAY - 120 - rig.clock.now_ms() % (1000 * DAY) / 1000)
    rig.pump()
    before = sorted((x.id, x.state) for x in found(rig))
    rig.ask_move("pro", force=True)
    for _ in range(steps):
        rig.step()
    rig.advance(120)  # the shelves of waiting items are checked at midnight
    for name in rig.databases:
        sweep(rig, name)
    rig.finish()
    waiting = [(x, y.replace("running", "queued")) for x, y in before]
    waiting = [each for each in waiting if each[1] in ("queued", "dead")]
    for _ in range(3):
        rig.advance(DAY + HOUR)
        for name in rig.databases:
            rig.send(name, [])
            rig.pump()
        for name in rig.databases:
            sweep(rig, name)
    assert sorted((x.id, x.state) for x in found(rig)) == waiting
    assert ids(rig, tag="t") == ["held"]
    records = [key for name in rig.databases for key in rig.rows(name) if key[:1] == layout.RECORDS]
    assert len(records) == len(waiting)
