"""A stored step never runs again and a signal is received once, whatever happens to the system."""

import asyncio
from collections import Counter

import pytest

from fairlane.fdb_layer import layout
from fairlane.processors.replay.snapshot import take_snapshot
from fairlane.schemas.leases import RETRY
from tests.support.moving import Killed, MovingRig, kill_points, rig_on
from tests.support.traces import traces
from tests.workflows.support import DAY, RigApp

LONG = "long " * 2_000  # fills pages of the journal
LARGE = "x" * 200_000  # fills several rows
RESULT = [len(LONG), [1, len(LARGE)], [len(LARGE), 1, 1], "last"]
ONCE = dict.fromkeys(("first", "last", 0, 1, 2), 1)


def pipeline(rig):
    """A run of every kind of step, which waits for its children and then for a day."""
    app = RigApp(rig)

    @app.executor.function("measure")
    async def measure(item):
        app.ran[int(item.id.rpartition("/")[2])] += 1
        return len(item.data)

    @app.workflow
    async def flow(run):
        first = await app.step(run, "first", LONG)
        got = [await run.receive("one", signal="line")]
        sizes = await run.map("sizes", "measure", [LARGE, "a", "b"], delay=60)
        await run.sleep("rest", DAY)
        got.append(await run.receive("two", signal="line"))
        with pytest.raises(TimeoutError):
            await run.receive("three", signal="line", timeout=5)
        return [len(first), list(map(len, got)), sizes, await app.step(run, "last")]

    return app


def stages(app):
    """What brings the run to its end, with a pause before each part."""
    yield app.start
    for data, signal_id in (("a", "1"), ("a", "1"), (LARGE, "2")):
        yield lambda data=data, signal_id=signal_id: (
            app.signal("line", data, signal_id=signal_id),
            app.drain(),
        )
    for seconds in (61, DAY, 6):
        yield lambda seconds=seconds: (app.rig.wait(seconds), app.drain())


def expect_done(app):
    assert app.result() == RESULT
    assert app.ran == ONCE
    assert app.rig.operations.check().problems == []


def test_every_result_may_be_sent_twice_and_to_a_new_owner(engine):
    app = pipeline(rig := MovingRig({"free": engine}))

    def send(results):
        rig.service.settle(results)  # its reply is lost, and so is the service
        rig.restart()
        rig.service.scan()
        return rig.service.settle(results)

    app.send = send
    for stage in stages(app):
        stage()
    expect_done(app)


def test_a_kill_at_any_write_repeats_no_step():
    for switch in kill_points(stride=29):
        app = pipeline(rig := MovingRig())

        def send(results, rig=rig):
            try:
                return rig.service.settle(results)
            except Killed:
                rig.restart()
                rig.service.scan()
                return rig.service.settle(results)

        app.send = send
        with rig.wired(switch):
            for stage in stages(app):
                try:
                    stage()
                except Killed:
                    rig.restart()
                    rig.pump()
                    for _ in range(2):  # a lease may have reached nobody
                        rig.wait(31)
                    stage()
        for seconds in (61, DAY, 6):
            rig.wait(seconds)
            app.drain()
        expect_done(app)


def test_a_step_that_was_cut_off_runs_again_and_its_late_value_is_refused():
    app = RigApp(rig := MovingRig())
    held = []

    @app.workflow
    async def flow(run):
        await app.step(run, "stored")
        return await run.step("cut off", lambda: app.ran.update(["cut off"]) or len(held))

    def freeze(results):
        if not held and results[0].steps and results[0].steps[0].name == "cut off":
            held.extend(results)
            for _ in range(2):
                rig.wait(31)
        return rig.service.settle(results)

    app.send = freeze
    app.start()
    assert rig.service.settle(held)[0].status == "lost"
    assert (app.result(), app.ran) == (1, {"stored": 1, "cut off": 2})


