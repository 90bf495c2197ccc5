"""A schedule's changes may be met in any order, and make the ticks that the log's order gives."""

from itertools import product

import pytest

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.records import decode_schedule
from fairlane.processors.replay.rebuild import replay
from tests.support.moving import Killed
from tests.support.timed import Timed
from tests.support.traces import traces

NAME = {"account": "acme", "function": "f", "id": "s"}


def change(every):
    rule = {"type": "schedule", "every": every, "catch_up": "all"}
    return NAME | (rule if every else {"type": "unschedule"})


def send_chain(rig, chain, lanes):
    """One change every 10 s from second 0.5 on, with none applied."""
    rig.clock.advance(0.5)
    for every, lane in zip(chain, lanes, strict=True):
        rig.send("free", change(every), lane=lane)
        rig.clock.advance(10)


@pytest.mark.parametrize("chain", [(2, 3, 5, 0), (2, 3, 2, 2), (3, 0, 2, 5), (2, 2, 3, 2)], ids=str)
def test_a_replay_makes_each_rules_ticks_whichever_lanes_the_changes_took(chain):
    wanted = [x for x in range(1, 41) if (every := chain[(x - 1) // 10]) and x % every == 0]
    for lanes in product(("events", "bulk"), repeat=len(chain)):
        rig = Timed()
        rig.enqueue("acme", "other")
        rig.drain()
        send_chain(rig, chain, lanes)
        rig.undergo("replay")
        assert sorted(rig.ran() + rig.ran(0.1)) == wanted, lanes
        assert rig.operations.check().problems == []


@pytest.mark.parametrize("erased", [False, True])
def test_a_replay_that_is_cut_off_keeps_the_changes_it_has_read_until_an_erase(engine, erased):
    def cut(phase, done, total):
        if phase == "events" and done == total:
            raise Killed

    rig = Timed({"pro": engine})
    rig.enqueue("acme", "other")
    rig.drain()
    send_chain(rig, (2, 5, 0), ("bulk", "events", "bulk"))
    rig.engines["free"].down = True
    with pytest.raises(Killed):
        replay(rig.backend, "pro", "free", source_lost=True, progress=cut, pause=rig.clock.advance)
    assert layout.CHANGES in {key[:1] for _, key, _ in traces({"pro": engine}, "acme")}
    if erased:
        rig.send("pro", {"type": "erase", "account": "acme"})
        rig.pump()
    replay(rig.backend, "pro", "free", source_lost=True, pause=rig.clock.advance)
    rig.pump()
    assert sorted(rig.ran() + rig.ran(0.1)) == ([] if erased else [2, 4, 6, 8, 10, 15, 20])
    assert layout.CHANGES not in {key[:1] for _, key, _ in traces({"pro": engine}, "acme")}


@pytest.mark.parametrize("late", [0, 3])
def test_a_change_that_comes_after_those_that_undid_it_loses_no_owed_tick(engine, late):
    rig = Timed({"free": engine})
    rig.command("configure", "acme", paused=True)
    rig.clock.advance(0.5)
    for database, every in [("free", 2), ("pro", late), ("free", 2), ("free", 2), ("free", 2)]:
        rig.send(database, change(every))
        rig.clock.advance(10)
    rig.pump()
    rig.command("configure", "acme", paused=None)
    assert rig.ran() == list(range(22, 51, 2))


def test_setting_it_again_and_again_leaves_its_row_small():
    rig = Timed()
    for _ in range(100):
        rig.schedule(every=10)
        rig.ran(1)
    ((_, value),) = rig.rows(layout.SCHEDULES)
    assert len(decode_schedule(value).repeats) <= 1
