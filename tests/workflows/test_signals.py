"""A signal is kept until its run receives it, once."""

import asyncio
from dataclasses import dataclass

import pytest

from fairlane import InvalidInput, Retry
from fairlane.fdb_layer.engines.seam import Span
from tests.workflows.support import DAY


@dataclass
class Approval:
    by: str


@pytest.fixture
def approving(app):
    @app.workflow
    async def flow(run):
        await run.sleep("first", 60)
        try:
            return (await run.receive("approved", timeout=3 * DAY, type=Approval)).by
        except TimeoutError:
            await run.sleep("rest", 1)
            return "expired"

    return app


@pytest.mark.parametrize("when", ["before the enqueue", "before the wait", "during the wait"])
def test_a_signal_is_kept_whenever_it_comes(approving, when):
    app = approving
    if when == "before the wait":
        app.start()
    elif when == "during the wait":
        told = app.start(within=60)
        assert (told.reason, told.steps[1].signal) == ("signal", "approved")
        assert "waits for the signal `approved` until" in told.message
    app.signal("approved", Approval("ada"))
    assert app.start(within=60).result == "ada"


def test_a_timeout_stays_one_when_the_signal_comes_after_it(approving):
    app = approving
    app.start(within=60)
    app.queue.advance(3 * DAY + 1)
    app.signal("approved", Approval("late"))
    told = app.drain(1)
    assert (told.result, told.steps[1].state) == ("expired", "timed_out")


def test_a_signal_in_time_counts_however_late_the_run_is_leased(approving):
    app = approving
    app.start(within=60)
    app.signal("approved", Approval("ada"))
    app.queue.advance(9 * DAY)
    assert app.drain().result == "ada"


def test_a_signal_from_more_than_a_window_before_the_enqueue_has_gone(approving):
    app = approving
    app.signal("approved", Approval("stale"))
    app.queue.advance(30 * DAY)
    assert app.start(within=4 * DAY).result == "expired"


def test_signals_come_in_order_once_each_and_a_repeat_adds_nothing(app):
    @app.workflow
    async def flow(run):
        got = []
        while (each := await run.receive(f"next {len(got)}", signal="line")) != "end":
            got.append(each)
        return got

    app.signal("line", 1, signal_id="one")
    app.signal("other", "not this")
    app.signal("line", "again", signal_id="one")
    app.signal("line", None)
    app.start()
    for later in (0, 30 * DAY):
        app.queue.advance(later)
        app.signal("line", "again", signal_id="one")
    app.signal("line", "x" * 500_000)
    app.signal("line", "end")
    assert app.drain().result_error  # too large to keep, which its steps are not
    assert [step.value for step in app.explain().steps] == [1, None, "x" * 500_000, "end"]


def test_another_signal_does_not_wake_the_run(app):
    @app.workflow
    async def flow(run):
        await run.receive("go")

    app.start()
    app.signal("other")
    told = app.drain()
    assert (len(told.history), told.until) == (1, None)


@pytest.mark.parametrize("count", [3, 30])
def test_waits_for_several_signals_at_once(app, count):
    @app.workflow
    async def flow(run):
        return await asyncio.gather(*(run.receive(f"vote {n}") for n in range(count)))

    app.start()
    for number in reversed(range(count)):
        app.signal(f"vote {number}", number)
        if number % 7 == 0 or number == count - 1:
            assert sum(step.state == "completed" for step in app.drain().steps) == count - number
    assert app.explain().result == list(range(count))


def test_a_later_run_of_the_same_id_gets_its_own_signal_of_the_same_id(app):
    @app.workflow
    async def flow(run):
        return await run.receive("go")

    for word in ("first", "second"):
        assert app.start().reason == "signal"
        app.signal("go", word, signal_id="same")
        app.signal("go", "left over")
        assert app.drain().result == word
        app.queue.advance(30 * DAY)


def test_a_purge_takes_a_runs_steps_and_signals(app):
    @app.workflow
    async def flow(run):
        await app.step(run, "a", "secret" * 2_000)
        return await run.receive("go")

    app.start()
    app.signal("other", "secret" * 2_000)
    app.signal("go", "early", id="later")
    app.queue.purge("acme", function="flow")
    told = app.drain()
    assert (told.state, told.steps) == ("cancelled", [])
    for engine in app.queue._system.engines.values():
        assert "secret" not in repr(engine.read(lambda tx: tx.scan(Span(b"", b"\xff", 1 << 20))))
    assert app.start(id="later").reason == "signal"


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"name": ""}, "`name`"),
        ({"name": "é" * 200}, "`name` is 400 bytes"),
        ({"data": "x" * 600_000}, "`data` is"),
    ],
)
def test_a_bad_signal_is_refused(app, fields, complaint):
    with pytest.raises(InvalidInput, match=complaint):
        app.signal(**{"name": "go"} | fields)


@pytest.mark.parametrize("timeout", [None, DAY])
def test_a_wait_has_its_own_deadline_while_another_step_retries(app, timeout):
    def flaky():
        raise Retry(after=600)

    @app.workflow
    async def flow(run):
        await asyncio.gather(run.receive("go", timeout=timeout), run.step("flaky", flaky))

    told = app.start()
    (wait,) = [step for step in told.steps if step.name == "go"]
    assert (told.reason, told.until) == ("signal", wait.until)
    assert ("at the latest" in told.message) == bool(timeout)
