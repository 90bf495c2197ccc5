"""Children: `call` and `map`, their failures, and what a cancel, purge or redrive does to them."""

import asyncio
from datetime import timedelta

import pytest

from fairlane import Fatal, ItemFailed
from tests.workflows.support import DAY, App


def act(app, kind, function, id):
    app.producer.enqueue_many([{"type": kind, "account": "acme", "function": function, "id": id}])


def states(app, function):
    return [each.state for each in sorted(app.queue.items("acme", function), key=lambda x: x.id)]


def squares(app, broken=()):
    @app.executor.function("square")
    async def square(item):
        app.ran[item.data] += 1
        if item.data in broken:
            raise Fatal(f"not {item.data}")
        return item.data**2


def test_one_slot_and_a_limit_of_one_are_enough():
    app = App(concurrency=1)
    squares(app)

    @app.workflow
    async def flow(run):
        many = await run.map("many", "square", range(4))
        return [many, await run.call("one", "square", 9), await run.map("none", "square", [])]

    app.configure(concurrency=1)
    told = app.start(key="k", tags=["order:1"])
    assert told.result == [[0, 1, 4, 9], 81, []]
    assert [step.value for step in told.steps] == [[0, 1, 4, 9], 81]
    child = app.explain(told.steps[0].children.prefix + "3", "square")
    assert (child.parent.function, child.parent.id, child.parent.step) == ("flow", "r", "many")
    assert (child.result, child.key, child.tags) == (9, None, ["order:1"])


def test_children_run_under_their_own_functions_limits(app):
    squares(app)

    @app.workflow
    async def flow(run):
        return await run.map("many", "square", range(5), key="k", delay=timedelta(hours=1))

    app.configure(function="square", ordered=True, throttle={"limit": 1, "period": 60})
    told = app.start(within=3_600 + 90)
    assert (told.reason, told.step) == ("children", "many")
    assert app.queue.group("acme", told.steps[0].children.group).completed == 2
    told = app.drain(DAY)
    assert (told.result, len(told.history)) == ([0, 1, 4, 9, 16], 2)
    assert list(app.ran) == [0, 1, 2, 3, 4]


def test_a_map_of_several_requests(app):
    @app.executor.batch("many", size=1_000)
    def many(items):
        app.ran.update(each.data for each in items)

    @app.workflow
    async def flow(run):
        return len(await run.map("many", "many", range(1_200)))

    assert app.start().result == 1_200
    assert app.ran == dict.fromkeys(range(1_200), 1)


def test_gathered_calls_and_nested_workflows(app):
    @app.workflow
    async def flow(run):
        if not run.data:
            await run.sleep("rest", DAY)
            return 1
        calls = (
            run.call(f"call {n}", "flow", run.data - 1) for n in range(10 if run.data == 2 else 2)
        )
        return sum(await asyncio.gather(*calls))

    assert app.start(2, within=DAY).result == 20


def test_a_failed_child_raises_or_takes_its_place(app):
    squares(app, broken=[1])

    @app.executor.function("odd")
    def odd(item):
        return object()

    @app.workflow
    async def flow(run):
        with pytest.raises(ItemFailed, match="the child, of function `square`, is dead: Fatal"):
            await run.call("one", "square", 1)
        with pytest.raises(ItemFailed, match="its result was not kept"):
            await run.call("odd", "odd")
        ends = await run.map("many", "square", range(3), return_exceptions=True)
        return [(each.state, each.error) if isinstance(each, ItemFailed) else each for each in ends]

    told = app.start(max_attempts=1)
    assert told.result == [0, ["dead", "Fatal: not 1"], 4]
    children = told.steps[2].children
    assert children.failed == [children.prefix + "1"]


def test_a_cancelled_child_fails_its_call(app):
    @app.workflow
    async def flow(run):
        await run.call("one", "nobody")

    prefix = app.start().steps[0].children.prefix
    app.producer.cancel("acme", "nobody", prefix + "0")
    told = app.drain()
    assert told.state == "dead" and "is cancelled" in told.error


def test_a_redrive_reaches_dead_children_and_theirs(app):
    squares(app, broken := [1, 3])

    @app.workflow(name="middle")
    async def middle(run):
        return await run.map("many", "square", range(5))

    @app.workflow
    async def flow(run):
        with pytest.raises(ItemFailed):
            await run.call("caught", "square", 3)
        return await run.call("middle", "middle")

    told = app.start()
    assert told.state == "dead" and "child 1, of function `square`, is dead" in told.error
    assert [step.state for step in told.steps] == ["failed", "failed"]
    for still_broken in ([3], []):
        app.queue.advance(9 * DAY)
        broken[:] = still_broken
        act(app, "redrive", "flow", "r")
        assert app.drain().state == ("dead" if broken else "completed")
    assert app.explain().result == [0, 1, 4, 9, 16]
    assert app.ran == {0: 1, 1: 2, 2: 1, 3: 1 + 3, 4: 1}
    assert [each.function for each in app.queue.dead()] == ["square"]


def test_a_child_that_is_redriven_before_its_parent_goes_on_is_waited_for(app):
    squares(app, broken := [1])

    @app.workflow
    async def flow(run):
        return await run.map("many", "square", range(2), delay=1)

    prefix = app.start().steps[0].children.prefix
    app.configure(function="flow", paused=True)
    app.drain(1)
    broken.clear()
    app.configure(function="square", paused=True)
    act(app, "redrive", "square", prefix + "1")
    app.configure(function="flow", paused=False)
    assert app.drain().reason == "children"
    app.configure(function="square", paused=False)
    assert app.drain().result == [0, 1]


@pytest.mark.parametrize("how", ["cancel", "purge", "replace"])
def test_ending_a_run_cancels_its_children_and_theirs(app, how):
    squares(app, broken=[1])

    @app.workflow(name="middle")
    async def middle(run):
        await asyncio.gather(
            run.map("now", "square", [1, 2], return_exceptions=True),
            run.map("never", "nobody", range(300)),
        )

    @app.workflow
    async def flow(run):
        if run.id == "r":
            await run.map("middles", "middle", range(2))

    app.start(key="k")
    assert set(states(app, "nobody")) == {"queued"}
    if how == "cancel":
        app.producer.cancel("acme", "flow", "r")
    elif how == "purge":
        app.queue.purge("acme", function="flow")
    else:
        app.start(id="newer", key="k", singleton="replace")
    app.drain()
    assert states(app, "middle") == ["cancelled"] * 2
    assert states(app, "nobody") == ["cancelled"] * 600
    assert states(app, "square") == ["cancelled", "completed"] * 2
