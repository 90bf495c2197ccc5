"""Steps and sleeps, through the testing kit."""

import asyncio
import threading
from dataclasses import dataclass
from datetime import datetime, timedelta

import pytest

from fairlane import Fatal, InvalidInput, Retry, Run, Snooze, StepFailed
from fairlane.executor.workflows import stretch
from tests.workflows.support import DAY


@dataclass
class Page:
    number: int
    seen: datetime | None = None


def states(told):
    return [(step.name, step.state) for step in told.steps]


def test_a_run_of_days_does_each_step_once(app):
    @app.workflow
    async def flow(run: Run[Page]):
        app.ran["top"] += 1
        first = await app.step(run, "a", run.data.number)
        await run.sleep("rest", timedelta(days=3))
        return [first, await app.step(run, "b")]

    told = app.start(Page(7))
    assert (told.state, told.reason, told.step) == ("queued", "sleeping", "rest")
    assert told.until == app.queue.now() + timedelta(days=3)
    assert states(told) == [("a", "completed"), ("rest", "waiting")]
    assert app.drain(3 * DAY - 1).reason == "sleeping"
    told = app.drain(3 * DAY)
    assert (told.result, told.attempts) == ([7, "b"], 0)
    assert app.ran == {"top": 2, "a": 1, "b": 1}
    assert [step.value for step in told.steps] == [7, None, "b"]
    assert [run.outcome for run in told.history] == ["park", "complete"]


def test_a_sleep_takes_a_time_and_one_in_the_past_does_not_park(app):
    wake = app.queue.now() + timedelta(hours=5)

    @app.workflow
    async def flow(run):
        await run.sleep("past", wake - timedelta(days=1))
        await run.sleep("none", 0)
        with pytest.raises(InvalidInput, match="time zone"):
            await run.sleep("naive", datetime(2030, 1, 1))
        await run.sleep("until", wake)

    assert app.start().until == wake
    assert len(app.drain(DAY).history) == 2
    assert app.queue.now() == wake


def test_a_value_is_read_back_the_same_way_each_time(app):
    seen = []

    def typed() -> list[Page]:
        return [Page(1, app.queue.now().replace(hour=0, minute=0, second=0, microsecond=0))]

    @app.workflow
    async def flow(run):
        plain = await run.step("plain", lambda: (Page(1), 2))
        later = await run.step("later", lambda: app.note("x", 5))
        thread = await run.step("thread", lambda: threading.current_thread().name)
        named = await run.step("named", dict, name=1, fn=2)
        seen.append((await run.step("typed", typed), plain, later, thread, named))
        await run.sleep("rest", 1)

    app.start(within=1)
    plain = [{"number": 1, "seen": None}, 2]
    assert seen[0] == seen[1]
    assert isinstance(seen[0][0][0].seen, datetime)
    assert seen[0][1:] == (plain, 5, "fairlane_step", {"name": 1, "fn": 2})


def test_step_ids_are_stable_and_tell_steps_and_runs_apart(app):
    ids = []

    @app.workflow
    async def flow(run):
        ids.append((run.step_id("a"), run.step_id("b")))
        await run.sleep("rest", 1)

    app.start(within=1)
    app.queue.advance(30 * DAY)
    app.start(within=1)  # the same id, after its dedupe window
    assert ids[0] == ids[1] and ids[2] == ids[3]
    assert len({*ids[0], *ids[2]}) == 4


def test_each_step_has_all_the_attempts(app):
    async def flaky(name):
        await app.note(name)
        if app.ran[name] < 3:
            raise ValueError(name)

    @app.workflow
    async def flow(run):
        for name in "abc":
            await run.step(name, flaky, name)

    told = app.start(max_attempts=3)
    assert (told.reason, told.step, told.attempts) == ("not_due", "a", 0)
    assert (told.steps[0].state, told.steps[0].error) == ("retrying", "ValueError: a")
    told = app.drain(DAY)
    assert told.state == "completed"
    assert app.ran == {"a": 3, "b": 3, "c": 3}
    assert [(step.attempts, step.error) for step in told.steps] == [(2, None)] * 3


def test_retry_and_snooze_set_the_next_attempt(app):
    errors = [Snooze(600, pause="function"), Retry(after=50), Snooze(7)]
    times = []

    def attempt():
        times.append(app.queue.now())
        if errors:
            raise errors.pop(0)

    @app.workflow
    async def flow(run):
        await run.step("a", attempt)

    app.start(max_attempts=2)
    assert app.start(id="other").reason == "paused"
    app.producer.cancel("acme", "flow", "other")
    assert app.drain(DAY).steps[0].attempts == 1
    assert [(each - times[0]).total_seconds() for each in times] == [0, 600, 650, 657]


