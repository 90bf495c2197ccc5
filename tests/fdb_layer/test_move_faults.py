"""Moves while processes die and databases go away."""

from collections import Counter
from contextlib import suppress
from itertools import count

import pytest

from fairlane.dequeue.maintenance.mover import Mover
from tests.support.deployment import FULL
from tests.support.moving import (
    HOUR,
    THREE_DATABASES,
    Killed,
    MovingRig,
    Switch,
    kill_points,
    once,
    rig_on,
)

LIMIT = 2


class Scene:
    """An account with a running job, a backlog, markers, a dead letter and future work."""

    def __init__(self, rig=None):
        self.rig = rig = rig or MovingRig()
        rig.command("configure", "acme", concurrency=LIMIT)
        rig.enqueue("acme", count=2, id="old")
        done, dead = rig.lease(2)
        rig.settle([done])
        rig.settle([dead], "fail", fatal=True)
        rig.enqueue("acme", "long", id="long")
        self.running = rig.lease(ttl=HOUR)
        rig.publish(
            {"account": "acme", "function": "f", "id": "later", "delay": 10 * HOUR},
            *({"account": "acme", "function": "g", "id": f"i{n}", "key": "k"} for n in range(4)),
        )
        rig.pump()
        self.ran = Counter()
        self.sent = 0

    def turn(self, switch):
        """Producers repeat themselves along both routes, and an executor ends one job."""
        rig = self.rig
        if self.sent < 7:
            for database in rig.databases:
                names = ("old0", "old1", f"new{self.sent}")
                rig.send(database, [{"account": "acme", "function": "f", "id": x} for x in names])
            rig.send("free", {"account": "acme", "function": "long", "id": "long"})
            self.sent += 1
        try:
            with rig.wired(switch):
                rig.step()
        except Killed:
            rig.restart()
            rig.clock.advance(2)  # so that a lost batch is sent again
        self.running += rig.lease(10, ttl=HOUR)
        assert len(self.running) <= LIMIT
        if self.running and (self.sent >= 6 or len(self.running) > 1):
            (status,) = rig.settle(self.running[-1:])
            if status != "retry":  # it is between the databases
                assert status == "ok"
                self.ran[self.running.pop().id] += 1
        rig.clock.advance(0.3)

    def move(self, to, switch):
        self.rig.ask_move(to)
        for _ in range(100):
            self.turn(switch)
            homes = [self.rig.home(name) for name in self.rig.databases]
            if self.rig.place() == to and not any(home and home.unsettled for home in homes):
                return
        raise AssertionError(f"the move is stuck: {self.rig.operations.moves()}")

    def audit(self):
        rig = self.rig
        assert set(rig.settle(self.running)) <= {"ok"}
        self.ran.update(lease.id for lease in self.running)
        assert self.ran + rig.run_all() == {"long": 1} | once("i", 4) | once("new", self.sent)
        assert [letter.id for letter in rig.operations.dead().dead] == ["old1"]
        rig.advance(10 * HOUR)
        assert rig.run_all() == {"later": 1}
        rig.finish()


@pytest.mark.timeout(3600 if FULL else 300)
@pytest.mark.parametrize("kind", ["simulated", "lmdb", "fdb"] if FULL else ["simulated"])
@pytest.mark.parametrize(("to", "stride"), [("pro-0", 2), ("free-3", 6)])
def test_a_kill_before_or_after_any_commit_or_append_loses_nothing(to, stride, kind, request):
    for switch in kill_points(stride):
        with rig_on(kind, request, real_log=kind != "simulated") as rig:
            scene = Scene(rig)
            assert rig.place() != to
            scene.move(to, switch)
            scene.audit()


def test_a_kill_at_any_point_of_the_way_back_loses_nothing():
    for switch in kill_points(6):
        rig = MovingRig()
        rig.enqueue("acme", count=3, id="i")
        rig.move("pro")
        rig.settle(rig.lease())
        rig.ask_move("free")
        with suppress(Killed), rig.wired(switch):
            rig.pump()
        rig.restart()
        rig.finish()
        rig.enqueue("acme", count=3, id="i")
        assert rig.run_all() == {"i1": 1, "i2": 1}
        assert rig.home("free").state == "owner"