def test_a_step_is_sent_again_until_its_database_answers():
    app = RigApp(rig := MovingRig())
    refusals = [RETRY, RETRY]

    @app.workflow
    async def flow(run):
        return await app.step(run, "a")

    app.send = lambda results: [refusals.pop()] if refusals else rig.service.settle(results)
    app.start()
    assert (app.result(), app.ran) == ("a", {"a": 1})


@pytest.mark.parametrize("kind", ["simulated", "lmdb", pytest.param("fdb", marks=pytest.mark.slow)])
@pytest.mark.parametrize("upheaval", ["move", "replay", "replay from a snapshot"])
def test_a_run_goes_through_an_upheaval_at_each_of_its_waits(kind, upheaval, request):
    with rig_on(kind, request) as rig:
        app = pipeline(rig)
        for number, stage in enumerate(stages(app)):
            stage()
            if upheaval == "move":
                rig.move(("pro", "free")[number % 2])
                rig.finish()
                continue
            if upheaval != "replay":
                cut = rig.trim("free")
                take_snapshot(rig.backend, "free")
                cut()
            rig.lose("free")
            rig.replay("free")
        app.drain()
        expect_done(app)


@pytest.mark.parametrize("stage_of_the_move", range(1, 7))
def test_a_run_goes_on_while_it_moves(stage_of_the_move):
    """The mover takes one step between any two requests of the run."""
    app = pipeline(rig := MovingRig())
    pump = rig.pump

    def send(results):
        rig.step()
        rig.advance(0.5)
        return rig.service.settle(results)

    for number, stage in enumerate(stages(app)):
        if number == stage_of_the_move:
            rig.ask_move("pro")
            rig.pump, app.send = rig.step, send
        stage()
    rig.pump = pump
    for seconds in (2, 2, 61, DAY, 6):
        rig.finish()
        rig.wait(seconds)
        app.drain()
    expect_done(app)


def test_an_older_copy_catches_up_with_the_steps_in_the_log():
    app = pipeline(rig := MovingRig())
    parts = list(stages(app))
    parts[0]()
    copy = rig.rows("free")
    for stage in parts[1:5]:
        stage()
    rig.lose("free")
    rig.engines["free"].transact(lambda tx: [tx.set(*row) for row in copy.items()])
    rig.restart()
    rig.advance(5)
    take_snapshot(rig.backend, "free")  # which first notices the setback, and catches up
    for stage in parts[5:]:
        stage()
    expect_done(app)


def own_rows(rig, spaces):
    node = layout.account_id("acme")
    return Counter(
        key[:1]
        for name in rig.databases
        for key in rig.rows(name)
        if key[:1] in spaces and key[1:].startswith(node)
    )


def test_the_sweeper_keeps_what_a_run_needs_and_then_removes_it_all():
    app = pipeline(rig := MovingRig())
    app.signal("line", LARGE, id="never enqueued")
    for number, stage in enumerate(stages(app)):
        if number == 4:  # so that its children end long before it goes on
            rig.command("configure", "acme", function="flow", paused=True)
            stage()
            app.sweep(9 * DAY)
            rig.command("configure", "acme", function="flow", paused=None)
            app.drain()
        else:
            stage()
        if number == 0:
            app.sweep(9 * DAY)
    expect_done(app)
    app.sweep(9 * DAY)
    app.sweep(9 * DAY)
    assert not own_rows(rig, (layout.RECORDS, layout.PAYLOADS, layout.MAILBOXES, layout.GROUPS))


def test_old_pages_that_a_slow_move_has_sent_ahead_are_not_swept():
    app = pipeline(rig := MovingRig())
    first, *rest = stages(app)
    first()
    app.sweep(9 * DAY)
    rig.ask_move("pro")
    rig.step_until(lambda: own_rows(rig, [layout.RECORDS]).total() > 4)
    for _ in range(3):
        rig.apply("pro"), rig.service.catch_up("pro")
    step, rig.movers["free"].step = rig.movers["free"].step, bool
    app.sweep(3 * DAY)
    rig.movers["free"].step = step
    rig.finish()
    for stage in rest:
        stage()
    expect_done(app)


