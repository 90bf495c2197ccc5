"""A cancel reaches all that a run has started, and a purge leaves none of its values."""

import asyncio

import pytest

from fairlane.fdb_layer.engines.seam import Span
from tests.support.moving import MovingRig
from tests.workflows.support import DAY, RigApp

SECRET = "secret" * 2_000  # fills pages


def has_secret(engines):
    everything = Span(b"", b"\xff", 1 << 20)
    return any("secret" in repr(x.read(lambda tx: tx.scan(everything))) for x in engines.values())


@pytest.mark.parametrize("scope", [{}, {"function": "flow"}, {"function": "flow", "key": "k"}])
@pytest.mark.parametrize("early", [False, True])
def test_a_purge_takes_the_signals_of_a_run_with_no_step(app, scope, early):
    calls = [
        lambda: app.producer.enqueue("acme", "flow", id="r", key="k"),
        lambda: app.signal("go", SECRET, signal_id="1"),
        lambda: app.signal("go", SECRET, signal_id="1"),
    ]
    for call in reversed(calls) if early else calls:
        call()
    app.queue.purge("acme", **scope)
    assert app.explain().state == "cancelled"
    assert not has_secret(app.queue._system.engines)


def family(app):
    """A child that has completed and one that sleeps, each with a child that has yet to run."""

    @app.executor.function("leaf")
    async def leaf(item):
        app.ran[item.data] += 1
        return SECRET

    @app.workflow(name="child")
    async def child(run):
        await run.step("keep", str, SECRET)
        await run.call("done", "leaf", "done")
        waits = run.call("late", "leaf", "late", delay=DAY), run.sleep("rest", run.data)
        await asyncio.wait(map(asyncio.create_task, waits), return_when=asyncio.FIRST_COMPLETED)
        return SECRET

    @app.workflow
    async def flow(run):
        await run.map("both", "child", [0, 2 * DAY])

    app.start()
    return app


def test_a_cancel_reaches_the_children_of_a_child_that_has_completed(app):
    family(app).producer.cancel("acme", "flow", "r")
    app.drain(3 * DAY)
    assert app.ran == {"done": 2}
    assert has_secret(app.queue._system.engines)


@pytest.mark.parametrize("upheaval", ["none", "move", "replay"])
def test_a_purge_takes_the_steps_and_results_of_children_and_theirs(engine, upheaval):
    app = family(RigApp(rig := MovingRig({"free": engine} if upheaval == "none" else None)))
    prefix = app.explain().steps[0].children.prefix
    event = {"type": "signal", "account": "acme", "function": "child", "id": f"{prefix}1"}
    rig.publish(event | {"name": "go", "data": SECRET})
    rig.advance(1)
    rig.command("purge", "acme", function="flow")
    if upheaval == "move":
        rig.move("pro")
    rig.finish()
    if upheaval == "replay":
        rig.lose("free")
        rig.replay("free")
    rig.wait(3)
    rig.finish()
    assert not has_secret(rig.engines)
    told = [app.explain(f"{prefix}{n}", "child") for n in range(2)]
    assert [(x.state, x.steps) for x in told] == [("completed", []), ("cancelled", [])]
    rig.wait(3 * DAY)
    assert (app.drain(), rig.operations.check().problems) == (0, [])