@pytest.mark.parametrize("what", ["free", "pro", "log"])
def test_an_outage_at_any_step_only_delays_the_move(what):
    for steps in range(0, 14, 1 if FULL else 3):
        scene = Scene()
        rig = scene.rig
        rig.ask_move("pro-0")
        for _ in range(steps):
            scene.turn(Switch())
        server = rig.log if what == "log" else rig.engines[what]
        server.down = True
        for _ in range(4):
            rig.step()
            rig.advance(20)
        server.down = False
        rig.service.scan()
        scene.move("pro-0", Switch())
        scene.audit()


def test_two_movers_at_once_make_one_move():
    scene = Scene()
    rig = scene.rig
    rival = Mover(rig.backend, rig.databases["free"], rig.relays["free"])
    turns = count()
    rig.engines["free"].interleave = lambda: next(turns) % 3 == 0 and rival.step()
    scene.move("pro-0", Switch())
    scene.audit()
    assert rig.home("pro").at.epoch == 2


def test_the_account_runs_on_while_the_destination_is_down_before_the_switch():
    rig = MovingRig()
    rig.enqueue("acme", count=3, id="i")
    rig.engines["pro"].down = True
    rig.move("pro")
    rig.wait(300)
    assert rig.run_all() == once("i", 3)
    (move,) = rig.operations.moves().moves
    assert (move.step, move.waiting_for) == ("preparing", "receipt")
    rig.engines["pro"].down = False
    rig.finish()
    rig.enqueue("acme", count=4, id="i")
    assert rig.run_all() == {"i3": 1}


@pytest.mark.parametrize("to", ["pro-1", "max-0"])
def test_work_flows_through_a_move_while_the_metadata_is_down(to):
    rig = MovingRig(**THREE_DATABASES)
    rig.enqueue("acme", count=3, id="i", tier="pro")
    rig.move("pro-0")
    rig.engines["free"].down = True
    rig.send("pro", {"type": "move", "account": "acme", "to": to})
    rig.pump()
    rig.send("pro", {"account": "acme", "function": "f", "id": "i3"})
    rig.pump()
    assert sorted(lease.id for lease in rig.lease(10, shards=[to], ttl=HOUR)) == [*once("i", 4)]
    assert [move.waiting_for for move in rig.operations.moves().moves] == ["metadata"]
    rig.engines["free"].down = False
    rig.finish()
    assert rig.place() == to


@pytest.mark.parametrize(("stopped", "other"), [("free", "pro"), ("pro", "free")])
def test_a_stopped_database_stops_only_its_own_accounts_and_costs_no_attempt(stopped, other):
    """Scenario 14. `free` also holds the metadata."""
    rig = MovingRig()
    rig.enqueue("stuck", count=3, id="s", tier=stopped, max_attempts=1)
    finished, abandoned = rig.lease(2, ttl=10)
    rig.enqueue("flowing", id="first", tier=other)
    assert rig.settle(rig.lease(shards=rig.config.shards_of(other))) == ["ok"]
    rig.engines[stopped].down = True
    for number in range(20):
        rig.enqueue("flowing", id=f"f{number}")
        rig.enqueue("stuck", id=f"during{number}", max_attempts=1)
        assert rig.run_all() == {f"f{number}": 1}
        assert rig.settle([finished]) == ["retry"]
        rig.advance(30)
    rig.engines[stopped].down = False
    rig.pump()
    assert rig.settle([finished]) == ["ok"]
    rig.advance(11)
    leases = rig.drain()
    assert Counter(each.id for each in leases) == {abandoned.id: 1, "s2": 1} | once("during", 20)
    assert {each.attempt for each in leases} == {1}
    assert rig.operations.dead().dead == []