def test_an_erase_takes_steps_signals_and_children():
    app = pipeline(rig := MovingRig())
    for stage in list(stages(app))[:4]:
        stage()
    rig.advance(1)
    rig.command("erase", "acme")
    rig.finish()
    assert not traces(rig.engines, "acme")
    assert not own_rows(rig, layout.SPACES.keys() - {layout.ACCOUNTS})


def test_a_cancel_reaches_children_through_a_move_and_a_replay():
    app = pipeline(rig := MovingRig())
    for stage in list(stages(app))[:2]:
        stage()
    rig.ask_move("pro")
    rig.step_to("pro", "incoming")
    rig.command("cancel", "acme", function="flow", id="r")
    rig.finish()
    rig.lose("pro")
    rig.replay("pro")
    rig.wait(DAY)
    assert app.drain() == 0


def test_a_step_costs_one_commit_and_no_more_late_in_a_run():
    app = RigApp(rig := MovingRig())
    stats, costs, loads = rig.engines["free"].stats, [], []

    @app.workflow
    async def flow(run):
        for number in range(600):
            await run.step(f"step {number}", asyncio.sleep, 0)
        await run.sleep("rest", 1)

    def send(results):
        before = stats.transactions, stats.reads, stats.writes
        replies = rig.service.settle(results)
        after = stats.transactions, stats.reads, stats.writes
        if results[0].outcome == "step":
            (costs if results[0].steps else loads).append(
                [y - x for x, y in zip(before, after, strict=True)]
            )
        return replies

    app.send = send
    app.start()
    events = rig.records("free", "events")
    early, late = (map(max, zip(*part, strict=True)) for part in (costs[5:100], costs[505:600]))
    assert (worst := list(late)) == list(early)
    assert (worst[0], events) == (1, 1)
    rig.wait(1)
    app.drain()
    assert (app.explain().state, len(loads)) == ("completed", 1)


def test_sleeping_runs_leave_the_owners_memory_and_wake_on_time():
    app = RigApp(rig := MovingRig())

    @app.workflow
    async def flow(run):
        await run.sleep("rest", DAY)
        await app.step(run, run.id)

    for number in range(30):
        app.start(id=f"r{number}", key=f"k{number}" if number % 2 else None)
    (function,) = rig.service.owners["free"].state.functions.values()
    assert (len(function.waiting), len(function.queues)) == (0, 1)
    rig.wait(DAY - 1)
    assert app.drain() == 0
    rig.wait(1)
    assert app.drain() == len(app.ran) == 30


@pytest.mark.parametrize("upheaval", ["none", "move", "replay"])
def test_a_full_mailbox_refuses_a_signal_and_says_so(upheaval, monkeypatch, caplog):
    monkeypatch.setattr("fairlane.dequeue.scheduler.workflows.mailboxes.MAX_SIGNALS", 3)
    app = RigApp(rig := MovingRig())

    @app.workflow
    async def flow(run):
        await run.sleep("rest", 60)
        return [await run.receive(f"next {n}", signal="line") for n in range(6)]

    def send(*numbers):
        for number in numbers:
            rig.advance(0.01)
            app.signal("line", number, signal_id=str(number))
        rig.pump()

    app.start()
    send(0, 0, 1, 2, 3)
    assert "Its mailbox has refused 1 signals" in app.explain().note
    assert "refuses signals" in caplog.text
    if upheaval == "move":
        rig.move("pro")
        rig.finish()
    elif upheaval == "replay":
        rig.lose("free")
        rig.replay("free")
    send(4)
    rig.wait(60)
    app.drain()
    send(5, 6, 7)
    app.drain()
    assert (app.result(), app.explain().note) == ([0, 1, 2, 5, 6, 7], None)
