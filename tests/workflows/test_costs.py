"""What runs cost the owner, whose rounds and memory all accounts share."""

import asyncio
import gc
import weakref

import pytest

from tests.support.moving import MovingRig
from tests.workflows.support import DAY, RigApp


def test_a_function_whose_runs_all_sleep_leaves_the_owners_memory():
    app = RigApp(rig := MovingRig())

    @app.workflow
    async def flow(run):
        if run.data:
            await run.receive("go")
        await run.sleep("rest", DAY)

    for number in range(4):
        app.start(number // 2, id=f"r{number}", key="k" if number % 2 else None)
    for id in ("r2", "r3"):
        rig.wait(3)
        rig.service.owners["free"].run(bool)
        assert not rig.service.owners["free"].state.functions
        app.signal("go", id=id)
        assert app.drain() == 1
    rig.wait(DAY)
    assert app.drain() == 4


def test_one_request_collects_a_bounded_number_of_children(monkeypatch):
    monkeypatch.setattr("fairlane.dequeue.scheduler.workflows.children._COLLECTED", 10)
    app, collected = RigApp(rig := MovingRig()), []
    app.executor.function("leaf")(lambda item: None)

    @app.workflow
    async def flow(run):
        maps = (run.map(f"map {n}", "leaf", range(10), delay=60) for n in range(5))
        return list(map(len, await asyncio.gather(*maps)))

    def send(results):
        replies = rig.service.settle(results)
        collected.append(sum(len(y.ends) for x in replies if x.steps for y in x.steps.entries))
        return replies

    app.start()
    app.send = send
    rig.wait(60)
    app.drain(pump=False)
    app.drain()
    assert (app.result(), max(collected)) == ([10] * 5, 10)


def test_purged_signals_are_passed_over_in_one_read():
    app = RigApp(rig := MovingRig())
    stats = rig.engines["free"].stats

    @app.workflow
    async def flow(run):
        before = stats.transactions
        with pytest.raises(TimeoutError):
            await run.receive("go", timeout=0)
        return stats.transactions - before

    for _ in range(50):
        app.signal("go")
    rig.advance(1)
    rig.command("purge", "acme", function="flow")
    rig.advance(1)
    app.start()
    assert app.result() < 10


@pytest.mark.parametrize("stage", ["incoming", "catching_up"])
def test_a_run_with_many_waits_does_not_spin_while_it_moves(stage):
    app = RigApp(rig := MovingRig())

    @app.workflow
    async def flow(run):
        return await asyncio.gather(*(run.receive(f"vote {n}") for n in range(12)))

    app.start()
    rig.ask_move("pro")
    rig.step_to("pro", stage)
    runs = 0
    for _ in range(10):
        rig.timers["pro"].step()
        runs += app.drain(pump=False, most=3)
    assert runs <= 1
    rig.finish()
    for number in range(12):
        app.signal(f"vote {number}", number)
    rig.wait(2)
    app.drain()
    assert app.result() == list(range(12))


@pytest.mark.parametrize("days", [0, 1])
def test_a_run_that_ends_or_parks_is_freed_with_no_collection(app, days):
    stretches = []

    @app.workflow
    async def flow(run):
        stretches.append(weakref.ref(run._stretch))
        await app.step(run, "work")
        await run.sleep("rest", days * DAY)

    gc.disable()
    try:
        app.start()
        assert [each() for each in stretches] == [None]
    finally:
        gc.enable()
