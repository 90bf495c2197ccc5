"""Whichever of two overlapping transactions commits first, due work is found again."""

from itertools import permutations

import pytest

from fairlane._operations import Operations
from tests.support.rig import Rig

# The settings that allow one lease at a time, and the key of the items.
LIMITS = {
    "none": ({}, None),
    "none, keyed": ({}, "k"),
    "account": ({"concurrency": 1}, None),
    "function": ({"function": "f", "concurrency": 1}, None),
    "function, keyed": ({"function": "f", "concurrency": 1}, "k"),
    "key": ({"function": "f", "key_concurrency": 1}, "k"),
    "ordered": ({"function": "f", "ordered": True}, "k"),
}


class Race:
    """One item is running. Leases go through a service that takes over from the last."""

    def __init__(self, limit, waiting):
        self.settings, self.key = LIMITS[limit]
        self.rig = rig = Rig()
        if self.settings:
            rig.command("configure", "a", **self.settings)
        self.ids = {"running"}
        rig.enqueue("a", id="running", key=self.key)
        self.running = rig.lease(ttl=5)
        self.held = []
        for number in range(waiting):
            self.enqueue(f"waiting{number}")
        self.leaser = rig.rival()
        self.leaser.scan()

    def enqueue(self, id="new"):
        self.ids.add(id)
        self.rig.publish({"account": "a", "function": "f", "id": id, "key": self.key})
        self.rig.apply("free")

    def lease(self):
        self.held += self.rig.lease(5, self.leaser)

    def release(self):
        self._settle("release")

    def complete(self):
        self._settle("complete")
        self.ids.remove("running")

    def _settle(self, outcome):
        """By a service of its own, as if on another machine."""
        service = self.rig.rival()
        while (statuses := self.rig.settle(self.running, outcome, service)) == ["retry"]:
            pass
        assert statuses == ["ok"]
        self.running = []

    def overlap(self, outer, inner):
        """`inner` begins after `outer` has read, and commits before it."""
        engine, pending = self.rig.engines["free"], [inner]
        engine.interleave = lambda: pending and pending.pop()()
        outer()
        engine.interleave = None
        if pending:
            inner()


@pytest.mark.parametrize("limit", LIMITS)
@pytest.mark.parametrize("waiting", [0, 1])
def test_no_wake_up_is_lost(limit, waiting):
    for actions in permutations(["enqueue", "lease", "release", "complete"], 2):
        if set(actions) == {"release", "complete"}:
            continue
        race = Race(limit, waiting)
        rig = race.rig
        race.overlap(*(getattr(race, name) for name in actions))
        rig.clock.advance(2)  # it learns that it has been deposed when it next renews its term
        race.leaser.scan()
        race.lease()
        live = race.running + race.held
        assert len(live) == (min(1, len(race.ids)) if race.settings else len(race.ids)), actions
        assert Operations(rig.backend).check().problems == [], actions
        rig.restart()
        rig.settle(live)
        assert sorted(lease.id for lease in live + rig.drain()) == sorted(race.ids), actions


@pytest.mark.parametrize("limit", ["account", "function", "key"])
@pytest.mark.parametrize("lease_first", [False, True])
def test_a_raised_limit_is_not_lost_to_a_lease_that_reaches_the_old_one(limit, lease_first):
    race = Race(limit, waiting=3)
    race.complete()
    race.leaser = race.rig.rival()
    race.leaser.scan()

    def raise_limit():
        settings = {name: 3 if value == 1 else value for name, value in race.settings.items()}
        race.rig.publish({"type": "configure", "account": "a", **settings})
        race.rig.apply("free")

    race.overlap(*((raise_limit, race.lease) if lease_first else (race.lease, raise_limit)))
    race.leaser.scan()
    race.lease()
    assert len(race.held) == 3


@pytest.mark.parametrize("key", [None, "k"])
@pytest.mark.parametrize("actions", list(permutations(["enqueue", "lease"])))
def test_enqueuers_and_dequeuers_of_a_busy_function_do_not_abort_each_other(actions, key):
    race = Race("none, keyed" if key else "none", waiting=10)
    race.rig.advance(0.01)
    race.overlap(*(getattr(race, name) for name in actions))
    assert len(race.held) == 5
    assert race.rig.engines["free"].stats.conflicts == 0