def test_a_failed_step_can_be_caught_and_stays_failed(app):
    async def broken():
        await app.note("broken")
        raise Fatal("no card")

    @app.workflow
    async def flow(run):
        try:
            await run.step("charge", broken)
        except StepFailed as error:
            await run.sleep("rest", 5)
            return [error.step, error.error, str(error)]

    told = app.start(within=5)
    assert told.result == ["charge", "Fatal: no card", "step `charge` failed: Fatal: no card"]
    assert app.ran == {"broken": 1}


@pytest.mark.parametrize("habit", ["plain", "gather", "group", "wrapped"])
def test_a_redrive_clears_only_the_uncaught_failures(app, habit):
    working = False

    async def fragile(name):
        await app.note(name)
        if not working:
            raise ValueError("down")

    @app.workflow
    async def flow(run):
        await app.step(run, "first")
        with pytest.raises(StepFailed):
            await run.step("caught", fragile, "caught")
        if habit == "gather":
            await asyncio.gather(run.step("a", fragile, "a"), run.step("b", fragile, "b"))
        elif habit == "group":
            async with asyncio.TaskGroup() as group:
                group.create_task(run.step("a", fragile, "a"))
                group.create_task(run.step("b", fragile, "b"))
        else:
            try:
                await run.step("a", fragile, "a")
            except StepFailed as error:
                if habit == "wrapped":
                    raise RuntimeError("gave up") from error
                raise

    told = app.start(max_attempts=1)
    assert told.state == "dead"
    assert ("gave up" if habit == "wrapped" else "step `a` failed: ValueError: down") in told.error
    assert states(told)[2] == ("a", "failed")
    working = True
    app.producer.enqueue_many(
        [{"type": "redrive", "account": "acme", "function": "flow", "id": "r"}]
    )
    assert app.drain().state == "completed"
    assert (app.ran["first"], app.ran["caught"], app.ran["a"]) == (1, 1, 2)


def test_an_uncaught_failure_uses_no_more_attempts(app):
    @app.workflow
    async def flow(run):
        await run.step("a", lambda: object())

    told = app.start(max_attempts=9)
    assert (told.state, len(told.history)) == ("dead", 1)
    assert "step `a` failed" in told.error and "JSON cannot hold" in told.error


def test_an_error_outside_steps_uses_an_attempt_and_a_stored_step_gives_them_back(app):
    @app.workflow
    async def flow(run):
        for name in "abc":
            await app.step(run, name)
            app.ran[f"after {name}"] += 1
            if app.ran[f"after {name}"] == 1:
                raise ValueError(name)
        raise ValueError("always")

    told = app.start(max_attempts=2, within=DAY)
    assert (told.state, told.error, len(told.history)) == ("dead", "ValueError: always", 4)
    assert [app.ran[name] for name in "abc"] == [1, 1, 1]


@pytest.mark.parametrize(
    ("misuse", "complaint"),
    [
        (lambda run: run.step("a", int), "`a` is used twice"),
        (lambda run: run.step("", int), "must be text of 1 to 256 bytes"),
        (lambda run: run.sleep(7, 1), "must be text of 1 to 256 bytes"),
        (lambda run: run.receive("b", signal="x" * 300), "`signal` must be text"),
        (lambda run: run.step("b", 5), "takes a function"),
        (lambda run: run.step("b", lambda: run.sleep("c", 1)), "`c` is inside another step"),
        (lambda run: run.map("b", "f", "text"), "must list"),
        (lambda run: run.call("b", "f", priorty=1), "nearest known one is `priority`"),
        (lambda run: run.call("b", "f", singleton="skip"), "`singleton` needs `key`"),
        (lambda run: run.map("b", "f", [1, "x" * 600_000]), "step `b` failed: `data` is 600002"),
        (
            lambda run: run.map("b", "f", [0] * 100_001),
            "step `b` failed: a run has at most 100,000",
        ),
        (lambda run: run.step("b", lambda: "x" * 600_000), "step `b` failed: `result` is 600002"),
    ],
)
def test_a_misuse_is_an_error_that_says_so(app, misuse, complaint):
    @app.workflow
    async def flow(run):
        await run.step("a", int)
        await misuse(run)

    told = app.start(max_attempts=1)
    assert told.state == "dead"
    assert complaint in told.error
    assert [each.id for each in app.queue.items("acme")] == ["r"]


