"""Repeats of a signal that a long run outlasts, and telling a sender that a mailbox is full."""

import pytest

from fairlane import QueueFull
from tests.support.moving import MovingRig
from tests.workflows.support import DAY, RigApp


@pytest.fixture
def small(monkeypatch):
    for module in ("dequeue.scheduler.workflows.mailboxes", "_memory"):
        monkeypatch.setattr(f"fairlane.{module}.MAX_SIGNALS", 3)


@pytest.mark.parametrize("upheaval", ["none", "move", "replay"])
def test_a_repeat_past_the_window_leaves_a_waiting_signal_as_it_was(upheaval):
    app = RigApp(rig := MovingRig())

    @app.workflow
    async def flow(run):
        await run.sleep("rest", 40 * DAY)
        got = [await run.receive(f"next {n}", signal="line", timeout=0) for n in range(2)]
        with pytest.raises(TimeoutError):
            await run.receive("more", signal="line", timeout=0)
        return got

    app.start()
    for data, signal_id, seconds in [("a" * 5_000, "1", 1), ("b", "2", 30 * DAY), ("c", "1", 1)]:
        app.signal("line", data, signal_id=signal_id)
        rig.pump()
        rig.wait(seconds)
    if upheaval == "move":
        rig.move("pro")
        rig.finish()
    elif upheaval == "replay":
        rig.lose("free")
        rig.replay("free")
    rig.wait(10 * DAY)
    app.drain()
    assert app.result() == ["a" * 5_000, "b"]


def test_repeats_of_received_signals_take_no_room(app, small):
    @app.workflow
    async def flow(run):
        return [await run.receive(f"next {n}", signal="line") for n in range(4)]

    app.start()
    for _ in range(2):
        for number in range(3):
            app.signal("line", number, signal_id=str(number))
            app.drain()
        app.queue.advance(30 * DAY)
    app.signal("line", 3)
    assert app.drain().result == [0, 1, 2, 3]


@pytest.mark.parametrize("relief", ["receive", "purge", "erase"])
def test_a_sender_is_told_of_a_full_mailbox_until_it_has_room(app, small, relief):
    @app.workflow
    async def flow(run):
        await run.sleep("rest", 60)
        await run.receive("line")
        await run.sleep("more", 60)

    app.start()
    for number in range(3):
        app.signal("line", number)
    with pytest.raises(QueueFull, match=r"`r` of function `flow`.* has 3 signals waiting"):
        app.signal("line")
    app.signal("line", id="another")
    app.producer.enqueue("acme", "flow", id="another")
    if relief == "receive":
        app.drain(60)
    else:
        getattr(app.queue, relief)("acme")
    app.signal("line")
