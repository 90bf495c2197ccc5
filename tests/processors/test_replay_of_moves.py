"""An account that was moving to or from a lost database is replayed into another."""

from collections import Counter
from contextlib import suppress

import pytest

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.moves import source as source_side
from fairlane.processors.outcomes import outcome_entry
from fairlane.schemas.errors import Refused
from fairlane.schemas.messages import Homed
from tests.support.moving import HOUR, THREE_DATABASES, Killed, MovingRig, Switch, once, rig_on

ITEMS = 12


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    for name in ("_BATCH_ROWS", "_LEAST_ROWS"):
        monkeypatch.setattr(f"fairlane.fdb_layer.moves.transfers.{name}", 4)


def half_moved(rig, source, to, steps):
    """Returns the ids that have completed, on either side, and whose outcomes are in the log."""
    rig.command("configure", "acme", function="f", ordered=True, tier=source)
    rig.enqueue("acme", count=ITEMS, id="i", key="k")
    rig.enqueue("acme", "long", id="long")
    rig.lease(functions=["long"], ttl=HOUR)
    rig.ask_move(to)
    rig.step_to(source, "leaving")
    done = []
    for _ in range(steps):
        rig.step()
        leases = rig.lease(functions=["f"])
        assert set(rig.settle(leases)) <= {"ok"}
        done += [lease.id for lease in leases]
    for relay in rig.relays.values():
        relay.drain()
    rig.send(source, {"account": "acme", "function": "f", "id": f"i{ITEMS}", "key": "k"})
    return done


def expect_the_rest(rig, done, lost):
    rig.engines[lost].down = False  # it comes back after all
    rig.restart()
    rig.finish()
    rig.wait(2 * HOUR)
    rig.enqueue("acme", count=ITEMS, id="i", key="k")
    leases = rig.drain()
    assert done + [x.id for x in leases if x.function == "f"] == list(once("i", ITEMS + 1))
    assert Counter(x.function for x in leases)["long"] == 1
    assert rig.operations.check().problems == []


@pytest.mark.parametrize("steps", [0, 2, 4])
@pytest.mark.parametrize(
    ("lost", "into", "ends_in"),
    [("pro", "max", "max"), ("pro", "free", "max"), ("max", "pro", "pro"), ("max", "free", "free")],
)
def test_either_side_can_be_replayed_into_any_other(lost, into, ends_in, steps):
    rig = MovingRig(**THREE_DATABASES)
    done = half_moved(rig, "pro", "max", steps)
    assert rig.home("pro").state == "leaving"
    rig.engines[lost].down = True
    rig.replay(into, source=lost, source_lost=True)
    assert rig.place().startswith(ends_in)
    expect_the_rest(rig, done, lost)


@pytest.mark.parametrize(("source", "to"), [("free", "pro"), ("pro", "free")])
def test_it_goes_on_after_a_kill_at_any_point(source, to):
    for point in range(1, 1_000, 7):
        rig, switch = MovingRig(), Switch(point)
        done = half_moved(rig, source, to, 2)
        rig.engines["pro"].down = True
        with suppress(Killed), rig.wired(switch):
            rig.replay("free", source="pro", source_lost=True)
        rig.restart()
        rig.replay("free", source="pro", source_lost=True)
        expect_the_rest(rig, done, "pro")
        if switch.passed <= point:
            return


@pytest.mark.parametrize(("source", "to"), [("free", "pro"), ("pro", "free")])
@pytest.mark.parametrize("kind", ["lmdb", "fdb"])
def test_on_real_engines(kind, source, to, request):
    with rig_on(kind, request, real_log=True) as rig:
        done = half_moved(rig, source, to, 2)
        rig.lose("pro")
        rig.replay("free", source="pro", source_lost=True)
        rig.replay("pro")
        rig.finish()
        ran = [lease.id for lease in rig.drain() if lease.function == "f"]
        assert done + ran == list(once("i", ITEMS + 1))


def test_it_is_refused_while_both_sides_are_away():
    rig = MovingRig(**THREE_DATABASES)
    half_moved(rig, "pro", "max", 2)
    rig.engines["pro"].down = rig.engines["max"].down = True
    with pytest.raises(Refused, match="`acme` is between `max` and another database"):
        rig.replay("free", source="max", source_lost=True)


def test_markers_go_along_if_the_switch_reaches_the_log_during_a_replay():
    rig = MovingRig()
    rig.enqueue("other", delay=HOUR)
    rig.enqueue("acme", id="done")
    job = rig.lease()
    rig.ask_move("pro")
    rig.step_until(lambda: rig.home("pro"))  # the old markers have been copied
    assert rig.settle(job) == ["ok"]
    rig.relays["free"].drain()
    while rig.home("free").state != "leaving":
        for name in ("pro", "free"):
            rig.apply(name)
        rig.service.scan()
        rig.databases["free"].change(
            lambda unit: source_side.advance(unit, layout.account_id("acme"))
        )
    late = outcome_entry("free", [Homed(rig.home("free"))])
    rig.lose("free")
    rig.replay("free", accounts=["other"])
    rig.log.append([late])
    rig.replay("free")
    rig.finish()
    rig.enqueue("acme", id="done")
    assert (rig.place()[:3], rig.run_all()) == ("pro", {})