def test_a_value_that_does_not_fit_its_return_type_fails_at_once(app):
    def wrong() -> Page:
        app.ran["wrong"] += 1
        return "text"

    @app.workflow
    async def flow(run):
        await run.step("a", wrong)

    assert "step `a` failed: its value does not fit" in app.start(within=DAY).error
    assert app.ran == {"wrong": 1}


def test_a_workflow_must_be_async(app):
    with pytest.raises(InvalidInput, match="must be `async def`"):
        app.workflow(lambda run: None)


def test_the_step_past_the_limit_fails_before_it_runs(app, monkeypatch):
    monkeypatch.setattr(stretch, "MAX_STEPS", 5)

    @app.workflow
    async def flow(run):
        for number in range(6):
            await app.step(run, f"s{number}")
            if number == 2:
                await run.sleep("rest", 1)

    assert "step `s4` failed: a run has at most" in app.start(within=1).error
    assert len(app.ran) == 4


def test_the_step_that_fills_the_journal_fails_and_is_named(app, monkeypatch):
    monkeypatch.setattr("fairlane.dequeue.scheduler.workflows.journal.MAX_JOURNAL_BYTES", 1_200_000)

    @app.workflow
    async def flow(run):
        for name in "abc":
            assert await app.step(run, name, name * 500_000) == name * 500_000
            await run.sleep(f"after {name}", 1)

    told = app.start(within=9)
    assert "step `c` failed: a run's steps hold at most 32 MiB" in told.error
    assert told.steps[0].value == "a" * 500_000


def test_a_deploy_may_add_remove_and_reorder_steps(app):
    @app.workflow
    async def old(run):
        for name in ("a", "removed", "b"):
            await app.step(run, name, f"old {name}")
        await run.sleep("rest", DAY)

    app.start()
    app.deploy()

    @app.workflow
    async def new(run):
        values = [await app.step(run, name, f"new {name}") for name in ("added", "b", "a")]
        await run.sleep("rest", 9 * DAY)  # its end was stored when it began
        return values

    assert app.drain(DAY).result == ["new added", "old b", "old a"]
    assert set(app.ran.values()) == {1}


def test_a_name_that_changes_its_kind_is_an_error(app):
    @app.workflow
    async def old(run):
        await run.sleep("a", 1)

    app.start(max_attempts=1)
    app.deploy()

    @app.workflow
    async def new(run):
        await run.step("a", int)

    assert "`a` is stored as a sleep, and is now a step" in app.drain(1).error


def test_the_timeout_bounds_a_stretch_and_not_the_waits(app):
    @app.workflow(timeout=0.2)
    async def flow(run):
        await run.sleep("rest", DAY)
        try:
            await run.step("hang", asyncio.sleep, 60)
        finally:
            await app.step(run, "clean up")

    told = app.start(max_attempts=1, within=DAY)
    assert told.error == "Timeout: it ran for more than 0.2 s"
    assert states(told) == [("rest", "completed")] and not app.ran


def test_a_waiting_run_keeps_its_ordered_key(app):
    @app.workflow
    async def flow(run):
        await run.receive("go")

    app.configure(function="flow", ordered=True)
    app.start(key="k")
    assert app.start(id="next", key="k").reason == "ordered"
    assert app.start(id="single", key="k", singleton="skip").state == "skipped"
    app.signal("go")
    assert app.drain(id="next").reason == "signal"


def test_an_isolated_workflow_has_steps_and_waits(app):
    @app.workflow(isolate=True)
    async def flow(run):
        first = await asyncio.gather(*(run.step(f"s{n}", abs, -n) for n in range(3)))
        await run.sleep("rest", DAY)
        return [first, await run.receive("go")]

    app.signal("go", "now")
    assert app.start(within=DAY).result == [[0, 1, 2], "now"]


def test_middleware_sees_each_attempt_and_cannot_complete_a_run_that_parks(app):
    seen = []

    @app.executor.middleware
    def around(run):
        try:
            yield
        except BaseException as error:
            seen.append((type(error).__name__, run.parking))

    @app.executor.step_middleware
    async def around_step(run, name):
        seen.append(name)
        yield

    @app.workflow
    async def flow(run):
        await app.step(run, "a")
        await run.sleep("rest", 1)
        await app.step(run, "b")

    assert app.start().reason == "sleeping"
    assert app.drain(1).state == "completed"
    assert seen == ["a", ("CancelledError", True), "b"]
