"""Plain Python around durable calls: loops, tasks, races, `finally` and context managers."""

import asyncio
from contextlib import asynccontextmanager, contextmanager

import pytest

from tests.workflows.support import DAY


def test_a_loop_of_steps_and_sleeps(app):
    @app.workflow
    async def flow(run):
        total = 0
        for number in range(1, 61):
            total += await app.step(run, f"add {number}", number)
            if number % 10 == 0:
                await run.sleep(f"rest {number}", DAY)
        return total

    assert app.start(within=7 * DAY).result == 1830
    assert set(app.ran.values()) == {1}


@pytest.mark.parametrize("habit", ["gather", "group", "semaphore"])
def test_branches_wait_side_by_side(app, habit):
    async def branch(run, number, room):
        async with room:
            await app.step(run, f"before {number}")
            await run.sleep(f"rest {number}", number * DAY)
            return await app.step(run, f"after {number}")

    @app.workflow
    async def flow(run):
        room = asyncio.Semaphore(1 if habit == "semaphore" else 9)
        if habit != "group":
            return await asyncio.gather(*(branch(run, n, room) for n in (3, 1, 2)))
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(branch(run, n, room)) for n in (3, 1, 2)]
        return [task.result() for task in tasks]

    began = app.queue.now()
    assert app.start(within=9 * DAY).result == ["after 3", "after 1", "after 2"]
    assert (app.queue.now() - began).days == (6 if habit == "semaphore" else 3)
    assert set(app.ran.values()) == {1}


def test_a_wide_gather(app):
    @app.workflow
    async def flow(run):
        async def branch(number):
            await run.sleep(f"rest {number}", 1 + number % 2)
            return await run.step(f"step {number}", abs, number)

        return sum(await asyncio.gather(*map(branch, range(250))))

    told = app.start(within=2)
    assert (told.result, len(told.history)) == (sum(range(250)), 3)


def test_a_run_does_not_park_while_a_step_is_running(app):
    async def slow():
        await asyncio.sleep(0.05)
        await app.note("slow")

    @app.workflow
    async def flow(run):
        await asyncio.gather(run.sleep("rest", DAY), run.step("slow", slow))

    assert app.start().reason == "sleeping"
    assert app.ran == {"slow": 1}


def test_a_branch_that_awaits_something_plain_gets_to_its_step(app):
    @app.workflow
    async def flow(run):
        async def ask():
            await asyncio.sleep(0.05)
            await app.step(run, "ask")

        await asyncio.gather(run.receive("answer"), ask())

    assert app.start().reason == "signal"
    assert app.ran == {"ask": 1}


def test_concurrent_steps_end_in_their_first_order_in_every_stretch(app):
    orders = []

    @app.workflow
    async def flow(run):
        order, turns = [], [asyncio.Event() for _ in range(5)]

        async def work(number):
            await turns[number].wait()
            return number

        async def branch(number):
            order.append(await run.step(f"s{number}", work, number))
            turns[number - 1].set()

        turns[3].set()
        await asyncio.gather(*map(branch, range(4)))
        orders.append(order)
        await run.sleep("rest", 1)

    assert app.start(within=1).state == "completed"
    assert orders == [[3, 2, 1, 0]] * 2


@pytest.mark.parametrize("winner", ["timer", "signal"])
def test_a_race_has_one_winner_and_its_loser_takes_no_signal(app, winner):
    winners = []

    @app.workflow
    async def flow(run):
        racers = [
            asyncio.create_task(run.receive("first", signal="go"), name="signal"),
            asyncio.create_task(run.sleep("patience", DAY), name="timer"),
        ]
        done, pending = await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)
        for task in pending:
            task.cancel()
        winners.append([task.get_name() for task in done])
        await run.sleep("rest", DAY)
        return await run.receive("second", signal="go")

    app.start()
    if winner == "signal":
        app.signal("go", "early")
    app.queue.advance(2 * DAY)  # both have come about before the run is next leased
    app.signal("go", "late")
    assert app.drain(2 * DAY).result == "late"
    assert winners == [[winner]] * 2


def test_the_loser_of_a_race_does_not_start_again(app):
    async def forever():
        await app.note("loser")
        await asyncio.Event().wait()

    @app.workflow
    async def flow(run):
        loser = asyncio.create_task(run.step("loser", forever))
        await asyncio.wait(
            [loser, asyncio.create_task(app.step(run, "winner"))], return_when="FIRST_COMPLETED"
        )
        loser.cancel()
        await run.sleep("rest", 1)

    assert app.start(within=1).state == "completed"
    assert app.ran == {"loser": 1, "winner": 1}


def test_parking_is_no_exception_and_runs_no_step(app):
    @app.workflow
    async def flow(run):
        try:
            await run.sleep("rest", DAY)
        except Exception:
            app.ran["except"] += 1
        finally:
            app.ran["finally"] += 1
            await app.step(run, "clean up")

    assert app.start().reason == "sleeping"
    assert app.ran == {"finally": 1}
    assert app.drain(DAY).state == "completed"
    assert app.ran == {"finally": 2, "clean up": 1}


@pytest.mark.parametrize("then", ["return", "raise"])
def test_a_handler_that_swallows_the_parking_still_parks(app, then):
    @app.workflow
    async def flow(run):
        try:
            await run.sleep("rest", DAY)
        except BaseException:
            if then == "raise":
                raise ValueError("oops") from None
            return "too early"
        return "rested"

    told = app.start()
    assert (told.reason, told.attempts) == ("sleeping", 0)
    assert app.drain(DAY).result == "rested"


def test_context_managers_around_a_wait_are_left_and_entered_again(app):
    seen = []

    @contextmanager
    def plain():
        seen.append("in")
        try:
            yield
        finally:
            seen.append("out")

    @asynccontextmanager
    async def connection():
        try:
            yield
        finally:
            await asyncio.sleep(0.001)
            seen.append("closed")

    @app.workflow
    async def flow(run):
        with plain():
            async with connection(), asyncio.timeout(30):
                await asyncio.wait_for(run.sleep("rest", DAY), 30)

    assert app.start(within=DAY).state == "completed"
    assert seen == ["in", "closed", "out"] * 2


def test_nothing_of_a_run_outlives_its_lease(app):
    @app.workflow
    async def flow(run):
        async def forever():
            try:
                await asyncio.Event().wait()
            finally:
                app.ran["stopped"] += 1

        flow.left = asyncio.create_task(run.step("left behind", forever))
        await app.step(run, "a")

    @app.executor.middleware
    def around(run):
        yield
        assert app.ran["stopped"] == 1

    assert app.start().state == "completed"


def test_a_cancel_stops_a_run_at_its_next_step(app):
    @app.workflow
    async def flow(run):
        await run.step("cancel", app.producer.cancel, "acme", "flow", "r")
        await app.step(run, "next")

    assert app.start().state == "cancelled"
    assert not app.ran
